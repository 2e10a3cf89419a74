"""A subclass of Accelerate's `Accelerator`. That one shards the batches, counts the steps and keeps the trackers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DummyOptim, DummyScheduler
from accelerate.utils.dataclasses import FP8BackendType
from torch import nn

from lockstep.config.load import Spec
from lockstep.errors import ConfigError, warn
from lockstep.integrations.accelerate import settings
from lockstep.integrations.accelerate.data_ranks import DataRanks, has_only_tensors
from lockstep.integrations.accelerate.ddp_proxy import DdpProxy
from lockstep.integrations.accelerate.loaders import sync_before_collectives
from lockstep.integrations.accelerate.saving import States
from lockstep.integrations.bridge import Bridge
from lockstep.internals import accelerate as internals
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.registry import create_strategy
from lockstep.strategies.tracking import log_beside_script


class BridgeOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: torch.optim.Optimizer, bridge: Bridge) -> None:
        super().__init__(optimizer, device_placement=False)
        self._bridge = bridge
        self._was_skipped = False

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if closure is not None:
            closure()
        if self._bridge.loop.is_local(self.optimizer):
            self._bridge.loop.step_locally(self.optimizer, self._bridge.strategy.config.max_grad_norm)
            self._was_skipped = False
        else:
            self._was_skipped = self._bridge.step(self.optimizer).skipped

    def __reduce__(self) -> Any:
        return _as_copy(self, AcceleratedOptimizer, "_bridge _was_skipped")

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped


def _as_copy(owner: Any, kind: type, left_out: str) -> Any:
    """What `__reduce__` returns for a copy that is of Accelerate's own class, and has no strategy."""
    state = {name: value for name, value in vars(owner).items() if name not in left_out.split()}
    return object.__new__, (kind,), state


def _after_sync(name: str) -> Any:
    """One of Accelerate's own collectives, before which a rank may have to serve another rank's request."""
    method = getattr(accelerate.Accelerator, name)

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.bridge.requests.sync()
        return method(self, *args, **kwargs)

    return call


def _refused(name: str, advice: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise settings.unsupported(name, advice)

    return refuse


class Accelerator(accelerate.Accelerator):
    """On every backend, it computes what Accelerate's does under DDP on the same ranks. Building one is collective.

    Under tensor parallelism, those are the data-parallel ranks: `num_processes` and `process_index` count them, and
    `state` has the world's.

    Args:
        *args: As for Accelerate's.
        strategy: What `create_strategy` takes, or a live strategy. Without it, `accelerate launch` and the plugins
            choose the backend.
        **kwargs: As for Accelerate's.

    Attributes:
        strategy: The `DistributedStrategy` underneath.

    Raises:
        ConfigError: An argument asks for what Lockstep lacks, or contradicts `strategy`.
    """

    gradient_accumulation_steps: int
    # Whether `prepare` gives a model the members of DDP's wrapper.
    wraps_models = True

    def __init__(self, *args: Any, strategy: Spec | DistributedStrategy | None = None, **kwargs: Any) -> None:
        given = dict(inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments)
        options = settings.strategy_options(given, strategy)
        if isinstance(strategy, DistributedStrategy):
            _require_agreement(strategy, options)
            self.strategy = strategy
        else:
            self.strategy = create_strategy(strategy or "accelerate", **options)
        self.bridge, config = Bridge(self.strategy), self.strategy.config
        settings.check_layout(given.get("parallelism_config"), self.strategy)
        self.data_ranks = DataRanks(self.bridge.loop.mesh)
        own = settings.own_arguments(given)
        if "gradient_accumulation_plugin" not in own and own.get("gradient_accumulation_steps", 1) == 1:
            own["gradient_accumulation_steps"] = config.gradient_accumulation_steps
        self.bridge.loop.on_shutdown(internals.borrow_state())
        self.bridge.loop.on_shutdown(internals.wait_for_everyone_with(self.bridge.requests.sync))
        with internals.describing(self.bridge.loop.mesh.comm, config.mixed_precision):
            super().__init__(**own)
        self.native_amp = config.mixed_precision != "no"
        if self.log_with:
            sinks = self.bridge.loop.monitor.reports.sinks
            sinks["accelerate"] = functools.partial(log_beside_script, self.trackers)
        self.lists = internals.Lists(self)
        self._states = States(self, self.bridge)
        self._has_checked_batch_size = False
        if self.native_amp and not getattr(self.autocast_handler, "enabled", True):
            raise settings.unsupported(
                "AutocastKwargs(enabled=False) for the model", "Use mixed_precision='no'."
            )

    def __reduce__(self) -> Any:
        return _as_copy(self, accelerate.Accelerator, "strategy bridge data_ranks lists _states")

    @property
    def fp8_backend(self) -> Any:
        """The strategy does fp8, so Accelerate is to convert nothing, whatever the launcher says."""
        return FP8BackendType.NO

    @property
    def num_processes(self) -> int:
        return self.strategy.data_parallel_size()

    @property
    def process_index(self) -> int:
        return self.strategy.data_parallel_rank()

    @property
    def is_last_process(self) -> bool:
        return self.strategy.rank() == self.strategy.size() - 1

    @property
    def tensor_parallel_rank(self) -> int:
        return self.bridge.loop.mesh.tensor.rank

    @property
    def data_parallel_rank(self) -> int:
        """Accelerate means the rank among the replicas."""
        return self.bridge.loop.mesh.replicate.rank if self._shards else self.process_index

    @property
    def data_parallel_shard_rank(self) -> int:
        return self.bridge.loop.mesh.shard.rank if self._shards else 0

    @property
    def _shards(self) -> bool:
        return self.strategy.backend != "ddp"

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for each in args:
            if isinstance(each, DummyOptim | DummyScheduler):
                raise settings.unsupported(
                    type(each).__name__, "Build the optimizer and the scheduler as for DDP."
                )
        prepared = super().prepare(*args, device_placement=device_placement)
        self.bridge.prepare_pending(only_complete=True)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        given, model = model, model.module if isinstance(model, DdpProxy) else model
        self.bridge.freeze(model) if evaluation_mode else self.bridge.add_model(model)
        if model not in self.lists.models:
            self.lists.models.append(model)
        if (
            evaluation_mode
            or not self.use_distributed
            or not any(p.requires_grad for p in model.parameters())
        ):
            return given
        has_statistics = any(getattr(each, "track_running_stats", False) for each in model.modules())
        if has_statistics and not getattr(self.ddp_handler, "broadcast_buffers", True):
            warn(
                "broadcast_buffers=False has no effect: all ranks take the main process's running statistics."
            )
        return DdpProxy(model, self.bridge.no_sync) if self.wraps_models else model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, BridgeOptimizer):
            optimizer = BridgeOptimizer(optimizer, self.bridge)
        self.bridge.add_optimizer(optimizer.optimizer)
        if optimizer not in self.lists.optimizers:
            self.lists.optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        self.data_ranks.run_as_world(prepared, "step")
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        self._check_batch_size(getattr(data_loader, "batch_size", None))
        return self._adapted(
            super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        )

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return self._adapted(super().skip_first_batches(dataloader, num_batches))

    def _adapted(self, loader: Any) -> Any:
        self.data_ranks.adapt_loader(loader)
        sync_before_collectives(loader, self.bridge.requests)
        return loader

    def leave_batches_to_the_caller(self) -> None:
        """For a Trainer, which accumulates by itself."""
        self._has_checked_batch_size = True

    def _check_batch_size(self, batch_size: int | None) -> None:
        """The first loader is the one for training, to which a config's global batch applies."""
        config, size = self.strategy.config, self.num_processes
        if config.global_batch_size and batch_size and not self._has_checked_batch_size:
            count = config.micro_batches_per_update(
                batch_size // size if self.split_batches else batch_size, size
            )
            if count % size or self.gradient_accumulation_steps not in (1, count // size):
                raise ConfigError(
                    f"The global batch of {config.global_batch_size} is not {size} ranks times batches of {batch_size} "
                    f"times gradient_accumulation_steps={self.gradient_accumulation_steps}. Make them agree."
                )
            self.gradient_accumulation_steps = count // size
        self._has_checked_batch_size = True

    # Training

    def backward(self, loss: torch.Tensor, *, retain_graph: bool = False, **others: Any) -> None:
        if asked := [name for name, value in others.items() if value is not None and value is not False]:
            raise settings.unsupported(f"backward({asked[0]}=...)")
        self.bridge.backward(loss, 1 / self.gradient_accumulation_steps, retain_graph=bool(retain_graph))

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return self.bridge.no_sync(model)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        return self.bridge.clip_by_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self.bridge.clip_by_value(parameters, clip_value)

    join_uneven_inputs = _refused("join_uneven_inputs", "Keep even_batches=True, or use Lockstep's own loop.")
    lomo_backward = _refused("lomo_backward", "Use an optimizer with a step of its own.")

    @staticmethod
    def trigger_sync_in_backward(model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """A backward pass outside `no_sync` reduces the gradients, wherever its forward pass was."""
        return contextlib.nullcontext()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """`.grad` always reads as unscaled."""

    # Between ranks

    pad_across_processes = _after_sync("pad_across_processes")

    def gather(self, tensor: Any) -> Any:
        self.bridge.requests.sync()
        return self.data_ranks.without_copies(super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        self.bridge.requests.sync()
        if self.data_ranks.is_copy and (use_gather_object or not has_only_tensors(input_data)):
            input_data, use_gather_object = [], True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        self.bridge.requests.sync()
        # Copies change neither a mean nor a maximum.
        own = tensor if reduction in ("mean", "max") else self.data_ranks.as_term(tensor)
        return super().reduce(own, reduction, scale)

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        return accelerate.PartialState.split_between_processes(self.data_ranks.state, inputs, apply_padding)

    def wait_for_everyone(self) -> None:
        self.bridge.requests.sync()

    @contextlib.contextmanager
    def _goes_first(self, is_first: bool) -> Iterator[None]:
        if not is_first:
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._goes_first(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._goes_first(self.is_local_main_process)

    # State

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> Any:
        """Further arguments are for DeepSpeed's own checkpoints, and Accelerate's DDP ignores them too."""
        return self._states.save(output_dir)

    def load_state(
        self,
        input_dir: Any = None,
        load_kwargs: Any = None,
        *,
        map_location: Any = None,
        strict: bool = True,
        **others: Any,
    ) -> None:
        if others:
            raise settings.unsupported(f"load_state({next(iter(others))}=...)")
        self._states.load(input_dir, strict=strict)

    def free_memory(self, *objects: Any) -> Any:
        for group in list(self.bridge.groups):
            self.bridge.dissolve(group)
        return super().free_memory(*objects)

    def end_training(self) -> None:
        """The strategy lives on until the process ends, since scripts often save after this."""
        self.bridge.loop.monitor.flush()
        self.bridge.loop.monitor.reports.sinks.pop("accelerate", None)
        for tracker in self.trackers:
            tracker.finish()
        self.wait_for_everyone()


def _require_agreement(strategy: DistributedStrategy, options: dict[str, Any]) -> None:
    asked = {name: value for name, value in options.items() if value not in (None, "no") and name != "device"}
    if odd := [name for name, value in asked.items() if getattr(strategy.config, name) != value]:
        raise ConfigError(
            f"A live strategy has its own {odd[0]}. Give that to create_strategy, and leave it out here."
        )
