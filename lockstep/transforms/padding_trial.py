"""Whether a model's results depend on its padding, told by trying it on two short rows."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lockstep.models.kinds import (
    is_transformers_model,
    without_peft,
)
from lockstep.patches import Patches
from lockstep.pytree import tensors_in
from lockstep.ranks.communicator import Communicator
from lockstep.rng import ForkedRng, restoring_rng_state

WIDTH, LENGTH = 8, 4


@contextlib.contextmanager
def on_trial(model: nn.Module) -> Iterator[None]:
    """In eval mode, uncompiled and without gradients. The RNG state stays as it was."""
    with (
        Patches() as patches,
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        restoring_rng_state(),
    ):
        for module in model.modules():
            patches.set(module, "training", False)
        yield


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_modules())


def sees_padding(model: nn.Module, comm: Communicator, compute: torch.dtype) -> bool:
    """False for a model that can't be called as transformers' are. Collective."""
    inner = without_peft(model)
    parameters = inspect.signature(type(inner).forward).parameters
    needed = [
        p.name for p in list(parameters.values())[1:] if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    config = getattr(inner, "config", None)
    is_callable = {"input_ids", "attention_mask"} <= parameters.keys() and set(needed) <= {
        "input_ids",
        "attention_mask",
    }
    if not is_callable or getattr(config, "is_encoder_decoder", False):
        return False
    try:
        with on_trial(model):
            is_seen = _try(model, config, comm.device, compute)
    except Exception:
        # A model of the user's own may need more than these two arguments, whatever its signature says.
        if is_transformers_model(inner):
            raise
        is_seen = False
    return any(flag for (flag,) in comm.roll_call("accumulate, trying the model's padding", [is_seen]))


def _try(model: nn.Module, config: Any, device: torch.device, compute: torch.dtype) -> bool:
    pad = getattr(config, "pad_token_id", None) or 0
    words = [word for word in range(3, 9) if word != pad]
    ids = torch.tensor([(words * WIDTH)[row : row + WIDTH] for row in range(2)], device=device)
    mask = (torch.arange(WIDTH, device=device) < LENGTH).long().repeat(2, 1)

    def outputs(ids: torch.Tensor, width: int) -> list[torch.Tensor]:
        with ForkedRng(0, device).active():
            output = model(input_ids=ids[:, :width], attention_mask=mask[:, :width])
        floats = [each for each in tensors_in(output) if each.is_floating_point() and each.ndim > 1][:1]
        # A classifier has one result for each row.
        return [each[:, :LENGTH] if each.shape[1] == width and width > LENGTH else each for each in floats]

    def differ(one: list[torch.Tensor], other: list[torch.Tensor], tolerance: float) -> bool:
        pairs = [(a, b) for a, b in zip(one, other, strict=True) if a.shape == b.shape]
        return any(bool((a - b).abs().max() > tolerance * a.abs().max()) for a, b in pairs)

    rounding = 16 * torch.finfo(compute).eps
    padded = ids.masked_fill(mask == 0, pad)
    usual, trimmed = outputs(padded, WIDTH), outputs(padded, LENGTH)
    is_seen = differ(usual, trimmed, 4 * rounding)
    # At one shape there is no rounding to hide behind, unless experts group the tokens anew. A classifier may find
    # a row's end by its padding tokens, so those can only be changed under a model with a result for each position.
    if usual and usual[0].ndim > 2:
        is_seen |= differ(usual, outputs(ids, WIDTH), rounding if has_experts(model) else 0)
    return is_seen
