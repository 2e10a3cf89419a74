"""What a backend provides. Weighting, clipping, stepping and checkpoints are the same code for all."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.deferred import deferring
from lockstep.models.blocks import ShardingUnit, repeated_blocks
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import CallOrderChecksum, GradientHooks
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import Holding, ParamRecord
from lockstep.parallel.pipeline.schedule import Pipeline
from lockstep.parallel.splits import ModelSplit
from lockstep.patches import Patches, do_nothing
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.devices import memory_for_each_rank
from lockstep.ranks.mesh import ParallelMesh
from lockstep.shards import Shard

# A sharded backend keeps whole weights, or whole gradients, within an update if they take less than this
# part of a rank's memory.
SPARE_MEMORY = 0.15


class SplitOptions(NamedTuple):
    """What `prepare` was told about splitting one model."""

    tp_plan: Any = None
    blocks_per_stage: Any = None


class BlockUse(Protocol):
    """The guard's part in the calls of a sharded block."""

    def enter(self) -> None: ...

    def leave(self) -> None: ...


class EngineCallbacks(NamedTuple):
    """What an engine that shards blocks needs from the router and the guard."""

    # Takes a block's call in as one from outside.
    route: Callable[..., Any]
    # Lets the caller's `torch.compile` see a call.
    compile_region: Callable[..., Any]
    block_use: Callable[[list[ParamInfo]], BlockUse]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """A model on its way into an engine. Its parameters have yet to `materialize`. Not collective."""

    module: nn.Module
    params: list[ParamInfo]
    units: list[ShardingUnit]
    # None for a frozen model, and the first where there are several.
    optimizer: Optimizer | None
    # Whether a frozen model stays in host memory.
    offload: bool
    comm: Communicator
    mesh: ParallelMesh
    config: StrategyConfig
    further_optimizers: tuple[Optimizer, ...] = ()
    # One for each of tensor, expert, pipeline and sequence parallelism that is in use.
    splits: tuple[ModelSplit, ...] = ()
    # Under another library's loop, seeding, buffers and packed documents stay as that library has them.
    is_bridged: bool = False
    # The model's undo stack, through which an engine changes modules.
    patches: Patches = dataclasses.field(default_factory=Patches)
    callbacks: EngineCallbacks | None = None

    @property
    def trained(self) -> list[ParamInfo]:
        """The parameters that the optimizer updates. Not collective."""
        return [info for info in self.params if info.is_trained]

    def fits_whole(self, size_in_bytes: int, part: float = SPARE_MEMORY) -> bool:
        """Whether `size_in_bytes` is at most this `part` of the smallest device's memory. Collective."""
        capacity = memory_for_each_rank(self.comm.device, self.comm.local_size)
        return size_in_bytes <= part * min(self.comm.allgather_object(capacity))

    @property
    def weight_bytes(self) -> int:
        """The size of all weights in their compute type. Not collective."""
        return sum(info.numel * info.compute_dtype.itemsize for info in self.params)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardMode:
    """One model's part in one backward pass. Not collective.

    Attributes:
        is_target: Whether gradients are added to this model. Otherwise they only flow through it.
        is_last: Whether this pass is expected to be the update's last.
        overlaps: Whether it may communicate while the pass runs. Two models that did could interleave their
            collectives differently on ranks that use different parameters.
    """

    is_target: bool
    is_last: bool
    overlaps: bool


PASS_THROUGH = BackwardMode(is_target=False, is_last=False, overlaps=False)


@dataclasses.dataclass
class EntryPoint:
    """A method of the model or of a part, as it is called from outside."""

    function: Callable[..., Any]
    module: nn.Module
    # The name of that method, and of the call in errors.
    method: str
    name: str
    is_whole_model: bool = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class ParameterHolder(nn.Module):
    """What DDP and DeepSpeed wrap in place of the model, so that it keeps its class, hooks and methods."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)


class Engine(abc.ABC):
    """One model on one backend: it places the weights and reduces the gradients. Building one is collective.

    Args:
        plan: The model. A subclass materializes its parameters, and sets `masters` and `grad_hooks`.

    Attributes:
        masters: This rank's shard of each parameter's master weights. It stays the same memory.
        grad_hooks: On the tensors that autograd accumulates gradients into, in the order of `plan.trained`.
        native: The backend's own object, such as a `DistributedDataParallel`.
        parameters_are_masters: Whether writing to the model's parameters changes the master weights.
        shards_weights: Whether they are whole only while a pass uses them.
        can_gather: Whether there is room to all-gather all weights at once.
        compute_weights: The copies that `call` swaps in for master weights, if it does.
    """

    masters: dict[ParamInfo, Shard]
    grad_hooks: GradientHooks
    native: Any = None
    parameters_are_masters = True
    shards_weights = False
    can_gather = True
    is_gathered = False
    compute_weights: ComputeWeights | None = None

    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        self.comm = plan.comm
        self.mesh = plan.mesh
        self.trained = plan.trained
        self.order = CallOrderChecksum()

    @functools.cached_property
    def gradient_divisor(self) -> int:
        """What `gradients` divides their sum over ranks by. Not collective.

        By default an engine averages. One that sums sets this to 1.
        """
        return self.plan.mesh.gradient.size

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function(*args, **kwargs)`, a method of the model or of a part, with the weights in their compute type.

        It is collective where weights are sharded.
        """

    @abc.abstractmethod
    def backward_pass(self, mode: BackwardMode) -> contextlib.AbstractContextManager[None]:
        """A context around each backward pass of the strategy, in which this model has `mode`. Collective."""

    @abc.abstractmethod
    def gradients(self) -> list[torch.Tensor | None]:
        """Finish any reduction, and return the gradient of each trained shard. None is zero. Collective."""

    def has_late_gradients(self) -> bool:
        """Whether `gradients` missed one here, which came after its parameter was reduced. Not collective."""
        return False

    def expect_late_gradients(self) -> None:  # noqa: B027
        """Some rank has late gradients, so the next `gradients` must reduce again. All call it. Not collective."""

    @abc.abstractmethod
    def clear_gradients(self) -> None:
        """Drop all gradients, reduced or not. Not collective."""

    @abc.abstractmethod
    def publish(self, *, everything: bool) -> None:
        """Compute with the new master weights from now on: the trained ones, or `everything`. Collective."""

    def assign(self, values: dict[ParamInfo, torch.Tensor]) -> None:
        """Make these whole `values`, which are equal on all ranks, the weights. Collective."""
        for info, value in values.items():
            self.masters[info].fill_from(value)
        self.publish(everything=True)

    def records(self) -> dict[ParamInfo, ParamRecord]:
        """What the model holds for each parameter between passes. Not collective."""
        drop = self.compute_weights.drop if self.compute_weights else do_nothing
        return {
            info: ParamRecord(
                holding=Holding.MASTER
                if self.parameters_are_masters or not info.is_trained
                else Holding.COPY,
                after_write=drop,
            )
            for info in self.plan.params
        }

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, forward passes don't communicate. Entering is collective."""
        yield

    def state_tensors(self) -> list[torch.Tensor]:
        """What `strategy.offloaded` moves beside parameters and `masters`, as gradients. Not collective."""
        gradients = [leaf.grad for leaf in self.grad_hooks.leaves if leaf.grad is not None]
        return gradients + (self.compute_weights.tensors() if self.compute_weights else [])

    def scratch_tensors(self) -> list[torch.Tensor]:
        """What `strategy.offloaded` frees, and allocates again with any values. Not collective."""
        return []

    def release(self) -> None:
        """Take the engine's hooks off the model. Not collective."""
        self.grad_hooks.remove()


class Backend(abc.ABC):
    """One way to spread models over the ranks of a job. Building one is collective.

    Args:
        comm: What the strategy's `connect` returned.
        config: The strategy's options.

    Attributes:
        shards_optimizer: Whether each rank holds only a shard of the optimizer's state and the gradients.
        shards_weights: Whether it also holds only a shard of the weights.
        uses_host_adam: Whether torch's Adam is computed by DeepSpeed's CPU kernel.
        reduces_sparse_gradients: Whether its engines take embeddings with `sparse=True`.
        keeps_own_weights: Whether its optimizer has further weights, which a change of the masters would reset.
        pipeline: The schedule of the stages, under pipeline parallelism.
    """

    shards_optimizer = False
    shards_weights = False
    uses_host_adam = False
    reduces_sparse_gradients = False
    keeps_own_weights = False
    pipeline: Pipeline | None = None

    def __init__(self, comm: Communicator, config: StrategyConfig) -> None:
        self.comm = comm
        self.config = config
        # The updates in one epoch of the last `accumulate`, where that is known.
        self.epoch_length: Callable[[], int | None] = lambda: None

    @abc.abstractmethod
    def create_engine(self, plan: ModelPlan) -> Engine:
        """The engine for `plan`, which is a frozen model if it has no trained parameters. Collective."""

    def check(self, plan: ModelPlan) -> None:  # noqa: B027
        """Look at `plan` before anything in its model changes. Not collective.

        Raises:
            ConfigError: This backend can't serve the model.
        """

    def find_splits(self, model: nn.Module, options: SplitOptions) -> list[ModelSplit]:
        """How `model` is split along the mesh's tensor, expert and pipeline dimensions. Not collective.

        Args:
            model: The user's model, which is left unchanged.
            options: What `prepare` was told about splitting it.

        Raises:
            ConfigError: It can't be.
        """
        return []

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        """The modules of `model` whose weights are all-gathered together. Not collective."""
        return repeated_blocks(model)

    def init_context(self, lazy: bool) -> contextlib.AbstractContextManager[None]:
        """What `strategy.init_context(lazy)` returns. Not collective."""
        return deferring(new_parameters=lazy) if self.shards_weights else contextlib.nullcontext()

    def backward_pass(
        self, loss: torch.Tensor, retain_graph: bool
    ) -> contextlib.AbstractContextManager[None]:
        """A context inside those of all engines, around the pass from `loss` with `retain_graph`. Collective."""
        return contextlib.nullcontext()

    def adopt_optimizer(self, optimizer: Optimizer, model: Any, scaler: Any, call: str) -> Any:
        """An `StepState`, for a backend that steps in a way of its own. None for the usual one. Collective.

        Args:
            optimizer: The user's.
            model: The prepared model.
            scaler: The strategy's loss scaler.
            call: The name of this model's step in errors.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the backend set up in this process. Not collective."""
