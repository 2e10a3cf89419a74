"""`map`: a function on regrouped batches, with its results put back where their rows came from."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lockstep.data import rows
from lockstep.data.batches import to_device
from lockstep.data.context import DataContext, MicroBatchInfo
from lockstep.data.counts import count_samples, guess_samples
from lockstep.data.distribute import distribute_window
from lockstep.data.iterators import OwnStreamIterator, Peekable
from lockstep.data.layouts import Path, sequence_of
from lockstep.data.regrouping import Regrouped, Regrouper
from lockstep.data.slices import full_batch
from lockstep.data.windows import check_batches, marking_filler
from lockstep.errors import ConfigError
from lockstep.pytree import children, rebuild, tensors_in
from lockstep.ranks.peers import exchange_with

# So many of each rank's batches are on the device, and regrouped, at once.
BATCHES_AT_ONCE = 64


def map_batches(
    fn: Callable[[Any], Any], batches: Iterable[Any], regroup: Regrouper | None, context: DataContext
) -> list[Any]:
    check_batches(batches, context)
    stream = Peekable(marking_filler(batches, context))
    own = OwnStreamIterator(stream, BATCHES_AT_ONCE * context.size, context, looks_ahead=True)
    results: list[Any] = []

    def call(batch: Any, info: MicroBatchInfo) -> Any:
        with context.during(info, context.tick()), torch.no_grad():
            return fn(batch)

    while True:
        host = own.next_window()
        # A row's results are for its whole sequence.
        host.batches, host.spare = full_batch(host.batches), full_batch(host.spare)
        window = distribute_window(
            host, count_samples if regroup else guess_samples, context, regroup=regroup
        )
        found = list(map(call, window.batches, window.infos))
        if regrouped := window.regrouped:
            filler = MicroBatchInfo(is_filler=True, is_regrouped=True, skips_padding=regrouped.skips_padding)
            kinds = _learn_kinds(
                found, window.batches, regrouped, functools.partial(call, info=filler), context
            )
            results += restore(found[: len(regrouped.batches)], regrouped, kinds, found[0], context)
        else:
            results += found[: len(host.batches)]
        if window.is_last:
            return results


def _is_leaf(node: Any) -> bool:
    """A list without tensors has an entry for each row, such as a text."""
    return children(node) is None or (isinstance(node, list) and next(tensors_in(node), None) is None)


def _leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if _is_leaf(node):
        yield from [(path, node)] * (node is not None)
    else:
        for key, member in (children(node) or {}).items():
            yield from _leaves(member, (*path, key))


def _filled(like: Any, leaves: dict[Path, Any], path: Path = ()) -> Any:
    if _is_leaf(like):
        return leaves.get(path)
    return rebuild(
        like, {key: _filled(each, leaves, (*path, key)) for key, each in (children(like) or {}).items()}
    )


def _shape_of(leaf: Any) -> tuple[int, ...]:
    if torch.is_tensor(leaf):
        return tuple(leaf.shape)
    return (len(leaf),) if isinstance(leaf, list) else ()


def _learn_kinds(
    results: list[Any],
    batches: list[Any],
    regrouped: Regrouped,
    call: Callable[[Any], Any],
    context: DataContext,
) -> dict[Path, int | None]:
    """For each result, its dimension of positions, or None if it has a value for each row. Collective.

    Only batches of different widths tell the positions from a vector that happens to be as long.
    """
    mask = next(iter(regrouped.layout.masks))

    def shapes(result: Any, batch: Any) -> set[tuple[Path, int, tuple[int, ...] | None]]:
        for key in mask:
            batch = batch[key]
        found = {path: _shape_of(leaf) for path, leaf in _leaves(result)}
        return {
            (path, batch.shape[-1], s[1:] if s[:1] == batch.shape[:1] else None) for path, s in found.items()
        }

    def everyones(own: set[Any]) -> set[Any]:
        return set().union(*context.comm.exchange("map", own))

    seen = everyones(set().union(*map(shapes, results, batches)))
    widths = {width for _, width, _ in seen}
    is_unclear = len(widths) == 1 and any(abs(size - width) <= 1 for _, width, s in seen for size in s or ())
    if is_unclear and (wider := regrouped.filler_of_width(max(widths) + 1)) is not None:
        seen |= everyones(shapes(call(to_device(wider, context.comm.device)), wider))
    kinds = {}
    for path in {path for path, _, _ in seen}:
        own = [(width, shape) for each, width, shape in seen if each == path]
        ranks = {-1 if shape is None else len(shape) for _, shape in own}
        dims = [d for d in range(min(ranks)) if all(shape[d] == width for width, shape in own)]
        others = {tuple(size for d, size in enumerate(shape or ()) if d not in dims[:1]) for _, shape in own}
        if -1 in ranks or len(others) > 1:
            raise ConfigError(
                f"map can't put back the result{''.join(f'[{key!r}]' for key in path)}. Return tensors or lists with "
                "an entry for each row, and pad one for each position to the shape of input_ids."
            )
        kinds[path] = dims[0] if dims else None
    return kinds


def restore(
    results: list[Any], regrouped: Regrouped, kinds: dict[Path, int | None], like: Any, context: DataContext
) -> list[Any]:
    """From the results of this rank's micro-batches to those of the batches that it was given. Collective.

    `kinds` has the dimension of the positions in one row of each result. Their padding becomes 0.
    """
    outgoing: dict[int, dict[int, Any]] = {rank: {} for rank in regrouped.peers}
    for result, origins in zip(results, regrouped.origins, strict=True):
        arrays = {
            path: rows.to_array(leaf) if torch.is_tensor(leaf) else leaf for path, leaf in _leaves(result)
        }
        for row, (rank, number) in enumerate(origins):
            outgoing[rank][number] = {path: array[row] for path, array in arrays.items()}
    arrived = {
        n: row for theirs in exchange_with(context.comm, outgoing).values() for n, row in theirs.items()
    }
    restored, first = [], 0
    for batch in regrouped.given:
        own, first = [arrived[first + row] for row in range(len(batch.samples))], first + len(batch.samples)
        leaves = {}
        for path, leaf in _leaves(like):
            values, dim = [row[path] for row in own], kinds[path]
            if torch.is_tensor(leaf):
                array = np.array(values) if dim is None else _as_padded(values, dim, _span_of(path, batch))
                leaves[path] = to_device(rows.to_tensor(array, leaf.dtype), leaf.device)
            else:
                leaves[path] = values
        restored.append(_filled(like, leaves))
    return restored


def _span_of(path: Path, batch: rows.SplitBatch) -> rows.Span:
    """Of several sequences, the one that the result is named after."""
    by_name = {("".join(f"{key}_" for key in mask).rstrip("_"),): span for mask, span in batch.spans.items()}
    name = sequence_of(("_".join(map(str, path)),), by_name)
    if name is None and len(by_name) > 1:
        raise ConfigError(
            "These samples have several sequences, and map can't tell which one a result for each position belongs "
            'to. Return a dict with their prefixes in its keys, as in {"chosen": ..., "rejected": ...}.'
        )
    return by_name[name or next(iter(by_name))]


def _as_padded(values: list[np.ndarray], dim: int, span: rows.Span) -> np.ndarray:
    moved = [np.moveaxis(value, dim, 0) for value in values]
    array = np.zeros((len(values), span.width, *moved[0].shape[1:]), moved[0].dtype)
    for line, value, start, stop in zip(array, moved, span.starts, span.stops, strict=True):
        line[start:stop] = value[: stop - start]
    array = np.ascontiguousarray(np.moveaxis(array, 1, dim + 1))
    if array.shape[: dim + 2] == span.is_real.shape:
        array[~span.is_real] = 0
    return array
