"""DistributedDataParallel: whole weights on each rank, and gradients all-reduced during the last backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from lockstep.errors import LockstepError
from lockstep.internals.accelerate import wrap_in_ddp
from lockstep.internals.torch import fix_bucket_order, zero_all
from lockstep.internals.transport_errors import waiting_in_reducer
from lockstep.models.parameters import keep_on_first_replica
from lockstep.patches import patched
from lockstep.strategies.backends.base import (
    PASS_THROUGH,
    Backend,
    BackwardMode,
    Engine,
    ModelPlan,
    ParameterHolder,
)
from lockstep.strategies.backends.replicated import ReplicatedEngine

# DDP's default.
BUCKET_MB = 25


def sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook, since DDP by itself would average."""
    buffer = bucket.buffer()

    def finish(reduced: torch.futures.Future[Any]) -> torch.Tensor:
        reduced.value()  # Raises the collective's error.
        return buffer

    return dist.all_reduce(buffer, group=group, async_op=True).get_future().then(finish)


class DdpEngine(ReplicatedEngine):
    """Drives DDP's reducer from `backward`. The wrapper's forward pass would decide too early whether to sync."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        # Last parameter first, which is about the order in which gradients become ready.
        parameters = self._dense[::-1]
        # The reducer finishes once every parameter is ready. This empty one is ready only when `_finish` says so.
        self._latch = torch.nn.Parameter(self.trained[0].parameter.new_empty(0))
        holder = ParameterHolder([*parameters[:-1], self._latch, *parameters[-1:]])
        group = self.mesh.gradient.group
        self._is_on_cpu = self.comm.device.type == "cpu"
        # With a size named, DDP makes no small first bucket, whose all-reduce only takes a CPU from the pass.
        sizes = {"bucket_cap_mb": BUCKET_MB} if self._is_on_cpu else {}
        self.native = wrap_in_ddp(
            holder, group, self.comm.device, init_sync=False, gradient_as_bucket_view=True, **sizes
        )
        if not isinstance(self.native, torch.nn.parallel.DistributedDataParallel):
            raise LockstepError(f"Accelerate built a {type(self.native).__name__} where DDP was asked for.")
        self.native.register_comm_hook(group, sum_bucket)
        self._bucket_views = self._lay_out_buckets()
        self.grad_hooks.before_repeat = self._on_repeated_gradient
        # Whether a pass gives each parameter one gradient, as the reducer needs. Reentrant checkpointing may not.
        self._may_overlap: bool | None = None
        self._is_overlapping = self._is_late = False
        # Gradients beside the buckets would take as much memory again. A GPU adds them to zeroed buckets, which
        # takes the host no hook. A CPU is faster at copying each there while it is in the cache.
        self._moves_gradients = False
        if self._is_on_cpu:
            self._dense_places = {id(parameter): place for place, parameter in enumerate(self._dense)}
            self.grad_hooks.after_each(self._move_to_bucket)

    def _lay_out_buckets(self) -> list[torch.Tensor | None]:
        """The reducer shows its buckets only by making a gradient a view of one. A CPU's are left untouched."""
        if not self._is_on_cpu:
            for parameter in self._dense:
                parameter.grad = parameter.new_zeros(()).expand(parameter.shape)
        fix_bucket_order(self.native)
        views = [parameter.grad for parameter in self._dense]
        for parameter in self._dense:
            parameter.grad = None
        return views

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        overlaps = mode.is_target and mode.is_last and mode.overlaps and bool(self._may_overlap)
        if mode.is_target:
            self._reopen_gradients()
        accumulates = mode.is_target and not overlaps
        if accumulates and not self._is_on_cpu:
            self._accumulate_in_buckets()
        if overlaps:
            self.native.reducer.prepare_for_backward([])
        self._is_overlapping = overlaps
        with (
            super().backward_pass(PASS_THROUGH if overlaps else mode),
            patched(self, "_moves_gradients", accumulates),
        ):
            yield
        if self._is_overlapping:
            self._finish_overlapped()
        if mode.is_target and self._may_overlap is None:
            self._may_overlap = True

    def _finish_overlapped(self) -> None:
        self._is_overlapping = False
        self._finish([index for index, reached in enumerate(self.grad_hooks.reached) if not reached])
        self._is_reduced = True

    def _on_repeated_gradient(self) -> None:
        self._may_overlap = False
        if self._is_overlapping:
            # The other ranks are in this reduction, so it must end. What follows is left for a second one.
            self._finish_overlapped()
            keep_on_first_replica(self._dense, self.mesh)
            self._is_late = True

    def has_late_gradients(self) -> bool:
        return self._is_late

    def expect_late_gradients(self) -> None:
        self._reopen_gradients()

    def _reopen_gradients(self) -> None:
        if self._is_late:
            self._is_late = self._is_reduced = False
        super()._reopen_gradients()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._is_late = False

    def all_reduce(self) -> None:
        self.native.reducer.prepare_for_backward([])
        self._finish(list(range(len(self.trained))))

    def scratch_tensors(self) -> list[torch.Tensor]:
        return [view for view in self._bucket_views if view is not None]

    def release(self) -> None:
        super().release()
        self.native = None
        self._bucket_views.clear()
        # Empty as it is, it is a view of a bucket.
        self._latch.grad = None

    def _finish(self, missing: list[int]) -> None:
        # The reducer waits for every parameter, also for those that this rank didn't use.
        with waiting_in_reducer():
            self.grad_hooks.visit(
                [index for index in missing if index not in self.grad_hooks.sparse], self._latch
            )
        self._bucket_views = [parameter.grad for parameter in self._dense]

    def _move_to_bucket(self, index: int) -> None:
        leaf = self.grad_hooks.leaves[index]
        if self._moves_gradients and leaf.grad is not None and index not in self.grad_hooks.sparse:
            view = self._bucket_views[self._dense_places[id(leaf)]]
            if view is not None and leaf.grad is not view:
                leaf.grad = view.copy_(leaf.grad)

    def _accumulate_in_buckets(self) -> None:
        pairs = zip(self._dense, self._bucket_views, strict=True)
        empty = [(leaf, view) for leaf, view in pairs if leaf.grad is None and view is not None]
        zero_all([view for _, view in empty])
        for leaf, view in empty:
            leaf.grad = view


class OneRankDdpEngine(ReplicatedEngine):
    """There is nothing to reduce, so the wrapper holds no parameter, and no gradient is copied to a bucket."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        holder = ParameterHolder([torch.nn.Parameter(self.trained[0].parameter.new_empty(1))])
        self.native = wrap_in_ddp(holder, self.mesh.gradient.group, self.comm.device, init_sync=False)

    def release(self) -> None:
        super().release()
        self.native = None


class DdpBackend(Backend):
    reduces_sparse_gradients = True

    def create_engine(self, plan: ModelPlan) -> Engine:
        if not plan.trained:
            return ReplicatedEngine(plan)
        return DdpEngine(plan) if plan.mesh.comm.size > 1 else OneRankDdpEngine(plan)
