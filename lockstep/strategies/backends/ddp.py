"""DistributedDataParallel: whole weights on each rank, and gradients reduced while the last pass runs."""

import contextlib
from collections.abc import Iterator

import torch

from lockstep.errors import LockstepError
from lockstep.internals.accelerate import wrap_in_ddp
from lockstep.internals.torch import fix_bucket_order, zero_all
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.strategies.backends.base import BYSTANDER, Backend, Engine, ParameterHolder, Plan, Role
from lockstep.strategies.backends.replicated import ReplicatedEngine


class DdpEngine(ReplicatedEngine):
    """Drives DDP's reducer from `backward`. The wrapper's forward pass would decide too early whether to sync."""

    def __init__(self, plan: Plan, team: ProcessGroupTeam) -> None:
        super().__init__(plan)
        # Last parameter first, which is about the order in which gradients become ready.
        holder = ParameterHolder(slot.parameter for slot in reversed(self.trained))
        self.native = wrap_in_ddp(holder, team, init_sync=False, gradient_as_bucket_view=True)
        if not isinstance(self.native, torch.nn.parallel.DistributedDataParallel):
            raise LockstepError(f"Accelerate built a {type(self.native).__name__} where DDP was asked for.")
        fix_bucket_order(self.native)
        self._bucket_views: list[torch.Tensor | None] = [None] * len(self.trained)
        # Accumulating in the buckets takes two more passes over memory, which only a CPU is slow at.
        gradient_bytes = sum(slot.parameter.nbytes for slot in self.trained)
        self._spares_memory = team.device.type != "cpu" or not plan.fits_whole(gradient_bytes)

    @contextlib.contextmanager
    def backward_pass(self, role: Role) -> Iterator[None]:
        overlaps = role.is_target and role.is_last and role.overlaps
        if role.is_target and not overlaps and self._spares_memory:
            self._accumulate_in_buckets()
        if overlaps:
            self.native.reducer.prepare_for_backward([])
        with super().backward_pass(BYSTANDER if overlaps else role):
            yield
        if overlaps:
            self._finish([index for index, is_reached in enumerate(self.taps.reached) if not is_reached])
            self._is_reduced = True

    def reduce(self) -> None:
        self.native.reducer.prepare_for_backward([])
        self._finish(list(range(len(self.trained))))

    def release(self) -> None:
        super().release()
        self.native = None

    def _finish(self, missing: list[int]) -> None:
        # The reducer waits for every parameter, also for those that this rank didn't use.
        if missing:
            self.taps.visit(missing)
        self._bucket_views = [leaf.grad for leaf in self.taps.leaves]

    def _accumulate_in_buckets(self) -> None:
        """New gradients beside the buckets would take as much memory again."""
        pairs = zip(self.taps.leaves, self._bucket_views, strict=True)
        empty = [(leaf, view) for leaf, view in pairs if leaf.grad is None and view is not None]
        zero_all([view for _, view in empty])
        for leaf, view in empty:
            leaf.grad = view


class DdpBackend(Backend):
    team: ProcessGroupTeam

    def create_engine(self, plan: Plan) -> Engine:
        return DdpEngine(plan, self.team) if plan.trained else ReplicatedEngine(plan)
