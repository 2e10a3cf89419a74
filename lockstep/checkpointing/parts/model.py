"""A prepared model as a part."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import DTYPES, TensorRecord, dtype_name
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.parts.export_recipe import export_metadata, keys_of_export
from lockstep.checkpointing.parts.live import LiveModel
from lockstep.checkpointing.parts.weights import converts, key_differences, live_shapes, state_dict_keys
from lockstep.errors import abridge
from lockstep.shards import Shard

SOME_WEIGHTS = {"refusal": "The checkpoint holds only some of its weights. Load it, and call strategy.export"}


@dataclasses.dataclass
class ModelPart(Part):
    kind = "model"
    model: LiveModel
    # Finding their order walks every module, which a save need not do again.
    _keys: list[str] = dataclasses.field(default_factory=list)
    # The keys that the last load, with `strict=False`, left as they were.
    left_out: set[str] = dataclasses.field(default_factory=set)

    def _saved(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        """What this part holds, given all of the model's `shards`."""
        return dict(shards)

    def _extra_state(self) -> dict[str, Any]:
        return self.model.extra_state()

    def _notes(self) -> dict[str, Any]:
        """Further entries of the document."""
        return {}

    def capture(self) -> Capture:
        shards, items = self.model.shards(), []
        saved = self._saved(shards)
        for key, shard in saved.items():
            values.check_storable(shard.data, f"{self.name}[{key!r}]")
            if key not in self.model.buffer_names or shard.replicas == 1:
                items.append(Item(self.name, key, shard))
            elif shard.replica == 0:
                items.append(Item(self.name, key, dataclasses.replace(shard, replicas=1)))
        if self.comm.rank == 0:
            items += self._items(SHARED_DOCUMENT, values.encode(self._describe(shards, saved), self.name))
        return Capture(items)

    def _describe(self, shards: Mapping[str, Shard], saved: Mapping[str, Shard]) -> dict[str, Any]:
        model, extra = self.model, self._extra_state()
        keys = {*shards, *model.aliases, *model.extra_state()}
        if keys != set(self._keys):
            self._keys = state_dict_keys(model, sorted(keys))
        aliases = {alias: key for alias, key in model.aliases.items() if key in saved}
        held = {*saved, *aliases, *extra}
        recipe = export_metadata(model, shards, self._keys)
        if held != keys and not keys_of_export(recipe) <= held:
            recipe = SOME_WEIGHTS
        return {
            "keys": [key for key in self._keys if key in held],
            "aliases": aliases,
            "arrival_dtypes": {key: dtype_name(model.arrival_dtypes[key]) for key in saved},
            "extra_state": dict(extra),
            "export": recipe,
        } | self._notes()

    def trained_since(self, reader: Reader) -> list[str]:
        """The frozen parameters of which the checkpoint has wider master weights, as after unfreezing."""
        saved, arrivals = reader.named_tensors(self.name), self.model.arrival_dtypes
        frozen = sorted(self.model.frozen_names & saved.keys())
        wider = [key for key in frozen if DTYPES[saved[key].dtype].itemsize > arrivals[key].itemsize]
        theirs = (
            reader.read_documents({self.name: SHARED_DOCUMENT})[self.name].get("arrival_dtypes", {})
            if wider
            else {}
        )
        return [key for key in wider if theirs.get(key) == dtype_name(arrivals[key])]

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        if "frozen" in state and self.options.strict:
            raise self._misfit(
                reader,
                "It holds only what was trained. Give the handle lockstep.trained_only(model) in its place.",
            )
        return self._restoration(reader, state)

    def _restoration(self, reader: Reader, state: Any, leave: Container[str] = ()) -> Restoration:
        self.model.require_writable()
        shards = self._saved(self.model.shards())
        saved = reader.named_tensors(self.name)
        saved |= {alias: saved[key] for alias, key in state["aliases"].items()}
        if state.get("imported"):
            # Other libraries may keep any one of a group of tied names.
            for alias, key in self.model.aliases.items():
                if (alias in saved) != (key in saved):
                    saved[alias] = saved[key] = saved.get(key) or saved[alias]
        problems, unfit = self._compare(reader, shards, saved, state)
        if problems and self.options.strict:
            raise self._misfit(reader, " ".join(problems))
        self.left_out = unfit
        shards = {key: shard for key, shard in shards.items() if key not in leave and key not in unfit}
        extra_state = {key: value for key, value in state["extra_state"].items() if key not in unfit}
        # Read into host memory first, so that damage in the last block leaves the model untouched.
        copies = {
            key: torch.empty(shard.data.shape, dtype=DTYPES[saved[key].dtype], device="cpu")
            for key, shard in shards.items()
        }

        def apply() -> None:
            for key, shard in shards.items():
                shard.data.detach().copy_(copies.pop(key))
            self.model.load_extra_state(extra_state)

        requests = [Request(saved[key], copies[key], shard.start, shard.box) for key, shard in shards.items()]
        return Restoration(apply, requests, skipped=problems)

    def _compare(
        self, reader: Reader, shards: Mapping[str, Shard], saved: Mapping[str, TensorRecord], state: Any
    ) -> tuple[list[str], set[str]]:
        """What doesn't fit, in sentences, and the model's keys that can't be loaded."""
        # What a module adds to its own state dict may come and go, and earlier releases left it out.
        extra, theirs = map(self.model.without_hooked, (self._extra_state(), state["extra_state"]))
        scales = self.model.frozen_extra_state()
        if reader.manifest.version == 1:
            # That version has no scales of quantized weights.
            extra = [key for key in extra if key not in scales]
        given = {key: tensor.shape for key, tensor in saved.items()} | dict.fromkeys(theirs)
        aliases = {alias: key for alias, key in self.model.aliases.items() if key in shards}
        problems = key_differences(
            live_shapes(shards, aliases, extra), given, 20 if self.options.strict else 1000
        )
        unfit = {key for key, shard in shards.items() if given.get(key) != tuple(shard.shape)}
        if untied := [
            f"{a} and {key}"
            for a, key in aliases.items()
            if {a, key} <= saved.keys() and saved[a] is not saved[key]
        ]:
            problems.append(f"Tied in the model, but saved apart: {abridge(untied)}.")
        if wrong := {
            key: f"{key} ({saved[key].dtype} saved, {dtype_name(shard.data.dtype)} in the model)"
            for key, shard in shards.items()
            if key not in unfit and not converts(DTYPES[saved[key].dtype], shard.data.dtype)
        }:
            problems.append(f"Keys of another kind of number: {abridge(wrong.values())}.")
        unfit |= wrong.keys()
        # Scales belong with their packed weights.
        return problems, unfit | {key for key in scales if key.partition(".weight.")[0] + ".weight" in unfit}
