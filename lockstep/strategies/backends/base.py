"""What a backend provides. Weighting, clipping, stepping and checkpoints are the same code for all."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.deferred import deferring
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.devices import memory_for_each_rank
from lockstep.ranks.mesh import ParallelMesh
from lockstep.shards import Shard
from lockstep.strategies.models.blocks import ShardingUnit, repeated_blocks
from lockstep.strategies.models.hooks import CallOrderChecksum, GradientHooks
from lockstep.strategies.models.parameters import ParamInfo

# A sharded backend keeps whole weights, or whole gradients, within an update if they take less than this
# part of a rank's memory.
SPARE_MEMORY = 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """A model on its way into an engine. Its parameters have yet to `materialize`."""

    module: nn.Module
    params: list[ParamInfo]
    units: list[ShardingUnit]
    # None for a frozen model.
    optimizer: Optimizer | None
    # Whether a frozen model stays in host memory.
    offload: bool
    comm: Communicator
    mesh: ParallelMesh
    config: StrategyConfig

    @property
    def trained(self) -> list[ParamInfo]:
        return [info for info in self.params if info.is_trained]

    def fits_whole(self, size_in_bytes: int, part: float = SPARE_MEMORY) -> bool:
        """Collective, since ranks with different devices must still decide alike."""
        capacity = memory_for_each_rank(self.comm.device, self.comm.local_size)
        return size_in_bytes <= part * min(self.comm.allgather_object(capacity))

    @property
    def weight_bytes(self) -> int:
        return sum(info.numel * info.compute_dtype.itemsize for info in self.params)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardMode:
    """One model's part in one backward pass."""

    # Whether gradients are added to this model. Otherwise they only flow through it.
    is_target: bool
    # Whether this pass is expected to be the update's last.
    is_last: bool
    # Whether it may communicate while the pass runs. Two models that did could interleave differently on
    # ranks that use different parameters.
    overlaps: bool


PASS_THROUGH = BackwardMode(is_target=False, is_last=False, overlaps=False)


class ParameterHolder(nn.Module):
    """What DDP and DeepSpeed wrap in place of the model, so that it keeps its class, hooks and methods."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)


class Engine(abc.ABC):
    """One model on one backend."""

    # This rank's part of each parameter's master. It stays the same memory for the engine's life.
    masters: dict[ParamInfo, Shard]
    # On the tensors that autograd adds gradients to, in the order of `plan.trained`.
    grad_hooks: GradientHooks
    # The backend's own object, such as a `DistributedDataParallel`.
    native: Any = None
    # Whether writing to the model's parameters changes the masters.
    parameters_are_masters = True
    # Whether there is room to gather all weights at once.
    can_gather = True

    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        self.comm = plan.comm
        self.mesh = plan.mesh
        self.trained = plan.trained
        self.order = CallOrderChecksum()

    @functools.cached_property
    def gradient_divisor(self) -> int:
        """What `gradients` divides their sum over ranks by. An engine that doesn't average sets this to 1."""
        return self.plan.mesh.gradient.size

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a method of the model, or of a part of it, with the weights in their compute type."""

    @abc.abstractmethod
    def backward_pass(self, mode: BackwardMode) -> contextlib.AbstractContextManager[None]:
        """Surrounds each backward pass, on all models of the strategy."""

    @abc.abstractmethod
    def gradients(self) -> list[torch.Tensor | None]:
        """Finish any reduction, and return the gradient of each trained master. None is zero. Collective."""

    @abc.abstractmethod
    def clear_gradients(self) -> None: ...

    @abc.abstractmethod
    def publish(self, *, everything: bool) -> None:
        """Compute with the masters' new values: those of trained parameters, or all. Collective."""

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, forward passes don't communicate. Entering is collective."""
        yield

    def release(self) -> None:
        """Take the engine's hooks off the model. Not collective."""
        self.grad_hooks.remove()


class ShardedEngine(Engine):
    """FSDP and ZeRO-3: blocks all-gather their weights as they run."""

    parameters_are_masters = False

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        self.can_gather = plan.fits_whole(plan.weight_bytes, part=0.4)
        self._mode = PASS_THROUGH
        # Whether a backward pass will still use the all-gathered weights.
        self._holds_weights = False
        self._gathered_depth = 0

    @abc.abstractmethod
    def _begin_gathered(self) -> None: ...

    @abc.abstractmethod
    def _end_gathered(self) -> None: ...

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if not self._gathered_depth:
            self.comm.roll_call("generate, or gathered")
            with self.comm.inside("all-gathering weights"):
                self._begin_gathered()
        self._gathered_depth += 1
        try:
            yield
        finally:
            self._gathered_depth -= 1
            if not self._gathered_depth:
                self._end_gathered()


class ModelAdapter(Protocol):
    """A change to how models compute that is the same on every backend, such as sequence parallelism."""

    def check(self, model: nn.Module) -> None:
        """Raise `ConfigError` for a model that it can't serve, and change nothing."""

    def apply(self, model: nn.Module) -> list[Any]:
        """Change the model, before it is compiled or sharded. Each result's `remove()` undoes a part."""


class Backend(abc.ABC):
    """One way to spread models over the ranks of a team."""

    # Whether each rank holds only part of the optimizer's state and gradients, and of the weights.
    shards_optimizer = False
    shards_weights = False
    # Whether torch's Adam is computed by DeepSpeed's kernel for the host.
    uses_host_adam = False

    def __init__(self, comm: Communicator, config: StrategyConfig) -> None:
        self.comm = comm
        self.config = config
        self.adapters: list[ModelAdapter] = []
        # The updates in one epoch of the last `accumulate`, where that is known.
        self.epoch_length: Callable[[], int | None] = lambda: None

    @abc.abstractmethod
    def create_engine(self, plan: ModelPlan) -> Engine:
        """Collective. A plan without trained slots is a frozen model."""

    def check(self, plan: ModelPlan) -> None:  # noqa: B027
        """Refuse a model that this backend can't serve, before anything in it changes."""

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        return repeated_blocks(model)

    def init_context(self, lazy: bool) -> contextlib.AbstractContextManager[None]:
        return deferring(new_parameters=lazy) if self.shards_weights else contextlib.nullcontext()

    def adopt_optimizer(self, optimizer: Optimizer, model: Any, scaler: Any, call: str) -> Any:
        """An `Update`, for a backend that steps in a way of its own. None for the usual one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the backend set up in this process."""
