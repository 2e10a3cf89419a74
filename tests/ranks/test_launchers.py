"""One script under each real launcher, on this machine only."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from lockstep.config import FsdpSettings
from tests.ranks import launched_script as script
from tests.support.parity import Run, assert_matches
from tests.support.ports import free_port
from tests.support.s3 import s3_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

SCRIPT = script.__file__
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
TWO_ON_ONE_MACHINE = [(0, 2, 0, 2), (1, 2, 1, 2)]


@contextlib.contextmanager
def started(command, folder, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(SCRIPT).parents[2]), "OMP_NUM_THREADS": "1"}
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(
            command, cwd=folder, env=environment | variables, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def reports_of(process, folder):
    assert process.wait() == 0, (folder / "output.txt").read_text()
    return [torch.load(path, weights_only=False) for path in sorted(folder.glob("report-*.pt"))]


def run(command, folder, **variables):
    with started(command, folder, **variables) as process:
        return reports_of(process, folder)


def error_of(command, folder):
    with started(command, folder) as process:
        assert process.wait() != 0
    assert not list(folder.glob("report-*.pt"))
    return (folder / "output.txt").read_text()


def check(reports, launcher, backend, places=TWO_ON_ONE_MACHINE):
    assert [report["place"] for report in reports] == places
    assert {(report["launcher"], report["backend"]) for report in reports} == {(launcher, backend)}
    assert_matches(reports[0]["run"], script.JOB)


def accelerate_launch(folder, **settings):
    file = folder / "settings" / "accelerate.yaml"
    file.parent.mkdir(exist_ok=True)
    file.write_text(yaml.safe_dump({"num_processes": 2, "main_process_port": free_port(), **settings}))
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(file), SCRIPT]


def test_plain_python_is_a_job_of_one_rank(tmp_path):
    check(run([sys.executable, SCRIPT], tmp_path), "python", "ddp", [(0, 1, 0, 1)])


def test_torchrun(tmp_path):
    command = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", SCRIPT, "--spec=fsdp"]
    check(run(command, tmp_path), "torchrun", "fsdp")


def test_local_under_a_launcher_with_several_ranks_is_an_error(tmp_path):
    command = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", SCRIPT, "--spec=local"]
    assert "ConfigError: The strategy 'local' is one process" in error_of(command, tmp_path)


def test_the_deepspeed_launcher(tmp_path):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", f"--hostfile={tmp_path / 'absent'}"]
    place = ["--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    check(run([*launcher, *place, SCRIPT, "--spec=zero3"], tmp_path), "deepspeed", "zero3")


def test_mpirun_on_one_machine_needs_no_address(tmp_path):
    assert shutil.which("mpirun"), "This test needs mpirun. On Debian: apt-get install openmpi-bin"
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_plm": "isolated",
    }
    command = ["mpirun", "-n", "2", sys.executable, SCRIPT, "--spec=zero2"]
    check(run(command, tmp_path, **open_mpi), "mpirun", "zero2")


def test_accelerate_launch_with_multi_gpu_is_ddp(tmp_path):
    check(
        run(accelerate_launch(tmp_path, distributed_type="MULTI_GPU"), tmp_path), "accelerate launch", "ddp"
    )


def test_accelerate_launch_hands_over_its_fsdp_settings_and_none_of_its_defaults(tmp_path):
    fsdp = {"fsdp_sharding_strategy": "SHARD_GRAD_OP", "fsdp_transformer_layer_cls_to_wrap": "Block"}
    reports = run(accelerate_launch(tmp_path, distributed_type="FSDP", fsdp_config=fsdp), tmp_path)
    check(reports, "accelerate launch", "fsdp")
    assert reports[0]["config"].fsdp == FsdpSettings(reshard_after_forward=False, wrap_classes=("Block",))
    assert reports[0]["config"].notes == ()


def test_accelerate_launch_hands_over_precision_and_inline_deepspeed_keys(tmp_path):
    inline = {"zero_stage": 1, "gradient_clipping": 0.5, "gradient_accumulation_steps": 3}
    command = accelerate_launch(
        tmp_path, distributed_type="DEEPSPEED", mixed_precision="bf16", deepspeed_config=inline
    )
    for report in (reports := run(command, tmp_path)):
        config = report["config"]
        assert (report["backend"], config.mixed_precision) == ("zero1", "bf16")
        assert (config.max_grad_norm, config.gradient_accumulation_steps) == (0.5, 3)
    assert len(reports) == 2


def test_accelerate_launch_finds_a_deepspeed_file_beside_its_yaml(tmp_path):
    command = accelerate_launch(
        tmp_path, distributed_type="DEEPSPEED", deepspeed_config={"deepspeed_config_file": "zero.json"}
    )
    (tmp_path / "settings" / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    check(run(command, tmp_path), "accelerate launch", "zero3")


def test_a_choice_that_conflicts_with_accelerate_launch_is_an_error(tmp_path):
    output = error_of([*accelerate_launch(tmp_path, distributed_type="FSDP"), "--spec=zero2"], tmp_path)
    assert "(from the strategy 'zero2') conflicts with distributed_type FSDP" in output


def two_nodes(folder, sizes, *arguments):
    port = free_port()
    with contextlib.ExitStack() as stack:
        nodes = []
        for node, size in enumerate(sizes):
            home = folder / f"node{node}"
            home.mkdir(parents=True)
            place = [f"--master-port={port}", "--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={size}"]
            command = [*TORCHRUN, *place, SCRIPT, *arguments]
            nodes.append((stack.enter_context(started(command, home, TMPDIR=str(home))), home))
        return [report for process, home in nodes for report in reports_of(process, home)]


def test_two_torchrun_nodes_that_share_no_folder_resume_from_s3(tmp_path):
    with s3_server() as server:
        root = f"--checkpoints={server.bucket()}/run"
        first = two_nodes(tmp_path / "first", [2, 1], "--spec=fsdp", root, "--epochs=1")
        second = two_nodes(tmp_path / "second", [1, 1], "--spec=zero2", root)
    assert [report["place"] for report in first] == [(0, 3, 0, 2), (1, 3, 1, 2), (2, 3, 0, 1)]
    assert [report["place"] for report in second] == [(0, 2, 0, 1), (1, 2, 0, 1)]
    assert [report["first_step"] for report in first + second] == [0, 0, 0, 3, 3]
    before, after = first[0]["run"], second[0]["run"]
    assert_matches(Run(after.weights, before.losses + after.losses, before.norms + after.norms), script.JOB)
