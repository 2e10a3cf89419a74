"""Which parts of a model compute the same on packed rows, told by trying them on a small batch."""

import inspect
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError, warn
from lockstep.internals import transformers_attention as internals
from lockstep.models.kinds import adapter_configs, transformers_models
from lockstep.models.language_models import has_only_attention
from lockstep.patches import Patches
from lockstep.ranks.communicator import Communicator
from lockstep.transforms.packed_rows import PackedRows, attend
from lockstep.transforms.padding_trial import agree, on_trial, tolerances
from lockstep.transforms.unpadding import call_packed

MASK = [[1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1]]
# Settings whose effect depends on a token's place in its row, and only shows in long ones.
LONG_ROW_SETTINGS = ("attention_chunk_size", "attn_temperature_tuning")
# Adapters that are steered for each row.
ROW_WISE_ADAPTERS = ("alora_invocation_tokens", "n_skills", "xlora_depth")


def packable_backbones(model: nn.Module, comm: Communicator, compute: torch.dtype) -> list[nn.Module]:
    """The innermost transformers models that take tokens, and pass the trial. Collective."""
    adapters = adapter_configs(model).values()
    if any(getattr(config, name, None) for config in adapters for name in ROW_WISE_ADAPTERS):
        return []
    passed = []
    for backbone in filter(_is_candidate, transformers_models(model)):
        with on_trial(backbone), Patches() as patches:
            patches.on_undo(internals.intercept_attention(attend))
            try:
                is_same = _try(backbone, comm.device, compute)
            except LockstepError:
                raise
            except (
                AttributeError,
                IndexError,
                KeyError,
                RuntimeError,
                TypeError,
                ValueError,
            ):
                # Its layers look into their mask, or it has a mask or an output of an unknown kind.
                is_same = False
        if all(flag for (flag,) in comm.roll_call("trying a model on packed rows", [is_same])):
            passed.append(backbone)
    return passed


def _is_candidate(module: Any) -> bool:
    config, parameters = module.config, inspect.signature(type(module).forward).parameters
    rope = getattr(config, "rope_parameters", None) or {}
    return (
        {"input_ids", "attention_mask"} <= parameters.keys()
        and len(transformers_models(module)) == 1
        and bool(internals.attention_layers(module))
        and internals.has_mask_function(config)
        and has_only_attention(module)
        and not any(getattr(config, name, None) for name in ("is_encoder_decoder", *LONG_ROW_SETTINGS))
        and "llama_4_scaling_beta" not in rope
    )


def _try(backbone: Any, device: torch.device, compute: torch.dtype) -> bool:
    """Every call is made whatever the last one gave, since the ranks make them together."""
    is_real = torch.tensor(MASK, dtype=torch.bool, device="cpu")
    rows = PackedRows.of(is_real, device, internals.plain_name(backbone.config))
    pad = getattr(backbone.config, "pad_token_id", None) or 0
    words = torch.tensor([word for word in range(3, 12) if word != pad][:8], device=device)
    ids = words[torch.arange(is_real.numel(), device=device).view(is_real.shape) * 3 % len(words)]
    given: dict[str, Any] = {
        "input_ids": ids.masked_fill(~rows.is_real, pad),
        "attention_mask": rows.is_real.long(),
    }
    given["return_dict"] = True
    other_middle = given["input_ids"].clone()
    other_middle[1] = other_middle[1].roll(1)
    columns = torch.arange(ids.shape[1], device=device).expand_as(ids)

    outputs = [
        backbone(**given),
        backbone(**given, position_ids=columns),
        call_packed(backbone, backbone, given, rows),
        call_packed(backbone, backbone, given | {"input_ids": other_middle}, rows),
    ]
    usual, by_columns, packed, changed = (each["last_hidden_state"] for each in outputs)
    at_two_shapes, at_one_shape = tolerances(backbone, compute)
    is_real, is_outer = rows.is_real, rows.is_real.clone()
    is_outer[1] = False
    has_plain_positions = agree(usual[is_real], by_columns[is_real], at_one_shape)
    if not (has_plain_positions and agree(packed[is_outer], changed[is_outer], at_one_shape)):
        return False
    if not (is_same := agree(usual[is_real], packed[is_real], at_two_shapes)):
        warn(
            f"{type(backbone).__name__} gave other results on packed rows in a trial, so it computes on padded ones."
        )
    return is_same
