"""How the ranks of a job find each other."""

import contextlib
import datetime
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator

import torch.distributed as dist

from lockstep.config.launcher import Launcher, detect_launcher
from lockstep.environment import changed_environment
from lockstep.errors import ConfigError, RankMismatchError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

# Kept for the life of the process: a rank that is ahead would else reach a server about to close.
_stores: dict[tuple[str, int], dist.Store] = {}
# Each strategy of a process gets keys of its own in a store that outlives it.
_generations = itertools.count()


def _forget_parent() -> None:
    global _generations
    _generations = itertools.count()


def job_store(place: Launcher, timeout: float) -> dist.Store:
    """A fresh namespace in the key-value store that all ranks share."""
    if dist.is_initialized():
        store = _adopted_store()
    elif place.size == 1:
        return dist.HashStore()
    elif place.address is None or place.port is None:
        raise ConfigError(
            f"{place.name} started {place.size} ranks but did not say where they meet. Set MASTER_ADDR to "
            "rank 0's host and MASTER_PORT to a free port there, for every rank."
        )
    else:
        hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if (place.address, place.port) not in _stores:
            _stores[place.address, place.port] = _connect(place.address, place.port, hosts, timeout)
        store = _stores[place.address, place.port]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"lockstep/{attempt}/{next(_generations)}", store)


def _adopted_store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def _connect(address: str, port: int, hosts: bool, timeout: float) -> dist.Store:
    try:
        return dist.TCPStore(
            address,
            port,
            is_master=hosts,
            timeout=datetime.timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=_loopback_listener(address, port) if hosts else None,
        )
    except dist.DistError as error:
        if hosts:
            raise ConfigError(
                f"Rank 0 can't listen on port {port} ({error}). Set MASTER_PORT to a free one."
            ) from error
        raise RankMismatchError(
            f"Rank 0 never arrived in create_strategy: nothing answered at {address}:{port} within "
            f"{timeout:g} s. Check that it was started, and MASTER_ADDR and MASTER_PORT."
        ) from error


def _loopback_listener(address: str, port: int) -> int | None:
    """A job on one machine should not listen on the network, as the store does by itself."""
    if address != "127.0.0.1":
        return None
    try:
        return socket.create_server((address, port)).detach()
    except OSError:
        # This process may serve the port already, and then the store shares that server.
        return None


def wait_for_ranks(store: dist.Store, size: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    arrived = store.add("arrived", 1)
    pause = 0.001
    while arrived < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"{arrived} of {size} ranks arrived")
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        arrived = store.add("arrived", 0)


def place_on_host(timeout: float) -> Launcher:
    """This rank's place in a process group that the caller made."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with contextlib.suppress(ConfigError):
        launcher = detect_launcher()
        if (launcher.rank, launcher.size) == (rank, size) and launcher.knows_local_place:
            return launcher
    store = dist.PrefixStore("lockstep/hosts", _adopted_store())
    store.set(str(rank), socket.gethostname())
    keys = [str(other) for other in range(size)]
    try:
        store.wait(keys, datetime.timedelta(seconds=timeout))
    except dist.DistError as error:
        absent = [key for key in keys if not store.check([key])]
        raise RankMismatchError(
            f"Rank {', '.join(absent)} never arrived in create_strategy. Every rank must call it."
        ) from error
    hosts = store.multi_get(keys)
    neighbours = [other for other in range(size) if hosts[other] == hosts[rank]]
    return Launcher(
        name="the caller", rank=rank, size=size, local_rank=neighbours.index(rank), local_size=len(neighbours)
    )


@contextlib.contextmanager
def loopback_if_alone(size: int) -> Iterator[None]:
    """Gloo would look up the host's name and listen there, even for one rank."""
    alone = size == 1 and "GLOO_SOCKET_IFNAME" not in os.environ
    with changed_environment({"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE} if alone else {}):
        yield


os.register_at_fork(after_in_child=_forget_parent)
