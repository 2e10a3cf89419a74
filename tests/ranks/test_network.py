"""The gloo group that every job needs, on machines whose own names resolve to loopback."""

import contextlib
import ipaddress
import os
import subprocess
import sys

import psutil
import pytest

import lockstep
from tests.support import gpus, machines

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
    with machines.two() as names:
        yield names


@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=pytest.mark.full)])
def test_machines_whose_names_resolve_to_loopback_find_each_other(transport, two_machines):
    if transport == "nccl" and not gpus.count():
        pytest.skip("There is no CUDA device.")
    variables = gpus.environment() if transport == "nccl" else dict(os.environ)
    del variables["GLOO_SOCKET_IFNAME"]
    variables |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "29500"}
    # To the first machine, its own name is a loopback address.
    masters = ["127.0.1.1", machines.ADDRESSES[0]]
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank, (name, master) in enumerate(zip(two_machines, masters, strict=True)):
            command = ["ip", "netns", "exec", name, "unshare", "--uts", sys.executable, "-c", SCRIPT]
            place = {"RANK": str(rank), "MASTER_ADDR": master}
            ranks.append(subprocess.Popen(command, env=variables | place, stdout=subprocess.PIPE, text=True))
            cleanup.callback(ranks[-1].kill)
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == [f"{transport} [0, 1]\n"] * 2


@pytest.mark.parametrize("address", ["localhost", "127.0.0.1", "::1"])
def test_a_job_on_one_machine_listens_on_loopback_only(address):
    def run():
        os.environ["MASTER_ADDR"] = address
        del os.environ["GLOO_SOCKET_IFNAME"]
        with lockstep.create_strategy("ddp", timeout=60):
            return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]

    first, second = lockstep.launch(run, 2)
    assert len(first) > len(second) > 0
    assert all(ipaddress.ip_address(each).is_loopback for each in first + second)
