"""The losses and weights that this rank has added to one update."""

from typing import Any

import torch

from lockstep.data.context import DataContext


class UpdateLosses:
    def __init__(self, data: DataContext) -> None:
        self._data = data
        # Each is a loss times its share, with the number of its micro-batch on this rank.
        self._terms: list[tuple[torch.Tensor, int]] = []
        # By batch, so that one with several losses counts once.
        self._weights: dict[object, Any] = {}

    def add(self, loss: torch.Tensor, share: Any, batch: object, weight: Any) -> None:
        batch, window = batch or object(), self._data.open_window or []
        is_counted = torch.is_tensor(share) or share
        self._weights[batch] = weight if is_counted else self._weights.get(batch, 0)
        if is_counted:
            term = loss.detach().reshape(()).to(self._data.comm.device, torch.float64) * share
            # A mean over nothing is NaN.
            term = term.where(share > 0, 0) if torch.is_tensor(share) else term
            batches: list[Any] = window if batch in window else list(self._weights)
            self._terms.append((term, batches.index(batch)))

    def total(self) -> Any:
        return torch.stack([term for term, _ in self._terms]).sum() if self._terms else 0

    def weight(self) -> Any:
        return sum(self._weights.values())

    def first_not_finite(self) -> tuple[int, float] | None:
        """That micro-batch and its term. It waits for the device."""
        return next(((number, float(term)) for term, number in self._terms if not term.isfinite()), None)
