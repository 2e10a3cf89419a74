"""Turning each rank's part of a window into equally many batches on all ranks, each with its share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lockstep.data.batches import count_samples, has_ignored_labels, map_tensors, to_device
from lockstep.data.comparing import checksum
from lockstep.data.context import DIFFERENT_DATA, DataContext, MicroBatchInfo
from lockstep.data.origins import origin_of
from lockstep.data.passes import NOTHING, HostWindow
from lockstep.data.regrouping import Regrouper
from lockstep.data.slices import whole_batch
from lockstep.errors import ConfigError, RankMismatchError

Weight = Callable[[Any], Any]


@dataclasses.dataclass(kw_only=True)
class DeviceWindow:
    """This rank's batches of one window, on the device and padded with filler."""

    batches: list[Any]
    infos: list[MicroBatchInfo]
    # How far the position moves: one entry, or one for each rank where each has its own data.
    advance: list[int]
    is_last: bool


class Agreement(NamedTuple):
    # The micro-batches of the busiest rank.
    rounds: int
    advance: list[int]
    is_last: bool


class FullWindow(NamedTuple):
    """What `drop_last` asks of a window: its micro-batches on all ranks, and the samples in each, if known."""

    batches: int
    batch_size: int | None

    def count(self, host: HostWindow) -> int:
        """This rank's micro-batches that are not short."""
        if self.batch_size is None:
            return len(host.batches)
        sizes = host.sample_counts or [count_samples(batch) for batch in host.batches]
        return sum(size >= self.batch_size for size in sizes)


def deal_window(
    host: HostWindow,
    weight: Weight | None,
    context: DataContext,
    full: FullWindow | None = None,
    regroup: Regrouper | None = None,
) -> DeviceWindow:
    """This rank's micro-batches for one optimizer step. Costs one small all-gather on the CPU process group.

    With `full`, a window that is less comes back empty, and ends the pass.
    """
    if weight is None and any(map(has_ignored_labels, host.batches)):
        context.warn_once(
            "These batches have labels of -100, so a mean loss is over other numbers of tokens in each, but they "
            "are weighed by their samples. Call accumulate(loader, weight=lockstep.count_tokens), or "
            "lockstep.count_labels for a model that doesn't shift its labels."
        )
    weights = _weigh(host, weight)
    agreed, total = _agree(host, sum(weights), context, "accumulate", full)
    if math.isnan(total):
        raise ConfigError(
            "The `weight` function of accumulate returned a negative or non-finite number on some rank "
            f"(here: {weights}). It must return a batch's count of samples or tokens."
        )
    if regroup and agreed.rounds:
        host, weights, rounds = regroup(host, weights)
        agreed = agreed._replace(rounds=rounds)
    dealt = _pad(host, *agreed, context)
    weights += [0.0] * (len(dealt.infos) - len(weights))
    dealt.infos = [
        MicroBatchInfo(
            is_filler=info.is_filler,
            share=mine / total if total else 0.0,
            is_last=info is dealt.infos[-1],
            weight=mine,
            is_regrouped=regroup is not None,
        )
        for info, mine in zip(dealt.infos, weights, strict=False)
    ]
    return dealt


def deal_round(host: HostWindow, context: DataContext, *, is_first: bool) -> DeviceWindow:
    """One batch for each rank. Ranks that walk one order need only check at the start that they do."""
    if is_first or host.rounds is None or context.mesh.batch_sharers > 1:
        return _pad(host, *_agree(host, 0.0, context, "iterating a prepared loader")[0], context)
    return _pad(host, host.rounds, [host.advance], not host.has_more, context)


def _weigh(host: HostWindow, weight: Weight | None) -> list[float]:
    if weight is None and host.sample_counts is not None:
        return [float(count) for count in host.sample_counts]
    weights = [float((weight or count_samples)(batch)) for batch in whole_batch(host.batches)]
    return [value if 0 <= value < math.inf else math.nan for value in weights]


def _agree(
    host: HostWindow, weight: float, context: DataContext, call: str, full: FullWindow | None = None
) -> tuple[Agreement, float]:
    content = checksum(whole_batch(host.batches)) if context.mesh.batch_sharers > 1 else 0
    mine = [len(host.batches), weight, host.has_more, host.spare is not NOTHING, host.digest, content]
    rows = context.comm.roll_call(call, [*mine, full.count(host) if full else 0])
    counts, weights, more, spares, digests, contents, whole_counts = zip(*rows, strict=True)
    if len(set(digests)) > 1:
        raise RankMismatchError(
            "The ranks' loaders give different samples, so dealing their batches would lose some and repeat "
            "others. If each rank's sampler or dataset already holds only its own part, call "
            "prepare_loader(loader, sharded=True). Otherwise give its random generator one seed on all ranks."
        )
    context.for_each_data_rank([int(content) for content in contents], DIFFERENT_DATA)
    if full and sum(context.for_each_data_rank(whole_counts, DIFFERENT_DATA)) < full.batches:
        return Agreement(0, [], is_last=True), 0.0
    rounds = int(max(counts))
    if rounds and not all(spares):
        borrowed = context.comm.broadcast_object(host.batches[:1], src=counts.index(rounds))
        if host.spare is NOTHING:
            host.spare = borrowed[0]
    own = [int(count) for count in context.for_each_data_rank(counts, DIFFERENT_DATA)]
    advance = own if host.rounds is None else [host.advance]
    total = sum(context.for_each_data_rank(weights, DIFFERENT_DATA))
    return Agreement(rounds, advance, is_last=not any(more)), total


def _pad(
    host: HostWindow, rounds: int, advance: list[int], is_last: bool, context: DataContext
) -> DeviceWindow:
    counts = dict(enumerate(host.sample_counts or ()))
    fillers = [map_tensors(_copy, host.spare) for _ in range(rounds - len(host.batches))]
    return DeviceWindow(
        batches=[to_device(batch, context.comm.device) for batch in host.batches[:rounds] + fillers],
        infos=[
            MicroBatchInfo(is_filler=index >= len(host.batches), weight=counts.get(index))
            for index in range(rounds)
        ],
        advance=advance,
        is_last=is_last,
    )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    # A copy of a slice would no longer be known as one.
    return tensor if origin_of(tensor) else tensor.clone()
