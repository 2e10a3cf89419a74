"""`max_tokens` under a Trainer: its loop goes through its own batches, and the last of an update trains on all rows."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from transformers import Trainer

from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.rows import LABELS
from lockstep.internals.trl import fused_head_of
from lockstep.models.kinds import is_transformers_model, without_peft
from lockstep.models.language_models import has_shifted_labels
from lockstep.patches import Patches
from lockstep.transforms.padding_trial import on_trial

# What SFTTrainer reads of its model's output.
SCORES = ("log_probs", "entropy", "is_top1", "label_mask")


def _is_sft(trainer: Any) -> bool:
    return isinstance(trainer, getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", ()))


def has_summed_loss(trainer: Any, num_items_in_batch: Any) -> bool:
    """Whether the update's loss is a sum over its rows, so that they may go to any batch and rank. Collective."""
    homes = {
        getattr(trainer, name).__module__ for name in ("compute_loss", "training_step", "_prepare_inputs")
    }
    known = {"transformers.trainer", "trl.trainer.sft_trainer", "lockstep.integrations.transformers.trainer"}
    model, arguments = trainer.model, trainer.args
    is_plain = (
        homes <= known
        and num_items_in_batch is not None
        and trainer.model_accepts_loss_kwargs
        and getattr(trainer, "loss_is_scaled_for_ga", None) is not False
        and (arguments.average_tokens_across_devices or trainer.accelerator.num_processes == 1)
        and trainer.compute_loss_func is None
        and trainer.label_smoother is None
        and is_transformers_model(without_peft(model))
        and has_shifted_labels(model)
    )
    if is_plain and _is_sft(trainer):
        is_plain = arguments.loss_type == "nll" and not trainer.aux_loss_enabled
        is_plain &= fused_head_of(without_peft(model)) is not None
    if not is_plain:
        return False
    # A model may ignore the count, or add a term for the whole batch, such as a router's.
    ids = torch.arange(3, 7, device=arguments.device)[None]
    with on_trial(model):
        one, half = (model(input_ids=ids, labels=ids, num_items_in_batch=count).loss for count in (1, 2))
    return all(trainer.accelerator.strategy.allgather_object(bool(torch.isclose(one, 2 * half, rtol=1e-5))))


def train_on_regrouped(
    trainer: Any,
    training_step: Callable[..., torch.Tensor],
    model: Any,
    batches: list[Any],
    num_items_in_batch: Any,
) -> torch.Tensor:
    """Returns this rank's part of the update's loss. `training_step` is Trainer's own. Collective."""
    loop, is_sft, scores = trainer.accelerator.bridge.loop, _is_sft(trainer), list[dict[str, Any]]()
    regrouped, losses = loop.regroup(batches), []
    filler = {name: _unlabelled(name, value) for name, value in regrouped.spare.items()}

    def loss_with_scores(model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        inputs = {**inputs, "fused_lm_head": True}
        loss, output = Trainer.compute_loss(trainer, model, inputs, True, num_items_in_batch)
        missing = inputs["input_ids"].shape[1] - output.log_probs.shape[1]
        scores.append({name: F.pad(output[name].detach(), (0, missing)) for name in SCORES})
        return loss

    with Patches() as patches:
        if is_sft:
            patches.set(trainer, "compute_loss", loss_with_scores)
        for number in range(regrouped.rounds):
            batch = regrouped.batches[number] if number < len(regrouped.batches) else filler
            is_last = number == regrouped.rounds - 1
            with contextlib.nullcontext() if is_last else trainer.accelerator.no_sync(model):
                losses.append(
                    training_step(model, trainer.accelerator.strategy.to_device(batch), num_items_in_batch)
                )
    if is_sft:
        # Its metrics are means over its own batches, so its own code computes them, from the scores of their rows.
        for batch, own in zip(batches, loop.restore(scores, regrouped), strict=True):
            output = types.SimpleNamespace(**own)
            trainer.compute_loss(
                functools.partial(_constant, output), batch, num_items_in_batch=num_items_in_batch
            )
    return torch.stack(losses).sum()


def _unlabelled(name: str, value: Any) -> Any:
    return torch.full_like(value, IGNORED_LABEL) if name in LABELS else value


def _constant(value: Any, /, **_: Any) -> Any:
    return value
