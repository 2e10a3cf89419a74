"""A prepared optimizer as a part."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import DTYPES, TensorRecord
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request, rank_document
from lockstep.checkpointing.parts import hyperparameters
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.parts.live import LiveOptimizer
from lockstep.errors import CheckpointError, abridge
from lockstep.shards import Shard

ADVICE = "Build the optimizer as it was, or load the weights alone with only=['model']."
# What tells one algorithm from another, by being there and by its value.
TELLING_SETTINGS = ("alpha", "beta2_decay", "betas", "lr_decay", "momentum", "ns_steps", "rho")
VARIANTS = ("decoupled_weight_decay",)


@dataclasses.dataclass
class OptimizerPart(Part):
    kind = "optimizer"
    optimizer: LiveOptimizer
    # The parameters whose weights the load leaves as they are, so that no saved state belongs to them.
    fresh: set[str] = dataclasses.field(default_factory=set)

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

    def trained_since(self, reader: Reader) -> list[str]:
        """The frozen parameters that the checkpoint has state for, where only trained ones have a rank to keep it."""
        frozen = self.optimizer.model.frozen_names
        if not frozen or not self.optimizer.owners():
            return []
        document = reader.read_documents({self.name: SHARED_DOCUMENT})[self.name]
        with_tensors = {name.rpartition("/")[0] for name in reader.named_tensors(self.name)}
        return sorted(frozen & {*with_tensors, *document.get("state", ()), *document.get("owners", ())})

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        is_imported = state.get("imported", False)
        if not self.options.strict and not is_imported and state["algorithm"] != self.optimizer.algorithm:
            return Restoration(
                lambda: None, skipped=[f"anything, since it was saved from {state['algorithm']}."]
            )
        masters = self.optimizer.model.shards() if is_imported or not self.options.strict else {}
        tensors = {name.rpartition("/")[::2]: each for name, each in reader.named_tensors(self.name).items()}
        if self.options.strict:
            groups = (self._imported_groups if is_imported else self._matched_groups)(reader, state)
            unfit = set[str]()
        else:
            groups, unfit = self._nearest_groups(state), self._unfit(state, tensors, masters)

        def is_wanted(parameter: str) -> bool:
            return parameter not in unfit and self.optimizer.holds(parameter)

        entries = {name: own for name, own in state["state"].items() if name not in unfit}
        entries |= read_owned_state(reader, self.name, state, is_wanted)
        requests = []
        for (parameter, key), tensor in tensors.items():
            if not is_wanted(parameter):
                continue
            dtype = DTYPES[tensor.dtype]
            # Another library may have trained in half precision, with no master weights.
            dtype = masters[parameter].data.dtype if is_imported and dtype.is_floating_point else dtype
            shard = entries.setdefault(parameter, {})[key] = self.optimizer.allocate(parameter, key, dtype)
            if tuple(shard.shape) != tensor.shape:
                raise self._misfit(
                    reader,
                    f"Misshapen keys: {parameter}/{key} ({tensor.shape} given, {tuple(shard.shape)} in the model).",
                )
            # Memory that keeps a parameter's strides, as under channels_last, is filled through a copy.
            out = shard.data.detach()
            if not out.is_contiguous() or out.dtype != DTYPES[tensor.dtype]:
                out = torch.empty(out.shape, dtype=DTYPES[tensor.dtype], device=out.device)
            requests.append((shard, Request(tensor, out, shard.start, shard.box)))

        def apply() -> None:
            for shard, request in requests:
                if request.out.data_ptr() != shard.data.data_ptr():
                    shard.data.detach().copy_(request.out)
            if self.options.hyperparameters == "current":
                # Only now, since a scheduler has just set the rates.
                groups[:] = map(hyperparameters.with_settings, groups, self._settings())
            self.optimizer.install(groups, entries)

        restoration = Restoration(apply, [request for _, request in requests])
        if self.options.hyperparameters == "saved":
            for theirs, ours in zip(groups, self._settings(), strict=True):
                restoration.replaced += hyperparameters.replaced_settings(theirs, ours)
        if unfit:
            restoration.skipped.append(f"the state of {abridge(sorted(unfit), 1000)}.")
        return restoration

    def _settings(self) -> list[dict[str, Any]]:
        return [
            hyperparameters.settings_of(member.optimizer, group)
            for member in self.optimizer.members
            for group in member.groups()
        ]

    def _unfit(
        self, state: Any, tensors: Mapping[tuple[str, str], TensorRecord], masters: Mapping[str, Shard]
    ) -> set[str]:
        """The parameters, of either side, whose state can't be carried over."""
        ours, theirs = (
            {name for group in groups for name in group["params"]}
            for groups in (self.optimizer.groups(), state["groups"])
        )
        misshapen = {
            name
            for (name, _), each in tensors.items()
            if name in ours and each.shape != tuple(masters[name].shape)
        }
        return (ours ^ theirs) | misshapen | (self.fresh & ours)

    def _nearest_groups(self, state: Any) -> list[dict[str, Any]]:
        """For each group the saved one that has most of its parameters. A new group keeps its settings."""
        groups = []
        for ours in self.optimizer.groups():
            shared = [len(set(ours["params"]).intersection(theirs["params"])) for theirs in state["groups"]]
            nearest = state["groups"][shared.index(max(shared))] if any(shared) else ours
            groups.append(nearest | {"params": ours["params"]})
        return groups

    def _imported_groups(self, reader: Reader, state: Any) -> list[dict[str, Any]]:
        """Other libraries don't name the algorithm, and may leave out frozen parameters, or all grouping."""
        frozen, groups = self.optimizer.model.frozen_names, []
        saved: dict[str, Any] = {}
        for group in state["groups"]:
            settings = {key: value for key, value in group.items() if key != "params"}
            saved |= dict.fromkeys(set(group["params"]) - frozen, settings)
        for index, ours in enumerate(self.optimizer.groups()):
            found = [saved.pop(name, None) for name in ours["params"] if name not in frozen] or [ours]
            theirs = found[0]
            if theirs is None or any(each is not theirs and repr(each) != repr(theirs) for each in found):
                raise self._misfit(reader, f"No saved group has the parameters of group {index}. {ADVICE}")
            odd = [key for key in TELLING_SETTINGS if key in ours and key not in theirs]
            odd += [key for key in VARIANTS if theirs.get(key, ours.get(key)) != ours.get(key)]
            if odd:
                raise self._misfit(
                    reader, f"It is from another kind of optimizer: see {abridge(odd)}. {ADVICE}"
                )
            kept = {
                key: value
                for key, value in theirs.items()
                if key in ours or key not in ("step", "bias_correction")
            }
            groups.append(kept | {"params": ours["params"]})
        if saved:
            raise self._misfit(reader, f"It also trains {abridge(sorted(saved))}. {ADVICE}")
        return groups

    def _matched_groups(self, reader: Reader, state: Any) -> list[dict[str, Any]]:
        if state["algorithm"] != self.optimizer.algorithm:
            raise self._misfit(
                reader,
                f"It was saved from {state['algorithm']}, and this is {self.optimizer.algorithm}. {ADVICE}",
            )
        saved, live = state["groups"], self.optimizer.groups()
        if len(saved) != len(live):
            raise self._misfit(
                reader, f"It has {len(saved)} parameter groups, and this has {len(live)}. {ADVICE}"
            )
        for index, (theirs, ours) in enumerate(zip(saved, live, strict=True)):
            if odd := sorted(set(theirs["params"]) ^ set(ours["params"])):
                raise self._misfit(reader, f"Parameter group {index} differs in {abridge(odd)}. {ADVICE}")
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
