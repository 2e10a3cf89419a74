"""`log_probs`: one pass of a prepared language model that ends in each token's scores."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from lockstep.data.batches import to_device
from lockstep.data.origins import origin_of
from lockstep.data.slices import cut, full_batch, slice_batch, slice_lengths
from lockstep.errors import ConfigError
from lockstep.parallel.sequence.group import SequenceGroup, is_unsplit
from lockstep.strategies.backends.base import EntryPoint
from lockstep.strategies.training.model import PreparedModel
from lockstep.transforms import log_probs as scoring
from lockstep.transforms.output_layer import check_output_layer
from lockstep.transforms.softmax import Scores


@contextlib.contextmanager
def without_logits(
    model: PreparedModel, head: nn.Module, feature: str, is_scored: torch.Tensor
) -> Iterator[None]:
    plan = model.engine.plan
    check_output_layer(head, [unit.block for unit in plan.units if unit.block], feature)
    with scoring.without_logits(head, model.mesh.tensor, is_scored, compiles=plan.config.compile):
        yield


def in_one_pass(model: PreparedModel, module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one call of `module`, so that the output layer's weights stay in place until it ends."""
    entry = EntryPoint(function, module, "forward", "the model", is_whole_model=module is model.module)
    return functools.partial(model.router.call_part, entry)


def log_probs(
    model: PreparedModel, batch: Any, group: SequenceGroup | None, *, temperature: float, entropy: bool
) -> Scores:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
        raise ConfigError(
            "log_probs takes a mapping with input_ids of two dimensions, as a tokenizer returns it."
        )
    is_sliced, device = origin_of(ids) is not None, model.mesh.comm.device
    fields = {name: value for name, value in full_batch(batch).items() if value is not None}
    for name in fields.keys() & {"attention_mask", "labels"}:
        if getattr(fields[name], "shape", None) != fields["input_ids"].shape:
            raise ConfigError(
                f"log_probs needs {name} in the shape of input_ids, {tuple(fields['input_ids'].shape)}."
            )
    head, is_scored = scoring.find_output_layer(model.module), scoring.scored_positions(fields)
    given = to_device(
        {"input_ids": fields["input_ids"], **scoring.model_arguments(model.module, fields)}, device
    )
    predicted, length = given["input_ids"].roll(-1, 1), is_scored.shape[1]
    if group and (length < group.size or (is_unsplit.get() and not is_sliced)):
        group = None
    if group:
        sliced = slice_batch(given, group.rank, group.size)
        given = {"input_ids": sliced["input_ids"], **scoring.model_arguments(model.module, sliced)}
        is_scored, predicted = (cut(each, group.rank, group.size) for each in (is_scored, predicted))
    targets, ids = scoring.Targets.of(is_scored, predicted), given.pop("input_ids")

    def run(ids: torch.Tensor, /, **given: Any) -> Scores:
        with without_logits(model, head, "log_probs", is_scored):
            output = model.module(ids, **given)
        return targets.score(output, ["entropy"] * entropy, temperature)

    def at_own_tokens(scores: torch.Tensor) -> torch.Tensor:
        if group is None:
            return F.pad(scores[:, :-1], (1, 0))
        whole = F.pad(group.all_gather(scores, slice_lengths(length, group.size))[:, :-1], (1, 0))
        group.last_output_was_full = not is_sliced
        return cut(whole, group.rank, group.size) if is_sliced else whole

    # As arguments, so that the operations of the call are counted.
    scores = in_one_pass(model, model.module, run)(ids, **given)
    return {name: at_own_tokens(each) for name, each in scores.items()}
