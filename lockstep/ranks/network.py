"""Choosing the network interface for gloo.

Gloo listens where the host's name resolves. Debian and Ubuntu point that name at a loopback address, which
other machines can't reach. NCCL has no such trouble, but every job has a gloo group for its roll calls.
"""

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator

import psutil
import torch.distributed as dist

from lockstep.config.launcher import LOOPBACK, Launcher
from lockstep.errors import ConfigError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
# In the job's store: the address of some rank that is not on the store's machine.
REMOTE_ADDRESS = "remote address"


def announce_address(store: dist.Store, place: Launcher) -> None:
    """Call this before the ranks meet. The store's own machine may know the store by a loopback address."""
    if place.local_size < place.size and (address := _address_towards(_host_of(store))):
        store.compare_set(REMOTE_ADDRESS, "", address)


def choose_interface(store: dist.Store, place: Launcher) -> str | None:
    """Call this after the ranks have met. None leaves the choice to gloo."""
    if INTERFACE_VARIABLE in os.environ:
        return None
    if place.size == 1 or (place.local_size == place.size and _host_of(store) == LOOPBACK):
        # Gloo would listen on the network even so.
        return LOOPBACK_INTERFACE
    if place.local_size == place.size or _address_towards(socket.gethostname()):
        return None
    address = _address_towards(_host_of(store))
    if address is None and store.check([REMOTE_ADDRESS]):
        address = _address_towards(store.get(REMOTE_ADDRESS).decode())
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(one.address == address for one in found)), None)


@contextlib.contextmanager
def explaining_gloo_failure() -> Iterator[None]:
    """For a job's first gloo group. All ranks have just met, so a failure is the network's."""
    try:
        yield
    except RuntimeError as error:
        chosen = os.environ.get(INTERFACE_VARIABLE)
        cause = (
            f"{INTERFACE_VARIABLE} is {chosen!r} here"
            if chosen
            else "Gloo listens where each host's name resolves, which may be a loopback address"
        )
        raise ConfigError(
            f"The ranks could not connect over gloo, which a job also needs beside NCCL: {error}\n{cause}. "
            f"On each machine, set {INTERFACE_VARIABLE} to an interface that the others can reach. "
            f"{socket.gethostname()} has: {', '.join(psutil.net_if_addrs())}."
        ) from error


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _address_towards(host: str | None) -> str | None:
    """This machine's address on its route to `host`. None for loopback, and where there is no route."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        # Connecting a UDP socket only looks the route up, and sends nothing.
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None
