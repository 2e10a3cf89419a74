"""The kinds of thing that a handle holds, and how each becomes tensors and comes back."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lockstep.checkpointing import values
from lockstep.checkpointing.dtypes import DTYPES, dtype_name, from_bytes
from lockstep.checkpointing.export_recipe import recipe_for
from lockstep.checkpointing.live import LiveJob, LiveModel, LiveOptimizer, Stateful
from lockstep.checkpointing.manifest import PartKind, TensorRecord
from lockstep.checkpointing.planning import SLICE_BYTES, Item
from lockstep.checkpointing.reader import SHARED_DOCUMENT, Reader, Request, rank_document
from lockstep.checkpointing.weights import converts, key_differences, live_shapes, state_dict_keys
from lockstep.errors import CheckpointError, ConfigError, abridge
from lockstep.randomness import capture_generators, derive_seed, restore_generators, seed_generators
from lockstep.ranks.team import Team
from lockstep.shards import Shard


@dataclasses.dataclass(frozen=True)
class PerRank:
    target: Stateful


def per_rank(target: Stateful) -> PerRank:
    """Mark an object whose state differs between ranks, so that each rank saves and restores its own.

    Such a part loads only at the world size that saved it.
    """
    if not _is_stateful(target):
        raise ConfigError(
            f"per_rank takes an object with state_dict() and load_state_dict(), not a {type(target).__name__}."
        )
    return PerRank(target)


@dataclasses.dataclass
class Capture:
    items: list[Item]
    # What must be equal on all ranks.
    fingerprint: str = ""


@dataclasses.dataclass
class Restoration:
    """A load that has been checked and has changed nothing yet. `apply` follows the reads."""

    apply: Callable[[], object]
    requests: list[Request] = dataclasses.field(default_factory=list)
    undo: Callable[[], object] | None = None


class Part(abc.ABC):
    kind: PartKind

    def __init__(self, name: str, team: Team) -> None:
        self.name = name
        self.team = team

    @abc.abstractmethod
    def capture(self) -> Capture: ...

    def document(self, reader: Reader) -> str | None:
        """The name of the document that this rank needs."""
        return SHARED_DOCUMENT

    @abc.abstractmethod
    def prepare(self, reader: Reader, state: Any) -> Restoration: ...

    def _items(self, name: str, document: values.Document) -> list[Item]:
        """The whole document, for this rank to write."""
        tensors = {name: from_bytes(document.text())}
        tensors |= {f"{name}/{place}": tensor for place, tensor in document.tensors.items()}
        return [
            Item(
                self.name,
                key,
                Shard(shape=tuple(tensor.shape), data=tensor),
                bulk=tensor.nbytes >= SLICE_BYTES,
            )
            for key, tensor in tensors.items()
        ]

    def _misfit(self, reader: Reader, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint at {reader.folder} does not fit {self.name!r}, and nothing was changed. {problem}"
        )


class ObjectPart(Part):
    """Anything with a state dict that is equal on all ranks."""

    kind: PartKind = "object"

    def __init__(self, name: str, team: Team, target: Stateful) -> None:
        super().__init__(name, team)
        self.target = target

    def capture(self) -> Capture:
        document = values.encode(self.target.state_dict(), self.name)
        items = []
        for item in self._items(SHARED_DOCUMENT, document):
            # The text follows each rank's order of keys, so it can't be written in slices.
            if item.bulk and item.name != SHARED_DOCUMENT:
                shard = dataclasses.replace(item.shard, replica=self.team.rank, replicas=self.team.size)
                items.append(dataclasses.replace(item, shard=shard))
            elif self.team.rank == 0:
                items.append(item)
        return Capture(items, document.fingerprint() if self.team.size > 1 else "")

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        before = copy.deepcopy(self.target.state_dict())
        return Restoration(
            lambda: self.target.load_state_dict(state), undo=lambda: self.target.load_state_dict(before)
        )


class PerRankPart(ObjectPart):
    kind: PartKind = "per_rank"

    def capture(self) -> Capture:
        document = values.encode(self.target.state_dict(), self.name)
        return Capture(self._items(rank_document(self.team.rank), document))

    def document(self, reader: Reader) -> str | None:
        if reader.manifest.world_size != self.team.size:
            raise self._misfit(
                reader,
                f"That part has a state for each of {reader.manifest.world_size} ranks, and there are now "
                f"{self.team.size}. Leave it out of the handle to resume at another world size.",
            )
        return rank_document(self.team.rank)


class GeneratorsPart(Part):
    kind: PartKind = "per_rank"

    def __init__(self, name: str, job: LiveJob) -> None:
        super().__init__(name, job.team)
        self._job = job

    def capture(self) -> Capture:
        document = values.encode(capture_generators(self.team.device), self.name)
        return Capture(self._items(rank_document(self.team.rank), document))

    def document(self, reader: Reader) -> str | None:
        saved = (reader.manifest.world_size, reader.manifest.data_parallel_size)
        return (
            rank_document(self.team.rank)
            if saved == (self.team.size, self._job.data_parallel_size())
            else None
        )

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        def apply() -> None:
            seed = reader.manifest.seed if self._job.seed is None else self._job.seed
            # First in any case: the checkpoint may lack the generator of this kind of device.
            seed_generators(
                derive_seed(seed, reader.manifest.step, self._job.data_parallel_rank()), self.team.device
            )
            if state is not None:
                restore_generators(state, self.team.device)

        return Restoration(apply)


class ModelPart(Part):
    kind: PartKind = "model"

    def __init__(self, name: str, team: Team, model: LiveModel) -> None:
        super().__init__(name, team)
        self.model = model

    def capture(self) -> Capture:
        shards, items = self.model.shards(), []
        for key, shard in shards.items():
            values.check_storable(shard.data, f"{self.name}[{key!r}]")
            if key not in self.model.buffer_names or shard.replicas == 1:
                items.append(Item(self.name, key, shard))
            elif shard.replica == 0:
                items.append(Item(self.name, key, dataclasses.replace(shard, replicas=1)))
        if self.team.rank == 0:
            extra = self.model.extra_state()
            state = {
                "keys": state_dict_keys(self.model, [*shards, *self.model.aliases, *extra]),
                "aliases": dict(self.model.aliases),
                "arrival_dtypes": {
                    key: dtype_name(dtype) for key, dtype in self.model.arrival_dtypes.items()
                },
                "extra_state": dict(extra),
                "export": recipe_for(self.model, shards),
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
            apply, [Request(saved[key], copies[key], shard.start) for key, shard in shards.items()]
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


class OptimizerPart(Part):
    kind: PartKind = "optimizer"

    def __init__(self, name: str, team: Team, optimizer: LiveOptimizer) -> None:
        super().__init__(name, team)
        self.optimizer = optimizer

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
        if self.team.rank == 0:
            items += self._items(SHARED_DOCUMENT, values.encode(settings | {"state": other}, self.name))
        return Capture(items, values.encode(settings, self.name).fingerprint() if self.team.size > 1 else "")

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        groups = self._matched_groups(reader, state)
        entries, requests = state["state"], []
        for name, tensor in reader.named_tensors(self.name).items():
            parameter, _, key = name.rpartition("/")
            shard = entries.setdefault(parameter, {})[key] = self.optimizer.allocate(
                parameter, DTYPES[tensor.dtype]
            )
            if tuple(shard.shape) != tensor.shape:
                raise self._misfit(
                    reader,
                    f"Misshapen keys: {name} ({tensor.shape} given, {tuple(shard.shape)} in the model).",
                )
            # Memory that keeps a parameter's strides, as under channels_last, is filled through a copy.
            out = shard.data if shard.data.is_contiguous() else torch.empty_like(shard.data).contiguous()
            requests.append((shard, Request(tensor, out.detach(), shard.start)))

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


def classify(job: LiveJob, objects: Mapping[str, object]) -> dict[str, Part]:
    models = {
        name: model for name, target in objects.items() if (model := job.live_model(target)) is not None
    }
    managed = {id(parameter) for model in models.values() for parameter in model.module.parameters()}
    parts: dict[str, Part] = {}
    for name, target in objects.items():
        if not name or name.startswith(".") or "/" in name:
            raise ConfigError(
                f"{name!r} can't name a part of a checkpoint: it may not start with '.' or hold a '/'."
            )
        inner: Any = target.target if isinstance(target, PerRank) else target
        if name in models:
            parts[name] = ModelPart(name, job.team, models[name])
        elif (optimizer := job.live_optimizer(target)) is not None:
            parts[name] = OptimizerPart(name, job.team, optimizer)
        else:
            _check_ordinary(job, name, inner, managed)
            parts[name] = (ObjectPart if inner is target else PerRankPart)(name, job.team, inner)
    return parts


def _is_stateful(target: object) -> bool:
    methods = (getattr(target, method, None) for method in ("state_dict", "load_state_dict"))
    return not isinstance(target, type) and all(map(callable, methods))


def _check_ordinary(job: LiveJob, name: str, target: Any, managed: set[int]) -> None:
    """Refuse what has no state dict, and what has one that shows only this rank's shards."""
    if not _is_stateful(target):
        raise ConfigError(
            f"{name}= is a {type(target).__name__}, which a checkpoint can't hold. Pass a prepared model, optimizer "
            "or loader, or an object with state_dict() and load_state_dict()."
        )
    if job.live_model(target) is not None or job.live_optimizer(target) is not None:
        raise ConfigError(
            f"{name}= is prepared, so its shards are saved as one whole. Pass it without per_rank."
        )
    if isinstance(target, torch.optim.Optimizer):
        if any(id(parameter) in managed for group in target.param_groups for parameter in group["params"]):
            raise ConfigError(
                f"{name}= is an optimizer of a prepared model's parameters, but is not prepared itself. Pass the "
                "one that `model, optimizer = strategy.prepare(model, optimizer)` returns."
            )
    elif isinstance(target, torch.nn.Module) and (
        any(id(parameter) in managed for parameter in target.parameters())
        or any(job.live_model(inner) is not None for inner in target.modules())
    ):
        raise ConfigError(
            f"{name}= shares parameters with a prepared model, which may be sharded. Pass each prepared model "
            "itself, and other modules apart from it."
        )
