"""A prepared optimizer as a part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import DTYPES
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request, rank_document
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.parts.live import LiveOptimizer
from lockstep.errors import CheckpointError, abridge
from lockstep.shards import Shard


@dataclasses.dataclass
class OptimizerPart(Part):
    kind = "optimizer"
    optimizer: LiveOptimizer

    def capture(self) -> Capture:
        items = []
        other: dict[str, dict[str, Any]] = {}
        for parameter, entries in self.optimizer.state().items():
            for key, value in entries.items():
                if not isinstance(value, Shard):
                    other.setdefault(parameter, {})[key] = value
                elif isinstance(key, str) and "/" not in key:
                    values.check_storable(value.data, f"{self.name}'s {key} of {parameter}")
                    items.append(Item(self.name, f"{parameter}/{key}", value))
                else:
                    raise CheckpointError(
                        f"Can't store {self.name}'s state {key!r}: name it by a string with no '/'."
                    )
        settings = {"algorithm": self.optimizer.algorithm, "groups": self.optimizer.groups()}
        owners = self.optimizer.owners()
        if own := {parameter: other.pop(parameter) for parameter in list(other) if parameter in owners}:
            items += self._items(rank_document(self.comm.rank), values.encode(own, self.name))
        if self.comm.rank == 0:
            document = settings | {"state": other} | ({"owners": owners} if owners else {})
            items += self._items(SHARED_DOCUMENT, values.encode(document, self.name))
        return Capture(items, values.encode(settings, self.name).fingerprint() if self.comm.size > 1 else "")

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        groups = self._matched_groups(reader, state)
        entries = state["state"] | read_owned_state(reader, self.name, state, self.optimizer.holds)
        requests = []
        for name, tensor in reader.named_tensors(self.name).items():
            parameter, _, key = name.rpartition("/")
            if not self.optimizer.holds(parameter):
                continue
            shard = entries.setdefault(parameter, {})[key] = self.optimizer.allocate(
                parameter, key, DTYPES[tensor.dtype]
            )
            if tuple(shard.shape) != tensor.shape:
                raise self._misfit(
                    reader,
                    f"Misshapen keys: {name} ({tensor.shape} given, {tuple(shard.shape)} in the model).",
                )
            # Memory that keeps a parameter's strides, as under channels_last, is filled through a copy.
            out = shard.data if shard.data.is_contiguous() else torch.empty_like(shard.data).contiguous()
            requests.append((shard, Request(tensor, out.detach(), shard.start, shard.box)))

        def apply() -> None:
            for shard, request in requests:
                if not shard.data.is_contiguous():
                    shard.data.detach().copy_(request.out)
            self.optimizer.install(groups, entries)

        return Restoration(apply, [request for _, request in requests])

    def _matched_groups(self, reader: Reader, state: Any) -> list[dict[str, Any]]:
        advice = "Build the optimizer as it was, or load the weights alone with only=['model']."
        if state["algorithm"] != self.optimizer.algorithm:
            raise self._misfit(
                reader,
                f"It was saved from {state['algorithm']}, and this is {self.optimizer.algorithm}. {advice}",
            )
        saved, live = state["groups"], self.optimizer.groups()
        if len(saved) != len(live):
            raise self._misfit(
                reader, f"It has {len(saved)} parameter groups, and this has {len(live)}. {advice}"
            )
        for index, (theirs, ours) in enumerate(zip(saved, live, strict=True)):
            if odd := sorted(set(theirs["params"]) ^ set(ours["params"])):
                raise self._misfit(reader, f"Parameter group {index} differs in {abridge(odd)}. {advice}")
        return [theirs | {"params": ours["params"]} for theirs, ours in zip(saved, live, strict=True)]


def read_owned_state(
    reader: Reader, part: str, document: Any, is_wanted: Callable[[str], bool]
) -> dict[str, Any]:
    """By parameter, the state that its owner saved in a document of its own."""
    found: dict[str, Any] = {}
    for rank in sorted({rank for name, rank in document.get("owners", {}).items() if is_wanted(name)}):
        if rank_document(rank) in reader.part(part).tensors:
            theirs = reader.read_documents({part: rank_document(rank)})[part]
            found |= {name: state for name, state in theirs.items() if is_wanted(name)}
    return found
