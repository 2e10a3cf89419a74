"""What a backend provides. Weighting, clipping, stepping and checkpoints are the same code for all."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.deferred import deferring
from lockstep.ranks.devices import memory_for_each_rank
from lockstep.ranks.team import Team
from lockstep.shards import Shard
from lockstep.strategies.models.blocks import Unit, repeated_blocks
from lockstep.strategies.models.order import Order
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.models.taps import GradientTaps

# A sharded backend keeps whole weights, or whole gradients, within an update if they take less than this
# part of a rank's memory.
SPARE_MEMORY = 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A model on its way into an engine. Its parameters have yet to `arrive`."""

    module: nn.Module
    slots: list[Slot]
    units: list[Unit]
    # None for a frozen model.
    optimizer: Optimizer | None
    # Whether a frozen model stays in host memory.
    offload: bool
    team: Team
    config: StrategyConfig

    @property
    def trained(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.is_trained]

    def fits_whole(self, size_in_bytes: int, part: float = SPARE_MEMORY) -> bool:
        """Collective, since ranks with different devices must still decide alike."""
        capacity = memory_for_each_rank(self.team.device, self.team.local_size)
        return size_in_bytes <= part * min(self.team.allgather_object(capacity))

    @property
    def weight_bytes(self) -> int:
        return sum(slot.numel * slot.compute_dtype.itemsize for slot in self.slots)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Role:
    """One model's part in one backward pass."""

    # Whether gradients are added to this model. Otherwise they only flow through it.
    is_target: bool
    # Whether this pass is expected to be the update's last.
    is_last: bool
    # Whether it may communicate while the pass runs. Two models that did could interleave differently on
    # ranks that use different parameters.
    overlaps: bool


BYSTANDER = Role(is_target=False, is_last=False, overlaps=False)


class ParameterHolder(nn.Module):
    """What DDP and DeepSpeed wrap in place of the model, so that it keeps its class, hooks and methods."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)


class Engine(abc.ABC):
    """One model on one backend. Gradients are averaged over all ranks."""

    # This rank's part of each parameter's master. It stays the same memory for the engine's life.
    masters: dict[Slot, Shard]
    # On the tensors that autograd adds gradients to, in the order of `plan.trained`.
    taps: GradientTaps
    # The backend's own object, such as a `DistributedDataParallel`.
    native: Any = None
    # Whether writing to the model's parameters changes the masters.
    parameters_are_masters = True
    # Whether there is room to gather all weights at once.
    can_gather = True

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.team = plan.team
        self.trained = plan.trained
        self.order = Order()

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a method of the model, or of a part of it, with the weights in their compute type."""

    @abc.abstractmethod
    def backward_pass(self, role: Role) -> contextlib.AbstractContextManager[None]:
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
        self.taps.remove()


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

    def __init__(self, team: Team, config: StrategyConfig) -> None:
        self.team = team
        self.config = config
        self.adapters: list[ModelAdapter] = []
        # The updates in one epoch of the last `accumulate`, where that is known.
        self.epoch_length: Callable[[], int | None] = lambda: None

    @abc.abstractmethod
    def create_engine(self, plan: Plan) -> Engine:
        """Collective. A plan without trained slots is a frozen model."""

    def check(self, plan: Plan) -> None:  # noqa: B027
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
