"""How the ranks' values of a persistent buffer become one again: the rules, and the kinds of buffer that have one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import forward_pre_hooks, own_buffers
from lockstep.ranks.communicator import Communicator

RULES = ("sum", "mean", "min", "max", "coordinator")


def known_rule(module: nn.Module, name: str) -> str | None:
    kinds = " ".join(
        kind.__name__ for part in (module, *forward_pre_hooks(module)) for kind in type(part).__mro__
    )
    if "Observer" in kinds and name in ("min_val", "max_val") and "histogram" not in own_buffers(module):
        return "mean" if hasattr(module, "averaging_constant") else name.removesuffix("_val")
    # Power iterations follow from the weights, and a histogram's bins from its own rank's range.
    is_estimate = any(kind in kinds for kind in ("SpectralNorm", "Observer", "FakeQuantize"))
    return "coordinator" if is_estimate or isinstance(module, nn.SyncBatchNorm) else None


def refresh_quantizers(modules: Sequence[Any]) -> None:
    """A fake quantizer keeps a copy of what its observer's range gives."""
    for module in modules:
        observer = getattr(module, "activation_post_process", None)
        if observer is not None and "scale" in own_buffers(module) and module.observer_enabled[0]:
            for buffer, value in zip(
                (module.scale, module.zero_point), observer.calculate_qparams(), strict=True
            ):
                if buffer.shape == value.shape:
                    buffer.data.copy_(value)


def take_extremes(buffers: Sequence[torch.Tensor], rule: str, comm: Communicator) -> None:
    """Collective."""
    for alike in _by_wide_type(buffers):
        flat = torch.cat([_widened(buffer) for buffer in alike])
        comm.allreduce_(flat, rule)
        _overwrite(alike, flat)


def take_means(buffers: Sequence[torch.Tensor], counts_here: Sequence[bool], comm: Communicator) -> None:
    """Each over the ranks on which it counts. Collective."""
    terms = [torch.cat([_widened(b), b.new_ones(1, dtype=torch.float64)]) for b in buffers]
    for buffer, total in zip(buffers, _summed(terms, counts_here, comm), strict=True):
        mean = total[:-1] / total[-1]
        _overwrite([buffer], mean if buffer.is_floating_point() else mean.round())


def add_changes(
    buffers: Sequence[torch.Tensor],
    agreed: Sequence[torch.Tensor],
    starts: Sequence[torch.Tensor],
    counts_here: Sequence[bool],
    comm: Communicator,
) -> None:
    """All ranks held `agreed` after the last step, and this one `starts` when the update began. Collective.

    What they all changed alike in between, as by a reset, counts once.
    """
    terms = []
    for buffer, old, start in zip(buffers, agreed, starts, strict=True):
        now, early = _widened(buffer).double(), _widened(start).double() - _widened(old)
        terms.append(
            torch.stack([now - _widened(start), early, early.square(), torch.ones_like(now)]).flatten()
        )
    for buffer, old, total in zip(buffers, agreed, _summed(terms, counts_here, comm), strict=True):
        changes, early, squares, ranks = total.view(4, -1)
        is_alike = (early.square() >= squares * ranks * (1 - 1e-12)).all()
        value = _widened(old) + torch.where(is_alike, early / ranks, early) + changes
        _overwrite([buffer], value if buffer.is_floating_point() else value.round())


def _summed(
    terms: list[torch.Tensor], counts_here: Sequence[bool], comm: Communicator
) -> Sequence[torch.Tensor]:
    if not terms:
        return []
    pairs = zip(terms, counts_here, strict=True)
    flat = torch.cat([term if counts else torch.zeros_like(term) for term, counts in pairs])
    comm.allreduce_(flat)
    return flat.split([len(term) for term in terms])


def _widened(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.detach().flatten().to(torch.float64 if buffer.is_floating_point() else torch.int64)


def _by_wide_type(buffers: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups = ([b for b in buffers if b.is_floating_point() == is_float] for is_float in (True, False))
    return [group for group in groups if group]


def _overwrite(buffers: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
    for buffer, piece in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.data.copy_(piece.view(buffer.shape))
