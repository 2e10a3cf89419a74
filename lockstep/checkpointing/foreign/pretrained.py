"""From the files of `save_pretrained` back to a model's state dict, by following its export recipe backwards."""

import functools
import posixpath
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.foreign.contents import Source
from lockstep.checkpointing.parts.conversions import Conversion, keys_behind
from lockstep.checkpointing.parts.export_recipe import ExportMetadata
from lockstep.checkpointing.parts.live import LiveModel
from lockstep.models.kinds import adapter_configs, is_peft_model

PEFT_PREFIX = "base_model.model."


def as_state_dict(saved: Mapping[str, Any], model: LiveModel, recipe: ExportMetadata) -> dict[str, Any]:
    """`saved` by the model's own keys. The name of a tensor from a subfolder begins with that, as in "ref/...".

    What the recipe doesn't know keeps its name, as do the frozen embeddings that peft adds to an adapter.
    """
    sources = {
        posixpath.join(posixpath.dirname(stem), name): source
        for stem, names in recipe.get("weights", {}).items()
        for name, source in names.items()
    }
    module: Any = model.module
    prefix = "" if is_peft_model(module) else PEFT_PREFIX
    if prefix and len(adapter_configs(module)) > 1:
        # Without peft's wrapper, a model saves only its active adapter, and in no subfolder.
        folder = f"{_active_adapter(module)}/"
        sources |= {
            name.removeprefix(folder): key for name, key in sources.items() if name.startswith(folder)
        }
    converted = {name: source for name, source in sources.items() if not isinstance(source, str)}
    state, used = _Reversal(model, recipe.get("steps", []), converted, saved).tensors()
    for name, value in saved.items():
        if name not in used:
            key = sources.get(name)
            rest = posixpath.basename(name).removeprefix(prefix) if adapter_configs(module) else name
            state[key if isinstance(key, str) else rest] = value
    return state


def _active_adapter(module: Any) -> str:
    return next(each.active_adapters[0] for each in module.modules() if hasattr(each, "adapter_layer_names"))


class _Reversal:
    """The steps of a conversion only move elements, so their backward pass moves the saved ones back."""

    def __init__(
        self, model: LiveModel, steps: list[list[Any]], sources: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        self._steps, self._sources, self._saved = steps, sources, saved
        shards = model.shards()
        self._shapes = {
            key: tuple(shards[model.aliases.get(key, key)].shape) for key in [*shards, *model.aliases]
        }
        self._names: dict[str, list[str]] = {}
        for name, source in sources.items():
            for key in dict.fromkeys(keys_behind(source, steps)):
                self._names.setdefault(key, []).append(name)
        # A rank reads its shard of a tensor in several ranges, and should hold only one full tensor.
        self._last = functools.lru_cache(maxsize=1)(self._full)

    def tensors(self) -> tuple[dict[str, Any], set[str]]:
        """Those that the files have all pieces of, and the names of the pieces."""
        keys = list(filter(self._is_complete, self._names))
        tensors = {
            key: Source(
                self._shapes[key], self._saved[self._names[key][0]].dtype, functools.partial(self._read, key)
            )
            for key in keys
        }
        return tensors, {name for key in keys for name in self._names[key]}

    def _convert(self, key: str, **options: Any) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
        """Blank inputs by key, and the saved tensors that the one for `key` goes into."""
        sources = [self._sources[name] for name in self._names[key]]
        inputs = {
            each: torch.empty(self._shapes[each], **options)
            for each in set(keys_behind(sources, self._steps))
        }
        return inputs, Conversion(self._steps, inputs.__getitem__).compute(sources)

    def _is_complete(self, key: str) -> bool:
        pieces = [self._saved.get(name) for name in self._names[key]]
        if not all(piece is not None and piece.dtype.is_floating_point for piece in pieces):
            return False
        inputs, outputs = self._convert(key, device="meta")
        is_one_to_one = sum(map(torch.numel, inputs.values())) == sum(map(torch.numel, outputs))
        return is_one_to_one and [each.shape for each in outputs] == [each.shape for each in pieces]  # type: ignore[union-attr]

    def _read(self, key: str, start: int, stop: int) -> torch.Tensor:
        return self._last(key)[start:stop]

    def _full(self, key: str) -> torch.Tensor:
        pieces = [Source.of(self._saved[name]).full() for name in self._names[key]]
        with torch.inference_mode(False), torch.enable_grad():
            inputs, outputs = self._convert(key, dtype=pieces[0].dtype, device="cpu", requires_grad=True)
            return torch.autograd.grad(outputs, inputs[key], pieces)[0].reshape(-1)
