"""A job that loses a worker, a machine or its network meets again, and resumes."""

import contextlib
import os
import signal
import socket
import sys
import time

import pytest
import torch.distributed as dist

import lockstep
from tests.support import machines
from tests.support.checkpoints import counted_step
from tests.support.ports import free_port
from tests.support.processes import kill_with_children, started, wait_until

SCRIPT = ["-m", "tests.ranks.resuming_script"]


def test_ranks_meet_in_a_store_that_earlier_attempts_have_used_whatever_their_restart_counts():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    def attempt(late=None, absent=None):
        rank = int(os.environ["RANK"])
        os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
        # The ranks must then also compare their host names.
        del os.environ["LOCAL_WORLD_SIZE"]
        if rank == absent:
            return None
        time.sleep(0.5 * (rank == late))
        with lockstep.create_strategy("ddp", timeout=60 if absent is None else 1) as strategy:
            return strategy.allgather_object(strategy.local_size())

    for size, late in [(2, None), (2, 0), (3, 0), (2, 1)]:
        assert lockstep.launch(attempt, size, late) == [[size] * size] * size
        if late is None:
            for absent in (0, 1):
                with pytest.raises(lockstep.RankMismatchError, match=f"rank {absent}: never arrived"):
                    lockstep.launch(attempt, 2, None, absent)
    del store


@pytest.mark.full
@pytest.mark.parametrize("source", ["checkpoints", "snapshots"])
def test_two_torchrun_agents_resume_after_a_worker_dies_and_after_a_machine_does(source, tmp_path):
    """The agents share no memory."""

    def agent(is_host):
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        patience = f"--rdzv-conf=is_host={is_host},last_call_timeout=15,keep_alive_interval=1"
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=1:2",
            "--max-restarts=5",
            *meeting,
        ]
        memory = str(tmp_path / f"memory-{is_host}") if source == "snapshots" else None
        return started(
            [*torchrun, patience, *SCRIPT, tmp_path, "6"], tmp_path / "log", LOCKSTEP_SNAPSHOT_DIR=memory
        )

    port = free_port()
    for step in (2, 4):
        (tmp_path / f"pause-at-{step}").touch()
    with agent(is_host=1) as first, agent(is_host=0) as second:
        wait_until((tmp_path / "2-of-2-by-1").exists)
        os.kill(int((tmp_path / "2-of-2-by-1").read_text()), signal.SIGKILL)
        wait_until((tmp_path / "4-of-2-by-1").exists)
        kill_with_children(second)
        (tmp_path / "pause-at-4").unlink()
        assert first.wait(200) == 0, (tmp_path / "log").read_text()
    assert sorted(note.name[8:] for note in tmp_path.glob("resumed-*")) == ["0-of-2", "2-of-2", "4-of-1"]
    assert not list(tmp_path.glob("memory-1/*"))
    assert (tmp_path / "6-of-1-by-0").exists()
    assert counted_step(tmp_path / "run" / "step-00000006") == 6


@pytest.mark.full
def test_two_machines_end_when_their_link_is_cut_and_resume_once_it_is_back(tmp_path):
    @contextlib.contextmanager
    def ranks():
        place = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "cable"}
        place |= {"MASTER_ADDR": machines.ADDRESSES[0], "MASTER_PORT": str(free_port())}
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(
                    started(
                        ["ip", "netns", "exec", name, sys.executable, *SCRIPT, tmp_path, "4", "15"],
                        tmp_path / f"log{rank}",
                        RANK=str(rank),
                        **place,
                    )
                )
                for rank, name in enumerate(names)
            ]

    (tmp_path / "pause-at-2").touch()
    with machines.two() as names:
        with ranks() as processes:
            wait_until((tmp_path / "2-of-2-by-1").exists)
            machines.ip("-n", names[1], "link", "set", "cable", "down")
            (tmp_path / "pause-at-2").unlink()
            assert all(process.wait(6 * 15) for process in processes)
        assert "rank 1: died or frozen" in (tmp_path / "log0").read_text()
        assert "(rank 0, or the launcher" in (tmp_path / "log1").read_text()
        machines.ip("-n", names[1], "link", "set", "cable", "up")
        with ranks() as processes:
            assert [process.wait(200) for process in processes] == [0, 0]
    assert counted_step(tmp_path / "run" / "step-00000004") == 4
