"""The forward pass of a transformers causal language model, on slices of its sequences."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from lockstep.data.counts import count_targets
from lockstep.data.origins import is_as_added, origin_of
from lockstep.data.slices import TOKEN_FIELDS, cut, next_labels, slice_lengths
from lockstep.errors import ConfigError
from lockstep.internals import transformers_attention as internals
from lockstep.internals.transformers import CACHE_ARGUMENTS
from lockstep.parallel.sequence import layers
from lockstep.parallel.sequence.group import SequenceGroup, is_unsplit, unsplit
from lockstep.patches import Patches
from lockstep.pytree import tensors_in
from lockstep.ranks.agreement import batch_checksum

INPUTS = ("inputs_embeds", *TOKEN_FIELDS)


class NoCache:
    """Stands where the key-value cache would be. With None, a sampling loop would silently lose its past."""


def adapt(model: Any, group: SequenceGroup, patches: Patches) -> None:
    layers.adapt(model, patches)
    # The decoder may be called by itself, as for a loss that never holds all logits.
    for module in dict.fromkeys([model, model.base_model]):
        patches.replace(module, "forward", Forward(module, group))
    if hasattr(model, "generate") and "generate" not in vars(model):
        patches.set(model, "generate", types.MethodType(generate, model))


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(origin_of(tensor) for tensor in tensors_in((args, kwargs))):
        raise ConfigError(
            "generate needs whole prompts, but this batch holds one rank's slice of them. Take the prompts "
            "from lockstep.sequence.whole(batch)."
        )
    with unsplit():
        return type(model).generate(model, *args, **kwargs)


class Forward:
    """Takes slices and returns slices, or takes whole sequences and returns whole ones."""

    def __init__(self, module: Any, group: SequenceGroup) -> None:
        self._module = module
        self._group = group
        self._forward: Callable[..., Any] = module.forward
        self._names = list(inspect.signature(module.forward).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layers.register(self._module.config)
        if layers.KEYWORD in kwargs:
            return self._forward(*args, **kwargs)
        given = dict(**dict(zip(self._names, args, strict=False)), **kwargs)
        inputs = {name: given[name] for name in INPUTS if isinstance(given.get(name), torch.Tensor)}
        is_sliced = any(origin_of(tensor) for tensor in inputs.values())
        tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
        cache = next((given[name] for name in CACHE_ARGUMENTS if given.get(name) is not None), None)
        if isinstance(cache, NoCache) or (is_sliced and cache is not None):
            raise ConfigError(
                "A sequence that ranks share has no key-value cache. Call generate, or run your own sampling "
                "loop on whole prompts inside `with lockstep.sequence.unsplit():`."
            )
        if tokens is None or (is_unsplit.get() and not is_sliced):
            return self._forward(*args, **kwargs)
        lengths = self._agree(tokens, inputs, is_sliced)
        self._group.last_output_was_full = not is_sliced
        if not is_sliced and (cache is not None or given.get("use_cache") or not all(lengths)):
            with unsplit():
                return self._forward(*args, **kwargs)
        self._refuse_options(given, is_sliced)
        return self._run_split(given, inputs, lengths, is_sliced)

    def _agree(self, tokens: torch.Tensor, inputs: dict[str, torch.Tensor], is_sliced: bool) -> list[int]:
        """The length of each rank's slice, once it is clear that they belong to one sequence."""
        origins = [origin.full for tensor in inputs.values() if (origin := origin_of(tensor))]
        # A few features tell embeddings apart.
        full_tensors = origins or [value[..., :4] if value.ndim == 3 else value for value in inputs.values()]
        group = self._group
        lengths, *facts = group.columns(
            "a forward pass", tokens.shape[1], is_sliced, batch_checksum(full_tensors)
        )
        if any(len(set(column)) > 1 for column in facts):
            raise group.mismatch(
                "passed different tokens to the model. Give them all the same whole batch, split by "
                "strategy.data_parallel_rank(). If these are slices that were copied or changed, pass the "
                "batch's position_ids with them, which marks them as slices."
            )
        return (
            [int(length) for length in lengths] if is_sliced else slice_lengths(tokens.shape[1], group.size)
        )

    def _refuse_options(self, given: dict[str, Any], is_sliced: bool) -> None:
        for name in ("output_attentions", "output_router_logits"):
            if given.get(name, getattr(self._module.config, name, False)):
                raise ConfigError(f"{name} is not available under sequence parallelism. Turn it off.")
        if _keeps_some_logits(given) and (is_sliced or given.get("labels") is not None):
            raise ConfigError(
                "Under sequence parallelism, logits_to_keep needs whole sequences and no labels. Leave it "
                "out, or pass the input_ids of lockstep.sequence.whole(batch)."
            )

    def _run_split(
        self, given: dict[str, Any], inputs: dict[str, torch.Tensor], lengths: list[int], is_sliced: bool
    ) -> Any:
        group, config = self._group, self._module.config
        own = functools.partial(cut, rank=group.rank, size=group.size)
        full = self._join_inputs(inputs, lengths) if is_sliced else inputs
        tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
        assert tokens is not None
        arguments = dict(given)
        if not is_sliced:
            for name in inputs.keys() & {"input_ids", "inputs_embeds", "token_type_ids"}:
                arguments[name] = own(inputs[name])

        def own_part(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.split(lengths, dim=1)[group.rank].contiguous()

        everywhere = torch.ones(len(tokens), sum(lengths), dtype=torch.long, device=tokens.device)
        positions = full.get("position_ids", everywhere[:1].cumsum(1) - 1)
        has_cache = internals.would_cache(self._module.base_model, given.get("use_cache"))
        arguments |= {
            "position_ids": own_part(positions),
            # With any mask at all, transformers won't look for packed documents in this rank's positions.
            "attention_mask": full.get("attention_mask", everywhere),
            "use_cache": False,
            "return_dict": True,
        }
        if "labels" in full:
            # Labels may have been masked since the loader shifted them.
            is_shifted = "shift_labels" in full and not is_as_added(inputs["shift_labels"])
            targets = full["shift_labels"] if is_shifted else next_labels(full["labels"])
            arguments["labels"] = arguments["shift_labels"] = own_part(targets)
            if given.get("num_items_in_batch") is None:
                arguments["num_items_in_batch"] = count_targets(targets)
        kept = arguments.pop("logits_to_keep") if _keeps_some_logits(given) else None
        may_be_packed = "position_ids" in full and "attention_mask" not in full and not has_cache
        keeps_masks = torch.is_grad_enabled() and not internals.recomputes(self._module.base_model)
        shared = layers.SharedPass(
            group, lengths, positions, may_be_packed=may_be_packed, keeps_masks=keeps_masks
        )
        with shared.running(config):
            output = self._forward(**arguments, **{layers.KEYWORD: shared})

        if output.get("loss") is not None:
            output["loss"] = group.all_reduce(output["loss"])
        if not is_sliced:
            self._join_outputs(output, lengths, kept)
        if has_cache:
            output = internals.with_cache(output, NoCache())
        as_dict = config.return_dict if given.get("return_dict") is None else given["return_dict"]
        return output if as_dict else output.to_tuple()

    def _join_inputs(self, inputs: dict[str, torch.Tensor], lengths: list[int]) -> dict[str, torch.Tensor]:
        """Masks and labels of the whole sequence. They are gathered, as the loop may change slices."""
        full = {}
        for name, tensor in inputs.items():
            if name == "attention_mask" and tensor.ndim == 4 and tensor.shape[-1] == sum(lengths):
                full[name] = tensor
            elif tensor.ndim < 2 or tensor.shape[1] != lengths[self._group.rank] or tensor.ndim == 4:
                raise ConfigError(
                    f"{name} has shape {tuple(tensor.shape)}, but this rank's slice has "
                    f"{lengths[self._group.rank]} tokens. Pass only slices, or only whole sequences."
                )
            elif name in ("attention_mask", "position_ids", "labels", "shift_labels"):
                full[name] = self._group.all_gather(tensor, lengths)
        return full

    def _join_outputs(self, output: Any, lengths: list[int], kept: Any) -> None:
        for name in ("logits", "last_hidden_state"):
            if output.get(name) is not None:
                output[name] = self._group.all_gather(output[name], lengths)
        if output.get("hidden_states") is not None:
            states = output["hidden_states"]
            output["hidden_states"] = tuple(
                s if s is None else self._group.all_gather(s, lengths) for s in states
            )
        if kept is not None:
            output["logits"] = output["logits"][:, slice(-kept, None) if isinstance(kept, int) else kept]


def _keeps_some_logits(given: dict[str, Any]) -> bool:
    kept = given.get("logits_to_keep")
    return isinstance(kept, torch.Tensor) or bool(kept)
