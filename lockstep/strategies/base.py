"""The interface that a training loop is written against."""

import abc
import contextlib
import inspect
import sys
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lockstep import checkpointing
from lockstep.checkpointing import CheckpointHandle
from lockstep.config import StrategyConfig, load_config
from lockstep.data import batches, gathering
from lockstep.data.context import DataContext
from lockstep.data.loader import PreparedLoader
from lockstep.errors import ConfigError, LockstepWarning
from lockstep.randomness import rank_seed, seed_generators
from lockstep.ranks.launch import rank_finalizers
from lockstep.ranks.team import Team
from lockstep.strategies import current
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.backends.replicated import ReplicatedBackend
from lockstep.strategies.frameworks import FrameworkSupport
from lockstep.strategies.job import Job
from lockstep.strategies.optimizers import recipes, schedules
from lockstep.strategies.roster import Roster

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


class DistributedStrategy(FrameworkSupport, abc.ABC):
    """One way to run a training loop on a group of ranks.

    A subclass writes `connect`, and gets data-parallel training, loaders, metrics and checkpoints. It
    overrides `create_backend` to spread models in another way.
    """

    # What `config.backend` is for a registered subclass whose options don't say.
    default_backend: ClassVar[str] = "local"

    def __init__(self, config: StrategyConfig | None = None, **options: Any) -> None:
        if not isinstance(config, StrategyConfig | None):
            raise ConfigError(
                f"{type(self).__name__} takes its options by keyword, not {config!r}. For a name, a dict or a "
                "file, call lockstep.create_strategy(spec, **options)."
            )
        self.config = config = load_config(config or self.default_backend, **options)
        with contextlib.ExitStack() as cleanup:
            self._place = team = self.connect()
            cleanup.callback(team.close)
            team.require_equal("create_strategy", "configurations", config.fingerprint())
            self._data_group, self._sequence_group = self.create_groups(team)
            self._data = self.create_data_context(team)
            backend = self.create_backend(team)
            cleanup.callback(backend.close)
            self._roster = Roster(backend)
            cleanup.callback(self._roster.close)
            self._cleanup = cleanup.pop_all()
        self._job = Job(self._roster, self._data)
        self._micro_batch_size = config.micro_batch_size
        self._owes_schedule = schedules.has_concrete_scheduler(config)
        if config.seed is not None:
            seed_generators(rank_seed(config.seed, self._data.rank), self.device)
        current.live.append(self)
        rank_finalizers.append(self.shutdown)
        for note in config.notes if team.rank == 0 else ():
            warnings.warn(note, LockstepWarning, stacklevel=4)

    @abc.abstractmethod
    def connect(self) -> Team:
        """Join the other ranks, as `self.config` asks. `shutdown` closes the team."""

    def create_backend(self, team: Team) -> Backend:
        if self.config.backend != "local":
            raise ConfigError(
                f"{type(self).__name__} has no {self.config.backend!r} backend. Leave out the options that "
                f"ask for it, or call lockstep.create_strategy({self.config.backend!r})."
            )
        return ReplicatedBackend(team, self.config)

    def create_groups(self, team: Team) -> tuple[Any, Any]:
        """This rank's data-parallel and sequence-parallel process groups, or None where there are none."""
        if self.config.sequence_parallel_size > 1:
            raise ConfigError(
                f"{type(self).__name__} has no sequence parallelism. Use 'ddp', 'fsdp' or a ZeRO stage."
            )
        return None, None

    def create_data_context(self, team: Team) -> DataContext:
        return DataContext(team=team, rank=team.rank, size=team.size)

    @property
    def team(self) -> Team:
        return self._job.team

    @property
    def backend(self) -> str:
        return self.config.backend

    def data_parallel_rank(self) -> int:
        return self._data.rank

    def data_parallel_size(self) -> int:
        return self._data.size

    def data_parallel_group(self) -> Any:
        return self._data_group

    def sequence_parallel_rank(self) -> int:
        return self.rank() % self.config.sequence_parallel_size

    def sequence_parallel_group(self) -> Any:
        return self._sequence_group

    # Set-up

    def init_context(self, lazy: bool = False) -> contextlib.AbstractContextManager[None]:
        """Build models inside it, so that a sharded backend need never hold a whole one."""
        return self._roster.backend.init_context(lazy)

    def prepare(
        self,
        model: M,
        optimizer: Any = None,
        base_learning_rate: float | None = None,
        *,
        trainer_config: Any = None,
    ) -> tuple[M, Optimizer]:
        """Distribute a model for training, from the coordinator's weights. Collective.

        `optimizer` is a torch optimizer, a function from the model to one, or a framework's trainer config.
        The model and a given optimizer come back as the same objects.
        """
        self.team  # noqa: B018  (raises after shutdown)
        self._roster.require_new(model, "prepare(model, optimizer)")
        if optimizer is not None and trainer_config is not None:
            raise ConfigError("prepare got both an optimizer and a trainer_config. Pass only one of them.")
        recipe = trainer_config if optimizer is None else optimizer
        built = recipes.build_optimizer(model, recipe, base_learning_rate, self.config)
        self._roster.add(model, built)
        return model, built

    def prepare_eval(self, model: M, offload: bool = False) -> M:
        """Distribute a frozen model, in eval mode. With `offload` it rests in host memory. Collective."""
        self.team  # noqa: B018  (raises after shutdown)
        self._roster.require_new(model, "prepare_eval(model)")
        if not isinstance(offload, bool):
            raise ConfigError(
                f"Call it as prepare_eval(model, offload=True), not with a {type(offload).__name__}."
            )
        self._roster.add(model, None, offload=offload)
        return model.eval()

    def mark_forward_method(self, model: nn.Module, name: str) -> None:
        """Treat a method that reads parameters itself as a call of the model, with its weights and precision."""
        prepared = self._roster.model(model, 'mark_forward_method(model, "encode")')
        if not isinstance(name, str) or not inspect.ismethod(getattr(model, name, None)):
            raise ConfigError(
                f'{name!r} is not an unmarked method of the model. Call mark_forward_method(model, "encode").'
            )
        prepared.mark_forward_method(name)

    def prepare_loader(self, loader: DataLoader, *, sharded: bool | None = None) -> PreparedLoader:
        """Deal the micro-batches that one process would get to the ranks, in turn. Collective."""
        if isinstance(loader, PreparedLoader) and loader.context is self._data:
            return loader
        prepared = PreparedLoader(loader, self._data, seed=self.config.seed, sharded=sharded)
        if self._micro_batch_size is None:
            # One that doesn't fit the global batch may be for evaluation. `accumulate` would refuse it.
            with contextlib.suppress(ConfigError):
                self._window_size(prepared.batch_size)
                self._micro_batch_size = prepared.batch_size
        return prepared

    def prepare_metric(self, metric: T) -> T:
        """Make a torchmetrics `Metric` or `MetricCollection` compute what one process would."""
        from lockstep.data.metrics import prepare_metric

        return prepare_metric(metric, self._data)

    def create_scheduler(self, optimizer: Optimizer, **settings: Any) -> Any:
        """The schedule of the DeepSpeed config's `scheduler` block. `settings` fill in its "auto" values."""
        scheduler = schedules.create_scheduler(self.config, optimizer, **settings)
        self._owes_schedule = False
        return scheduler

    def to_device(self, x: T, device: torch.device | str | None = None) -> T:
        """Move a module or a nested batch. A prepared model stays where its backend keeps it."""
        target = self.device if device is None else torch.device(device)
        if not self._roster.find_model(x):
            return batches.to_device(x, target)
        if target.type != self.device.type:
            raise ConfigError(
                f"A prepared model can't move to {target}. For a copy on the CPU, call "
                "strategy.extract_model_for_serialization(model)."
            )
        return x

    def _before_step(self) -> None:
        if self._owes_schedule and self.is_coordinator():
            warnings.warn(
                "The DeepSpeed config has a scheduler block, which has no effect so far. Build it with "
                "strategy.create_scheduler(optimizer) and step it after each update, or remove it.",
                LockstepWarning,
                stacklevel=3,
            )
        self._owes_schedule = False

    # Evaluation

    def gather_for_metrics(self, x: Any) -> Any:
        """The current batch's real rows from all data-parallel ranks, in order. Collective."""
        return gathering.gather_rows(x, self._data)

    def mean(self, value: Any, weight: Any = 1) -> torch.Tensor:
        """The weighted mean over data-parallel ranks, without those that hold filler. Collective."""
        return gathering.weighted_mean(value, weight, self._data)

    def is_filler(self) -> bool:
        """Whether the current batch only stands in for one that this rank was short of."""
        return self._data.is_filler()

    # State

    def create_checkpoint_handle(
        self,
        dist_model: nn.Module,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        **more: Any,
    ) -> CheckpointHandle:
        """A handle that saves and loads these parts as one. `model`, if given, is the same as `dist_model`."""
        right_call = "create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler)"
        self._roster.model(dist_model, right_call)
        if model is not None and model is not dist_model:
            raise ConfigError(
                f"The second argument is for the model as it was before prepare, not for this "
                f"{type(model).__name__}. Name each other part, as in {right_call}."
            )
        if optimizer is not None:
            self._roster.update_of_optimizer(optimizer, right_call)
        parts = {"model": dist_model, "optimizer": optimizer, "scheduler": scheduler, **more}
        return CheckpointHandle(self._job, {name: part for name, part in parts.items() if part is not None})

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The plain model's state dict with whole CPU tensors on the coordinator, and {} elsewhere. Collective."""
        return checkpointing.full_state_dict(self.team, self._roster.model(model, "full_state_dict(model)"))

    def load_full_state_dict(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        """Load the coordinator's `state` on all ranks. Collective."""
        prepared = self._roster.model(model, "load_full_state_dict(model, state)")
        checkpointing.load_full_state_dict(self.team, prepared, state)

    def export(
        self,
        model: nn.Module,
        directory: Any,
        *,
        processor: Any = None,
        dtype: torch.dtype | str | None = None,
        max_shard_size: int | str = "4GB",
    ) -> None:
        """Write safetensors that `from_pretrained`, or a plain `load_state_dict`, reads. Collective."""
        prepared = self._roster.model(model, "export(model, directory)")
        checkpointing.export_model(
            self.team, prepared, directory, processor=processor, dtype=dtype, max_shard_size=max_shard_size
        )

    # The end

    def finish_background_work(self) -> None:
        """Wait for saves that are still being written. `shutdown` and a normal exit call it."""
        self._job.finish()

    def shutdown(self) -> None:
        """Finish background saves and release what this strategy created. A second call does nothing.

        While an exception is being handled, as in `finally` or `with`, it waits for no other rank's collectives.
        """
        if self._job.is_over:
            return
        try:
            self._job.finish()
        finally:
            self._job.is_over = True
            for entries, entry in [(current.live, self), (rank_finalizers, self.shutdown)]:
                if entry in entries:
                    entries.remove(entry)
            # Before the engines go, as DeepSpeed's wait for the GPU, which may be stuck in a collective.
            if _is_failure(sys.exception()):
                self._place.abort()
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


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit | None)
