"""Which library a model comes from, told by the names of its classes so that nothing is imported."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.internals.bitsandbytes import is_four_bit as is_four_bit


def _is_a(module: object, package: str, name: str) -> bool:
    return any(
        base.__name__ == name and base.__module__.startswith(f"{package}.") for base in type(module).__mro__
    )


def is_transformers_model(module: object) -> bool:
    return _is_a(module, "transformers", "PreTrainedModel")


def is_diffusers_model(module: object) -> bool:
    return _is_a(module, "diffusers", "ModelMixin")


def is_peft_model(module: object) -> bool:
    """peft's wrapper. transformers and diffusers models can also hold adapters without one."""
    return _is_a(module, "peft", "PeftModel")


def adapter_configs(module: object) -> dict[str, Any]:
    return getattr(module, "peft_config", None) or {}


def without_peft(module: Any) -> Any:
    return module.get_base_model() if is_peft_model(module) else module


def transformers_models(model: nn.Module) -> list[Any]:
    """Outer ones come before those inside them."""
    return list(filter(is_transformers_model, model.modules()))


def outermost_transformers_models(module: nn.Module) -> Iterator[Any]:
    if is_transformers_model(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_transformers_models(child)
