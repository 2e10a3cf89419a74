"""A fresh process for each measurement, so that no contender inherits another's memory or settings."""

import contextlib
import importlib
import itertools
import logging
import multiprocessing
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch.distributed as dist

import lockstep

Runner = Callable[..., Any]

CPU_RANKS = 2
LIBRARIES = (
    "accelerate",
    "deepspeed",
    "lightning.fabric",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
    "lockstep.strategies.registry",
    "benchmarks.common.peers",
)
# Processes that import at once. Each holds about 1 GB of host memory until its turn.
BATCH = 16

_port_offsets = itertools.count(1)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def silence_libraries() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def import_libraries(device: str = "cpu") -> None:
    """Call it before forking ranks, which would each import them anew."""
    if device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    for name in LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def busiest_rank(function: Callable[..., dict[str, float]], ranks: int, *args: Any) -> dict[str, float]:
    """Run `function` on new ranks, and return the highest of their values for each figure."""
    results = lockstep.launch(function, ranks, *args)
    return {name: max(result[name] for result in results) for name in results[0]}


def fresh_processes(count: int, device: str) -> Iterator[Runner]:
    """`count` functions. Each runs `function(*args)` on new ranks, and returns this or the first one's result.

    Imports are done beforehand, so that start-up time is the set-up alone.
    """
    if device == "cpu" and "RANK" not in os.environ:
        import_libraries()
        yield from [lambda function, *args: lockstep.launch(function, CPU_RANKS, *args)[0]] * count
        return
    # A process that uses CUDA can't be forked, and its imports take longer than a measurement.
    size = max(1, min(BATCH, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
    for first in range(0, count, size):
        yield from _spawned_together(min(size, count - first), device)


def _spawned_together(count: int, device: str) -> Iterator[Runner]:
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        for imported in [pool.submit(import_libraries, device) for pool in pools]:
            imported.result()
        for pool in pools:
            yield lambda *call, pool=pool: pool.submit(_run_as_rank, _place(), *call).result()
            # Its memory on the GPU goes only with the process.
            pool.shutdown()


def _place() -> dict[str, str]:
    """Under torchrun each rank starts a child, and the children meet on a port of their own."""
    if "RANK" in os.environ:
        return {"MASTER_PORT": str(int(os.environ["MASTER_PORT"]) + next(_port_offsets))}
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return place | loopback | {"MASTER_PORT": str(free_port())}


def _run_as_rank(place: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ.update(place)
    result = function(*args)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result
