"""transformers' `Trainer`, and those built on it such as TRL's, on Lockstep's backends and checkpoints."""

import copy
import functools
import os
from pathlib import Path
from typing import Any, TypeVar

import torch

from lockstep.checkpointing.foreign.layouts import has_optimizer, is_foreign
from lockstep.checkpointing.numbered import by_number, is_complete, saved_at
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError, require_extra
from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.bridge.core import make_plain
from lockstep.internals import trainer as internals
from lockstep.strategies.training.optimizers.schedules import has_concrete_scheduler

require_extra("transformers", "hf", "with_lockstep")

from transformers import Trainer  # noqa: E402

__all__ = ["with_lockstep"]

T = TypeVar("T", bound=type)

# `TrainingArguments` decide these, and transformers has checked that a DeepSpeed file agrees.
BATCH_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


def with_lockstep(kind: T) -> T:
    """A subclass of the Trainer class `kind` that trains with Lockstep. Not collective.

    It takes one more argument, `strategy`, which is what `create_strategy` takes. Without it, the
    `TrainingArguments` and `accelerate launch` choose the backend.

    Raises:
        ConfigError: `kind` is no such class.
    """
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise ConfigError(
            f"with_lockstep takes a Trainer class, not {kind!r}. Call with_lockstep(Trainer)(model=...)."
        )
    if issubclass(kind, _LockstepTrainer):
        return kind

    @functools.wraps(kind.__init__)
    def init(self: Any, *args: Any, strategy: Any = None, **kwargs: Any) -> None:
        self._strategy_spec = strategy
        kind.__init__(self, *args, **kwargs)

    # Below `kind`, so that its own overrides still run, and reach these through super().
    bases = (_LockstepTrainer,) if kind is Trainer else (kind, _LockstepTrainer)
    return type(kind.__name__, bases, {"__init__": init, "__module__": kind.__module__})  # type: ignore[return-value]


class _LockstepTrainer(Trainer):
    """To `Trainer`, every backend looks like DDP. tests/internals lists the private methods."""

    _strategy_spec: Any
    model: Any

    def create_accelerator_and_postprocess(self) -> None:
        with internals.building_accelerators_with(self._build_accelerator):
            super().create_accelerator_and_postprocess()
        internals.use_one_device(self.args)
        internals.undo_zero_init(self.model)
        # The model is to stay prepared from one `train` to the next, and so are those that a subclass has prepared.
        self.accelerator.free_memory = lambda *objects: self.accelerator.lists.loaders.clear()

    def _build_accelerator(
        self, *, deepspeed_plugin: Any = None, mixed_precision: str, **arguments: Any
    ) -> Any:
        if (getattr(self.model, "tp_size", None) or 1) > 1:
            raise ConfigError(
                "transformers has already split this model. Load it without tp_plan or distributed_config, and give "
                "the strategy a tensor_parallel_size."
            )
        if deepspeed_plugin is not None:
            if mismatches := getattr(getattr(self.args, "hf_deepspeed_config", None), "mismatches", None):
                raise ConfigError(
                    f"The DeepSpeed config contradicts TrainingArguments: {' '.join(mismatches)}"
                )
            deepspeed_plugin = copy.copy(deepspeed_plugin)
            config = deepspeed_plugin.deepspeed_config
            deepspeed_plugin.deepspeed_config = {
                key: value for key, value in config.items() if key not in BATCH_KEYS
            }
        accelerator = Accelerator(
            strategy=self._strategy_spec,
            cpu=self.args.device.type == "cpu",
            deepspeed_plugin=deepspeed_plugin,
            # "no" is also what it says where nothing was chosen.
            mixed_precision=None if mixed_precision == "no" else mixed_precision,
            **arguments,
        )
        config = accelerator.strategy.config
        batch = (
            self.args.per_device_train_batch_size
            * self.args.gradient_accumulation_steps
            * accelerator.num_processes
        )
        if config.global_batch_size not in (None, batch) or config.gradient_accumulation_steps not in (
            1,
            self.args.gradient_accumulation_steps,
        ):
            raise ConfigError(
                f"TrainingArguments set a global batch of {batch}, and its accumulation. Leave global_batch_size and "
                'gradient_accumulation_steps out of the strategy ("auto" in a file).'
            )
        accelerator.leave_batches_to_the_caller()
        accelerator.wraps_models = False
        return accelerator

    # The accelerator counts data-parallel ranks, so Trainer needs no tensor-parallel size. These read the world's.

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.data_ranks.as_world():
            return super()._get_dataloader(*args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        with self.accelerator.data_ranks.as_world():
            return super().get_total_train_batch_size(args)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if not self.accelerator.strategy.is_model_parallel():
            super()._move_model_to_device(model, device)

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        return False

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        strategy = self.accelerator.strategy
        if self.lr_scheduler is None and has_concrete_scheduler(strategy.config):  # type: ignore[has-type]
            params = strategy.config.deepspeed.scheduler.params
            lengths = {
                "total_num_steps": num_training_steps,
                "warmup_num_steps": self.args.get_warmup_steps(num_training_steps),
            }
            left_open = {key: length for key, length in lengths.items() if params.get(key) == "auto"}
            self.lr_scheduler = strategy.create_scheduler(
                (optimizer or self.optimizer).optimizer, **left_open
            )
        return super().create_scheduler(num_training_steps, optimizer)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        bridge = self.accelerator.bridge
        group = bridge.group_of(self.model)
        # It has been evaluated, or trained by another trainer or with another optimizer.
        if not group or getattr(self.optimizer, "optimizer", None) not in group.optimizers:
            make_plain(self.model)
        elif self.model_init is not None:
            bridge.forget(group)
            self.accelerator.lists.models.remove(self.model)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_complete_checkpoint(
                Path(self.args.output_dir), self.args.save_only_model
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train and not self.accelerator.bridge.group_of(self.model):
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        return super().evaluation_loop(*args, **kwargs)

    # Checkpoints

    def _parts(self) -> dict[str, Any]:
        bridge = self.accelerator.bridge
        bridge.prepare_pending()
        return bridge.parts([bridge.group_of(self.model)]) | {"scheduler": self.lr_scheduler}

    def _needs_export(self) -> bool:
        """Only an export can write a sharded model without holding its full weights."""
        group = self.accelerator.bridge.group_of(self.model)
        return group is not None and not self.accelerator.bridge.loop.holds_master_weights(group.module)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._has_saved = False
        super().save_model(output_dir, *args, **kwargs)
        # Older releases call `_save` only on the rank that writes.
        if not self._has_saved and not self.args.should_save and self._needs_export():
            self._save(output_dir)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self._has_saved = True
        if state_dict is not None or not self._needs_export():
            return super()._save(output_dir, state_dict)
        output_dir = output_dir or self.args.output_dir
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        self.accelerator.wait_for_everyone()
        self.accelerator.strategy.export(self.model, output_dir, processor=processor)
        if self.args.should_save:
            torch.save(self.args, os.path.join(output_dir, "training_args.bin"))
        return None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with internals.rotating_in_order(self._age):
            super()._save_checkpoint(*args, **kwargs)

    def _age(self, checkpoint: str) -> tuple[bool, float]:
        """Trainer may go by the number alone, and would then remove what a rerun has just saved."""
        return Path(checkpoint).name == f"checkpoint-{self.state.global_step}", saved_at(Path(checkpoint))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.accelerator.wait_for_everyone()
        self.accelerator.bridge.save(self._parts(), output_dir, self.state.global_step)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come with the optimizer's state, once the model is prepared."""

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        parts = self._parts()
        # Trainer restores the RNG state by itself, so nothing is left out.
        only = list(parts) if is_foreign(checkpoint) else None
        if only and not has_optimizer(checkpoint):
            if not self.args.save_only_model:
                raise CheckpointError(
                    f"{checkpoint} has no optimizer, so the run would not go on as it was. Resume from another, or "
                    "load its weights with from_pretrained and leave resume_from_checkpoint out."
                )
            only = ["model"]
        self.accelerator.bridge.load(parts, checkpoint, only)

    def _load_best_model(self) -> None:
        self.accelerator.bridge.load(self._parts(), self.state.best_model_checkpoint, ["model"])


def _last_complete_checkpoint(root: Path, has_only_models: bool) -> str:
    for path in reversed(sorted(by_number(root, "checkpoint-"), key=saved_at)):  # noqa: C413
        # This file is written last.
        state = path / "trainer_state.json"
        is_finished = state.exists() and state.stat().st_size and is_complete(path)
        if is_finished and (has_only_models or not is_foreign(path) or has_optimizer(path)):
            return str(path)
    raise CheckpointNotFoundError(
        f"There is no complete checkpoint-N in {root}. Leave resume_from_checkpoint out."
    )
