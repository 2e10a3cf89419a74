"""Sending each token to the ranks that hold its experts, and the results back. No token is dropped."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.errors import LockstepError, RankMismatchError
from lockstep.parallel.expert import direct_reads
from lockstep.patches import patched
from lockstep.ranks.functional import Split, all_to_all
from lockstep.ranks.mesh import MeshDim


class Dispatcher:
    """Replaces the `forward` of a module that has all of a layer's experts in stacked weights."""

    def __init__(self, experts: Any, number: int, dim: MeshDim, has_weight: Callable[[], bool]):
        self._experts = experts
        self._forward = experts.forward
        self._number, self.dim, self._has_weight = number, dim, has_weight
        self.own_count = int(self._experts.num_experts) // dim.size

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tokens, top_k = hidden.reshape(-1, hidden.shape[-1]), chosen.shape[-1]
        ids, order = chosen.reshape(-1).sort(stable=True)
        sent_counts, counts = self.exchange_counts(ids)
        sent, received = Split(0, sent_counts), Split(0, counts.sum(1).tolist())
        rows = tokens[order // top_k]
        # A NaN in a batch with no weight must not reach the experts' gradients. Its own loss still shows it.
        rows.detach().nan_to_num_(0.0, 0.0, 0.0)
        arrived = all_to_all(rows, self.dim, scatter=sent, gather=received)
        local_ids = torch.arange(self.own_count, device="cpu").repeat(self.dim.size)
        results = self._compute(arrived, local_ids.repeat_interleave(counts.view(-1)), weights.dtype)
        returned = all_to_all(results, self.dim, scatter=received, gather=sent)
        if returned.requires_grad:
            returned.register_hook(self._gradient_to_send)
        direct_reads.mark(returned, self._experts.parameters())
        by_token = returned[order.argsort()].view(-1, top_k, returned.shape[-1])
        total = (by_token * weights.reshape(-1, top_k, 1)).sum(1)
        return total.to(hidden.dtype).view(*hidden.shape[:-1], total.shape[-1])

    def _gradient_to_send(self, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient of a batch with no weight may be NaN, and other ranks would add it to theirs."""
        if torch.is_grad_enabled():
            raise LockstepError(
                "Under expert parallelism, a gradient that passes through the experts can't be differentiated again. "
                "Leave out create_graph=True, or expert_parallel_size."
            )
        return gradient if self._has_weight() else torch.zeros_like(gradient)

    def exchange_counts(self, ids: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        """The rows for each rank, and those from each rank for each expert here. It is the one wait for the device."""
        size, width = self.dim.size, self.own_count + 1
        mine = ids.new_zeros(size * self.own_count).index_add_(0, ids, torch.ones_like(ids)).view(size, -1)
        mine = torch.cat([mine, mine.new_full((size, 1), self._number)], 1)
        theirs = self.dim.all_to_all(mine.view(-1), [width] * size, [width] * size)
        mine, theirs = torch.stack([mine, theirs.view(size, width)]).cpu()
        if (theirs[:, -1] != self._number).any():
            raise RankMismatchError(
                "The ranks are in different layers of experts. Under expert parallelism, every rank must run the "
                "same blocks in each pass."
            )
        return mine[:, :-1].sum(1).tolist(), theirs[:, :-1].contiguous()

    def _compute(self, rows: torch.Tensor, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not len(rows):
            # The results must still depend on the weights, or this rank would miss the backward all-to-all.
            return self._compute(
                torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), ids.new_zeros(1), dtype
            )[:0]
        ids = ids.to(rows.device, non_blocking=True).unsqueeze(1)
        with patched(self._experts, "num_experts", self.own_count):
            return self._forward(rows, ids, torch.ones_like(ids, dtype=dtype)).to(rows.dtype)
