"""A prepared model as a part."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import DTYPES, TensorRecord, dtype_name
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.parts.export_recipe import export_metadata
from lockstep.checkpointing.parts.live import LiveModel
from lockstep.checkpointing.parts.weights import converts, key_differences, live_shapes, state_dict_keys
from lockstep.errors import abridge
from lockstep.shards import Shard


@dataclasses.dataclass
class ModelPart(Part):
    kind = "model"
    model: LiveModel
    # Finding their order walks every module, which a save need not do again.
    _keys: list[str] = dataclasses.field(default_factory=list)

    def capture(self) -> Capture:
        self.model.require_current_masters()
        shards, items = self.model.shards(), []
        for key, shard in shards.items():
            values.check_storable(shard.data, f"{self.name}[{key!r}]")
            if key not in self.model.buffer_names or shard.replicas == 1:
                items.append(Item(self.name, key, shard))
            elif shard.replica == 0:
                items.append(Item(self.name, key, dataclasses.replace(shard, replicas=1)))
        if self.comm.rank == 0:
            extra = self.model.extra_state()
            keys = {*shards, *self.model.aliases, *extra}
            if keys != set(self._keys):
                self._keys = state_dict_keys(self.model, sorted(keys))
            state = {
                "keys": self._keys,
                "aliases": dict(self.model.aliases),
                "arrival_dtypes": {
                    key: dtype_name(dtype) for key, dtype in self.model.arrival_dtypes.items()
                },
                "extra_state": dict(extra),
                "export": export_metadata(self.model, shards, self._keys),
            }
            items += self._items(SHARED_DOCUMENT, values.encode(state, self.name))
        return Capture(items)

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        shards = self.model.shards()
        saved = reader.named_tensors(self.name)
        saved |= {alias: saved[key] for alias, key in state["aliases"].items()}
        self._check(reader, shards, saved, state)
        # Read into host memory first, so that damage in the last block leaves the model untouched.
        copies = {
            key: torch.empty(shard.data.shape, dtype=DTYPES[saved[key].dtype], device="cpu")
            for key, shard in shards.items()
        }

        def apply() -> None:
            for key, shard in shards.items():
                shard.data.detach().copy_(copies.pop(key))
            self.model.load_extra_state(state["extra_state"])

        return Restoration(
            apply, [Request(saved[key], copies[key], shard.start, shard.box) for key, shard in shards.items()]
        )

    def _check(
        self, reader: Reader, shards: Mapping[str, Shard], saved: Mapping[str, TensorRecord], state: Any
    ) -> None:
        given = {key: tensor.shape for key, tensor in saved.items()} | dict.fromkeys(state["extra_state"])
        if problems := key_differences(live_shapes(self.model, shards), given):
            raise self._misfit(reader, " ".join(problems))
        if untied := [
            f"{a} and {key}" for a, key in self.model.aliases.items() if saved[a] is not saved[key]
        ]:
            raise self._misfit(reader, f"Tied in the model, but saved apart: {abridge(untied)}.")
        if wrong := [
            f"{key} ({saved[key].dtype} saved, {dtype_name(shard.data.dtype)} in the model)"
            for key, shard in shards.items()
            if not converts(DTYPES[saved[key].dtype], shard.data.dtype)
        ]:
            raise self._misfit(reader, f"Keys of another kind of number: {abridge(wrong)}.")
