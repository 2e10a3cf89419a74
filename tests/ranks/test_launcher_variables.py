"""Each launcher by its documented variables. Other machines' names are only ever parsed."""

import os
import socket
import subprocess
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep import ConfigError, RankMismatchError
from lockstep.config import detect_launcher
from lockstep.environment import changed_environment
from tests.ranks import launched_script as script
from tests.support.parity import assert_matches

TORCH = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "MASTER_ADDR": "head", "MASTER_PORT": 1234}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": 5,
    "OMPI_COMM_WORLD_SIZE": 8,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 4,
}
SRUN = {
    "SLURM_JOB_ID": 77,
    "SLURM_STEP_ID": 0,
    "SLURM_PROCID": 5,
    "SLURM_NTASKS": 8,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 1,
    "SLURM_NNODES": 2,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
PALS = {"PALS_RANKID": 5, "PALS_LOCAL_RANKID": 1, "PALS_LOCAL_SIZE": 4, "PMIX_RANK": 5}
FLUX = {"FLUX_TASK_RANK": 5, "FLUX_JOB_SIZE": 8, "FLUX_TASK_LOCAL_ID": 1, "FLUX_JOB_NNODES": 2}


def exported(variables):
    return changed_environment({name: str(value) for name, value in variables.items()})


def detected(variables):
    with exported(variables):
        return detect_launcher()


def place_of(launcher):
    return launcher.rank, launcher.size, launcher.local_rank, launcher.local_size


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("torchrun", TORCH | {"LOCAL_WORLD_SIZE": 4, "TORCHELASTIC_RUN_ID": "none"}),
        ("accelerate launch", TORCH | {"LOCAL_WORLD_SIZE": 4, "ACCELERATE_MIXED_PRECISION": "no"}),
        ("deepspeed", TORCH | {"LOCAL_SIZE": 4, "CROSS_RANK": 1}),
        ("mpirun", OPEN_MPI),
        ("mpirun", {name.replace("OMPI", "MV2"): value for name, value in OPEN_MPI.items()}),
        ("mpirun", {"PMI_RANK": 5, "PMI_SIZE": 8, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 4}),
        ("PALS", PALS | {"WORLD_SIZE": 8}),
        ("PALS", PALS | {"PMI_RANK": 5, "PMI_SIZE": 8}),
        ("mpirun", FLUX | {"FLUX_TASK_RANK": 0, "PMIX_RANK": 5} | OPEN_MPI),
        ("srun", SRUN),
        ("srun", SRUN | {"PMIX_RANK": 5}),
        ("srun", SRUN | {"PMI_RANK": 5, "PMI_SIZE": 8}),
        ("srun", SRUN | {"RANK": 5, "WORLD_SIZE": 8}),
        ("srun", SRUN | {"WORLD_SIZE": 8}),
        ("mpirun", SRUN | {"SLURM_PROCID": 1, "SLURM_NTASKS": 2} | OPEN_MPI),
        ("torchrun", SRUN | {"SLURM_PROCID": 1} | TORCH | {"LOCAL_WORLD_SIZE": 4, "TORCHELASTIC_RUN_ID": 1}),
    ],
)
def test_the_innermost_launcher_gives_the_place(name, variables):
    launcher = detected(variables)
    assert (launcher.name, place_of(launcher)) == (name, (5, 8, 1, 4))


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"LOCAL_RANK": -1, "RANK": -1, "WORLD_SIZE": ""},
        {"SLURM_JOB_ID": 77, "SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_LOCALID": 0},
        {"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_STEP_ID": 4294967290},
    ],
    ids=["nothing", "switched off", "a batch script", "the shell of salloc"],
)
def test_a_process_that_no_launcher_started_is_alone(variables):
    launcher = detected(variables)
    assert (launcher.name, place_of(launcher)) == ("python", (0, 1, 0, 1))


@pytest.mark.parametrize(
    ("task", "size"),
    [(["bash", "-i"], 1), (["bash", "-c", "read line; :"], 8), (["sleep", "600"], 8)],
    ids=str,
)
def test_python_in_the_shell_of_srun_pty_is_alone_and_a_script_is_not(task, size):
    with subprocess.Popen(
        task, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            while psutil.Process(process.pid).cmdline() != task:
                time.sleep(0.01)
            first = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_PTY_PORT": 40000}
            assert detected(SRUN | first | {"SLURM_TASK_PID": process.pid}).size == size
        finally:
            process.kill()


@pytest.mark.parametrize("launcher", ["PALS", "Flux"])
def test_the_ranks_of_pals_and_flux_train_together(launcher):
    def run():
        rank, *_ = forget("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        pals = {"PALS_RANKID": rank, "PALS_LOCAL_RANKID": rank, "WORLD_SIZE": 2}
        flux = FLUX | {
            "FLUX_TASK_RANK": rank,
            "FLUX_TASK_LOCAL_ID": rank,
            "FLUX_JOB_SIZE": 2,
            "PMI_RANK": rank,
        }
        with exported(pals if launcher == "PALS" else flux), lockstep.create_strategy("ddp", timeout=60) as s:
            return s.allgather_object((s.rank(), s.local_rank(), s.local_size()))

    assert lockstep.launch(run, 2) == [[(0, 0, 2), (1, 1, 2)]] * 2


@pytest.mark.parametrize(("node", "expected"), [(0, 3), (1, 3), (2, 2)])
def test_slurm_nodes_may_have_unequal_numbers_of_tasks(node, expected):
    changes = {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NNODES": 3, "SLURM_NODEID": node}
    assert detected(SRUN | changes).local_size == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[007-009,012],login1", "gpu007"), ("r[1-2]n[03,05].site", "r1n03.site")],
)
def test_slurm_ranks_meet_on_the_first_node(nodes, first):
    assert detected(SRUN | {"SLURM_STEP_NODELIST": nodes}).address == first


def test_a_slurm_step_has_one_port_of_its_own_unless_the_user_gives_one():
    assert detected(SRUN).port == detected(SRUN | {"SLURM_PROCID": 4, "SLURM_LOCALID": 0}).port
    assert detected(SRUN).port != detected(SRUN | {"SLURM_STEP_ID": 1}).port
    given = detected(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": 1234})
    assert (given.address, given.port) == ("head", 1234)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": 2}, "WORLD_SIZE is 2, but RANK is not set"),
        ({"RANK": 1}, "WORLD_SIZE is not set"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "ranks count from 0"),
        ({"RANK": "one", "WORLD_SIZE": 2}, "RANK must be a whole number, but it is 'one'"),
        (TORCH | {"LOCAL_WORLD_SIZE": 1}, "local rank 1 of 1"),
        (TORCH | {"MASTER_PORT": 70000}, "MASTER_PORT is 70000"),
        (SRUN | {"WORLD_SIZE": 4}, "WORLD_SIZE is 4, but srun started 8"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "8"}, "no count for node 1"),
        (PALS, "rank 5 under PALS.*Export WORLD_SIZE"),
        ({"PMIX_RANK": 0}, "Export WORLD_SIZE, also for one rank"),
        ({"FLUX_TASK_RANK": 0}, "FLUX_JOB_SIZE is not"),
        ({"OMPI_COMM_WORLD_RANK": 1}, "OMPI_COMM_WORLD_SIZE is not"),
    ],
)
def test_broken_variables_are_named(variables, message):
    with pytest.raises(ConfigError, match=message):
        detected(variables)


@pytest.mark.parametrize("variables", [OPEN_MPI, SRUN])
def test_local_is_refused_on_several_ranks(variables):
    with exported(variables), pytest.raises(ConfigError, match=r"'local' is one process.* 8 ranks"):
        lockstep.create_strategy("local")


def test_mpirun_on_several_machines_asks_for_an_address():
    with exported(OPEN_MPI), pytest.raises(ConfigError, match="Set MASTER_ADDR"):
        lockstep.create_strategy("ddp", device="cpu")


def forget(*names):
    return [os.environ.pop(name) for name in names]


def test_a_job_trains_on_slurms_variables_alone():
    def task():
        rank = int(forget("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")[0])
        variables = SRUN | {
            "SLURM_PROCID": rank,
            "SLURM_NTASKS": 3,
            "SLURM_LOCALID": rank % 2,
            "SLURM_NODEID": rank // 2,
            "SLURM_STEP_TASKS_PER_NODE": "2,1",
            "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        return script.main("zero2")

    reports = lockstep.launch(task, 3)
    assert [report["place"] for report in reports] == [(0, 3, 0, 2), (1, 3, 1, 2), (2, 3, 0, 1)]
    assert_matches(reports[0]["run"], script.JOB)


@pytest.mark.parametrize("adopted", [False, True])
def test_a_local_place_that_no_variable_gives_is_found_from_host_names(adopted):
    def task():
        forget("LOCAL_RANK", "LOCAL_WORLD_SIZE")
        name = "aba"[int(os.environ["RANK"])]
        socket.gethostname = lambda: name
        if adopted:
            dist.init_process_group("gloo")
        with lockstep.create_strategy("ddp", device="cpu", timeout=120) as strategy:
            return strategy.local_rank(), strategy.local_size()

    assert lockstep.launch(task, 3) == [(0, 2), (0, 1), (1, 2)]


def test_the_callers_process_group_is_used_and_left_standing(tmp_path):
    def task():
        variables = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
        rank = int(forget(*variables)[0])
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        with pytest.raises(ConfigError, match="'local' is one process"):
            lockstep.create_strategy("local")
        reports = [script.main(spec) for spec in ("ddp", "fsdp", "zero3")]
        total = torch.ones(1)
        dist.all_reduce(total)
        return reports, total.item()

    everyone = lockstep.launch(task, 2)
    for rank, (reports, total) in enumerate(everyone):
        assert total == 2
        assert [report["backend"] for report in reports] == ["ddp", "fsdp", "zero3"]
        assert {report["place"] for report in reports} == {(rank, 2, rank, 2)}
    for report in everyone[0][0]:
        assert_matches(report["run"], script.JOB)


def test_a_rank_that_finds_no_coordinator_says_so():
    def task():
        if os.environ["RANK"] == "1":
            lockstep.create_strategy("ddp", device="cpu", timeout=1)

    with pytest.raises(RankMismatchError, match=r"Rank 0 never arrived.*MASTER_ADDR"):
        lockstep.launch(task, 2)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

        def task():
            os.environ.update(WORLD_SIZE="2", MASTER_PORT=str(port))
            lockstep.create_strategy("ddp", device="cpu", timeout=5)

        with pytest.raises(ConfigError, match=f"can't listen on port {port}"):
            lockstep.launch(task, 1)
