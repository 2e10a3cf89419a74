"""The strategy as Lightning's `Trainer` sees it. Lightning's DDP starts the ranks, and shards the batches."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.strategies import Strategy as AnyFabricStrategy
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lockstep.checkpointing import open_folder, read_state_dict
from lockstep.checkpointing.foreign.layouts import is_foreign, read_values
from lockstep.checkpointing.format.layout import remove_checkpoint
from lockstep.errors import ConfigError
from lockstep.integrations.bridge.core import make_plain
from lockstep.integrations.lightning import shared
from lockstep.integrations.lightning.fabric import FabricStrategy
from lockstep.internals import lightning as internals
from lockstep.strategies.training.optimizers.prepared import parameters_of

STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _Steps(Precision):
    """Lightning leaves the backward pass, clipping and the step to its precision plugin."""

    def __init__(self, connection: shared.Connection) -> None:
        self._connection = connection
        self.precision: Any = connection.lightning_precision

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with self._connection.autocast():
            yield

    def backward(self, tensor: Any, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        shared.backward(self._connection.bridge, tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **_: Any) -> Any:
        result = internals.run_closure(self, model, optimizer, closure)
        self._connection.bridge.step(optimizer)
        return result

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._connection.bridge.clip_by_norm(parameters_of(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self._connection.bridge.clip_by_value(parameters_of(optimizer), clip_val)


class LockstepStrategy(shared.SyncsFirst, internals.PassesForFabrics, DDPStrategy):
    """For `Trainer` or `Fabric`: what Lightning's DDP computes, on any backend. Building one is not collective.

    Args:
        strategy: What `create_strategy` takes.
        **options: Its options.

    Raises:
        ConfigError: An option is unknown, or is Lightning's to decide.
    """

    strategy_name = "lockstep"

    def __init__(self, strategy: Any = "accelerate", **options: Any) -> None:
        self.connection = shared.Connection(strategy, options)
        super().__init__(**self.connection.ddp_arguments)
        self._loading: Any = None

    def _attach_to_fabric(self: Any, precision: Any) -> None:
        """Fabric's strategies have other methods under the same names, so this object becomes one of those."""
        connection, accelerator = self.connection, self.accelerator
        vars(self).clear()
        self.__class__ = FabricStrategy
        FabricStrategy.__init__(self, connection)
        self.accelerator, self.precision = accelerator, precision

    # Fabric assigns this as it attaches a strategy, and `Trainer` never does.
    precision = property(fset=_attach_to_fabric)

    @property
    def precision_plugin(self) -> Precision:
        return _Steps(self.connection)

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        if plugin is not None and not isinstance(plugin, _Steps):
            self.connection.take_precision(plugin.precision)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.connection.start(self.root_device)

    def setup(self, trainer: Any) -> None:
        module, bridge = self.lightning_module, self.connection.bridge
        assert module is not None
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == "fit"
        if is_fitting:
            if is_overridden("backward", module):
                raise ConfigError(
                    "Lockstep runs the backward pass, so LightningModule.backward can't. Use on_after_backward."
                )
            make_plain(module)
            internals.apply_sync_batchnorm(self, module)
            bridge.add_model(module)
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                bridge.add_optimizer(optimizer)
            bridge.prepare_pending()
            wrappers = module.optimizers()
            for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
                # A wrapper would call the method of the optimizer's class.
                wrapper.zero_grad = wrapper.optimizer.zero_grad
        else:
            bridge.freeze(module)
        # This moves nothing any more, but tells the module its device.
        module.to(self.root_device)
        self._mark_steps(module)

    def _mark_steps(self, module: LightningModule) -> None:
        """A step is one forward pass, and may read any weight, unless it holds a backward pass or a `generate`."""
        generates = any(hasattr(part, "generate") for part in module.modules())
        for name in STEPS:
            is_one_forward = module.automatic_optimization if name == "training_step" else not generates
            if is_one_forward and is_overridden(name, module) and name not in vars(module):
                self.connection.bridge.strategy.mark_forward_method(module, name)

    def block_backward_sync(self) -> Any:
        return self.connection.bridge.no_sync(self.lightning_module)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        pass

    def model_to_device(self) -> None:
        pass

    def teardown(self) -> None:
        """A sharded model stays so, and its calls stay collective. Any other is plain again."""
        module = self.lightning_module
        self.connection.sync()
        if module is not None and not self.connection.bridge.strategy.is_model_parallel():
            make_plain(module)
            super().teardown()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning tears down next, and the other ranks would not join in.
        self.teardown = lambda: None  # type: ignore[method-assign]
        super().on_exception(exception)

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def _parts(self, *, with_optimizers: bool) -> dict[str, Any]:
        bridge, module = self.connection.bridge, self.lightning_module
        assert module is not None
        bridge.freeze(module)
        parts = bridge.parts([bridge.group_of(module)])  # type: ignore[list-item]
        return parts if with_optimizers else {"model": parts["model"]}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        bridge = self.connection.bridge
        bridge.requests.sync()
        was_plain = bridge.group_of(self.lightning_module) is None
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:
                checkpoint = checkpoint | {key: shared.storable_hyperparameters(checkpoint[key])}
        parts = self._parts(with_optimizers="optimizer_states" in checkpoint)
        parts["lightning"] = shared.Values.of_coordinator(bridge, checkpoint)
        bridge.save(parts, open_folder(self.broadcast(filepath), storage_options), checkpoint["global_step"])
        if was_plain:
            make_plain(self.lightning_module)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and is_foreign(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            remove_checkpoint(open_folder(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._loading = checkpoint_path
        if is_foreign(checkpoint_path):
            return read_values(checkpoint_path)
        return read_state_dict(checkpoint_path, "lightning")

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        is_fitting = self.lightning_module.trainer.state.fn == "fit"
        parts = self._parts(with_optimizers=is_fitting)
        is_all = is_fitting and not is_foreign(self._loading)
        self.connection.bridge.load(parts, self._loading, None if is_all else list(parts))


AnyFabricStrategy.register(LockstepStrategy)
LockstepStrategy.register(FabricStrategy)
