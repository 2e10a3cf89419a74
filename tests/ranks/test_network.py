"""The gloo group that every job needs, on machines whose own names resolve to loopback."""

import contextlib
import os
import subprocess
import sys

import pytest

import lockstep
from tests.support import gpus

ADDRESSES = ["10.213.0.1", "10.213.0.2"]
SCRIPT = """
import socket, sys, torch, lockstep
socket.sethostname("localhost")
with lockstep.create_strategy(timeout=60) as strategy:
    print(strategy._communicator.transport, strategy.allgather_object(strategy.rank()))
"""


def test_a_gloo_failure_is_shown_with_the_variable_that_mends_it():
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with pytest.raises(
            lockstep.ConfigError, match=r"(?s)address for: absent0.*set GLOO_SOCKET_IFNAME.* lo"
        ):
            lockstep.create_strategy("ddp", timeout=20)

    lockstep.launch(run, 2)


@pytest.fixture
def two_machines():
    """Network namespaces with one cable between them, and no way out."""
    names = [f"lockstep-{os.getpid()}-{index}" for index in range(2)]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True)

    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("It needs iproute2, and the right to make network namespaces.")
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=pytest.mark.full)])
def test_machines_whose_names_resolve_to_loopback_find_each_other(transport, two_machines):
    if transport == "nccl" and not gpus.count():
        pytest.skip("There is no CUDA device.")
    variables = gpus.environment() if transport == "nccl" else dict(os.environ)
    del variables["GLOO_SOCKET_IFNAME"]
    variables |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "29500"}
    # To the first machine, its own name is a loopback address.
    masters = ["127.0.1.1", ADDRESSES[0]]
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank, (name, master) in enumerate(zip(two_machines, masters, strict=True)):
            command = ["ip", "netns", "exec", name, "unshare", "--uts", sys.executable, "-c", SCRIPT]
            place = {"RANK": str(rank), "MASTER_ADDR": master}
            ranks.append(subprocess.Popen(command, env=variables | place, stdout=subprocess.PIPE, text=True))
            cleanup.callback(ranks[-1].kill)
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == [f"{transport} [0, 1]\n"] * 2
