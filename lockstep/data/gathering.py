"""Collecting evaluation results from all ranks, without the filler."""

from typing import Any

import numpy as np
import torch

from lockstep.data.batches import to_device
from lockstep.data.context import DataContext
from lockstep.errors import ConfigError
from lockstep.pytree import children, map_tensors, rebuild, tensors_in
from lockstep.ranks.communicator import Communicator
from lockstep.transfers import as_bytes

# Below this, a further collective costs more than pickling the tensors.
LARGE_BYTES = 2**16
# Bytes. Each tensor in a shared buffer starts at a multiple of it.
WIDEST_TYPE = 16


def on_host(value: Any) -> Any:
    # Pickling a view would send all of its base.
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def exchange_results(comm: Communicator, call: str, value: Any) -> list[Any]:
    """Every rank's `value`. Its tensors arrive on the host, or over NCCL on this GPU if they are large."""

    def is_on_gpu(tensor: torch.Tensor) -> bool:
        return tensor.device == comm.bulk_device and tensor.is_cuda and tensor.layout == torch.strided

    is_large = sum(tensor.nbytes for tensor in tensors_in(value) if is_on_gpu(tensor)) >= LARGE_BYTES
    sent: list[torch.Tensor] = []

    def outline(tensor: torch.Tensor) -> torch.Tensor:
        if not (is_large and is_on_gpu(tensor)):
            return on_host(tensor)
        sent.extend([as_bytes(tensor), tensor.new_zeros(-tensor.nbytes % WIDEST_TYPE, dtype=torch.uint8)])
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    outlines = comm.exchange(call, map_tensors(outline, value))
    if not any(tensor.is_meta for tensor in tensors_in(outlines)):
        return outlines
    mine = torch.cat([torch.empty(0, dtype=torch.uint8, device=comm.device), *sent])
    return [_fill(theirs, raw) for theirs, raw in zip(outlines, comm.allgather(mine), strict=True)]


def _fill(outline: Any, raw: torch.Tensor) -> Any:
    """Put views of `raw` in the place of the meta tensors."""

    def take(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal raw
        if not tensor.is_meta:
            return tensor
        own, raw = raw[: tensor.nbytes], raw[tensor.nbytes + -tensor.nbytes % WIDEST_TYPE :]
        return own.view(tensor.dtype).view(tensor.shape)

    return map_tensors(take, outline)


def gather_rows(value: Any, context: DataContext) -> Any:
    everyone = exchange_results(context.comm, "gather_for_metrics", [] if context.is_filler() else [value])
    parts = [part for theirs in context.for_each_data_rank(everyone) for part in theirs]
    device = next((tensor.device for tensor in tensors_in(value)), context.comm.device)
    return _join(to_device(parts, device))


def _join(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            raise ConfigError(
                f"gather_for_metrics can't join rows of shapes {[tuple(part.shape) for part in parts]}. Pad "
                "them to one length, or pass `rows.tolist()` to get a list of ragged rows."
            )
        if isinstance(first, np.ndarray):
            return np.concatenate([np.atleast_1d(part) for part in parts])
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if first is None:
        return None
    members = children(first)
    if members is None:
        return parts
    # A list holds rows, unless it is a record of columns, as the default collate function makes one.
    if isinstance(first, list | tuple) and not _is_record(parts):
        return [row for part in parts for row in part]
    columns = [children(part) or {} for part in parts]
    return rebuild(first, {key: _join([column[key] for column in columns]) for key in members})


def _is_record(parts: list[Any]) -> bool:
    if len({len(part) for part in parts}) > 1:
        return False
    if isinstance(parts[0], tuple):
        return not any(isinstance(member, str | bytes) for member in parts[0])
    # Columns are equally long. Ragged arrays, such as generated sequences, are rows.
    lengths = [
        {len(m) for m in part if isinstance(m, torch.Tensor | np.ndarray) and m.ndim} for part in parts
    ]
    return all(len(found) == 1 for found in lengths)


def weighted_mean(value: Any, weight: Any, context: DataContext) -> torch.Tensor:
    tensor = torch.as_tensor(value, dtype=torch.float64).detach()
    mass = 0.0 if context.is_filler() else float(weight)
    everyone = context.for_each_data_rank(context.comm.exchange("mean", (on_host(tensor), mass)))
    if any(not theirs >= 0 for _, theirs in everyone):
        raise ConfigError(f"mean takes weights from 0 up, but the ranks gave {[w for _, w in everyone]}.")
    # A value without weight may be NaN, as the mean over no tokens is.
    total = sum(
        (part * theirs for part, theirs in everyone if theirs), torch.zeros_like(tensor, device="cpu")
    )
    mean = total / sum(theirs for _, theirs in everyone)
    keeps_double = not isinstance(value, torch.Tensor) or value.dtype == torch.float64
    return mean.to(tensor.device, torch.float64 if keeps_double else torch.float32)
