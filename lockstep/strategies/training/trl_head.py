"""TRL asks a model for its tokens' scores with `fused_lm_head=True`. Lockstep's options serve those calls too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lockstep.data.batches import IGNORED_LABEL
from lockstep.internals.trl import FusedHead, fused_head_of
from lockstep.models.kinds import outermost_transformers_models
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.scoring import in_one_pass, without_logits
from lockstep.transforms.log_probs import Targets
from lockstep.transforms.read_positions import Reads, reading

# With these, TRL computes more than `log_probs` can.
OWN_ARGUMENTS = ("support_ids", "score_ids", "output_router_logits")


def serve_fused_heads(model: PreparedModel) -> None:
    for owner in outermost_transformers_models(model.module):
        if settings := fused_head_of(owner):
            call = torch.compiler.disable(_call, recursive=False)
            model.patches.wrap(owner, "forward", call, model, owner, settings)


def _call(
    model: PreparedModel,
    owner: Any,
    settings: FusedHead,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not kwargs.get("fused_lm_head"):
        return forward(*args, **kwargs)
    needs_trl = settings.is_in_fp32 or getattr(owner.config.get_text_config(), "output_router_logits", False)
    needs_trl |= any(kwargs.get(name) is not None and kwargs[name] is not False for name in OWN_ARGUMENTS)
    if needs_trl or not model.engine.plan.config.fused_loss:
        with reading(Reads.of_call(kwargs, are_all=True)):
            return forward(*args, **kwargs)
    return in_one_pass(model, owner, functools.partial(_score, model, owner, settings, forward))(
        *args, **kwargs
    )


def _score(
    model: PreparedModel,
    owner: Any,
    settings: FusedHead,
    forward: Callable[..., Any],
    /,
    *args: Any,
    fused_lm_head: bool,
    labels: Any = None,
    shift_labels: Any = None,
    num_items_in_batch: Any = None,
    router_aux_loss_coef: Any = None,
    **kwargs: Any,
) -> Any:
    predicted = labels.roll(-1, 1) if shift_labels is None else shift_labels
    is_scored: Any = Reads(labels, shift_labels).on_host(shifts=True)
    targets, width = Targets.of(is_scored, predicted), is_scored.shape[1] - (shift_labels is None)
    with without_logits(model, owner.get_output_embeddings(), "fused_loss", is_scored):
        output = forward(*args, **kwargs | {"use_cache": False})
    count = max(len(targets.places), 1)
    if num_items_in_batch is None or settings.temperature != 1:
        scores = targets.score(output, settings.outputs, settings.temperature)
        total = -scores["log_probs"].sum()
    else:
        # Only the sum is differentiated, which saves computing the logits twice.
        logits, weight = targets.select(output), torch.ones_like(targets.tokens, dtype=torch.float32)
        factor = model.loss_factor() / count
        total, scores = logits.layer.summed_loss(
            logits.hidden, targets.tokens, logits.steps, weight=weight, factor=factor, names=settings.outputs
        )
        scores = targets.spread(scores)
    return settings.result_class(
        loss=total / (count if num_items_in_batch is None else num_items_in_batch),
        label_mask=(predicted != IGNORED_LABEL)[:, :width],
        **{name: each[:, :width] for name, each in scores.items()},
    )
