"""A peft model as its base model, with each adapted layer merged by peft's own code on a copy of that layer."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep.checkpointing.parts.live import LiveModel
from lockstep.errors import ConfigError
from lockstep.internals import bitsandbytes
from lockstep.internals.torch import plain_name, plain_prefix
from lockstep.models.kinds import (
    adapter_configs,
    without_peft,
)
from lockstep.shards import Shard

# A full tensor, on the ranks that are to have it.
Fetch = Callable[[str], torch.Tensor | None]


@dataclasses.dataclass(eq=False)
class Layer:
    """An adapted or quantized layer: the keys that go into its merge, and where it is in the base model."""

    module: nn.Module
    path: str
    keys: list[str]


class MergedModel:
    """The base model's state dict. `shards` have only its shapes, and `fetch` computes its tensors."""

    def __init__(self, model: LiveModel, fetch: Fetch) -> None:
        self._model, self._fetch = model, fetch
        self.module = base = _base_of(model.module)
        live = model.shards()
        live |= {alias: live[key] for alias, key in model.aliases.items()}
        path_of = {module: plain_prefix(path) for path, module in model.module.named_modules()}
        root = path_of[base]
        self._layers: dict[str, Layer] = {}
        self._last: tuple[Layer, dict[str, torch.Tensor]] | None = None
        self.shards: dict[str, Shard] = {}
        self.arrival_dtypes: dict[str, torch.dtype] = {}
        layer_of: dict[str, Layer] = {}
        for module in _outermost_layers(base):
            keys = [plain_name(name) for name in _tensor_names(module, path_of[module])]
            layer = Layer(module, path_of[module].removeprefix(root), [key for key in keys if key in live])
            layer_of |= dict.fromkeys(layer.keys, layer)
        kept: dict[str, str] = {}
        for key in live:
            if key not in layer_of:
                name = key.removeprefix(root)
                kept[name], self.shards[name] = key, live[key]
                self.arrival_dtypes[name] = model.arrival_dtypes[model.aliases.get(key, key)]
        for layer in dict.fromkeys(layer_of.values()):
            blanks = {
                key: torch.empty(live[key].shape, dtype=live[key].data.dtype, device="meta")
                for key in layer.keys
            }
            dtype = _base_dtype(model, layer)
            for name, blank in self._unload(layer, blanks, merge=False).items():
                self._layers[name], self.shards[name] = layer, Shard(shape=tuple(blank.shape), data=blank)
                self.arrival_dtypes[name] = dtype if blank.is_floating_point() else blank.dtype
        self._kept = kept
        # A merge may untie weights.
        pairs = [(alias.removeprefix(root), key.removeprefix(root)) for alias, key in model.aliases.items()]
        self.aliases = {alias: key for alias, key in pairs if alias in kept and key in kept}

    def keys_behind(self, name: str) -> list[tuple[str, bool]]:
        """The live model's keys that `fetch` reads for `name`, each with whether it is returned as it is."""
        return (
            [(self._kept[name], True)]
            if name in self._kept
            else [(key, False) for key in self._layers[name].keys]
        )

    def fetch(self, name: str) -> torch.Tensor | None:
        """Collective."""
        if name in self._kept:
            return self._fetch(self._kept[name])
        layer = self._layers[name]
        if self._last is None or self._last[0] is not layer:
            self._last = None
            full_tensors: Any = {key: self._fetch(key) for key in layer.keys}
            is_mine = all(full is not None for full in full_tensors.values())
            self._last = layer, self._unload(layer, full_tensors, merge=True) if is_mine else {}
        return self._last[1].get(name)

    def _unload(
        self, layer: Layer, full_tensors: Mapping[str, torch.Tensor], *, merge: bool
    ) -> dict[str, torch.Tensor]:
        """In fp32, so that a small change to a half-precision weight is rounded only once."""
        wide = {
            key: full.float() if full.is_floating_point() and full.itemsize < 4 else full
            for key, full in full_tensors.items()
        }
        copy: Any = self._model.copy_of(layer.module, wide)
        is_transposed = any(map(bitsandbytes.was_transposed, copy.modules()))
        with torch.no_grad():
            copy = _without_quantization(copy)
            if hasattr(copy, "unload_and_optionally_merge_module"):
                copy = copy.unload_and_optionally_merge_module(
                    merge=merge, safe_merge=False, adapter_names=None
                )
            elif hasattr(copy, "base_layer"):
                if merge:
                    copy.merge()
                copy = copy.get_base_layer()
        tensors = {name: tensor.detach() for name, tensor in copy.state_dict().items()}
        return {layer.path + name: t.T if is_transposed and t.ndim == 2 else t for name, t in tensors.items()}


def _base_of(module: Any) -> nn.Module:
    configs = adapter_configs(module)
    if not configs:
        raise ConfigError(
            "merge_adapters=True is for a model with peft adapters, and this has none. Leave it out."
        )
    if any(config.is_prompt_learning or config.is_adaption_prompt for config in configs.values()):
        raise ConfigError(
            "A learned prompt is no change to the weights, so it can't be merged. Leave merge_adapters out."
        )
    return without_peft(module)


def _outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) or bitsandbytes.is_four_bit(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_layers(child)


def _tensor_names(module: nn.Module, prefix: str) -> list[str]:
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return [prefix + name for name, _ in named]


def _base_dtype(model: LiveModel, layer: Layer) -> torch.dtype:
    """That of its first weight, which is the base layer's."""
    for inner in filter(bitsandbytes.is_four_bit, layer.module.modules()):
        return inner.quant_state.dtype  # type: ignore[return-value]
    return model.arrival_dtypes[model.aliases.get(layer.keys[0], layer.keys[0])]


def _without_quantization(layer: Any) -> Any:
    """peft would round the merged weight to 4 bits again, which loses much of the adapter."""
    if bitsandbytes.is_four_bit(layer):
        return bitsandbytes.dequantized(layer)
    if hasattr(layer, "base_layer") and bitsandbytes.is_four_bit(layer.base_layer):
        layer.base_layer = bitsandbytes.dequantized(layer.base_layer)
        package, _, name = type(layer).__module__.rpartition(".")
        if name == "bnb":
            layer.__class__ = importlib.import_module(f"{package}.layer").Linear
    return layer
