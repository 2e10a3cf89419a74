"""The user's optimizer, whose settings drive ZenFlow's two optimizers, and their state in a checkpoint."""

import functools
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from lockstep.data.batches import to_device
from lockstep.errors import ConfigError, LockstepError, abridge, warn
from lockstep.internals.zenflow import PENDING
from lockstep.pytree import tensors_in
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers.elementwise import class_label
from lockstep.strategies.training.optimizers.kernels import algorithm_name
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer
from lockstep.strategies.zenflow.engine import ZenFlowEngine, matrix_shape

ADAMS = ("torch.Adam", "torch.AdamW", "deepspeed.DeepSpeedCPUAdam", "deepspeed.FusedAdam")


def require_adamw(optimizer: Optimizer) -> None:
    groups = optimizer.param_groups
    if class_label(optimizer) not in ADAMS:
        found = type(optimizer).__name__
    elif variants := [key for key in ("amsgrad", "maximize") if any(group.get(key) for group in groups)]:
        found = f"Adam with {variants[0]}"
    elif not all(group.get("bias_correction", True) for group in groups):
        found = "Adam without bias_correction"
    elif algorithm_name(optimizer) == "Adam" and any(group["weight_decay"] for group in groups):
        found = "Adam with weight decay that is not decoupled"
    else:
        return
    raise ConfigError(
        f"ZenFlow computes AdamW, but the optimizer is {found}. Use torch.optim.AdamW, or remove the zenflow "
        "block."
    )


class ZenFlowOptimizer(PreparedOptimizer):
    def __init__(self, optimizer: Optimizer, model: PreparedModel, backend: Backend) -> None:
        super().__init__(optimizer, model, backend)
        assert isinstance(model.engine, ZenFlowEngine)
        self._engine = model.engine
        self._zenflow = model.engine.zenflow
        # The two keep different state, so neither loads the other's.
        self.algorithm = "ZenFlow with overlap_step" if model.engine.native.overlap_step else "ZenFlow"
        self._index = {info.name: index for index, info in enumerate(model.trained)}
        # The settings of the next `step`.
        self.select_interval = 0
        self.max_grad_norm = 0.0
        # The results of the last one.
        self.was_full_update = True
        self.grad_norm = 0.0
        # Of the weights that a loaded state belongs to, until the next step.
        self._loaded_checksum: int | None = None
        model.patches.add_hook(optimizer.register_state_dict_pre_hook(_refuse_state_dict))
        model.patches.add_hook(optimizer.register_load_state_dict_pre_hook(_refuse_state_dict, prepend=True))

    def step(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        trained = self.model.trained
        if unused := [
            info.name for info, gradient in zip(trained, gradients, strict=True) if gradient is None
        ]:
            raise LockstepError(
                f"ZenFlow can't leave a parameter out of an update, and {abridge(unused)} got no gradient. "
                "Nothing was updated. Freeze it before prepare, or pass unused_parameters='zero'."
            )
        # The optimizer's own step finds no gradients, but its hooks and schedulers see a step.
        with self.optimizer.register_step_pre_hook(lambda *_: self._take_step(gradients, factor)):
            self.optimizer.step()

    def _take_step(self, gradients: list[Any], factor: float) -> None:
        comm = self._engine.comm
        require_adamw(self.optimizer)
        self._follow_new_weights()
        self._loaded_checksum = None
        self._zenflow.set_groups([self.optimizer.param_groups[number] for number in self._engine.groups])
        # As in DeepSpeed's `backward`, so that the host's sum over an interval is a mean.
        interval = self._engine.native.gradient_accumulation_steps() or 1
        with comm.inside("ZenFlow's step"), torch.no_grad():
            self.was_full_update, squared_norm = self._zenflow.step(
                functools.partial(self._scaled, gradients, factor / interval),
                self.select_interval,
                self.max_grad_norm,
            )
            self.grad_norm = comm.total("ZenFlow's step", squared_norm.reshape(1))[0] ** 0.5 * interval

    def _scaled(self, gradients: list[Any], factor: float, index: int) -> torch.Tensor:
        """A copy, since DeepSpeed writes to it."""
        info = self.model.trained[index]
        return (gradients[index] * factor).to(info.compute_dtype).reshape(matrix_shape(info))

    def _follow_new_weights(self) -> None:
        """The host's copy would undo weights that were loaded, unless it was saved with these very ones."""
        if self._engine.has_new_weights:
            loaded = self._loaded_checksum
            if loaded is None or loaded != self._zenflow.weights_checksum():
                self._zenflow.adopt_weights()
                self._loaded_checksum = None
            self._engine.has_new_weights = False

    def state_tensors(self) -> list[torch.Tensor]:
        # The engine's sums of gradients are this rank's own, so asking for them takes no collective.
        return list(tensors_in([self._zenflow.state_tensors(), self._engine.gradients()]))

    # What a checkpoint needs: see `LiveOptimizer`.

    def state(self) -> dict[str, dict[str, Any]]:
        zenflow = self._zenflow
        zenflow.wait()
        self._follow_new_weights()
        state: dict[str, dict[str, Any]] = {
            name: {
                **zenflow.host_state(index, pending=not self.was_full_update),
                "selection": zenflow.selection(index),
            }
            for name, index in self._index.items()
        }
        # The format has no place for state that belongs to no parameter.
        state[min(state)]["run"] = {
            "progress": zenflow.progress(),
            "layout": zenflow.layout(),
            "weights_checksum": zenflow.weights_checksum(),
        }
        return state

    def allocate(self, parameter: str, key: str, dtype: torch.dtype) -> Shard:
        if parameter not in self._index:
            raise ConfigError(f"The checkpoint has ZenFlow's state for {parameter}, which is frozen here.")
        return self._zenflow.blank(self._index[parameter], dtype)

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        if missing := [name for name in self._index if name not in state]:
            raise ConfigError(f"The checkpoint has no ZenFlow state for {abridge(missing)}, frozen there.")
        super().install(groups, {})
        zenflow, first = self._zenflow, state[min(state)]
        run, pending = first["run"], PENDING in first
        zenflow.wait()
        zenflow.set_progress(run["progress"], pending=pending)
        fits = run["layout"] == zenflow.layout()
        for name, index in self._index.items():
            for key, shard in zenflow.host_state(index, pending=pending).items():
                shard.data.copy_(state[name][key].data)
            selection = to_device(state[name]["selection"], self._engine.comm.device)
            zenflow.set_selection(index, selection if fits else None)
        self.was_full_update = not pending
        self._loaded_checksum, self._engine.has_new_weights = run["weights_checksum"], True
        if not fits and self._engine.comm.rank == 0:
            warn(
                "ZenFlow's columns were selected for another number of ranks or another topk_ratio. The next "
                "step selects anew, and the selective optimizer starts again. The host's state is kept."
            )


def _refuse_state_dict(*_: Any) -> NoReturn:
    raise LockstepError(
        "Under ZenFlow the optimizer object holds settings and no state. Save and load it with "
        "strategy.create_checkpoint_handle(model, optimizer=optimizer)."
    )
