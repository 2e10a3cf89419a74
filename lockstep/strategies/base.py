"""The interface that a training loop is written against.

Each member checks its arguments and delegates: places to the mesh, collectives to the communicator, loaders
and windows to `data/`, models and updates to `training/`, and state to `checkpointing/`.
"""

import abc
import builtins
import contextlib
import functools
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lockstep import checkpointing, spans
from lockstep.checkpointing import CheckpointHandle
from lockstep.checkpointing.export import iter_full_weights
from lockstep.checkpointing.parts import TrainedOnly, without_mark
from lockstep.config import StrategyConfig, load_config, values
from lockstep.data import gathering
from lockstep.data.batches import to_device
from lockstep.data.context import DataContext
from lockstep.data.counts import count_labels, count_tokens
from lockstep.data.distribute import Weight
from lockstep.data.loader import PreparedLoader
from lockstep.data.mapping import map_batches
from lockstep.data.regrouping import Regrouper
from lockstep.data.windows import Windows, updates_per_epoch
from lockstep.errors import ConfigError, RankMismatchError, suggest, warn
from lockstep.models.buffer_rules import RULES
from lockstep.models.language_models import has_shifted_labels, has_unshifted_labels
from lockstep.monitoring import profiling
from lockstep.monitoring.progress import show_progress
from lockstep.monitoring.stats import RunStats
from lockstep.parallel.sequence.group import unsplit
from lockstep.ranks import live
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.mesh import ParallelMesh
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.rng import rank_seed, seed_rngs
from lockstep.strategies import ray_setup
from lockstep.strategies.backends.base import Backend, SplitOptions
from lockstep.strategies.backends.replicated import ReplicatedBackend
from lockstep.strategies.backends.split import SplitBackend
from lockstep.strategies.current import also_on_class
from lockstep.strategies.tracking import Trackers
from lockstep.strategies.training import editing, scoring, sync
from lockstep.strategies.training.average import Decay, ExponentialAverage
from lockstep.strategies.training.gather_for_loss import join_rows, refusing_gradients
from lockstep.strategies.training.offloading import offloaded
from lockstep.strategies.training.optimizers import recipes, schedules
from lockstep.strategies.training.parameter_norms import Norms, parameter_norms
from lockstep.strategies.training.planning import PrepareOptions
from lockstep.strategies.training.preparation import Models, Optimizers
from lockstep.strategies.training.regrouping import create_regrouper
from lockstep.strategies.training.router import FORWARD_PREFIX
from lockstep.strategies.training.state import TrainingState
from lockstep.strategies.training.step import StepResult

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

OPERATIONS = ("sum", "mean", "min", "max")


class DistributedStrategy(abc.ABC):
    """One way to run a training loop on a group of ranks. Get one from `create_strategy`. Collective.

    All ranks make each collective call, in the same order. Such a call raises `RankMismatchError` where the
    ranks are in different calls or one is gone, and `LockstepError` after `shutdown`. In the examples,
    `strategy` is `lockstep.create_strategy("ddp", device="cpu")` in one process.

    A subclass writes `connect`, and gets data-parallel training, loaders, metrics and checkpoints. It
    overrides `create_backend` to spread models in another way.

    Args:
        config: What `load_config` returned.
        **options: The options of `create_strategy`, which override `config`.

    Attributes:
        config: The resolved `StrategyConfig`.
        default_backend: What `config.backend` is for a registered subclass whose options don't say.

    Raises:
        ConfigError: An option is unknown, or can't be honoured on these ranks.
        RankMismatchError: The ranks were given different options, or one never arrived.
    """

    default_backend: ClassVar[str] = "local"

    def __init__(self, config: StrategyConfig | None = None, **options: Any) -> None:
        if not isinstance(config, StrategyConfig | None):
            raise ConfigError(
                f"{type(self).__name__} takes its options by keyword, not {config!r}. For a name, a dict or a "
                "file, call lockstep.create_strategy(spec, **options)."
            )
        self.config = config = load_config(config or self.default_backend, **options)
        with contextlib.ExitStack() as cleanup:
            self._communicator = comm = self.connect()
            cleanup.callback(comm.close)
            comm.require_equal("create_strategy", "configurations", config.fingerprint())
            self._parallel_mesh = self.create_mesh(comm)
            self._data = DataContext(self._parallel_mesh, config)
            backend = self.create_backend(self._parallel_mesh.gradient.comm)
            if self._parallel_mesh.splits_models:
                backend = SplitBackend(backend, self._parallel_mesh)
            cleanup.callback(backend.close)
            self._training = TrainingState(backend, self._data)
            cleanup.callback(self._training.close)
            self._trackers = Trackers(config, comm)
            cleanup.callback(self._trackers.close)
            if config.log_with:
                self._training.monitor.reports.sinks["log_with"] = self._trackers.log
            self._cleanup = cleanup.pop_all()
        if config.seed is not None:
            seed_rngs(rank_seed(config.seed, self._parallel_mesh.rng_rank), self.device)
        live.strategies.append(self)
        if comm.rank == 0:
            for note in config.notes:
                warn(note)

    # For subclasses

    @abc.abstractmethod
    def connect(self) -> Communicator:
        """Join the other ranks, as `self.config` asks. `shutdown` closes the result. Collective."""

    def create_mesh(self, comm: Communicator) -> ParallelMesh:
        """Arrange the ranks of `comm` into the dimensions that `self.config` asks for. Collective.

        Raises:
            ConfigError: They don't divide the world size, or need process groups that `comm` lacks.
        """
        option = next(iter(self.config.parallel_sizes.in_use()), None)
        if option and not isinstance(comm, ProcessGroupCommunicator):
            raise ConfigError(
                f"{type(self).__name__} has no {option.partition('_')[0]} parallelism. "
                "Use 'ddp', 'fsdp' or a ZeRO stage."
            )
        return ParallelMesh.from_config(comm, self.config)

    def create_backend(self, comm: Communicator) -> Backend:
        """How models are spread over the ranks of `comm`. By default each rank holds a replica. Collective.

        Raises:
            ConfigError: The options ask for a backend that this class lacks.
        """
        if self.config.backend != "local":
            raise ConfigError(
                f"{type(self).__name__} has no {self.config.backend!r} backend. Leave out the options that "
                f"ask for it, or call lockstep.create_strategy({self.config.backend!r})."
            )
        return ReplicatedBackend(comm, self.config)

    # Where am I

    def rank(self) -> int:
        """This process's global rank. Not collective."""
        return self._communicator.rank

    def size(self) -> int:
        """The world size. Not collective."""
        return self._communicator.size

    def local_rank(self) -> int:
        """This process's rank on its machine. Not collective."""
        return self._communicator.local_rank

    def local_size(self) -> int:
        """The number of ranks on this machine. Not collective."""
        return self._communicator.local_size

    def is_coordinator(self) -> bool:
        """Whether this is rank 0. Not collective."""
        return self.rank() == 0

    def data_parallel_rank(self) -> int:
        """Which part of the data this rank reads. Ranks that share a sequence have the same. Not collective."""
        return self._parallel_mesh.data.rank

    def data_parallel_size(self) -> int:
        """The number of parts into which the data is split. Not collective."""
        return self._parallel_mesh.data.size

    def data_parallel_group(self) -> Any:
        """The process group with one rank for each part of the data. None under `local`. Not collective."""
        return self._parallel_mesh.data.group

    def sequence_parallel_rank(self) -> int:
        """Which slice of each sequence this rank holds. Not collective."""
        return self._parallel_mesh.sequence.rank

    def sequence_parallel_group(self) -> Any:
        """The process group that shares this rank's sequences, or None where none is shared. Not collective."""
        return self._parallel_mesh.sequence.group

    def tensor_parallel_rank(self) -> int:
        """Which slice of each split matrix this rank holds. Not collective."""
        return self._parallel_mesh.tensor.rank

    def expert_parallel_rank(self) -> int:
        """Which part of each layer's experts this rank holds. Not collective."""
        return self._parallel_mesh.expert.rank

    def pipeline_parallel_rank(self) -> int:
        """This rank's stage. Not collective."""
        return self._parallel_mesh.pipeline.rank

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on. Not collective."""
        return self._communicator.device

    @property
    def backend(self) -> str:
        """One of "local", "ddp", "fsdp" and "deepspeed". Not collective."""
        return self.config.backend

    # Collectives

    def barrier(self) -> None:
        """Wait until all ranks are here. Collective."""
        self._training.comm.roll_call("barrier")

    def allreduce(self, t: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """All-reduce into a new tensor, which is returned. Collective.

        Args:
            t: A tensor with the same shape, dtype and kind of device on all ranks.
            op: "sum", "mean", "min" or "max".

        Raises:
            ConfigError: `t` is no tensor, or `op` is unknown.

        Examples:
            >>> strategy.allreduce(torch.tensor([1.0, 2.0]), op="mean")
            tensor([1., 2.])
        """
        _require(t, torch.Tensor, 'allreduce(tensor, op="sum")')
        if op not in OPERATIONS:
            raise ConfigError(f"allreduce has no op {op!r}. {suggest(op, OPERATIONS)}")
        self._training.comm.roll_call(f"allreduce ({op}) of {_describe(t)}")
        # Neither NCCL nor gloo reduces these two types.
        result = t.detach().to(torch.int64 if t.dtype in (torch.bool, torch.int16) else t.dtype, copy=True)
        self._communicator.allreduce_(result, "sum" if op == "mean" else op)
        if op == "mean":
            return result / self.size()
        # Adding booleans counts them, as `torch.sum` does.
        return result if op == "sum" and t.dtype == torch.bool else result.to(t.dtype)

    def broadcast(self, t: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Overwrite `t` with that of the rank `src`, and return it. Collective.

        Raises:
            ConfigError: `t` is no tensor, or `src` is no rank.
        """
        _require(t, torch.Tensor, "broadcast(tensor, src=0), or broadcast_object(value)")
        if type(src) is not int or not 0 <= src < self.size():
            raise ConfigError(f"broadcast's src must be a rank from 0 to {self.size() - 1}, not {src!r}.")
        self._training.comm.roll_call(f"broadcast from rank {src} of {_describe(t)}")
        self._communicator.broadcast_(t, src)
        return t

    def allgather(self, t: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's `t`, in rank order. Their shapes may differ. Collective.

        A backward pass through them raises: use `gather_for_loss` for that.

        Raises:
            ConfigError: `t` is no tensor.
        """
        _require(t, torch.Tensor, "allgather(tensor), or allgather_object(value)")
        self._training.comm.roll_call(f"allgather of {t.device.type} tensors")
        return refusing_gradients(t, self._communicator.allgather(t))

    def broadcast_object(self, v: T, name: str | None = None) -> T:
        """The coordinator's `v`, on every rank. Collective.

        Args:
            v: Any picklable value. Its CUDA tensors arrive on each rank's own GPU. Other ranks' values are ignored.
            name: A label that must be the same on all ranks, and appears in errors.

        Raises:
            ConfigError: `name` is no string.
        """
        if not isinstance(name, str | None):
            raise ConfigError(
                f"broadcast_object's second argument is a name, not {name!r}. It always sends from the "
                "coordinator: call it as broadcast_object(value)."
            )
        self._training.comm.roll_call(f"broadcast_object ({name})" if name else "broadcast_object")
        return self._communicator.broadcast_object(v)

    def allgather_object(self, v: T) -> list[T]:
        """Every rank's picklable `v`, in rank order. CUDA tensors arrive on this rank's GPU. Collective."""
        return self._training.comm.exchange("allgather_object", v)

    def return_first(self, fn: Callable[..., T]) -> Callable[..., T | None]:
        """Wrap `fn` so that all ranks run it, and only the coordinator gets its result. Not collective.

        Raises:
            ConfigError: `fn` is not callable.
        """
        if not callable(fn):
            raise ConfigError(
                f"return_first wraps a function, not {fn!r}. Call it as return_first(fn)(*args)."
            )

        @functools.wraps(fn)
        def wrapped(*args: Any, **kwargs: Any) -> T | None:
            result = fn(*args, **kwargs)
            return result if self.is_coordinator() else None

        return wrapped

    @contextlib.contextmanager
    def coordinator_first(self) -> Iterator[None]:
        """A context that other ranks enter once the coordinator has left it, as for a download. Collective.

        Raises:
            RankMismatchError: On the other ranks, where the coordinator failed inside.
        """
        comm = self._training.comm
        if not self.is_coordinator():
            if comm.roll_call("coordinator_first", [False])[0][0]:
                raise RankMismatchError("The coordinator failed inside coordinator_first: see its error.")
            yield
            return
        try:
            yield
        except Exception as error:
            # After a mismatch the others have had the same error, and wait no more.
            if not isinstance(error, RankMismatchError):
                comm.roll_call("coordinator_first", [True])
            raise
        comm.roll_call("coordinator_first", [False])

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Pass `args` and `kwargs` to `print`, on the coordinator only. Not collective."""
        if self.is_coordinator():
            builtins.print(*args, **kwargs)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Write the coordinator's `values` at `step` to the trackers of `log_with`. Not collective.

        Raises:
            ConfigError: A value is no number, or `step` is no whole one.
        """
        self._training.require_running()
        self._trackers.log(values, step)

    # Set-up

    def init_context(self, lazy: bool = False) -> contextlib.AbstractContextManager[None]:
        """A context to build models in, so that FSDP and ZeRO-3 never hold a whole one. Not collective.

        Args:
            lazy: Also defer the initialisation of new parameters, which changes their random values.
        """
        return self._training.backend.init_context(lazy)

    def prepare(
        self,
        model: M,
        optimizer: Any = None,
        base_learning_rate: float | None = None,
        *,
        trainer_config: Any = None,
        tp_plan: Mapping[str, str] | None = None,
        blocks_per_stage: Sequence[int] | None = None,
    ) -> tuple[M, Any]:
        """Distribute a model for training, from the coordinator's weights. Collective.

        Args:
            model: A plain module. It comes back as the same object, with no wrapper.
            optimizer: A torch optimizer on the model, a list of them over disjoint parameters, a function from
                the model to either, a framework's trainer config, or None for a DeepSpeed file's `optimizer` block.
            base_learning_rate: The learning rate for a trainer config or an `optimizer` block.
            trainer_config: Another name for such an `optimizer`.
            tp_plan: For `tensor_parallel_size`: styles such as "colwise", by the names of layers, with `*` for a
                block's number. None is a transformers model's own plan.
            blocks_per_stage: For `pipeline_parallel_size`: how many blocks each stage gets. None balances their cost.

        Returns:
            The model, and its optimizer or their list.

        Raises:
            ConfigError: The model is wrapped or already prepared, or the backend can't serve it or its
                optimizer.
            RankMismatchError: The ranks' models or optimizers differ.

        Examples:
            >>> model = nn.Linear(4, 2)
            >>> same, optimizer = strategy.prepare(model, lambda m: torch.optim.AdamW(m.parameters()))
            >>> same is model
            True
        """
        self._training.require_new(model, "prepare(model, optimizer)")
        if optimizer is not None and trainer_config is not None:
            raise ConfigError("prepare got both an optimizer and a trainer_config. Pass only one of them.")
        recipe = trainer_config if optimizer is None else optimizer
        built = recipes.build_optimizer(model, recipe, base_learning_rate, self.config)
        self._training.add(
            model, recipes.as_list(built), PrepareOptions(splitting=SplitOptions(tp_plan, blocks_per_stage))
        )
        return model, built

    def prepare_eval(
        self,
        model: M,
        offload: bool = False,
        *,
        mixed_precision: str | None = None,
        tp_plan: Mapping[str, str] | None = None,
        blocks_per_stage: Sequence[int] | None = None,
    ) -> M:
        """Distribute a frozen model, such as a teacher, and return it in eval mode. Collective.

        Args:
            model: A plain module. FSDP and ZeRO-3 shard it.
            offload: Keep its weights in host memory between uses.
            mixed_precision: "no", "bf16", "fp16" or "fp8" for this model. None is the strategy's.
            tp_plan: As in `prepare`.
            blocks_per_stage: As in `prepare`.

        Raises:
            ConfigError: The model is wrapped or already prepared, or the backend can't serve it.
            RankMismatchError: The ranks' models differ.

        Examples:
            >>> teacher = strategy.prepare_eval(nn.Linear(4, 2))
            >>> teacher.training, teacher.weight.requires_grad
            (False, False)
        """
        self._training.require_new(model, "prepare_eval(model)")
        _require(offload, bool, "prepare_eval(model, offload=True)")
        precision = (
            None if mixed_precision is None else values.as_precision("mixed_precision", mixed_precision)
        )
        splitting = SplitOptions(tp_plan, blocks_per_stage)
        self._training.add(
            model, [], PrepareOptions(offload=offload, mixed_precision=precision, splitting=splitting)
        )
        return model.eval()

    def create_ema(self, model: nn.Module, decay: Decay) -> ExponentialAverage:
        """An exponential moving average that starts as the trained weights of `model`, sharded. Not collective.

        Args:
            model: A model from `prepare`.
            decay: A number from 0 to 1, or a function from the count of earlier updates to one.

        Raises:
            ConfigError: The model is not trained, or the decay is out of range.

        Examples:
            >>> model, _ = strategy.prepare(nn.Linear(4, 2), lambda m: torch.optim.SGD(m.parameters()))
            >>> ema = strategy.create_ema(model, 0.99)
            >>> ema.update()
            >>> with ema.applied():
            ...     strategy.export(model, "averaged")
        """
        right_call = "create_ema(model, 0.999)"
        prepared = self._training.model(model, right_call)
        self._training.targets(model, right_call)
        if self._training.backend.keeps_own_weights:
            raise ConfigError(
                "Applying an average would reset ZenFlow's weights on the host. Use another backend."
            )
        return ExponentialAverage(prepared, decay)

    def mark_forward_method(self, model: nn.Module, name: str) -> None:
        """Run the method `name` of a prepared `model` as a forward pass, with its weights. Not collective.

        This is for a method that reads parameters itself, and not through a call of a submodule. One whose
        name starts with `forward_` is marked already.

        Raises:
            ConfigError: The model is not prepared, or has no such method.
        """
        prepared = self._training.model(model, 'mark_forward_method(model, "encode")')
        if isinstance(name, str) and name.startswith(FORWARD_PREFIX) and name in vars(prepared.module):
            return
        if not isinstance(name, str) or not inspect.ismethod(getattr(model, name, None)):
            raise ConfigError(
                f'{name!r} is not an unmarked method of the model. Call mark_forward_method(model, "encode").'
            )
        prepared.mark_forward_method(name)

    def merge_buffers(self, target: nn.Module | torch.Tensor, how: str) -> None:
        """Say how `step` joins persistent buffers that each rank changes by its own batches. Collective.

        Norm layers' statistics, power iterations and quantization observers need no such call.

        Args:
            target: A trained model, one of its modules, or a buffer. Layers of those known kinds inside a module keep
                their own rule.
            how: "sum" adds up the ranks' changes. "mean", "min", "max" and "coordinator" take that value.

        Raises:
            ConfigError: `how` is unknown, or `target` holds no persistent buffer of a trained model.

        Examples:
            >>> model = nn.Linear(4, 2)
            >>> model.register_buffer("seen", torch.tensor(0))
            >>> model, _ = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters()))
            >>> strategy.merge_buffers(model.seen, "sum")
        """
        if how not in RULES:
            raise ConfigError(f"merge_buffers has no rule {how!r}. {suggest(how, RULES)}")
        self._training.merge_buffers(target, how)

    def prepare_loader(self, loader: DataLoader, *, sharded: bool | None = None) -> PreparedLoader:
        """Deal the micro-batches that one process would get to the ranks, in turn. Collective.

        Args:
            loader: A plain `DataLoader`. It needs no `DistributedSampler`, and one is recognised.
            sharded: Whether each rank already reads only its own part. An iterable dataset must say.

        Raises:
            ConfigError: `loader` is no `DataLoader`, or its order can't be shared between ranks.
            RankMismatchError: The ranks' loaders differ in length or batch size.

        Examples:
            >>> loader = strategy.prepare_loader(DataLoader(range(5), batch_size=2))
            >>> [batch.tolist() for batch in loader], loader.epoch
            ([[0, 1], [2, 3], [4]], 1)
        """
        if isinstance(loader, PreparedLoader) and loader.context is self._data:
            return loader
        return PreparedLoader(loader, self._data, sharded=sharded)

    def prepare_metric(self, metric: T) -> T:
        """Make a torchmetrics `metric` or collection compute what one process would. Not collective.

        It comes back on the device. It ignores filler, and its `compute` is collective.

        Raises:
            ConfigError: It is no `Metric` or `MetricCollection`.
        """
        from lockstep.data.metrics import prepare_metric

        return prepare_metric(metric, self._data)

    def create_scheduler(self, optimizer: Optimizer, **settings: Any) -> Any:
        """Build the schedule of the DeepSpeed config's `scheduler` block, for you to step. Not collective.

        Without this call, `step` applies the block by itself.

        Args:
            optimizer: What `prepare` returned.
            **settings: Values for the block's "auto" entries, such as `total_num_steps`.

        Raises:
            ConfigError: There is no such block, or a value is missing or conflicts with it.
        """
        scheduler = schedules.create_scheduler(self.config, optimizer, **settings)
        self._training.schedules.are_automatic = False
        return scheduler

    def to_device(self, x: T, device: torch.device | str | None = None) -> T:
        """Move a module or a nested batch `x` to `device`, by default this rank's. Not collective.

        Raises:
            ConfigError: `x` is a prepared model, and `device` is not of its kind.
        """
        target = self.device if device is None else torch.device(device)
        if not self._training.live_model(x):
            return to_device(x, target)
        if target.type != self.device.type:
            raise ConfigError(
                f"A prepared model can't move to {target}. For a copy on the CPU, call "
                "strategy.extract_model_for_serialization(model)."
            )
        return x

    def set_batch_size(self, model: nn.Module, batch_size: int) -> None:
        """Set the micro-batch size for batches that don't come from a prepared loader. Not collective.

        Args:
            model: Any module. The size holds for the whole strategy.
            batch_size: The samples in one micro-batch.

        Raises:
            ConfigError: The size doesn't divide `global_batch_size`.
        """
        _require(model, nn.Module, "set_batch_size(model, batch_size)")
        _require_count(batch_size, "The batch size")
        self._data.window_size(batch_size)
        self._data.micro_batch_size = batch_size

    def sync_model(self, model: nn.Module) -> None:
        """Broadcast the coordinator's buffers of `model`, and its weights unless they are sharded. Collective.

        Raises:
            ConfigError: `model` is no module.
        """
        _require(model, nn.Module, "sync_model(model)")
        sync.sync_model(self._training, model)

    def sync_optimizer(self, optimizer: Optimizers) -> None:
        """Broadcast the coordinator's settings of `optimizer`, and its state unless it is sharded. Collective.

        Raises:
            ConfigError: `optimizer` is no torch optimizer.
        """
        for each in recipes.as_list(optimizer):
            _require(each, Optimizer, "sync_optimizer(optimizer)")
            sync.sync_optimizer(self._training, each)

    # Training

    @property
    def gradient_accumulation_steps(self) -> int:
        """The most micro-batches that one rank gets in an update. Not collective.

        Raises:
            ConfigError: `global_batch_size` is set, and the micro-batch size is not yet known.
        """
        return math.ceil(self._data.window_size() / self._data.size)

    def accumulate(
        self,
        batches: Iterable[Any],
        weight: Weight | None = None,
        *,
        steps: int | None = None,
        drop_last: bool = False,
        max_tokens: int | None = None,
    ) -> Windows:
        """Gradient accumulation: one pass over `batches`, as one window for each update. Collective.

        Args:
            batches: A prepared loader, or any iterable of this rank's own batches.
            weight: Returns what a batch's mean loss is taken over. By default that is the labels of a transformers
                model's own loss or of one mean `cross_entropy`, and for any other loss the samples.
            steps: The micro-batches on each rank in one update, in place of the strategy's.
            drop_last: Leave out a last window that lacks a micro-batch, or has a short one.
            max_tokens: Regroup each update's rows over the ranks, into micro-batches of at most this many
                positions, padding included. The batches must be mappings with an `attention_mask`. None is the
                strategy's option.

        Returns:
            An iterable of windows. Each is an iterable of this rank's micro-batches, on the device. Its `len()`
            is the windows that will come, and its `per_epoch` those of a full epoch.

        Raises:
            ConfigError: `batches` is an unsharded `DataLoader` on several ranks, the sizes conflict, or a batch
                can't be regrouped without changing the result.

        Examples:
            >>> model, optimizer = strategy.prepare(nn.Linear(4, 1), lambda m: torch.optim.SGD(m.parameters()))
            >>> loader = strategy.prepare_loader(DataLoader(torch.ones(10, 4), batch_size=2))
            >>> for window in strategy.accumulate(loader, steps=2):
            ...     for batch in window:
            ...         strategy.backward(model(batch).square().mean(), model)
            ...     print(len(window), strategy.step(optimizer).skipped)
            ...     strategy.zero_grad(optimizer)
            2 False
            2 False
            1 False
        """
        if weight is not None and not callable(weight):
            raise ConfigError(
                f"accumulate's second argument is a function of a batch, not {weight!r}. Call it as "
                "accumulate(loader, weight=lockstep.count_tokens), or accumulate(loader, steps=4)."
            )
        if steps is not None:
            _require_count(steps, "accumulate's steps")
        _require(drop_last, bool, "accumulate(loader, drop_last=True)")
        trained = [update.model.module for update in self._training.updates]
        # One of the two counts a causal language model's labels, and the other those of all other kinds.
        misfits = {count_tokens: has_unshifted_labels, count_labels: has_shifted_labels}
        is_misfit = any(weight is count and any(map(is_kind, trained)) for count, is_kind in misfits.items())
        windows = Windows(
            batches,
            weight=weight,
            steps=steps,
            context=self._data,
            drop_last=drop_last,
            regroup=self._regrouper(max_tokens, weight, self._training.models),
            yields_to_own_loss=is_misfit,
        )
        self._training.backend.epoch_length = functools.partial(updates_per_epoch, windows)
        return windows

    def _regrouper(
        self, max_tokens: int | None, weight: Weight | None, models: list[Any]
    ) -> Regrouper | None:
        limit = self.config.max_tokens if max_tokens is None else max_tokens
        if limit is None:
            return None
        _require_count(limit, "max_tokens")
        return create_regrouper(models, limit, weight, self._data)

    def no_sync(self, model: Models = None) -> contextlib.AbstractContextManager[None]:
        """A context whose backward passes put off their gradient reduction. Results don't change.

        It is not collective, but all ranks must use it for the same passes.

        Args:
            model: One trained model, a list, or None for all.

        Raises:
            ConfigError: A model is frozen or not prepared.
        """
        return self._training.no_sync(self._training.targets(model, "no_sync(model)"))

    @contextlib.contextmanager
    def prepare_model_update(self, model: Models, should_step: bool) -> Iterator[None]:
        """`no_sync` on `model` unless `should_step`, also for the next `backward` after it. Not collective.

        It is for a framework that wraps only the forward pass.

        Raises:
            ConfigError: A model is frozen or not prepared.
        """
        for update in self._training.targets(model, "prepare_model_update(model, should_step)"):
            update.defers_next_sync = not should_step
        with contextlib.nullcontext() if should_step else self.no_sync(model):
            yield

    def backward(
        self,
        loss: torch.Tensor,
        model: Models = None,
        *,
        share: float | None = None,
        retain_graph: bool = False,
    ) -> None:
        """Accumulate the gradient of `loss` times its share of the update. It never steps. Collective.

        Args:
            loss: The mean loss of the current micro-batch, as a tensor of one element.
            model: One trained model, a list, or None for all. Gradients only flow through other models.
            share: In a window, it replaces the batch's fraction of the update on all ranks. Outside one it
                replaces `1 / gradient_accumulation_steps`, and data-parallel ranks are averaged.
            retain_graph: As in PyTorch.

        Raises:
            ConfigError: The loss is no scalar or has no gradient, a model is frozen or not prepared, or there is a
                pipeline, which needs `forward_backward`.
            LockstepError: It is called in a window but outside the loop over its batches.

        Examples:
            >>> model, _ = strategy.prepare(nn.Linear(2, 1), lambda m: torch.optim.SGD(m.parameters()))
            >>> strategy.backward(model(torch.ones(2)).sum(), model, share=0.5)
            >>> strategy.full_gradient(model.weight)
            tensor([[0.5000, 0.5000]])
        """
        _checked_loss(loss, "backward(loss, model)")
        if share is not None and not (_is_number(share) and 0 <= share < math.inf):
            raise ConfigError(f"backward's share must be a number from 0 up, not {share!r}.")
        self._training.backward(loss, model, None if share is None else float(share), retain_graph)

    def forward_backward(
        self, window: Iterable[Any], fn: Callable[[Any], torch.Tensor], model: Models = None
    ) -> None:
        """Call `backward(fn(batch), model)` for each batch of `window`, or run a pipeline's schedule. Collective.

        Args:
            window: What `accumulate` yields.
            fn: Calls the model on a batch, and returns its mean loss. Under a pipeline it makes one call of one
                model and no collective call, and only the last stage runs what follows that call.
            model: As in `backward`.

        Raises:
            ConfigError: `fn` returns no scalar with a gradient, or a model is frozen or not prepared.
            LockstepError: The model or `fn` can't run in stages.

        Examples:
            >>> model, optimizer = strategy.prepare(nn.Linear(2, 1), lambda m: torch.optim.SGD(m.parameters()))
            >>> for window in strategy.accumulate([torch.ones(3, 2)]):
            ...     strategy.forward_backward(window, lambda batch: model(batch).mean())
            ...     strategy.step(optimizer).weight
            3.0
        """
        right_call = "forward_backward(window, lambda batch: model(**batch).loss)"
        if not callable(fn) or isinstance(window, Mapping | torch.Tensor) or not isinstance(window, Iterable):
            raise ConfigError(
                f"forward_backward takes a window of batches and a function. Call it as {right_call}."
            )
        self._training.forward_backward(window, lambda batch: _checked_loss(fn(batch), right_call), model)

    def gather_for_loss(self, x: torch.Tensor) -> torch.Tensor:
        """The current batch's rows of `x` from all data-parallel ranks, in order and without filler. Collective.

        It is differentiable. A loss on the result, passed to `backward` on every rank, gives the update of one
        process on the joined batch.

        Raises:
            ConfigError: `x` is no tensor, or the ranks' rows differ in shape.

        Examples:
            >>> model, _ = strategy.prepare(nn.Linear(4, 2), lambda m: torch.optim.SGD(m.parameters()))
            >>> features = strategy.gather_for_loss(model(torch.eye(4)))
            >>> strategy.backward(nn.functional.cross_entropy(features @ features.T, torch.arange(4)), model)
        """
        _require(x, torch.Tensor, "gather_for_loss(features), once for each tensor")
        self._training.require_running()
        return join_rows(x, self._data, self._training.joined_rows)

    def full_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """A copy of the whole, reduced and unscaled gradient of `parameter` so far. Collective.

        It is None where plain PyTorch would have none.

        Raises:
            ConfigError: `parameter` belongs to no prepared model.
        """
        update, info = self._training.locate(parameter)
        return update.full_gradient(info) if update and info.is_trained else None

    def step(
        self,
        optimizer: Optimizers,
        closure: Callable[[], Any] | None = None,
        *,
        max_grad_norm: float | None = None,
    ) -> StepResult:
        """Finish reducing the gradients, clip them, and update the weights. Collective.

        Args:
            optimizer: What `prepare` returned. A list is clipped by its joint norm.
            closure: A function that is called once, first.
            max_grad_norm: Clip the global norm to this. None is the strategy's option, and `math.inf` is no
                clipping.

        Returns:
            The update's loss and gradient norm, and whether it was skipped for a non-finite gradient.

        Raises:
            ConfigError: The optimizer is not prepared, `max_grad_norm` is not above 0, or the losses need a `weight`.
            LockstepError: Parameters or gradients were changed in a way that the backend can't follow, or
                `max_skipped_updates` updates in a row were not finite.
            RankMismatchError: The ranks differ in their settings, their weights, buffers that have no rule, or their
                calls of a sharded model.

        Examples:
            >>> model, optimizer = strategy.prepare(nn.Linear(3, 1), lambda m: torch.optim.SGD(m.parameters()))
            >>> strategy.backward(model(torch.ones(3)).sum(), model)
            >>> strategy.step(optimizer, max_grad_norm=1.0).grad_norm
            2.0
        """
        self._training.require_running()
        self._training.update_of(optimizer, "step(optimizer)", needs_all=True)
        if closure is not None and (not callable(closure) or isinstance(closure, nn.Module)):
            raise ConfigError(
                f"step's second argument is a closure, not a {type(closure).__name__}. Call it as "
                "step(optimizer, max_grad_norm=1.0)."
            )
        if max_grad_norm is not None and not (_is_number(max_grad_norm) and max_grad_norm > 0):
            raise ConfigError(
                f"max_grad_norm must be above 0, not {max_grad_norm!r}. Use math.inf for no clipping."
            )
        if closure is not None:
            with torch.enable_grad():
                closure()
        limit = self.config.max_grad_norm if max_grad_norm is None else float(max_grad_norm)
        # Only now, since the closure's forward pass may have prepared the model again.
        return self._training.step(self._training.update_of(optimizer, "step(optimizer)"), limit)

    def zero_grad(self, optimizer: Optimizers) -> None:
        """Drop the gradients of `optimizer`'s model, also those that the backend holds. Not collective.

        Raises:
            ConfigError: The optimizer is not prepared.
        """
        self._training.update_of(optimizer, "zero_grad(optimizer)").zero_grad()

    def edit(self, *targets: nn.Module | torch.Tensor) -> contextlib.AbstractContextManager[None]:
        """A context in which to change weights in place. Collective.

        Inside, the parameters of `targets` are the whole master weights, and gradients are off. At the end, the
        coordinator's values become the weights. After an exception on any rank, they are unchanged.

        Args:
            *targets: Prepared models, their submodules or their parameters.

        Raises:
            ConfigError: A target is no part of a prepared model.
            LockstepError: It is used between `backward` and `step`, or a shape was changed.

        Examples:
            >>> model, _ = strategy.prepare(nn.Linear(4, 2), lambda m: torch.optim.SGD(m.parameters()))
            >>> with strategy.edit(model.bias):
            ...     _ = model.bias.clamp_(1.0, 2.0)
            >>> strategy.full_state_dict(model)["bias"]
            tensor([1., 1.])
        """
        return editing.edit(self._training, targets)

    def wait_optimizer_synced(self, optimizer: Optimizers) -> None:
        """Finish reducing the gradients of `optimizer` now, as before clipping them by hand. Collective.

        Raises:
            ConfigError: The optimizer is not prepared.
        """
        update = self._training.update_of(optimizer, "wait_optimizer_synced(optimizer)")
        update.finish_reduction("wait_optimizer_synced")

    def prepare_optimizer_update(self, optimizer: Optimizers) -> contextlib.AbstractContextManager[None]:
        """An empty context, for frameworks that wrap the step of `optimizer` in one. Not collective.

        Raises:
            ConfigError: The optimizer is not prepared.
        """
        self._training.update_of(optimizer, "prepare_optimizer_update(optimizer)")
        return contextlib.nullcontext()

    # Post-training

    def log_probs(
        self, model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0, entropy: bool = False
    ) -> Any:
        """Each token's log-probability given those before it, without whole logits. Differentiable and collective.

        Args:
            model: A prepared causal language model, trained or frozen.
            batch: Its `input_ids`, and any other fields that the model takes, such as `attention_mask`,
                `position_ids` and images. Tokens whose `labels` are -100 are not scored.
            temperature: The logits are divided by it.
            entropy: Also return the entropy of the distribution that each token was scored under.

        Returns:
            An fp32 tensor shaped like `input_ids`, or with `entropy` a pair of them. They are 0 at a row's first
            token, on padding, and where the labels are -100.

        Raises:
            ConfigError: The model is not prepared, has no output layer or needs its whole logits, the batch lacks
                `input_ids`, or `temperature` is not above 0.

        Examples:
            >>> bigrams = strategy.prepare_eval(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8)))
            >>> strategy.log_probs(bigrams, {"input_ids": torch.tensor([[3, 1, 4]])}) < 0
            tensor([[False,  True,  True]])
        """
        prepared = self._training.current(model, "log_probs(model, batch)")
        if not (_is_number(temperature) and 0 < temperature < math.inf):
            raise ConfigError(f"log_probs' temperature must be a number above 0, not {temperature!r}.")
        _require(entropy, bool, "log_probs(model, batch, entropy=True)")
        group = self._training.sequence_group
        scores = scoring.log_probs(prepared, batch, group, temperature=float(temperature), entropy=entropy)
        return (scores["log_probs"], scores["entropy"]) if entropy else scores["log_probs"]

    def map(
        self, fn: Callable[[Any], T], batches: Iterable[Any], *, max_tokens: int | None = None
    ) -> list[T]:
        """Call `fn` without gradients on this rank's `batches`, of which ranks may have any number. Collective.

        Args:
            fn: Takes a batch on the device. With `max_tokens` it returns a tensor or a list with an entry for each
                row, or a container of those.
            batches: A prepared loader, or any iterable of this rank's own batches.
            max_tokens: Regroup the rows as `accumulate` does. None is the strategy's option.

        Returns:
            One result for each of `batches`, as if `fn` had been called on it. After regrouping, a result for each
            position has the batch's own shape again, with 0 at its padding.

        Raises:
            ConfigError: A batch can't be regrouped, or a result has no entry for each row.

        Examples:
            >>> ids = torch.tensor([[5, 6, 7], [8, 0, 0]])
            >>> batch = {"input_ids": ids, "attention_mask": ids > 0}
            >>> strategy.map(lambda batch: batch["input_ids"] + 1, [batch], max_tokens=3)
            [tensor([[6, 7, 8],
                    [9, 0, 0]])]
        """
        self._training.require_running()
        if not callable(fn):
            raise ConfigError(f"map's first argument is a function, not {fn!r}. Call it as map(fn, batches).")
        callable_models = [model for model in self._training.models if not model.is_offloaded]
        return map_batches(fn, batches, self._regrouper(max_tokens, None, callable_models), self._data)

    # Watching a run

    def progress(self, windows: Iterable[T], total: int | None = None) -> Iterator[T]:
        """Yield `windows`, and show a progress bar on the coordinator, or lines in a log. Not collective.

        Args:
            windows: What `accumulate` returns, or any iterable with one item for each update.
            total: The updates of the whole run, over all epochs and resumes. None shows this epoch.

        Raises:
            ConfigError: `windows` is no iterable, or `total` is no count.

        Examples:
            >>> [len(window) for window in strategy.progress(strategy.accumulate([torch.ones(2)]))]
            [1]
        """
        _require(windows, Iterable, "progress(strategy.accumulate(loader))")
        if total not in (None, 0):
            _require_count(total, "progress's total")
        return show_progress(self._training.monitor, windows, total)

    def stats(self) -> RunStats:
        """The speed of the updates since the last call, and where their time went. Collective.

        Examples:
            >>> model, optimizer = strategy.prepare(nn.Linear(4, 2), lambda m: torch.optim.SGD(m.parameters()))
            >>> strategy.backward(model(torch.ones(3, 4)).sum(), model)
            >>> _ = strategy.step(optimizer)
            >>> strategy.stats().flops_per_update
            96.0
        """
        self._training.require_running()
        return self._training.monitor.stats("stats")

    def profile(self, folder: Any) -> contextlib.AbstractContextManager[torch.profiler.profile]:
        """A context that writes each rank's trace into `folder`, and prints where the time went. Collective.

        Raises:
            ConfigError: `folder` is no local folder that can be written to.
        """
        self._training.require_running()
        return profiling.profile(self._training.monitor, folder)

    def norms(self, model: nn.Module) -> dict[str, Norms]:
        """By name, the norms of the weights of `model` and of their gradients so far. Collective.

        Raises:
            ConfigError: The model is not prepared.

        Examples:
            >>> model, _ = strategy.prepare(nn.Linear(4, 1), lambda m: torch.optim.SGD(m.parameters()))
            >>> strategy.backward(model(torch.ones(4)).sum(), model)
            >>> strategy.norms(model)["weight"].gradient
            2.0
        """
        return parameter_norms(self._training.model(model, "norms(model)"), self._training.find_update(model))

    # Evaluation

    def gather_for_metrics(self, x: Any) -> Any:
        """All-gather the current batch's rows over data-parallel ranks, in order and without filler. Collective.

        Args:
            x: A tensor, an array or a list with one entry for each row, or a container of those.

        Raises:
            ConfigError: The ranks' rows differ in shape.

        Examples:
            >>> loader = strategy.prepare_loader(DataLoader(range(3), batch_size=2))
            >>> torch.cat([strategy.gather_for_metrics(batch) for batch in loader])
            tensor([0, 1, 2])
        """
        return gathering.gather_rows(x, self._data)

    def mean(self, value: Any, weight: Any = 1) -> torch.Tensor:
        """The mean of `value` over data-parallel ranks, by each one's `weight` and without filler. Collective.

        Raises:
            ConfigError: A weight is negative.

        Examples:
            >>> strategy.mean(torch.tensor(0.25), weight=8)
            tensor(0.2500)
        """
        return gathering.weighted_mean(value, weight, self._data)

    def is_filler(self) -> bool:
        """Whether the current batch is a copy that stands in for one this rank was short of. Not collective."""
        return self._data.is_filler()

    @also_on_class
    def gather_all_tensors_fn(self) -> Callable[..., list[torch.Tensor]]:
        """A collective `dist_sync_fn` for torchmetrics, which gives one tensor from each data-parallel rank.

        It can't take filler out of a sum. Use `prepare_metric`, or skip updates where `is_filler()`. On the
        class, it uses the current strategy.
        """

        def gather_all_tensors(result: torch.Tensor, group: object = None) -> list[torch.Tensor]:
            return [result] if self is None else self._data.for_each_data_rank(self.allgather(result))

        return gather_all_tensors

    def prepare_for_inference(self, model: nn.Module) -> nn.Module:
        """`model` without a training wrapper, which is the model itself. Not collective.

        Raises:
            ConfigError: `model` is no module.
        """
        _require(model, nn.Module, "prepare_for_inference(model)")
        return model

    @contextlib.contextmanager
    def gathered(self, model: nn.Module) -> Iterator[None]:
        """A context that holds the all-gathered weights of `model`, for inference. Entering is collective.

        Inside, ranks may make different forward passes, as in a sampling loop, and sequences are not split.

        Raises:
            ConfigError: The model is not prepared.
        """
        with self._training.current(model, "gathered(model)").engine.gathered(), unsplit():
            yield

    def offloaded(self, *models: nn.Module) -> contextlib.AbstractContextManager[None]:
        """A context in which `models` are in host memory, and the device is free for others. Entering is collective.

        Their weights, gradients, optimizer state, buffers and averages move. Inside, `iter_full_weights`, `export`
        and saving work. Training goes on afterwards as if they had never left.

        Raises:
            ConfigError: A model is not prepared.
            LockstepError: Inside, one of the models is called, trained, edited or loaded.

        Examples:
            >>> model = strategy.prepare_eval(nn.Linear(4, 2))
            >>> with strategy.offloaded(model):
            ...     weights = dict(strategy.iter_full_weights(model))
        """
        return offloaded(self._training, models)

    # State

    def create_checkpoint_handle(
        self,
        dist_model: nn.Module | TrainedOnly,
        model: nn.Module | None = None,
        optimizer: Optimizers | None = None,
        scheduler: Any = None,
        **more: Any,
    ) -> CheckpointHandle:
        """A handle that saves and loads these parts as one, with the RNG state. Not collective.

        Args:
            dist_model: A prepared model, or `trained_only` of one, saved as "model".
            model: The model as it was before `prepare`, which is the same object. It may be left out.
            optimizer: Its prepared optimizer, or their list.
            scheduler: Any learning-rate scheduler, or a list of them.
            **more: Further prepared models, optimizers, loaders and averages, dicts, and any object with `state_dict`
                and `load_state_dict`. Wrap one that differs between ranks in `per_rank`.

        Raises:
            ConfigError: A part has no state dict, or shares parameters with a prepared model.

        Examples:
            >>> model, optimizer = strategy.prepare(nn.Linear(4, 2), lambda m: torch.optim.SGD(m.parameters()))
            >>> handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
            >>> _ = handle.save("run", step=7)
            >>> handle.load("run")
            7
        """
        right_call = "create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler)"
        self._training.model(without_mark(dist_model), right_call)
        if model is not None and model is not without_mark(dist_model):
            raise ConfigError(
                f"The second argument is for the model as it was before prepare, not for this "
                f"{type(model).__name__}. Name each other part, as in {right_call}."
            )
        if optimizer is not None:
            self._training.update_of(optimizer, right_call)
        parts = {"model": dist_model, "optimizer": optimizer, "scheduler": scheduler, **more}
        return CheckpointHandle(self._training, {k: part for k, part in parts.items() if part is not None})

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The state dict of `model` with whole master weights on the coordinator's CPU. Collective.

        Other ranks get `{}`.

        Raises:
            ConfigError: The model is not prepared.

        Examples:
            >>> model = strategy.prepare_eval(nn.Linear(4, 2))
            >>> state = strategy.full_state_dict(model)
            >>> list(state)
            ['weight', 'bias']
            >>> strategy.load_full_state_dict(model, state)
        """
        comm = self._training.comm
        return checkpointing.full_state_dict(comm, self._training.current(model, "full_state_dict(model)"))

    def load_full_state_dict(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        """Load the coordinator's `state` into `model` on all ranks. Other ranks' is ignored. Collective.

        Raises:
            ConfigError: The model is not prepared.
            CheckpointError: The keys, shapes or dtypes don't fit. The model is unchanged.
        """
        prepared = self._training.current(model, "load_full_state_dict(model, state)")
        checkpointing.load_full_state_dict(self._training.comm, prepared, state)

    @spans.CHECKPOINT
    def export(
        self,
        model: nn.Module,
        directory: Any,
        *,
        processor: Any = None,
        dtype: torch.dtype | str | None = None,
        max_shard_size: int | str = "4GB",
        merge_adapters: bool = False,
    ) -> None:
        """Write safetensors that `from_pretrained`, or a plain `load_state_dict`, reads. Collective.

        Args:
            model: A prepared model. A peft model is written as its adapter.
            directory: A folder or an fsspec URL, which the coordinator writes to.
            processor: A tokenizer or processor to save beside it.
            dtype: The floating-point type to write. By default, the one that the model came with.
            max_shard_size: The largest file, in bytes or as a size such as "500MiB".
            merge_adapters: Write a peft model as its base model, with the adapter merged in and 4-bit weights
                dequantized. The live model is unchanged.

        Raises:
            ConfigError: The model is not prepared, or an option is malformed.
            CheckpointError: The files can't be written.

        Examples:
            >>> from safetensors.torch import load_file
            >>> strategy.export(strategy.prepare_eval(nn.Linear(4, 2)), "out", dtype="bfloat16")
            >>> load_file("out/model.safetensors")["weight"].dtype
            torch.bfloat16
        """
        prepared = self._training.current(model, "export(model, directory)")
        options: Any = {"processor": processor, "dtype": dtype, "max_shard_size": max_shard_size}
        checkpointing.export_model(
            self._training.comm, prepared, directory, merge_adapters=merge_adapters, **options
        )

    def iter_full_weights(
        self, model: nn.Module, *, dtype: torch.dtype | str | None = None, merge_adapters: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each name and whole tensor of an export, on every rank's device, as for a rollout engine. Collective.

        It all-gathers one block at a time, while the next is under way. All ranks must iterate equally far.

        Args:
            model: A prepared model.
            dtype: As for `export`.
            merge_adapters: As for `export`.

        Raises:
            ConfigError: The model is not prepared, or an option is malformed.
            CheckpointError: The model can't be exported.

        Examples:
            >>> [name for name, _ in strategy.iter_full_weights(strategy.prepare_eval(nn.Linear(4, 2)))]
            ['weight', 'bias']
        """
        prepared = self._training.current(model, "iter_full_weights(model)")
        return iter_full_weights(self._training.comm, prepared, dtype=dtype, merge_adapters=merge_adapters)

    @also_on_class
    def extract_model_for_serialization(self, model: nn.Module) -> nn.Module | None:
        """A plain, whole CPU copy of `model` on the coordinator, to pickle, and None elsewhere. Collective.

        A model that is not prepared comes back as it is. On the class, it uses the current strategy.

        Raises:
            ConfigError: `model` is no module.
        """
        _require(model, nn.Module, "extract_model_for_serialization(model)")
        is_prepared = self and self._training.live_model(model)
        return self._training.current(model, "prepare(model)").plain_copy() if is_prepared else model

    @classmethod
    def replace_model_from_serialization(cls, state: nn.Module | None) -> nn.Module:
        """The model in the `state` that `extract_model_for_serialization` returned. Not collective.

        Raises:
            ConfigError: `state` is not the coordinator's result.
        """
        if not isinstance(state, nn.Module):
            raise ConfigError(
                f"Expected what extract_model_for_serialization returned on the coordinator (rank 0), not "
                f"{'None, which the other ranks get' if state is None else type(state).__name__}."
            )
        return state

    # For frameworks

    @property
    def training(self) -> TrainingState:
        """The prepared models and their updates, for bridges. Its members may change. Not collective."""
        return self._training

    @functools.cached_property
    def accelerator(self) -> Any:
        """An `Accelerator` of `lockstep.integrations.accelerate` over this strategy. The first use is collective."""
        from lockstep.integrations.accelerate import Accelerator

        return Accelerator(strategy=self)

    @classmethod
    def is_available(cls) -> bool:
        """Whether this class can run on this machine. Not collective."""
        return True

    @also_on_class
    def is_model_parallel(self) -> bool:
        """Whether weights are sharded, so that every rank must join each forward pass. Not collective.

        On the class, it asks the current strategy.
        """
        return self is not None and self._training.backend.shards_weights

    def allow_gradient_accumulation(self) -> bool:
        """True on every backend. Not collective."""
        return True

    def allow_mixed_precision(self) -> bool:
        """False: with the caller's own autocast and scaler, `step` would see scaled gradients. Not collective."""
        return False

    def allow_clip_gradients(self) -> bool:
        """Whether `p.grad` holds the whole, unscaled gradient after `wait_optimizer_synced`. Not collective."""
        return not self._training.backend.shards_optimizer and self.config.mixed_precision != "fp16"

    def prepare_before_load(self) -> bool:
        """True: a checkpoint is loaded after `prepare`. Not collective."""
        return True

    @classmethod
    def get_ray_trainer_backend(cls, **kwargs: Any) -> Any:
        """Ray's `TorchConfig` of `kwargs`, for a trainer whose workers will create a strategy. Not collective.

        Raises:
            ConfigError: Ray is not installed, or has no such argument.
        """
        return ray_setup.torch_config(**kwargs)

    @classmethod
    def get_trainer_cls(cls, backend_config: Any) -> tuple[type, Mapping[str, Any]]:
        """Ray's trainer class, and the keyword arguments that hand it `backend_config`. Not collective.

        Raises:
            ConfigError: Ray is not installed, or `backend_config` is no `TorchConfig`.
        """
        return ray_setup.trainer_class(), {"torch_config": ray_setup.require_torch_config(backend_config)}

    def engine(self, model: nn.Module) -> Any:
        """The DDP, FSDP or DeepSpeed object behind `model`, to look at, or None. Not collective.

        Raises:
            ConfigError: The model is not prepared.
        """
        return self._training.model(model, "engine(model)").engine.native

    # The end

    def release(self, model: nn.Module) -> None:
        """Make `model` and its optimizer plain again, so that they can be freed or prepared anew. Not collective.

        Weights and optimizer state that were sharded are gone. Such a model raises until others are loaded into it.

        Raises:
            ConfigError: The model is not prepared.
        """
        self._training.release(self._training.model(model, "release(model)"))

    def finish_background_work(self) -> None:
        """Wait for saves that are still being written. `shutdown` and a normal exit call it. Collective.

        Raises:
            CheckpointError: A background save failed.
        """
        self._training.finish()

    def shutdown(self) -> None:
        """Finish background saves, and release the models and process groups. Collective.

        A second call does nothing, and an adopted process group is left standing. While an exception is being
        handled, as in `finally` or `with strategy:`, it waits for no other rank's collectives.

        Raises:
            CheckpointError: A background save failed.
        """
        if self._training.is_over:
            return
        is_normal = False
        try:
            self._training.finish()
            is_normal = not _is_failure(sys.exception())
        finally:
            self._training.history.end(is_normal)
            self._training.is_over = True
            # A forked child has forgotten it already.
            if self in live.strategies:
                live.strategies.remove(self)
            # Before the engines go, as DeepSpeed's wait for the GPU, which may be stuck in a collective.
            if _is_failure(sys.exception()):
                self._communicator.abort()
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        stage = "" if self.config.zero_stage is None else f", zero_stage={self.config.zero_stage}"
        return (
            f"{type(self).__name__}(backend={self.backend!r}{stage}, rank={self.rank()}, size={self.size()})"
        )


def _require(value: object, kind: type, right_call: str) -> None:
    if not isinstance(value, kind):
        wanted = {nn.Module: "a model", Optimizer: "an optimizer"}.get(kind, f"a {kind.__name__.lower()}")
        raise ConfigError(f"Expected {wanted}, not a {type(value).__name__}. Call it as {right_call}.")


def _require_count(value: object, name: str) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ConfigError(f"{name} must be a whole number from 1 up, not {value!r}.")


def _is_number(value: object) -> bool:
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    return is_scalar_tensor or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit | None)


def _describe(tensor: torch.Tensor) -> str:
    return f"a {tensor.device.type} tensor {tuple(tensor.shape)} of {tensor.dtype}"


def _checked_loss(loss: Any, right_call: str) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise ConfigError(f"The loss must be a tensor of one element, not {found}. Call {right_call}.")
    return loss
