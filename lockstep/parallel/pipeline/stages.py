"""Which stage runs each block, and which stages hold each of the other modules."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from lockstep.config.parallel_sizes import sizes_dividing
from lockstep.errors import ConfigError


@dataclasses.dataclass
class StageLayout:
    blocks: list[nn.Module]
    # The first block of each stage, and then the count of blocks.
    starts: list[int]
    # More than one only where both the first and the last stage may use a module.
    stages_of: dict[nn.Module, set[int]]


def lay_out(
    model: nn.Module, repeated: Sequence[nn.Module], count: int, blocks_per_stage: Any, ranks: int
) -> StageLayout:
    """`repeated` are all of the model's repeated blocks, of which the largest stack is split."""
    stack, blocks = _largest_stack(model, repeated)
    outside = _ends_of_other_modules(model, stack, blocks)
    extra = [_size([module for module, ends in outside.items() if end in ends]) for end in (0, -1)]
    costs = [_size(list(block.modules())) for block in blocks]
    lengths = _lengths(model, costs, extra, count, blocks_per_stage, ranks)
    starts = [0, *itertools.accumulate(lengths)]
    stages_of = {module: {end % count for end in ends} for module, ends in outside.items()}
    passed = 0
    for member in stack.children():
        # A layer between two blocks goes with the later one.
        stage = min(bisect.bisect_right(starts, passed), count) - 1
        passed += member in blocks
        for module in member.modules():
            if module not in outside:
                stages_of.setdefault(module, set()).add(stage)
    return StageLayout(blocks, starts, stages_of)


def _size(modules: list[nn.Module]) -> int:
    return sum(p.numel() for p in {p for module in modules for p in module.parameters(recurse=False)})


def _largest_stack(model: nn.Module, repeated: Sequence[nn.Module]) -> tuple[nn.Module, list[nn.Module]]:
    known = set(repeated)
    stacks = {parent: [child for child in parent.children() if child in known] for parent in model.modules()}
    return max(
        stacks.items(), key=lambda pair: _size([each for block in pair[1] for each in block.modules()])
    )


def _ends_of_other_modules(
    model: nn.Module, stack: nn.Module, blocks: list[nn.Module]
) -> dict[nn.Module, set[int]]:
    """0 for the first stage and -1 for the last. Only the order of registration hints at when a module runs."""
    if not blocks:
        return {}
    modules = list(model.modules())
    before = modules[: modules.index(blocks[0])]
    after = modules[modules.index(blocks[-1]) + len(list(blocks[-1].modules())) :]
    in_order = set(stack.modules()) - {stack}
    # Without an output layer, the embedding's weight may serve as one.
    has_head = any(isinstance(module, nn.Linear) for module in after)
    ends = {
        module: {0} if module in in_order or (isinstance(module, nn.Embedding) and has_head) else {0, -1}
        for module in before
    }
    return ends | {module: {0, -1} if isinstance(module, nn.Embedding) else {-1} for module in after}


def _lengths(
    model: nn.Module, costs: list[int], extra: list[int], count: int, given: Any, ranks: int
) -> list[int]:
    blocks = len(costs)
    if given is not None:
        is_list = isinstance(given, list | tuple) and all(type(each) is int and each > 0 for each in given)
        if not is_list or len(given) != count or sum(given) != blocks:
            raise ConfigError(
                f"blocks_per_stage must list {count} numbers above 0, one for each stage, that add up to this model's "
                f"{blocks} blocks. It is {given!r}."
            )
        return list(given)
    if not blocks:
        raise ConfigError(
            f"{type(model).__name__} has no repeated blocks to split into stages. Keep them in an nn.ModuleList or "
            "nn.Sequential, or leave out pipeline_parallel_size."
        )
    if blocks % count:
        uneven = (
            f", or pass blocks_per_stage={balance(costs, extra, count)} to prepare" if blocks > count else ""
        )
        raise ConfigError(
            f"pipeline_parallel_size={count} does not divide the {blocks} blocks of {type(model).__name__}. On these "
            f"ranks, choose a size of {sizes_dividing(blocks, ranks)}{uneven}."
        )
    return balance(costs, extra, count)


def balance(costs: list[int], extra: list[int], count: int) -> list[int]:
    """The blocks in each stage, for the least variance in cost. The two ends have their `extra` costs."""
    totals = [0, *itertools.accumulate([costs[0] + extra[0], *costs[1:]])]
    totals[-1] += extra[1]

    @functools.cache
    def best(stop: int, stages: int) -> tuple[int, list[int]]:
        if stages == 1:
            return totals[stop] ** 2, [stop]
        options = [(start, *best(start, stages - 1)) for start in range(stages - 1, stop)]
        return min(
            (squares + (totals[stop] - totals[start]) ** 2, [*lengths, stop - start])
            for start, squares, lengths in options
        )

    return best(len(costs), count)[1]
