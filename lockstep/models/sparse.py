"""Sparse gradients of replicated embeddings, which are all-gathered as rows and never made dense."""

import torch

from lockstep.ranks.communicator import Communicator


class SparseGradients:
    def __init__(self, parameters: list[torch.Tensor], comm: Communicator) -> None:
        self._parameters = parameters
        self._comm = comm
        self._is_reduced = False

    def reduce(self) -> None:
        """Sum `.grad` over the ranks, unless that is done. Collective."""
        if not self._is_reduced:
            for parameter in self._parameters:
                parameter.grad = self._sum(parameter)
        self._is_reduced = True

    def reopen(self) -> None:
        """Before a pass adds to the sums, which the next one would count on every rank."""
        if self._is_reduced and self._comm.rank:
            for parameter in self._parameters:
                parameter.grad = None
        self._is_reduced = False

    def _sum(self, parameter: torch.Tensor) -> torch.Tensor:
        comm, gradient = self._comm, parameter.grad
        if gradient is None:
            rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
            gradient = _sparse(rows, parameter.new_empty(0, *parameter.shape[1:]), parameter.shape)
        # A table that is tied to an output layer gets a dense one.
        if not all(comm.allgather_object(gradient.is_sparse)):
            gradient = gradient.to_dense()
            comm.allreduce_(gradient)
            return gradient
        gradient = gradient.coalesce()
        if comm.size == 1:
            return gradient
        rows, values = (
            torch.cat(comm.allgather(gradient.indices()), 1),
            torch.cat(comm.allgather(gradient.values())),
        )
        return _sparse(rows, values, parameter.shape).coalesce()


def _sparse(rows: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.sparse_coo_tensor(rows, values, shape, check_invariants=False)
