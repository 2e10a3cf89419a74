"""The all-reduce bandwidth and the rate of matrix products, as the slowest rank has them."""

import dataclasses
import time
from collections.abc import Callable

import torch

from lockstep.ranks.communicator import Communicator

ALL_REDUCE_BYTES = 2**26
LARGEST_MATRIX = 8192
REPEATS = 5
# A matrix is large enough once its product takes this many seconds.
LONG_ENOUGH = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speeds:
    device: str
    # Bytes per second over each rank's link, the "bus bandwidth" of nccl-tests. None on one rank.
    all_reduce_bandwidth: float | None
    matrix_flops: float
    matrix_dtype: str


def measure(comm: Communicator) -> Speeds:
    """Collective."""
    device = comm.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    bandwidth = None
    if comm.size > 1:
        values = torch.zeros(ALL_REDUCE_BYTES // 4, device=device)
        seconds = max(comm.allgather_object(_best_time(lambda: comm.allreduce_(values), device)))
        bandwidth = 2 * (comm.size - 1) / comm.size * ALL_REDUCE_BYTES / seconds
    return Speeds(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        all_reduce_bandwidth=bandwidth,
        matrix_flops=min(comm.allgather_object(_matrix_flops(device, dtype))),
        matrix_dtype="bf16" if dtype == torch.bfloat16 else "fp32",
    )


def _matrix_flops(device: torch.device, dtype: torch.dtype, size: int = 256) -> float:
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = _best_time(lambda: matrix @ matrix, device)
    if seconds < LONG_ENOUGH and size < LARGEST_MATRIX:
        return _matrix_flops(device, dtype, 2 * size)
    return 2 * size**3 / seconds


def _best_time(action: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
