"""`mixed_precision="fp8"`: the blocks' large linear layers multiply in fp8. All else is as in bf16."""

import functools
import os
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from lockstep.config.values import is_off
from lockstep.errors import ConfigError, require_extra, warn
from lockstep.models.blocks import repeated_blocks
from lockstep.models.linear import LinearProducts, Product, is_transposed
from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches

EMULATION_VARIABLE = "LOCKSTEP_EMULATE_FP8"
# Ada Lovelace. On ROCm, the MI300 is 9.4.
FIRST_CAPABILITY, FIRST_ROCM_CAPABILITY = (8, 9), (9, 4)
# The kernels take only matrices whose sides are multiples of this.
ALIGNMENT = 16
# A layer is large if its shorter side is at least this part of the model's width. Adapters and routers are not.
LARGE_SHARE = 0.25
# Rounding both operands to three bits of mantissa changes a product by about 4%.
LARGEST_ERROR = 0.1


def is_emulated() -> bool:
    return not is_off(os.environ.get(EMULATION_VARIABLE))


def has_fp8(device: torch.device) -> bool:
    if is_emulated() or device.type != "cuda":
        return is_emulated()
    return torch.cuda.get_device_capability(device) >= (
        FIRST_ROCM_CAPABILITY if torch.version.hip else FIRST_CAPABILITY
    )


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        raise ConfigError(
            f"mixed_precision='fp8' needs a GPU with fp8, such as an H100 or an L40, and this is {name}. Use "
            f"'bf16', or set {EMULATION_VARIABLE}=1 to get fp8's numbers, slowly, on any device."
        )
    require_extra("torchao", "fp8", "mixed_precision='fp8'")
    _try_kernels(device, is_emulated())


@functools.cache
def fp8_product(emulate: bool) -> Product:
    from lockstep.internals.torchao import rowwise_product

    def product(left: torch.Tensor, right: torch.Tensor, is_forward: bool) -> torch.Tensor:
        # In a weight's gradient the inner side counts tokens. Zeros change neither a scale nor a sum.
        inner, width = right.shape
        more_inner, more_width = -inner % ALIGNMENT, -width % ALIGNMENT
        # Asking a symbolic length for its remainder would compile the block twice.
        if (torch.compiler.is_compiling() and not is_forward) or more_inner or more_width:
            left, right = F.pad(left, (0, more_inner)), F.pad(right, (0, more_width, 0, more_inner))
        result = rowwise_product(left, right, is_forward, emulate)
        return result[:, :width].contiguous() if more_width else result

    return product


@functools.cache
def _try_kernels(device: torch.device, emulate: bool) -> None:
    """A layer's three products, on an odd count of tokens, beside those in fp32. Once in a process."""
    generator, product = torch.Generator().manual_seed(0), fp8_product(emulate)
    x, weight, gradient = (
        torch.randn(shape, generator=generator, device="cpu") for shape in [(37, 64), (48, 64), (37, 48)]
    )
    refusal = f"The fp8 kernels of torch {torch.__version__} and torchao fail on {device}: {{}}. Use 'bf16'."
    for left, right, is_forward in [
        (x, weight.t(), True),
        (gradient, weight, False),
        (gradient.t(), x, False),
    ]:
        try:
            found = product(left.to(device, torch.bfloat16), right.to(device, torch.bfloat16), is_forward)
        except RuntimeError as cause:
            raise ConfigError(refusal.format(cause)) from cause
        expected = left @ right
        if not (error := float((found.cpu() - expected).norm() / expected.norm())) <= LARGEST_ERROR:
            raise ConfigError(refusal.format(f"a matrix product is off by {error:.0%}"))


def large_layers(model: nn.Module) -> list[nn.Module]:
    """By their full sizes, so that every backend and layout takes the same ones."""
    modules: list[Any] = [module for block in repeated_blocks(model) for module in block.modules()]
    sides = {module: min(module.nx, module.nf) for module in modules if is_transposed(module)}
    sides |= {m: min(m.in_features, m.out_features) for m in modules if isinstance(m, nn.Linear)}
    shortest = max(ALIGNMENT, LARGE_SHARE * max(sides.values(), default=0))
    return [layer for layer, side in sides.items() if side >= shortest and LinearProducts.of(layer)]


class Float8Layers(ModelTransform):
    """The layers keep their classes and weights, so engines and checkpoints see a bf16 model."""

    def __init__(self, device: torch.device, *, compiles: bool) -> None:
        self._device, self._compiles = device, compiles

    def check(self, model: nn.Module) -> None:
        require_fp8(self._device)

    def apply(self, model: nn.Module, patches: Patches) -> None:
        if not multiply_with(fp8_product(is_emulated()), model, patches):
            warn(
                f"mixed_precision='fp8' found no large, plain linear layer in repeated blocks of "
                f"{type(model).__name__}, which therefore computes in bf16."
            )
        elif not (self._compiles or is_emulated()):
            warn(
                "Without compile=True, the casts to fp8 are separate kernels, and likely cost more than fp8 saves."
            )


def multiply_with(product: Product, model: nn.Module, patches: Patches) -> bool:
    """Whether the model has any large layer."""
    layers = large_layers(model)
    for layer in layers:
        patches.replace(layer, "forward", LinearProducts(layer, product))
    return bool(layers)
