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
# By rounding alone, SmolLM2's logits differ between two widths by 4e-6 in fp32, and by 0.07 in bf16.
ROUNDING = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.3}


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


def tolerances(model: nn.Module, compute: torch.dtype) -> tuple[float, float]:
    """For outputs from batches of two shapes, and of one. At one, only experts that group tokens anew round anew."""
    is_reduced = compute == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rounding = ROUNDING[torch.float16 if is_reduced else compute]
    return rounding, rounding if any("expert" in name for name, _ in model.named_modules()) else 0.0


def agree(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    return bool((one.float() - other.float()).norm() <= tolerance * one.float().norm())


def sees_padding(model: nn.Module, comm: Communicator, compute: torch.dtype, *, is_trained: bool) -> bool:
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
        # A model of the user's own may need more than these two arguments, whatever its signature says. So may a
        # frozen one that is there for other batches, such as CLIP.
        if is_trained and is_transformers_model(inner):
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
        return not all(agree(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0), tolerance) for a, b in pairs)

    at_two_shapes, at_one_shape = tolerances(model, compute)
    padded = ids.masked_fill(mask == 0, pad)
    usual, trimmed = outputs(padded, WIDTH), outputs(padded, LENGTH)
    is_seen = differ(usual, trimmed, at_two_shapes)
    # A classifier may find a row's end by its padding tokens, so those can only be changed under a model with a
    # result for each position.
    if usual and usual[0].ndim > 2:
        is_seen |= differ(usual, outputs(ids, WIDTH), at_one_shape)
    return is_seen
