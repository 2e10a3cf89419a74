"""The limit on open files. Each gloo group takes a socket for every peer, and the usual limit is 1,024."""

import contextlib
import os

import psutil

from lockstep.config.launcher import Launcher
from lockstep.errors import ConfigError

# For each group's listener and event loop, and for the job's own files.
SPARE = 32
# No layout takes more descriptors than this for each rank of the job.
MOST_PER_RANK = 16


def make_room(sockets: int, world_size: int, process: psutil.Process | None = None) -> None:
    """Raise the soft limit of `process`, or of this one, where `sockets` more would crowd it. Not collective.

    Raises:
        ConfigError: The hard limit is too low for them.
    """
    if not hasattr(psutil, "RLIMIT_NOFILE"):
        return
    process = process or psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    needed = process.num_fds() + sockets + SPARE
    if 0 <= hard < needed:
        whose = "this process" if process.pid == os.getpid() else "the launcher that holds the job's store"
        enough = max(needed, MOST_PER_RANK * world_size) + 1024
        raise ConfigError(
            f"A job of {world_size} ranks needs at least {needed} open files in {whose}, whose hard limit "
            f"(RLIMIT_NOFILE, `ulimit -Hn`) is {hard}. Raise it on every machine, to {enough} for any layout: "
            f"`ulimit -n {enough}` before the launcher, `--ulimit nofile={enough}` for Docker, or `LimitNOFILE` "
            "for a systemd service such as slurmd."
        )
    # Loader workers and NCCL need descriptors too, so the sockets get at most half.
    if 0 <= soft < 2 * needed:
        process.rlimit(psutil.RLIMIT_NOFILE, (hard, hard))


def make_room_for_store(place: Launcher) -> None:
    """Its server has a socket for each rank. All ranks ask for what rank 0 needs, so that all refuse alike."""
    make_room(place.size, place.size)
    if place.local_rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun serves the store, to the ranks and to each machine's agent.
        with contextlib.suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if _listens(parent, place.port):
                    clients = place.size + place.size // place.local_size
                    make_room(max(clients - len(parent.net_connections()), 0), place.size, parent)
                    return


def _listens(process: psutil.Process, port: int | None) -> bool:
    return any(
        each.status == psutil.CONN_LISTEN and each.laddr[1] == port for each in process.net_connections()
    )
