"""Turning each rank's draw into equally many batches on all ranks, each with its share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from lockstep.data.batches import count_samples, map_tensors, to_device
from lockstep.data.comparing import checksum
from lockstep.data.context import DIFFERENT_DATA, DataContext, Turn
from lockstep.data.origins import origin_of
from lockstep.data.passes import NOTHING, Draw
from lockstep.data.slices import whole_batch
from lockstep.errors import ConfigError, RankMismatchError

Weight = Callable[[Any], Any]


@dataclasses.dataclass(kw_only=True)
class Hand:
    """This rank's batches of one window, on the device and padded with filler."""

    batches: list[Any]
    turns: list[Turn]
    # How far the position moves: one entry, or one for each rank where each has its own data.
    advance: list[int]
    is_last: bool


def deal_window(draw: Draw, weight: Weight | None, context: DataContext) -> Hand:
    """The hand for one update, at the cost of one small collective on the host."""
    weights = _weigh(draw, weight)
    hand, total = _agree(draw, sum(weights), context, "accumulate")
    if math.isnan(total):
        raise ConfigError(
            "The `weight` function of accumulate returned a negative or non-finite number on some rank "
            f"(here: {weights}). It must return a batch's count of samples or tokens."
        )
    shares = [mine / total if total else 0.0 for mine in weights]
    shares += [0.0] * (len(hand.turns) - len(shares))
    hand.turns = [
        Turn(is_filler=turn.is_filler, share=share, is_last=turn is hand.turns[-1])
        for turn, share in zip(hand.turns, shares, strict=True)
    ]
    return hand


def deal_round(draw: Draw, context: DataContext, *, is_first: bool) -> Hand:
    """One batch for each rank. Ranks that walk one order need only check at the start that they do."""
    if is_first or draw.rounds is None or context.sequence_size > 1:
        return _agree(draw, 0.0, context, "iterating a prepared loader")[0]
    return _pad(draw, draw.rounds, [draw.advance], not draw.has_more, context)


def _weigh(draw: Draw, weight: Weight | None) -> list[float]:
    if weight is None and draw.sample_counts is not None:
        return [float(count) for count in draw.sample_counts]
    weights = [float((weight or count_samples)(batch)) for batch in whole_batch(draw.batches)]
    return [value if 0 <= value < math.inf else math.nan for value in weights]


def _agree(draw: Draw, weight: float, context: DataContext, call: str) -> tuple[Hand, float]:
    content = checksum(whole_batch(draw.batches)) if context.sequence_size > 1 else 0
    mine = [len(draw.batches), weight, draw.has_more, draw.spare is not NOTHING, draw.digest, content]
    counts, weights, more, spares, digests, contents = zip(*context.team.roll_call(call, mine), strict=True)
    if len(set(digests)) > 1:
        raise RankMismatchError(
            "The ranks' loaders give different samples, so dealing their batches would lose some and repeat "
            "others. If each rank's sampler or dataset already holds only its own part, call "
            "prepare_loader(loader, sharded=True). Otherwise give its random generator one seed on all ranks."
        )
    context.for_each_data_rank([int(content) for content in contents], DIFFERENT_DATA)
    rounds = int(max(counts))
    if rounds and not all(spares):
        borrowed = context.team.broadcast_object(draw.batches[:1], src=counts.index(rounds))
        if draw.spare is NOTHING:
            draw.spare = borrowed[0]
    own = [int(count) for count in context.for_each_data_rank(counts, DIFFERENT_DATA)]
    advance = own if draw.rounds is None else [draw.advance]
    total = sum(context.for_each_data_rank(weights, DIFFERENT_DATA))
    return _pad(draw, rounds, advance, not any(more), context), total


def _pad(draw: Draw, rounds: int, advance: list[int], is_last: bool, context: DataContext) -> Hand:
    fillers = [map_tensors(_copy, draw.spare) for _ in range(rounds - len(draw.batches))]
    return Hand(
        batches=[to_device(batch, context.team.device) for batch in draw.batches + fillers],
        turns=[Turn(is_filler=index >= len(draw.batches)) for index in range(rounds)],
        advance=advance,
        is_last=is_last,
    )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    # A copy of a slice would no longer be known as one.
    return tensor if origin_of(tensor) else tensor.clone()
