"""Running checks on ranks with CUDA devices, real or simulated.

A process with CUDA can't be forked, and a new one takes ten seconds to import what it needs. So these ranks
live on from test to test, until one fails.
"""

import gc
import multiprocessing
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection, wait

import cloudpickle
import pytest

from tests.support import gpus
from tests.support.ports import free_port
from tests.support.ranks import running

# After one rank fails, how long the others get to say what they saw.
GRACE_SECONDS = 3

_pools = {}


def on_gpus(backend, size, function, *args, **options):
    """Like `on_ranks`, on CUDA. One rank runs with no launcher's variables."""
    size = 1 if backend == "local" else size
    if backend != "local":
        options.setdefault("process_group_backend", gpus.usual_transport(size))

    def rank_main():
        with running(backend, device="auto", **options) as strategy:
            assert strategy.device.type == "cuda"
            return function(strategy, *args)

    return launch_on_gpus(rank_main, size)


def launch_on_gpus(function, size):
    """Like `lockstep.launch`. The function must leave its process as it found it."""
    pool = _pools.pop(size, None) or _Pool(size)
    try:
        results = pool.run(function)
    except BaseException:
        pool.close()
        raise
    _pools[size] = pool
    return results


def close_all():
    while _pools:
        _pools.popitem()[1].close()


def place_of(rank, size, port):
    """torchrun's variables."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    if size > gpus.count():
        # NCCL lets ranks share a GPU if it takes them for different machines. They then talk over loopback.
        place["NCCL_HOSTID"] = f"rank-{rank}"
    return {name: str(value) for name, value in place.items()} if size > 1 else {}


class _Pool:
    def __init__(self, size):
        port = free_port()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            variables = gpus.environment() | place_of(rank, size, port)
            self._processes.append(subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()]))
            self._pipes.append(ours)
            theirs.close()

    def run(self, function):
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps(function))
        results, failures, deadline = {}, [], None
        while (waiting := [pipe for pipe in self._pipes if pipe not in results]) and (
            ready := wait(waiting, deadline and deadline - time.monotonic())
        ):
            for pipe in ready:
                try:
                    succeeded, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    succeeded, results[pipe] = False, "The process ended with no result."
                if not succeeded:
                    failures.append(f"On rank {self._pipes.index(pipe)}: {results[pipe]}")
                    deadline = deadline or time.monotonic() + GRACE_SECONDS
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()


def _serve(pipe):
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            report = cloudpickle.dumps((True, cloudpickle.loads(request)()))
        except BaseException:
            report = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(report)
        # Only what is new since the last test is searched for garbage, which keeps this quick.
        gc.collect()
        gc.freeze()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
