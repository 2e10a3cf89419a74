"""What `max_tokens` needs to know of the prepared models: what their parts cost, and what their padding does."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from lockstep.data.context import DataContext
from lockstep.data.regrouping import Costs, Regrouper
from lockstep.errors import ConfigError, warn
from lockstep.models.kinds import transformers_models
from lockstep.models.language_models import traits_of
from lockstep.models.parameters import COMPUTE_TYPES
from lockstep.patches import do_nothing
from lockstep.strategies.training.model import PreparedModel
from lockstep.transforms.fused_loss import find_heads
from lockstep.transforms.output_layer import chunked_layers


def create_regrouper(
    models: Sequence[PreparedModel], limit: int, weight: Any, data: DataContext
) -> Regrouper:
    """For batches that the trained `models` get, and perhaps frozen language models too. Collective."""
    data.has_regrouped = True
    trained = [model for model in models if model.trained]
    frozen = [model for model in models if not (model.trained or model.is_offloaded)]
    readers = trained + [model for model in frozen if _takes_one_sequence(model.module)] or frozen
    skips = [skip_padding(model, data.skips_padding) for model in readers]
    traits = traits_of(
        [model.module for model in readers], sees_padding=any(each.sees_padding for each in readers)
    )
    return Regrouper(
        limit=limit,
        weight=weight,
        traits=dataclasses.replace(traits, skips_padding=bool(skips) and all(skips)),
        costs=estimate_costs(trained or readers, fuses_loss=data.config.fused_loss),
        context=data,
    )


def _takes_one_sequence(module: nn.Module) -> bool:
    inner = transformers_models(module)
    takes_ids = any(
        "input_ids" in inspect.signature(type(each).forward).parameters for each in [module, *inner]
    )
    return takes_ids and not any(each.config.is_encoder_decoder for each in inner)


def skip_padding(
    model: PreparedModel,
    is_wanted: Callable[[], bool],
    notify: Callable[[str], None] = do_nothing,
    limit: float = math.inf,
) -> bool:
    """Have `model` compute on tokens alone, if it can. The first call for a model is collective, and decides how."""
    if model.skips_padding is None:
        mesh, backbones = model.mesh, []
        # A trial that failed on one stage would leave the others waiting, and a sequence's slices must stay in line.
        if mesh.pipeline.size == mesh.sequence.size == 1 and transformers_models(model.module):
            from lockstep.transforms.packing_trial import packable_backbones
            from lockstep.transforms.unpadding import Unpadding

            if not model.is_bridged:
                model.data.seeding.before_call()
            compute = COMPUTE_TYPES[model.engine.plan.config.mixed_precision]
            if backbones := packable_backbones(model.module, mesh.comm, compute):
                Unpadding(is_wanted, notify, limit).apply(model.module, backbones, model.patches)
        model.skips_padding = bool(backbones)
    return model.skips_padding


def check_options(models: Sequence[PreparedModel], data: DataContext) -> None:
    """At the first step, when `max_tokens` and `fused_loss` have had their chance."""
    if data.config.max_tokens and not data.has_regrouped:
        if not any(model.is_bridged for model in models):
            warn(
                "max_tokens has had no effect on this update, whose batches didn't come from strategy.accumulate."
            )
        elif not any(model.skips_padding for model in models):
            raise ConfigError(
                "max_tokens can do nothing here: this loop's batches can't be regrouped without changing its result, "
                "and none of its models can skip padding. Leave it out, or use Lockstep's own loop."
            )
    if data.config.fused_loss and data.mesh.reports_loss:
        heads = [head for model in models if model.trained for head in find_heads(model.module)]
        if heads and chunked_layers.isdisjoint(heads):
            warn(
                "fused_loss has had no effect on this update: the loop computes its loss by itself, and not by calling "
                "the model with labels in training mode."
            )


def estimate_costs(models: Sequence[PreparedModel], *, fuses_loss: bool) -> Costs:
    """From the number of weights that each part reads. An embedding reads only one row for each position."""
    for_position = for_label = trained = 0
    for model in models:
        heads = [head for head in find_heads(model.module) if fuses_loss or head in chunked_layers]
        in_heads = {module for head in heads for module in head.modules()}
        for info in model.params:
            trained += info.numel * info.is_trained
            for module, _ in info.places:
                if module in in_heads:
                    for_label += info.numel
                elif not isinstance(module, nn.Embedding):
                    for_position += info.numel
    if not for_position:
        return Costs()
    return Costs(label=for_label / for_position, gradients=max(trained / for_position, 1.0))
