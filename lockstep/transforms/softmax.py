"""The softmax of one chunk of logits: each position's scores, and the logits' gradient, in the logits' own memory."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from lockstep.ranks.mesh import MeshDim

# By name, one value for each position. "log_probs", "entropy" and "mean_log_probs" can be differentiated. TRL also
# logs "mean_logits", "log_sum_sq_probs" and "is_top1".
Scores = dict[str, torch.Tensor]

CACHE_ELEMENTS = 2**19


class Vocabulary(NamedTuple):
    size: int
    # Under tensor parallelism, the dimension that it is split along, and the first word of this rank's slice.
    dim: MeshDim | None = None
    start: int = 0


def score_in_cache(
    logits: torch.Tensor,
    target: torch.Tensor,
    vocabulary: Vocabulary,
    temperature: float,
    names: Collection[str],
    seeds: Mapping[str, torch.Tensor],
) -> tuple[Scores, torch.Tensor | None]:
    """`score_chunk` for a CPU: a few rows at a time, which stay in its cache from one operation to the next."""
    size, found = max(CACHE_ELEMENTS // logits.shape[1], 1), []
    for start in range(0, max(len(logits), 1), size):
        own = slice(start, start + size)
        own_seeds = {name: seed[own] for name, seed in seeds.items()}
        scores, gradient = score_chunk(logits[own], target[own], vocabulary, temperature, names, own_seeds)
        found.append(scores)
        if gradient is not None and gradient.data_ptr() != logits[own].data_ptr():
            logits[own] = gradient
    return {
        name: torch.cat([scores[name] for scores in found]) for name in found[0]
    }, logits if seeds else None


def score_chunk(
    logits: torch.Tensor,
    target: torch.Tensor,
    vocabulary: Vocabulary,
    temperature: float,
    names: Collection[str],
    seeds: Mapping[str, torch.Tensor],
) -> tuple[Scores, torch.Tensor | None]:
    """The scores that are named, and the gradient of `logits` where `seeds` has that of any score.

    It overwrites `logits`. A split vocabulary takes two collectives, of a few numbers for each position.
    """
    z = logits.float() if temperature == 1 else logits.float().div_(temperature)
    top, best = _maximum(z, vocabulary, needs_index="is_top1" in names)
    column, is_own = _own_column(target, vocabulary, z.shape[1])
    sums = {"target": z.sub_(top[:, None]).gather(1, column)[:, 0] * is_own}
    if "mean_logits" in names or "mean_log_probs" in names:
        sums["z"] = z.sum(1)
    exp = z.exp() if "entropy" in names else z.exp_()
    sums["exp"] = exp.sum(1)
    if "entropy" in names:
        sums["z exp"] = z.mul_(exp).sum(1)
    if "log_sum_sq_probs" in names:
        sums["squares"] = torch.linalg.vector_norm(exp, dim=1).square()
    if vocabulary.dim:
        vocabulary.dim.all_reduce_(totals := torch.stack(list(sums.values())))
        sums = dict(zip(sums, totals, strict=True))

    total, log_total = sums["exp"], sums["exp"].log()
    scores = {"log_probs": sums["target"] - log_total}
    if "z" in sums:
        mean = sums["z"] / vocabulary.size
        scores |= {"mean_logits": mean + top, "mean_log_probs": mean - log_total}
    if "entropy" in names:
        scores["entropy"] = log_total - sums["z exp"] / total
    if "squares" in sums:
        scores["log_sum_sq_probs"] = sums["squares"].log() - 2 * log_total
    if best is not None:
        scores["is_top1"] = best == target
    if not seeds:
        return scores, None

    seeds = {name: seed / temperature for name, seed in seeds.items()}
    of_target = seeds["log_probs"]
    of_probs = of_target + seeds.get("mean_log_probs", 0)
    if "entropy" in seeds:
        of_probs = of_probs + seeds["entropy"] * (scores["entropy"] - log_total)
    gradient = exp.mul_((-of_probs / total)[:, None])
    if "entropy" in seeds:
        gradient.addcmul_(z, (-seeds["entropy"] / total)[:, None])
    if "mean_log_probs" in seeds:
        gradient.add_(seeds["mean_log_probs"][:, None] / vocabulary.size)
    return scores, gradient.scatter_add_(1, column, (of_target * is_own)[:, None]).to(logits.dtype)


def _maximum(
    z: torch.Tensor, vocabulary: Vocabulary, *, needs_index: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Over the whole vocabulary. Of equal logits, the first is the best."""
    top, best = _max_with_index(z) if needs_index else (z.amax(1), None)
    if vocabulary.dim is None:
        return top, best
    # A double holds both exactly.
    own = torch.stack([top.double(), top.double() if best is None else (best + vocabulary.start).double()])
    tops, bests = torch.stack(vocabulary.dim.all_gather(own), 1)
    highest = tops.amax(0)
    first = bests.masked_fill(tops < highest, math.inf).amin(0).long()
    return highest.float(), None if best is None else first


def _max_with_index(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not z.is_cpu or torch.compiler.is_compiling():
        return z.max(1)
    # NumPy's is vectorized, and PyTorch's is not.
    index = torch.from_numpy(z.numpy().argmax(1))
    return z.gather(1, index[:, None])[:, 0], index


def _own_column(
    target: torch.Tensor, vocabulary: Vocabulary, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A label outside the vocabulary stays out of range, and fails as in plain PyTorch."""
    column = target - vocabulary.start
    is_foreign = ((column < 0) | (column >= width)) & (target >= 0) & (target < vocabulary.size)
    return column.masked_fill(is_foreign, 0)[:, None], ~is_foreign
