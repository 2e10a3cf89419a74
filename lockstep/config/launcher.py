"""What the launcher that started this process says about its place in the job."""

import dataclasses
import os
import re
import zlib

import psutil

from lockstep.errors import ConfigError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500

# For Open MPI, MVAPICH, and MPICH or Intel MPI: rank, size, local rank and local size.
MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# These launchers' tasks know their rank. PALS is the mpiexec of HPE Cray systems.
UNSIZED_VARIABLES = {
    "PALS": ("PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "a PMIx launcher": ("PMIX_RANK", "", ""),
}
OWN_RANK_VARIABLES = ("SLURM_PROCID", "FLUX_TASK_RANK", "PALS_RANKID")
SHELLS = frozenset({"ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"})
MPI_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PALS_APID", "FLUX_JOB_ID")
# Slurm numbers its own steps (the batch script, the shell of salloc) from here up.
SLURM_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launcher:
    name: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # False where the launcher left one of the two above out. They then assume one machine.
    knows_local_place: bool = True
    knows_local_rank: bool = True
    address: str | None = None
    port: int | None = None


def detect_launcher() -> Launcher:
    """The innermost launcher counts: `srun torchrun ...` is torchrun, and mpirun in a Slurm job is mpirun."""
    launcher = _torch_variables() or _mpirun() or _srun()
    if launcher is None and _number("SLURM_PROCID") is None:
        launcher = _unsized_task("a PMIx launcher")
    declared = _number("WORLD_SIZE")
    if declared is not None and declared != (launcher.size if launcher else 1):
        started = f"{launcher.name} started {launcher.size}" if launcher else "RANK is not set"
        raise ConfigError(
            f"WORLD_SIZE is {declared}, but {started}. Unset WORLD_SIZE, or start the script with a launcher "
            "such as torchrun, which sets both RANK and WORLD_SIZE."
        )
    if launcher is None and _number("RANK"):
        raise ConfigError(f"RANK is {_number('RANK')}, but WORLD_SIZE is not set. Set both, or neither.")
    return launcher or Launcher(name="accelerate launch" if _text("ACCELERATE_MIXED_PRECISION") else "python")


def _torch_variables() -> Launcher | None:
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank is None or size is None:
        return None
    local_rank, local_size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
    if local_rank is None or local_size is None:
        # Job scripts often export RANK=$SLURM_PROCID and little else.
        outer = _mpirun() or _srun()
        if outer and (outer.rank, outer.size) == (rank, size):
            return outer
    if _text("ACCELERATE_MIXED_PRECISION"):
        name = "accelerate launch"
    elif _text("TORCHELASTIC_RUN_ID"):
        name = "torchrun"
    else:
        name = "deepspeed" if _text("CROSS_RANK") else "the environment"
    return _place(name, "RANK and WORLD_SIZE", rank, size, local_rank, local_size)


def _mpirun() -> Launcher | None:
    for variables in MPI_VARIABLES:
        rank, size, local_rank, local_size = map(_number, variables)
        # Other launchers set PMI_RANK too, and tell more in their own variables.
        if rank is None or (local_rank is None and rank in map(_number, OWN_RANK_VARIABLES)):
            continue
        if size is None:
            raise ConfigError(f"{variables[0]} is set, but {variables[1]} is not. Set both, or neither.")
        return _place(
            "mpirun", " and ".join(variables[:2]), rank, size, local_rank, local_size, port=_mpi_port()
        )
    return _flux() or _unsized_task("PALS")


def _mpi_port() -> int:
    job = _text(*MPI_JOB_VARIABLES)
    return _port_of_job(job) if job else DEFAULT_PORT


def _flux() -> Launcher | None:
    rank, size = _number("FLUX_TASK_RANK"), _number("FLUX_JOB_SIZE")
    if rank is None:
        return None
    if size is None:
        raise ConfigError(
            "FLUX_TASK_RANK is set, but FLUX_JOB_SIZE is not. Pass Flux's variables on unchanged."
        )
    local = _number("FLUX_TASK_LOCAL_ID"), size if _number("FLUX_JOB_NNODES") == 1 else None
    return _place("Flux", "FLUX_TASK_RANK and FLUX_JOB_SIZE", rank, size, *local, port=_mpi_port())


def _unsized_task(name: str) -> Launcher | None:
    """The launcher may not tell how many ranks it started, and each would then train alone."""
    rank, local_rank, local_size = map(_number, UNSIZED_VARIABLES[name])
    if rank is None:
        return None
    variable = UNSIZED_VARIABLES[name][0]
    if (size := _number("PMI_SIZE", "WORLD_SIZE")) is None:
        raise ConfigError(
            f"This is rank {rank} under {name} ({variable}), which doesn't say how many ranks there are. Export "
            "WORLD_SIZE, also for one rank, and on several machines MASTER_ADDR too."
        )
    return _place(name, f"{variable} and WORLD_SIZE", rank, size, local_rank, local_size, port=_mpi_port())


def _srun() -> Launcher | None:
    rank = _number("SLURM_PROCID")
    if rank is None or not _is_srun_task(rank):
        return None
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    if size is None:
        raise ConfigError("SLURM_PROCID is set, but SLURM_NTASKS is not. Pass srun's variables on unchanged.")
    nodes = _text("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    one_node = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") == 1
    return _place(
        "srun",
        "SLURM_PROCID and SLURM_NTASKS",
        rank,
        size,
        _number("SLURM_LOCALID"),
        size if one_node else _slurm_tasks_on_this_node(),
        address=first_host(nodes) if nodes else None,
        port=_port_of_job(f"{_text('SLURM_JOB_ID', 'SLURM_JOBID')}.{_text('SLURM_STEP_ID', 'SLURM_STEPID')}"),
    )


def _is_srun_task(rank: int) -> bool:
    """A batch script also has SLURM_PROCID and the whole job's SLURM_NTASKS, but it runs alone."""
    if rank == 0 and _text("SLURM_PTY_PORT") and _is_under_an_interactive_shell():
        return False
    step = _text("SLURM_STEP_ID", "SLURM_STEPID")
    if step:
        return step.isdigit() and int(step) < SLURM_FIRST_SPECIAL_STEP
    if rank > 0 or _text("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"):
        return True
    # A container may be handed only a few of the variables, and a place to meet.
    return bool(_text("MASTER_ADDR")) and _text("ENVIRONMENT") != "BATCH"


def _is_under_an_interactive_shell() -> bool:
    """As in `srun --pty bash`, whose other tasks never see what is typed, unlike in `srun --pty python train.py`."""
    try:
        command, *arguments = psutil.Process(_number("SLURM_TASK_PID") or -1).cmdline()
    except (psutil.Error, ValueError):
        # A terminal is far more often asked for with a shell than with a job of several ranks.
        return True
    is_shell = os.path.basename(command).lstrip("-") in SHELLS
    return is_shell and all(argument.startswith("-") for argument in arguments)


def _slurm_tasks_on_this_node() -> int | None:
    text = _text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    if text is None:
        return _number("SLURM_NTASKS_PER_NODE")
    # "2(x3),1" is two tasks on each of three nodes, and one on a fourth.
    runs = [re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", part) for part in text.split(",")]
    counts = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    node = _number("SLURM_NODEID")
    if not all(runs) or (node or 0) >= len(counts):
        raise ConfigError(
            f"Slurm's tasks per node, {text!r}, give no count for node {node}. Pass srun's variables on "
            "unchanged."
        )
    return counts[node or 0] if node is not None or len(set(counts)) == 1 else None


def first_host(nodes: str) -> str:
    """The first name in a Slurm node list.

    >>> first_host("gpu[007-009,012],login1")
    'gpu007'
    """
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ConfigError(f"Slurm's node list {nodes!r} can't be read. Set MASTER_ADDR to the first node.")
    return host


def _port_of_job(job: str) -> int:
    """One port for all ranks of a job, most likely not another job's, and below the ephemeral range."""
    return 15000 + zlib.crc32(job.encode()) % 14000


def _place(
    name: str,
    variables: str,
    rank: int,
    size: int,
    local_rank: int | None,
    local_size: int | None,
    *,
    address: str | None = None,
    port: int | None = None,
) -> Launcher:
    if rank >= size:
        raise ConfigError(f"{variables} are {rank} and {size}, but ranks count from 0 to the size less one.")
    given = _text("MASTER_ADDR")
    if local_size is None and size == 1:
        local_size = 1
    if local_rank is None and local_size in (1, size):
        local_rank = rank % local_size
    knows_local_rank = local_rank is not None
    knows = knows_local_rank and local_size is not None
    local_size = size if local_size is None else local_size
    local_rank = rank % max(local_size, 1) if local_rank is None else local_rank
    if not local_rank < local_size <= size:
        raise ConfigError(
            f"The launcher's variables make this local rank {local_rank} of {local_size}, in a job of {size} "
            "ranks, which can't be. Check LOCAL_RANK and LOCAL_WORLD_SIZE, or your launcher's equivalents."
        )
    if (given_port := _number("MASTER_PORT")) is not None and not 0 < given_port < 65536 and size > 1:
        raise ConfigError(f"MASTER_PORT is {given_port}, but a port is from 1 to 65535.")
    return Launcher(
        name=name,
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        knows_local_place=knows,
        knows_local_rank=knows_local_rank,
        address=given or (LOOPBACK if knows and local_size == size else address),
        port=given_port or port,
    )


def _text(*variables: str) -> str | None:
    """The first of the variables that is set and not empty."""
    return next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), None)


def _number(*variables: str) -> int | None:
    for variable in variables:
        text = _text(variable)
        # Scripts from the days of torch.distributed.launch use -1 for "not distributed".
        if text is None or text == "-1":
            continue
        if not text.isdecimal():
            raise ConfigError(
                f"The environment variable {variable} must be a whole number, but it is {text!r}."
            )
        return int(text)
    return None
