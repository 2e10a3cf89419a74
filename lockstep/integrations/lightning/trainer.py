"""The strategy as Lightning's `Trainer` sees it. Lightning's DDP starts the ranks, and shards the batches."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.strategies import Strategy as AnyFabricStrategy
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lockstep.config.options import OPTIONS
from lockstep.errors import ConfigError
from lockstep.integrations.bridge.core import make_plain
from lockstep.integrations.lightning import saving, shared
from lockstep.integrations.lightning.fabric import FabricStrategy
from lockstep.integrations.lightning.files import FilesAndFolders
from lockstep.integrations.lightning.resume import Resume
from lockstep.internals import lightning as internals
from lockstep.patches import Patches
from lockstep.ranks.requests import RequestKind
from lockstep.strategies.training.optimizers.prepared import parameters_of

STEPS = ("training_step", "validation_step", "test_step", "predict_step")
UPDATE_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
EXPORTS = ("to_onnx", "to_tensorrt", "to_torchscript")
# `LightningCLI` passes each option's default, which must not replace what a config file says.
UNSET = "unset"


class LockstepPrecision(Precision):
    """Lightning leaves the backward pass, clipping and the step to its precision plugin."""

    def __init__(self, connection: shared.Connection, has_update_hooks: bool) -> None:
        self._connection, self._has_update_hooks = connection, has_update_hooks
        self.precision: Any = connection.lightning_precision

    def _serve_hooks(self) -> None:
        """A hook within an update may read weights or gradients on one rank. An update without any pays nothing."""
        if self._has_update_hooks:
            self._connection.sync()

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with self._connection.autocast():
            yield

    def backward(self, tensor: Any, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._serve_hooks()
        if optimizer is None or parameters_of(optimizer):
            shared.backward(self._connection.bridge, tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        shared.refuse_arguments("optimizer.step", **kwargs)
        result = internals.run_closure(self, model, optimizer, closure)
        self._serve_hooks()
        # Where `configure_optimizers` returns None, Lightning steps one that holds nothing.
        if parameters_of(optimizer):
            self._connection.bridge.step(optimizer)
        return result

    def state_dict(self) -> dict[str, Any]:
        return self._connection.bridge.loop.loss_scaler.state_dict() if self._connection.is_running else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._connection.bridge.loop.loss_scaler.load_state_dict(state_dict)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._serve_hooks()
        self._connection.bridge.clip_by_norm(parameters_of(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self._serve_hooks()
        self._connection.bridge.clip_by_value(parameters_of(optimizer), clip_val)


class LockstepStrategy(shared.SyncsFirst, FilesAndFolders, internals.PassesForFabrics, DDPStrategy):
    """For `Trainer` or `Fabric`: what Lightning's DDP computes, on any backend. Building one is not collective.

    Args:
        strategy: What `create_strategy` takes.
        **options: Its options.

    Raises:
        ConfigError: An option is unknown, or is Lightning's to decide.
    """

    strategy_name = "lockstep"
    _has_update_hooks = False

    def __init__(self, strategy: Any = "accelerate", **options: Any) -> None:
        given = {
            name: value for name, value in options.items() if not (isinstance(value, str) and value == UNSET)
        }
        self.connection = shared.Connection(strategy, given)
        super().__init__(**self.connection.ddp_arguments)
        self._has_failed = False
        # Until `teardown`.
        self._patches = Patches()
        self._resume: Resume | None = None
        # Those of the checkpoint that is being put together, as they were before its hooks.
        self._optimizer_states: list[saving.Original] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_patches": Patches(), "_resume": None, "_optimizer_states": []}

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
        return LockstepPrecision(self.connection, self._has_update_hooks)

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        if plugin is not None and not isinstance(plugin, LockstepPrecision):
            self.connection.take_precision(plugin)

    @property
    def optimizers(self) -> list[Any]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        DDPStrategy.optimizers.fset(self, optimizers)
        for wrapper in internals.optimizer_wrappers(self):
            # A wrapper would call the method of the optimizer's class.
            wrapper.zero_grad = functools.partial(_zero_grad, wrapper.optimizer)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.connection.start(self.root_device)
        self._has_failed = False
        module = self.lightning_module
        if module is not None and (
            module.trainer.state.fn == "fit" or not self.connection.bridge.group_of(module)
        ):
            # The hooks that come before `setup` may change the module freely.
            make_plain(module)

    def setup(self, trainer: Any) -> None:
        module = self.lightning_module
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
            self.connection.bridge.add_model(module)
            self.setup_optimizers(trainer)
            self._share_sigterm(trainer)
            owners = [module, *trainer.callbacks]
            has_hooks = any(is_overridden(name, owner) for name in UPDATE_HOOKS for owner in owners)
            self._has_update_hooks = any(self.connection.bridge.strategy.allgather_object(has_hooks))
        self._prepare(module, self.optimizers if is_fitting else [])
        # This moves nothing any more, but tells the module its device.
        module.to(self.root_device)
        self._mark_steps(module)
        if self._resume:
            self._resume.after_setup()

    def _share_sigterm(self, trainer: Any) -> None:
        """A rank that waited in Lightning's broadcast would not serve one whose hook reads the weights alone."""
        requests, stops = self.connection.bridge.requests, []
        stop = requests.register(
            RequestKind.WRITE, lambda *_: stops.append(True), self._patches, is_served=True
        )

        def share() -> None:
            if self.is_global_zero and trainer.received_sigterm:
                stop("stopping for SIGTERM")
            requests.sync()
            if stops:
                raise SIGTERMException

        internals.replace_sigterm_broadcast(trainer, self._patches, share)

    def _prepare(self, module: LightningModule, optimizers: list[Any]) -> None:
        bridge = self.connection.bridge
        if not bridge.group_of(module):
            bridge.add_model(module)
            for optimizer in filter(parameters_of, optimizers):
                bridge.add_optimizer(optimizer)
            bridge.prepare_pending()
            bridge.loop.extend(module, functools.partial(_export_from_copies, module))

    def _mark_steps(self, module: LightningModule) -> None:
        """A step is one forward pass, and may read any weight, unless it holds a backward pass or a `generate`."""
        generates = any(hasattr(part, "generate") for part in module.modules())
        for name in STEPS:
            is_one_forward = module.automatic_optimization if name == "training_step" else not generates
            if is_one_forward and is_overridden(name, module) and name not in vars(module):
                self.connection.bridge.strategy.mark_forward_method(module, name)

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.lightning_module is not None
        self.connection.bridge.loop.monitor.resume_at(self.lightning_module.trainer.global_step)

    def block_backward_sync(self) -> Any:
        return self.connection.bridge.no_sync(self.lightning_module)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        pass

    def model_to_device(self) -> None:
        pass

    def teardown(self) -> None:
        """A sharded model stays so, and its calls stay collective. Any other is plain again."""
        module, self._resume = self.lightning_module, None
        self._patches.undo()
        # After an error, the other ranks would not join in.
        if self.connection.is_running and not self._has_failed:
            self.connection.sync()
            if module is not None and not self.connection.bridge.strategy.is_model_parallel():
                make_plain(module)
                return super().teardown()
        return self.checkpoint_io.teardown()

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True
        super().on_exception(exception)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._optimizer_states = []
        with self._deferring():
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        with self._deferring():
            state = super().optimizer_state(optimizer)
        self._optimizer_states.append(saving.Original(state))
        return state

    def _deferring(self) -> contextlib.AbstractContextManager[None]:
        is_running = self.connection.is_running
        return self.connection.bridge.loop.deferring_state_dicts() if is_running else contextlib.nullcontext()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        originals, self._optimizer_states = self._optimizer_states, []
        if self.writes_files or not self.connection.is_running:
            return self.write_file(checkpoint, filepath, storage_options)
        bridge, module, path = self.connection.bridge, self.lightning_module, self.broadcast(filepath)
        optimizers = self._optimizers_to_save(module)
        parts, has_optimizers = saving.split(bridge, module, checkpoint, originals if optimizers else [])
        with self._prepared(module, optimizers if has_optimizers else []) as group:
            parts |= {"optimizer": group.optimizers} if has_optimizers else {}
            saving.write_folder(bridge, parts, path, module.trainer.global_step, storage_options)

    def _optimizers_to_save(self, module: LightningModule) -> list[Any]:
        """The trainer's, if they are prepared with the module or can be."""
        if group := self.connection.bridge.group_of(module):
            return self.optimizers if group.optimizers == self.optimizers else []
        own = set(map(id, module.parameters()))
        held = [set(map(id, parameters_of(optimizer))) for optimizer in self.optimizers]
        return self.optimizers if all(ids and ids <= own for ids in held) else []

    @contextlib.contextmanager
    def _prepared(self, module: LightningModule, optimizers: list[Any]) -> Iterator[Any]:
        """After `fit`, a module that is not sharded is plain again, and stays so."""
        bridge, device = self.connection.bridge, module.device
        if group := bridge.group_of(module):
            yield group
            return
        self._prepare(module, optimizers)
        try:
            yield bridge.group_of(module)
        finally:
            make_plain(module)
            module.to(device)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.connection.sync()
        self._resume = Resume(self.connection, self.lightning_module, checkpoint_path)
        if self.is_folder(checkpoint_path):
            return self._resume.read_folder(weights_only)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._resume = self._resume or Resume(self.connection, self.lightning_module, None)
        self._resume.load_weights(checkpoint, strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return not (self._resume and self._resume.is_foreign_folder)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        resume, self._resume = self._resume or Resume(self.connection, self.lightning_module, None), None
        resume.load_optimizers(self.optimizers, checkpoint["optimizer_states"])


def _call_on_copy(module: LightningModule, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A trace can't follow an engine's collectives. The other ranks serve the weights to one that exports alone."""
    with torch.inference_mode(False):
        plain = copy.deepcopy(module)
    return getattr(plain, name)(*args, **kwargs)


def _export_from_copies(module: LightningModule, patches: Patches) -> None:
    for name in EXPORTS:
        if hasattr(module, name):
            patches.replace(module, name, functools.partial(_call_on_copy, module, name))


def _zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    optimizer.zero_grad(set_to_none)


def _name_options(initializer: Any) -> None:
    """`LightningCLI` accepts only the arguments that a signature names."""
    signature = inspect.signature(initializer)
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=UNSET, annotation=Any)
        for name in OPTIONS
    ]
    initializer.__signature__ = signature.replace(
        parameters=[*list(signature.parameters.values())[:-1], *options]
    )


_name_options(LockstepStrategy.__init__)
AnyFabricStrategy.register(LockstepStrategy)
LockstepStrategy.register(FabricStrategy)
