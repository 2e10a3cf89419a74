"""Every rank holds the whole model. On one rank this is plain PyTorch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import GradientHooks
from lockstep.models.parameters import (
    all_reduce_gradients,
    keep_on_first_replica,
    pin_block,
)
from lockstep.models.sparse import SparseGradients
from lockstep.strategies.backends.base import Backend, BackwardMode, Engine, ModelPlan


class ReplicatedEngine(Engine):
    """The model's parameters are the master weights, and `.grad` holds the gradient."""

    gradient_divisor = 1
    compute_weights: ComputeWeights

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        device = self.comm.device
        for unit in plan.units:
            for info in unit.params:
                info.materialize(self.comm, torch.device("cpu") if plan.offload else device)
            if plan.offload and device.type == "cuda":
                pin_block(unit.params)
        for module in plan.module.modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
        self.masters = {info: info.as_replica(plan.mesh) for info in plan.params}
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self.grad_hooks.sparse = {index for index, info in enumerate(self.trained) if info.is_sparse}
        self._dense = [info.parameter for info in self.trained if not info.is_sparse]
        sparse: list[Any] = [info.parameter for info in self.trained if info.is_sparse]
        self._sparse = SparseGradients(sparse, plan.mesh.gradient.comm) if sparse else None
        self._is_reduced = False
        # An offloaded model visits the device one block at a time.
        if plan.offload:
            for unit in plan.units[:-1]:
                assert unit.block is not None
                visit = ComputeWeights(unit.params, device, lasting=False).call
                plan.patches.wrap(unit.block, "forward", visit)
        params = plan.units[-1].params if plan.offload else plan.params
        self.compute_weights = ComputeWeights(params, device, lasting=bool(self.trained))

    def all_reduce(self) -> None:
        if self.plan.mesh.gradient.size > 1:
            all_reduce_gradients(self._dense, self.plan.mesh.gradient.comm)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.compute_weights.call(function, *args, **kwargs)

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        if mode.is_target:
            self._reopen_gradients()
        with self.compute_weights.in_place_if_kept():
            yield
        if mode.is_target and mode.is_last:
            self._reduce_dense()

    def _reopen_gradients(self) -> None:
        if self._is_reduced and self.gradient_divisor == 1:
            keep_on_first_replica(self._dense, self.plan.mesh)
        if self._sparse:
            self._sparse.reopen()
        self._is_reduced = False

    def _reduce_dense(self) -> None:
        if not self._is_reduced:
            self.all_reduce()
            self._is_reduced = True

    def gradients(self) -> list[torch.Tensor | None]:
        self._reduce_dense()
        if self._sparse:
            self._sparse.reduce()
        return [leaf.grad for leaf in self.grad_hooks.leaves]

    def clear_gradients(self) -> None:
        for leaf in self.grad_hooks.leaves:
            leaf.grad = None
        if self._sparse:
            self._sparse.reopen()
        self._is_reduced = False

    def publish(self, *, everything: bool) -> None:
        self.compute_weights.mark_stale()

    def release(self) -> None:
        super().release()
        self.compute_weights.drop()


class ReplicatedBackend(Backend):
    """Needs nothing but a communicator, so it also serves strategies that bring their own transport."""

    reduces_sparse_gradients = True

    def create_engine(self, plan: ModelPlan) -> Engine:
        return ReplicatedEngine(plan)
