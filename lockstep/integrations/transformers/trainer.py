"""The subclass that `with_lockstep` puts under a Trainer class."""

import copy
import functools
import os
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import Trainer

from lockstep import spans
from lockstep.checkpointing.foreign.layouts import has_optimizer, is_foreign
from lockstep.checkpointing.foreign.trainer_batches import Batches, saved_batches
from lockstep.checkpointing.numbered import saved_at
from lockstep.errors import CheckpointError, ConfigError, warn
from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.bridge.core import make_plain, prepared_relatives
from lockstep.integrations.transformers import callbacks, regrouping, resuming
from lockstep.internals import trainer as internals
from lockstep.models.kinds import is_peft_model, is_transformers_model
from lockstep.patches import Patches, do_nothing, patched
from lockstep.ranks.requests import RequestKind
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.optimizers.schedules import has_concrete_scheduler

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

    own_loop = kind.evaluation_loop  # type: ignore[attr-defined]

    @functools.wraps(own_loop)
    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        # By this, a subclass such as sentence-transformers' tells that all ranks must make the same calls.
        strategy = self.accelerator.strategy
        with patched(
            self, "is_fsdp_enabled", strategy.is_model_parallel() or strategy.config.tensor_parallel_size > 1
        ):
            return own_loop(self, *args, **kwargs)

    members: dict[str, Any] = {"__init__": init, "__module__": kind.__module__}
    if own_loop is not Trainer.evaluation_loop:
        members["evaluation_loop"] = evaluation_loop
    # Below `kind`, so that its own overrides still run, and reach these through super().
    bases = (_LockstepTrainer,) if kind is Trainer else (kind, _LockstepTrainer)
    return type(kind.__name__, bases, members)  # type: ignore[return-value]


class _LockstepTrainer(Trainer):
    """To `Trainer`, every backend looks like DDP. tests/internals lists the private methods."""

    _strategy_spec: Any
    _lacks_saved_weights = True
    # Whether `max_tokens` regroups the rows of each update, once that is known.
    _regroups: bool | None = None
    _waiting_batches: list[Any]
    model: Any

    def create_accelerator_and_postprocess(self) -> None:
        with internals.building_accelerators_with(self._build_accelerator):
            super().create_accelerator_and_postprocess()
        internals.use_one_device(self.args)
        internals.undo_zero_init(self.model)
        # The model is to stay prepared from one `train` to the next, and so are those that a subclass has prepared.
        self.accelerator.free_memory = lambda *objects: self.accelerator.lists.loaders.clear()
        bridge = self.accelerator.bridge
        self._export = bridge.served(RequestKind.SAVE, self._export_together)
        # It comes after any request that a rank makes while it saves.
        self._finish_saving = bridge.served(RequestKind.WRITE, do_nothing)
        if self.model is not None:
            for relative in prepared_relatives(self.model):
                make_plain(relative)

    def _build_accelerator(
        self, *, deepspeed_plugin: Any = None, mixed_precision: str, **arguments: Any
    ) -> Any:
        if (getattr(self.model, "tp_size", None) or 1) > 1:
            raise ConfigError(
                "transformers has already split this model. Load it without tp_plan or distributed_config, and give "
                "the strategy a tensor_parallel_size."
            )
        optimizer = getattr(self.args.optim, "value", self.args.optim)
        if optimizer.endswith(("lomo", "_layerwise")):
            raise ConfigError(
                f"optim={optimizer!r} updates weights inside the backward pass, before their gradients are reduced. "
                "Choose an optimizer with a step of its own."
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
            strategy=self._strategy_spec or "accelerate",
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
        if config.max_tokens and self.args.neftune_noise_alpha is not None:
            raise ConfigError(
                "NEFTune's noise depends on the padded length of a batch, which max_tokens changes. Leave one of them "
                "out."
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
            resume_from_checkpoint = resuming.last_complete_checkpoint(
                Path(self.args.output_dir), self.args.save_only_model
            )
        elif resume_from_checkpoint:
            resuming.require_checkpoint(Path(resume_from_checkpoint))
        self._lacks_saved_weights, self._regroups, self._waiting_batches = False, None, []
        with callbacks.keeping_ranks_together(self.callback_handler, bridge):
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        self.accelerator.wait_for_everyone()
        return output

    # These two begin with collectives of Trainer's own, in which no rank would serve a callback on the main process.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log:
            self.accelerator.wait_for_everyone()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def store_flos(self) -> None:
        self.accelerator.wait_for_everyone()
        super().store_flos()

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        if resume_from_checkpoint is not None and not self.args.ignore_data_skip:
            self._require_same_place(Path(resume_from_checkpoint), train_dataloader)
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        """The optimizer may also train parameters outside the model, as those of a loss in sentence-transformers."""
        bridge = self.accelerator.bridge
        if training and self.optimizer is not None and not bridge.group_of(model):
            own = set(map(id, model.parameters()))
            if others := [each for each in parameters_of(self.optimizer) if id(each) not in own]:
                bridge.add_model(model)
                bridge.add_model(nn.ParameterList(others))
        return super()._wrap_model(model, training, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._regroups is None:
            self._regroups = bool(self.accelerator.strategy.config.max_tokens) and self.is_in_train
            self._regroups = self._regroups and regrouping.has_summed_loss(self, num_items_in_batch)
        if not (self._regroups and self.is_in_train):
            return super().training_step(model, inputs, num_items_in_batch)
        self._waiting_batches.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting_batches = self._waiting_batches, []
        return regrouping.train_on_regrouped(self, super().training_step, model, batches, num_items_in_batch)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        # A callback may have stopped the last update halfway.
        self._waiting_batches = []
        return super().get_batch_samples(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:
            self._prepare_for_evaluation()
        with Patches() as patches:
            patches.set(self, "is_fsdp_enabled", False)
            patches.set(self.args, "fp16_full_eval", False)
            patches.set(self.args, "bf16_full_eval", False)
            output = super().evaluation_loop(*args, **kwargs)
        self.accelerator.wait_for_everyone()
        return output

    def _prepare_for_evaluation(self) -> None:
        """For `bf16_full_eval`, Trainer would cast the model once it is prepared, which is too late."""
        dtype = (
            torch.float16
            if self.args.fp16_full_eval
            else torch.bfloat16
            if self.args.bf16_full_eval
            else None
        )
        if dtype and any(
            each.is_floating_point() and each.dtype != dtype for each in self.model.parameters()
        ):
            make_plain(self.model)
            self.model.to(dtype)
        if not self.accelerator.bridge.group_of(self.model):
            self.accelerator.prepare_model(self.model, evaluation_mode=True)

    # Checkpoints

    def _parts(self) -> dict[str, Any]:
        bridge = self.accelerator.bridge
        bridge.prepare_pending()
        return bridge.parts([bridge.group_of(self.model)]) | {"scheduler": self.lr_scheduler}

    def _is_sharded(self) -> bool:
        group = self.accelerator.bridge.group_of(self.model)
        return group is not None and not self.accelerator.bridge.loop.holds_master_weights(group.module)

    def _needs_export(self) -> bool:
        """Only an export can write a sharded model without holding its full weights. It stands in for known code."""
        bridge = self.accelerator.bridge
        group = bridge.group_of(self.model)
        if not self._is_sharded() or len(group.members) > 1 or self.args.save_on_each_node:
            return False
        model = group.module
        if is_transformers_model(model) or is_peft_model(model):
            return model.save_pretrained.__module__.startswith(
                ("transformers.", "peft.")
            ) and bridge.loop.can_export(model)
        return True

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        super().save_model(*args, **kwargs)
        # Ranks that write nothing wait here, and serve those that do.
        if self._is_sharded():
            self._finish_saving("save_model")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            return
        output_dir = os.fspath(output_dir or self.args.output_dir)
        if state_dict is None and self._needs_export():
            self._export("save_model", output_dir)
            torch.save(self.args, os.path.join(output_dir, "training_args.bin"))
        else:
            # peft runs a prompt encoder to save it, and only a call without gradients may be one rank's alone.
            with torch.no_grad():
                super()._save(output_dir, state_dict)

    def _export_together(self, output_dir: str, _: object) -> None:
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        self.accelerator.strategy.export(self.model, output_dir, processor=processor)

    @spans.CHECKPOINT
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with internals.rotating_in_order(self._age):
            super()._save_checkpoint(*args, **kwargs)

    def _age(self, checkpoint: str) -> tuple[bool, float]:
        """Trainer may go by the number alone, and would then remove what a rerun has just saved."""
        return Path(checkpoint).name == f"checkpoint-{self.state.global_step}", saved_at(Path(checkpoint))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.accelerator.wait_for_everyone()
        self.accelerator.bridge.save(self._parts(), output_dir, self.state.global_step)

    def _require_same_place(self, checkpoint: Path, loader: Any) -> None:
        accelerator = self.accelerator
        saved = saved_batches(checkpoint, accelerator.strategy.size() // accelerator.num_processes)
        accumulation, ranks = self.args.gradient_accumulation_steps, accelerator.num_processes
        # Under `auto_find_batch_size`, the arguments don't have the size.
        per_rank = self.get_total_train_batch_size(self.args) // (accumulation * ranks)
        now = Batches(per_rank, accumulation, 1 if accelerator.split_batches else ranks)
        if saved:
            resuming.require_same_place(saved, now, loader, self.args, self.state.global_step)
        else:
            warn(
                f"{checkpoint} doesn't tell its global batch. Unless it was {now}, samples are repeated or skipped."
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come with the optimizer's state, once the model is prepared."""
        self._lacks_saved_weights = True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        parts, only = self._parts(), None
        if is_foreign(checkpoint):
            # A subclass that saves the model in a layout of its own has loaded it. Trainer restores the RNG state.
            only = ["model"] if self._lacks_saved_weights else []
            if has_optimizer(checkpoint):
                only += [name for name in parts if name != "model"]
            elif not self.args.save_only_model:
                raise CheckpointError(
                    f"{checkpoint} has no optimizer, so the run would not go on as it was. Resume from another, or "
                    "load its weights with from_pretrained and leave resume_from_checkpoint out."
                )
        if only != []:
            self.accelerator.bridge.load(parts, checkpoint, only)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """Lockstep's own checkpoint has the loss scale."""
        if checkpoint and Path(checkpoint, "scaler.pt").exists() and self.is_world_process_zero():
            warn(f"Not carried over from {checkpoint}: the loss scale.")

    def _load_best_model(self) -> None:
        self.accelerator.bridge.load(self._parts(), self.state.best_model_checkpoint, ["model"])
