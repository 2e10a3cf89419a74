"""How the ranks of a job find each other."""

import contextlib
import dataclasses
import datetime
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Iterator

import torch.distributed as dist

from lockstep.config.launcher import LOOPBACK, Launcher, detect_launcher
from lockstep.errors import ConfigError, RankMismatchError
from lockstep.ranks.communicator import name_ranks
from lockstep.ranks.open_files import make_room_for_store
from lockstep.ranks.watchdog import STORE_IS_LOST

LONGEST_PAUSE = 0.05
# Kept for the life of the process: a rank that is ahead would else reach a server about to close.
_stores: dict[tuple[str, int], dist.Store] = {}
# The name of the latest meeting. A launcher's store outlives the ranks, and keeps the keys of earlier ones.
LATEST = "latest"


def job_store(place: Launcher, timeout: float) -> dist.Store:
    """Meet the other ranks in a namespace of their key-value store that no earlier strategy or restart has used."""
    if place.size == 1 and not dist.is_initialized():
        return dist.HashStore()
    shared = dist.PrefixStore("lockstep", _shared_store(place, timeout))
    try:
        return (_join_meeting if place.rank else _hold_meeting)(shared, place, timeout)
    except dist.DistError as error:
        raise RankMismatchError(
            f"The ranks did not all reach create_strategy ({STORE_IS_LOST}). The store failed with: {error}"
        ) from error


def _hold_meeting(shared: dist.Store, place: Launcher, timeout: float) -> dist.Store:
    name = secrets.token_hex(8)
    meeting = dist.PrefixStore(name, shared)
    meeting.set("ranks", "0")
    shared.set(LATEST, name)
    for _ in _polling(timeout):
        if meeting.add("others", 0) >= place.size - 1:
            meeting.set("outcome", "")
            return meeting
    error = _never_arrived(meeting, place)
    meeting.set("outcome", str(error))
    # The store may end with this process: leave the others time to read it.
    time.sleep(4 * LONGEST_PAUSE)
    raise error


def _join_meeting(shared: dist.Store, place: Launcher, timeout: float) -> dist.Store:
    """Only a live rank 0 ends a meeting, and only once all are there. So one that has ended is an old one."""
    name, meeting = None, None
    for _ in _polling(timeout):
        # The outcome is read second, since rank 0 may have gone on to its next strategy.
        latest = shared.get(LATEST).decode() if shared.check([LATEST]) else None
        if meeting is not None and meeting.check(["outcome"]):
            if failure := meeting.get("outcome").decode():
                raise RankMismatchError(failure)
            return meeting
        if latest is not None and latest != name:
            name, meeting = latest, dist.PrefixStore(latest, shared)
            if meeting.check(["outcome"]):
                meeting = None
            else:
                meeting.append("ranks", f" {place.rank}")  # type: ignore[attr-defined]
                meeting.add("others", 1)
    raise _never_arrived(meeting, place)


def _never_arrived(meeting: dist.Store | None, place: Launcher) -> RankMismatchError:
    present = range(1, place.size) if meeting is None else set(map(int, meeting.get("ranks").split()))
    absent = [rank for rank in range(place.size) if rank not in present] or [0]
    return RankMismatchError(
        f"The ranks did not all reach create_strategy ({name_ranks(absent)}: never arrived). Every rank must call "
        "it. Look at the log of a rank that is missing, or raise `timeout` if it is only slow."
    )


def _polling(timeout: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.5 * pause, LONGEST_PAUSE)
        yield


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
    # On several machines, the first may still know itself by such a name.
    is_private = place.local_size == place.size and _is_loopback_name(place.address)
    address = LOOPBACK if is_private else place.address
    if (address, place.port) not in _stores:
        make_room_for_store(place)
        _stores[address, place.port] = _connect(address, place.port, hosts, timeout)
    _stores[address, place.port].set_timeout(datetime.timedelta(seconds=timeout))
    return _stores[address, place.port]


def _is_loopback_name(address: str) -> bool:
    """Not a host's own name, which may resolve to loopback there and to a real address elsewhere."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    return address.lower().removesuffix(".").removesuffix(".localdomain") in ("localhost", "ip6-localhost")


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
    if address != LOOPBACK:
        return None
    try:
        return socket.create_server((address, port)).detach()
    except OSError:
        # This process may serve the port already, and then the store shares that server.
        return None


def wait_for_ranks(store: dist.Store, size: int, timeout: float) -> None:
    store.add("arrived", 1)
    if not any(store.add("arrived", 0) >= size for _ in _polling(timeout)):
        raise dist.DistStoreError(f"Fewer than {size} ranks arrived")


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
    store, host = job_store(place, timeout), f"host/{socket.gethostname()}"
    try:
        store.append(host, f" {place.rank}")  # type: ignore[attr-defined]
        wait_for_ranks(store, place.size, timeout)
        neighbours = sorted(map(int, store.get(host).split()))
    except dist.DistError as error:
        raise RankMismatchError(f"A rank was lost in create_strategy: {error}") from error
    local_rank = place.local_rank if place.knows_local_rank else neighbours.index(place.rank)
    # Containers on one machine each have a host name of their own.
    local_size = max(len(neighbours), local_rank + 1)
    return dataclasses.replace(
        place, local_rank=local_rank, local_size=local_size, knows_local_place=True, knows_local_rank=True
    )
