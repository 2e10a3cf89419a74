"""Turning each rank's part of a window into equally many batches on all ranks, each with its share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lockstep.data.batches import to_device
from lockstep.data.context import DIFFERENT_DATA, DataContext, MicroBatchInfo
from lockstep.data.counts import Counts, Estimate, count_batch, count_samples, guess_samples
from lockstep.data.iterators import NOTHING, HostWindow
from lockstep.data.origins import origin_of
from lockstep.data.regrouping import Regrouped, Regrouper
from lockstep.data.slices import full_batch
from lockstep.errors import ConfigError, RankMismatchError
from lockstep.pytree import map_tensors
from lockstep.ranks.agreement import batch_checksum

Weight = Callable[[Any], Any]


@dataclasses.dataclass(kw_only=True)
class DeviceWindow:
    """This rank's batches of one window, on the device and padded with filler."""

    batches: list[Any]
    infos: list[MicroBatchInfo]
    # How far the position moves: one entry, or one for each rank where each has its own data.
    advance: list[int]
    is_last: bool
    regrouped: Regrouped | None = None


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


def distribute_window(
    host: HostWindow,
    weight: Weight | None,
    context: DataContext,
    full: FullWindow | None = None,
    regroup: Regrouper | None = None,
    *,
    yields_to_own_loss: bool = False,
) -> DeviceWindow:
    """This rank's micro-batches for one optimizer step. Costs one small all-gather on the CPU process group.

    With `full`, a window that is less comes back empty, and ends the epoch. `yields_to_own_loss` says that `weight`
    doesn't fit the loss that the model computes itself.
    """
    weights, is_estimated = _weigh(host, weight), weight is None or yields_to_own_loss
    own = Counts(sum(weights))
    if is_estimated and host.batches:
        counted = map(count_batch, full_batch(host.batches), weights)
        own = Counts(*map(sum, zip(*counted, strict=True)))
    agreed, total = _agree(host, own, context, "accumulate", full)
    if math.isnan(total.samples):
        raise ConfigError(
            "The `weight` function of accumulate returned a negative or non-finite number on some rank "
            f"(here: {weights}). It must return a batch's count of samples or tokens."
        )
    regrouped = regroup(host.batches, weights, host.spare) if regroup and agreed.rounds else None
    if regrouped:
        host = dataclasses.replace(host, batches=regrouped.batches, spare=regrouped.spare)
        weights, agreed = list(regrouped.weights), agreed._replace(rounds=regrouped.rounds)
    batches = _with_filler(host, agreed.rounds)
    weights += [0.0] * (len(batches) - len(weights))
    estimate = functools.partial(Estimate, total=total, is_given=weight is not None)
    infos = [
        MicroBatchInfo(
            is_filler=index >= len(host.batches),
            share=mine / total.samples if total.samples else 0.0,
            is_last=index == len(batches) - 1,
            weight=mine,
            estimate=estimate(host_batch=batch, samples=mine) if is_estimated else None,
            is_regrouped=regroup is not None,
            skips_padding=bool(regrouped and regrouped.skips_padding),
            place=(context.rank - host.first_rank) % context.size + index * context.size,
        )
        for index, (batch, mine) in enumerate(zip(batches, weights, strict=False))
    ]
    window = _on_device(batches, infos, agreed, context)
    window.regrouped = regrouped
    return window


def distribute_round(host: HostWindow, context: DataContext, *, is_first: bool) -> DeviceWindow:
    """One batch for each rank. Ranks that walk one order need only check at the start that they do."""
    samples = sum(host.sample_counts or map(guess_samples, full_batch(host.batches)))
    if is_first or host.rounds is None or host.samples is None or context.mesh.batch_sharers > 1:
        agreed, total = _agree(host, Counts(samples), context, "iterating a prepared loader")
    else:
        agreed, total = Agreement(host.rounds, [host.advance], not host.has_more), Counts(host.samples)
    batches = _with_filler(host, agreed.rounds)
    infos = [
        MicroBatchInfo(
            is_filler=not host.batches,
            weight=samples,
            estimate=Estimate(host_batch=batch, samples=samples, total=total, ends_epoch=agreed.is_last),
            place=context.rank,
        )
        for batch in batches
    ]
    return _on_device(batches, infos, agreed, context)


def _weigh(host: HostWindow, weight: Weight | None) -> list[float]:
    if weight in (None, count_samples) and host.sample_counts is not None:
        return [float(count) for count in host.sample_counts]
    weights = [float((weight or count_samples)(batch)) for batch in full_batch(host.batches)]
    return [value if 0 <= value < math.inf else math.nan for value in weights]


def _agree(
    host: HostWindow, own: Counts, context: DataContext, call: str, full: FullWindow | None = None
) -> tuple[Agreement, Counts]:
    content = batch_checksum(full_batch(host.batches)) if context.mesh.batch_sharers > 1 else 0
    mine = [len(host.batches), host.has_more, host.spare is not NOTHING, host.digest, content]
    rows = context.comm.roll_call(call, [*mine, full.count(host) if full else 0, *own])
    counts, more, spares, digests, contents, full_counts, *weights = zip(*rows, strict=True)
    if len(set(digests)) > 1:
        raise RankMismatchError(
            "The ranks' loaders give different samples, so sharing out their batches would lose some and repeat "
            "others. If each rank's sampler or dataset already holds only its own part, call "
            "prepare_loader(loader, sharded=True). Otherwise give its random generator one seed on all ranks."
        )
    context.for_each_data_rank([int(content) for content in contents], DIFFERENT_DATA)
    if full and sum(context.for_each_data_rank(full_counts, DIFFERENT_DATA)) < full.batches:
        return Agreement(0, [], is_last=True), Counts(0)
    rounds = int(max(counts))
    if rounds and not all(spares):
        borrowed = context.comm.broadcast_object(host.batches[:1], src=counts.index(rounds))
        if host.spare is NOTHING:
            host.spare = borrowed[0]
    taken = [int(count) for count in context.for_each_data_rank(counts, DIFFERENT_DATA)]
    advance = taken if host.rounds is None else [host.advance]
    total = Counts(*(sum(context.for_each_data_rank(column, DIFFERENT_DATA)) for column in weights))
    return Agreement(rounds, advance, is_last=not any(more)), total


def _with_filler(host: HostWindow, rounds: int) -> list[Any]:
    return host.batches[:rounds] + [map_tensors(_copy, host.spare) for _ in range(rounds - len(host.batches))]


def _on_device(
    batches: list[Any], infos: list[MicroBatchInfo], agreed: Agreement, context: DataContext
) -> DeviceWindow:
    moved = [to_device(batch, context.comm.device) for batch in batches]
    return DeviceWindow(batches=moved, infos=infos, advance=agreed.advance, is_last=agreed.is_last)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    # A copy of a slice would no longer be known as one.
    return tensor if origin_of(tensor) else tensor.clone()
