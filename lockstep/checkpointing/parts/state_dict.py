"""A model's state dict as another library's hooks have left it, saved without gathering what they left alone."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import dtype_name
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader
from lockstep.checkpointing.parts.base import Capture, Restoration
from lockstep.checkpointing.parts.export_recipe import keys_of_export
from lockstep.checkpointing.parts.model import SOME_WEIGHTS, ModelPart
from lockstep.internals.torch import plain_name
from lockstep.patches import do_nothing
from lockstep.shards import Shard


@dataclasses.dataclass(frozen=True)
class StateDictOf:
    """Give this to a handle in place of `model`. A load leaves the weights to the caller."""

    model: nn.Module
    # On all ranks: each key, with the name of the parameter that it stands for, or with None.
    parameters: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    # On the coordinator: the values of the keys that stand for none.
    others: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Those of the `OrderedDict`, which hold the layers' versions.
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def memory_of(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@dataclasses.dataclass
class StateDictPart(ModelPart):
    state: StateDictOf = dataclasses.field(kw_only=True)

    def capture(self) -> Capture:
        shards, extra_keys = self.model.shards(), self.model.extra_state().keys()
        saved: dict[str, Shard] = {}
        firsts: dict[Hashable, str] = {}
        aliases, extra, dtypes = {}, {}, {}
        for given, name in self.state.parameters.items():
            key, value = plain_name(given), self.state.others.get(given)
            if name is None and (key in extra_keys or not isinstance(value, torch.Tensor)):
                extra[key] = value
                continue
            name = name and self.model.aliases.get(name, name)
            shard = shards[name] if name else Shard(shape=tuple(value.shape), data=value)  # type: ignore[union-attr,arg-type]
            values.check_storable(shard.data, f"{self.name}[{key!r}]")
            first = firsts.setdefault(name or (memory_of(shard.data) if shard.data.numel() else (key,)), key)
            if first != key:
                aliases[key] = first
                continue
            saved[key] = shard
            dtypes[key] = dtype_name(self.model.arrival_dtypes.get(name or key, shard.data.dtype))
        items = [Item(self.name, key, shard) for key, shard in saved.items()]
        if self.comm.rank == 0:
            keys = list(map(plain_name, self.state.parameters))
            recipe = self._describe(shards, shards)["export"]
            document = {
                "keys": keys,
                "aliases": aliases,
                "arrival_dtypes": dtypes,
                "extra_state": extra,
                "export": recipe if keys_of_export(recipe) <= set(keys) else SOME_WEIGHTS,
                "given_keys": {
                    plain_name(key): key for key in self.state.parameters if plain_name(key) != key
                },
                "attributes": dict(self.state.attributes),
            }
            items += self._items(SHARED_DOCUMENT, values.encode(document, self.name))
        return Capture(items)

    @property
    def needs_saved_state(self) -> bool:
        return False

    def document(self, reader: Reader) -> None:
        return None

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        return Restoration(do_nothing)
