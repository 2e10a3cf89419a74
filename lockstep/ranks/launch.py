"""Running a function on several local ranks."""

import contextlib
import gc
import multiprocessing
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from lockstep.errors import ConfigError, LockstepError, RankMismatchError
from lockstep.ranks import live
from lockstep.ranks.network import LOOPBACK_INTERFACE

T = TypeVar("T")

# After one rank fails, how long the others get to report what they saw.
GRACE_SECONDS = 2.0


def launch(fn: Callable[..., T], nprocs: int, *args: Any, **kwargs: Any) -> list[T]:
    """Run a function on several ranks of this machine, and return their results in rank order. Not collective.

    Each rank computes on one CPU thread, as under `torchrun`. On a machine with GPUs, and off Linux, ranks are
    spawned rather than forked, so a script needs its `if __name__ == "__main__":` guard.

    Args:
        fn: What each rank runs. Its result must be picklable.
        nprocs: The world size.
        *args: The arguments of `fn`.
        **kwargs: Its keyword arguments.

    Raises:
        Exception: That of a rank that failed. The other ranks are stopped.
        ConfigError: `fn` is no function, or `nprocs` is not above 0.

    Examples:
        >>> import lockstep
        >>> lockstep.launch(lambda: lockstep.create_strategy("ddp", device="cpu").rank(), 2)
        [0, 1]
    """
    if not callable(fn) or type(nprocs) is not int or nprocs < 1:
        raise ConfigError(
            f"launch takes a function and a positive number of ranks, but got {fn!r} and {nprocs!r}. "
            "Call it as lockstep.launch(fn, nprocs, *args)."
        )
    # A child can use neither its parent's CUDA context nor its process group.
    forks = sys.platform == "linux" and torch.cuda.device_count() == 0 and not dist.is_initialized()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    job = (fn, args, kwargs) if forks else cloudpickle.dumps((fn, args, kwargs))
    processes, pipes = [], []
    with socket.socket() as reservation:
        # Bound but not listening, it keeps the port from other jobs and lets rank 0 take it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        if sys.platform != "linux":
            reservation.close()
        try:
            for rank in range(nprocs):
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_run_rank, args=(job, rank, nprocs, port, sender))
                process.start()
                sender.close()
                processes.append(process)
                pipes.append(receiver)
            results = _collect(processes, pipes)
            for process in processes:
                process.join(30)
            return results
        finally:
            for process, pipe in zip(processes, pipes, strict=True):
                process.kill()
                process.join()
                pipe.close()


def _collect(processes: list[Any], pipes: list[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    failures: list[BaseException] = []
    waiting = dict(enumerate(pipes))
    deadline = float("inf")
    while waiting and time.monotonic() < deadline:
        wait(list(waiting.values()), timeout=0.2)
        for rank, pipe in list(waiting.items()):
            # A dead rank's loader workers can hold its pipe open.
            if processes[rank].is_alive() and not pipe.poll():
                continue
            del waiting[rank]
            succeeded, value = _receive(rank, processes[rank], pipe)
            if succeeded:
                results[rank] = value
            else:
                failures.append(value)
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if failures:
        # A mismatch is most often the echo of another rank's failure.
        raise min(failures, key=lambda error: isinstance(error, RankMismatchError))
    return [results[rank] for rank in range(len(pipes))]


def _receive(rank: int, process: Any, pipe: Connection) -> tuple[bool, Any]:
    with contextlib.suppress(EOFError, OSError):
        if pipe.poll():
            return cloudpickle.loads(pipe.recv_bytes())
    process.join(GRACE_SECONDS)
    return False, LockstepError(f"Rank {rank} ended with exit code {process.exitcode} and no result.")


def _run_rank(job: Any, rank: int, size: int, port: int, pipe: Connection) -> None:
    # The parent's garbage may hold process groups, whose destructors wait for threads that a fork lacks.
    gc.freeze()
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE,
        NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE,
        OMP_NUM_THREADS="1",
    )
    # The parent's OpenMP threads did not survive the fork; asking for them would hang.
    torch.set_num_threads(1)
    try:
        fn, args, kwargs = cloudpickle.loads(job) if isinstance(job, bytes) else job
        report = cloudpickle.dumps((True, fn(*args, **kwargs)))
        # A forked process runs no exit hooks.
        for strategy in live.strategies[::-1]:
            strategy.shutdown()
    except BaseException as error:
        report = _pack_failure(error, rank)
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)


def _pack_failure(error: BaseException, rank: int) -> bytes:
    note = f"On rank {rank}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(note)
    try:
        report = cloudpickle.dumps((False, error))
        cloudpickle.loads(report)
    except Exception:
        report = cloudpickle.dumps((False, LockstepError(note)))
    return report


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
