"""How the ranks of a job find each other."""

import contextlib
import dataclasses
import datetime
import itertools
import os
import socket
import time

import torch.distributed as dist

from lockstep.config.launcher import Launcher, detect_launcher
from lockstep.errors import ConfigError, RankMismatchError

# Kept for the life of the process: a rank that is ahead would else reach a server about to close.
_stores: dict[tuple[str, int], dist.Store] = {}
# Each strategy of a process gets keys of its own in a store that outlives it.
_generations = itertools.count()


def _forget_parent() -> None:
    global _generations
    _generations = itertools.count()


def job_store(place: Launcher, timeout: float) -> dist.Store:
    """A fresh namespace in the key-value store that all ranks share."""
    if place.size == 1 and not dist.is_initialized():
        return dist.HashStore()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"lockstep/{attempt}/{next(_generations)}", _shared_store(place, timeout))


def _shared_store(place: Launcher, timeout: float) -> dist.Store:
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return dist.group.WORLD.get_group_store()
    if place.address is None or place.port is None:
        raise ConfigError(
            f"This is one of {place.size} ranks, but {place.name} did not say where they meet. Set "
            "MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, for every rank."
        )
    hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if (place.address, place.port) not in _stores:
        _stores[place.address, place.port] = _connect(place.address, place.port, hosts, timeout)
    return _stores[place.address, place.port]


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


def find_place(timeout: float) -> Launcher:
    """This rank's place in the job. What the launcher leaves out is found from the ranks' host names."""
    if dist.is_initialized():
        return place_on_host(timeout)
    launcher = detect_launcher()
    return launcher if launcher.knows_local_place else _among_neighbours(launcher, timeout)


def place_on_host(timeout: float) -> Launcher:
    """This rank's place in a process group that the caller made."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with contextlib.suppress(ConfigError):
        launcher = detect_launcher()
        if (launcher.rank, launcher.size) == (rank, size):
            return launcher if launcher.knows_local_place else _among_neighbours(launcher, timeout)
    return _among_neighbours(
        Launcher(name="the caller", rank=rank, size=size, knows_local_rank=False), timeout
    )


def _among_neighbours(place: Launcher, timeout: float) -> Launcher:
    store = dist.PrefixStore("lockstep/hosts", _shared_store(place, timeout))
    store.set(str(place.rank), socket.gethostname())
    keys = [str(other) for other in range(place.size)]
    try:
        store.wait(keys, datetime.timedelta(seconds=timeout))
    except dist.DistError as error:
        absent = [key for key in keys if not store.check([key])]
        raise RankMismatchError(
            f"Rank {', '.join(absent)} never arrived in create_strategy. Every rank must call it."
        ) from error
    hosts = store.multi_get(keys)
    neighbours = [other for other in range(place.size) if hosts[other] == hosts[place.rank]]
    local_rank = place.local_rank if place.knows_local_rank else neighbours.index(place.rank)
    # Containers on one machine each have a host name of their own.
    local_size = max(len(neighbours), local_rank + 1)
    return dataclasses.replace(
        place, local_rank=local_rank, local_size=local_size, knows_local_place=True, knows_local_rank=True
    )


os.register_at_fork(after_in_child=_forget_parent)
