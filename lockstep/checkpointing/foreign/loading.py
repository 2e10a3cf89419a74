"""`handle.load_foreign`: another library's files, made to look like a checkpoint of the handle's own parts."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import nn

from lockstep.checkpointing.foreign import conversion
from lockstep.checkpointing.foreign.contents import Contents, Source, as_values
from lockstep.checkpointing.foreign.conversion import Converted
from lockstep.checkpointing.foreign.layouts import read_foreign
from lockstep.checkpointing.format import boxes
from lockstep.checkpointing.format.faults import together
from lockstep.checkpointing.format.manifest import VERSION, PartRecord, TensorRecord, dtype_name
from lockstep.checkpointing.format.reader import Request
from lockstep.checkpointing.parts import AveragePart, ModelPart, Part, Several
from lockstep.checkpointing.parts.export_recipe import export_metadata
from lockstep.checkpointing.parts.live import LiveJob, LiveModel
from lockstep.checkpointing.parts.objects import LoaderPart
from lockstep.checkpointing.parts.optimizer import OptimizerPart
from lockstep.checkpointing.restore import restore_from
from lockstep.errors import CheckpointError, abridge, warn
from lockstep.shards import Shard


def load_foreign(job: LiveJob, path: Any, parts: Sequence[Part], *, wants_all: bool) -> int:
    """Collective. Each rank reads its own shards."""
    matching = together(job.comm, "load_foreign", lambda: Matching(path, read_foreign(path), parts))
    step = restore_from(job, ForeignReader(path, matching), matching.parts)  # type: ignore[arg-type]
    if job.comm.rank == 0:
        for name in matching.lacking:
            warn(f"{path} has nothing for the part {name!r}, which stays as it is.")
        if wants_all and (left_out := matching.left_out()):
            warn(f"Not carried over from {path}: {abridge(left_out, 20)}.")
    return step


@dataclasses.dataclass
class _SomeWeights(ModelPart):
    """A file of an adapter, or one saved without frozen parameters, leaves these as they are."""

    absent: set[str] = dataclasses.field(default_factory=set)

    def _saved(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        return {key: shard for key, shard in shards.items() if key not in self.absent}

    def _extra_state(self) -> dict[str, Any]:
        return {key: value for key, value in super()._extra_state().items() if key not in self.absent}


class Matching:
    """Each part gets what has its name in the files, or else the next of its kind."""

    def __init__(self, path: Any, contents: Contents, parts: Sequence[Part]) -> None:
        self.contents = contents
        self.converted: dict[str, Converted] = {}
        self.parts: list[Part] = []
        self.lacking: list[str] = []
        self._path, self._names = path, {part.name for part in parts}
        for part in parts:
            if found := self._match(part):
                self.parts.append(found)
            else:
                self.lacking.append(part.name)
        if not self.parts:
            raise CheckpointError(
                f"{path} has none of the parts {abridge(self.lacking)}, so nothing was changed."
            )

    def left_out(self) -> list[str]:
        contents = self.contents
        rest = [
            key for key in contents.rest if key not in ("lr_scheduler", "lr_schedulers") and "step" not in key
        ]
        return [
            *contents.left_out,
            *map(repr, [*contents.models, *contents.optimizers, *contents.objects, *rest]),
        ]

    def _take(self, table: dict[str, Any], name: str, count: int, kind: str = "") -> list[Any]:
        free = [key for key in table if key not in self._names and kind in key]
        keys = [*([name] if name in table else []), *free][:count]
        return [table.pop(key) for key in keys] if len(keys) == count else []

    def _match(self, part: Any) -> Part | None:
        if isinstance(part, AveragePart | LoaderPart) or part.kind == "per_rank":
            return None
        if isinstance(part, ModelPart):
            return self._match_model(part)
        if isinstance(part, OptimizerPart):
            return self._match_optimizer(part)
        members = part.target.members if isinstance(part.target, Several) else [part.target]
        if part.name in self.contents.rest and len(members) == 1:
            states = [self.contents.rest.pop(part.name)]
        else:
            # Only a scheduler can be told without its name.
            kind = (
                "sched"
                if all(hasattr(member, "optimizer") or hasattr(member, "optimizers") for member in members)
                else "/"
            )
            states = self._take(self.contents.objects, part.name, len(members), kind)
        for member, state in zip(members, states, strict=False):
            if hasattr(member, "last_epoch") and (
                odd := [k for k in member.state_dict() if k[0] != "_" and k not in state]
            ):
                raise CheckpointError(
                    f"{self._path} has another kind of scheduler than {part.name!r}, with no {abridge(odd)}, so "
                    "nothing was changed. Build the same one, or leave it out with only=[...]."
                )
        if states:
            state = states if isinstance(part.target, Several) else states[0]
            self.converted[part.name] = Converted("object", as_values(state))
        return part if states else None

    def _match_model(self, part: ModelPart) -> Part | None:
        model, module = part.model, part.model.module
        # Models that share an optimizer are prepared as one.
        is_joined = isinstance(module, nn.ModuleDict) and list(module) == [str(n) for n in range(len(module))]
        members = self._take(self.contents.models, part.name, len(module)) if is_joined else []  # type: ignore[arg-type]
        given = {
            f"{index}.{key}": value for index, member in enumerate(members) for key, value in member.items()
        }
        if not members and not (given := next(iter(self._take(self.contents.models, part.name, 1)), {})):
            return None
        shards, extra = model.shards(), model.extra_state()
        names = _live_names(given, model, [*shards, *model.aliases, *extra])
        weights = {names[key]: value for key, value in given.items()}
        ties = {alias: key for alias, key in model.aliases.items() if alias in weights and key in weights}
        ties = {
            a: key for a, key in ties.items() if Source.of(weights[a]).has_values_of(Source.of(weights[key]))
        }
        self.converted[part.name] = conversion.convert_model(weights, ties, extra)
        present = {model.aliases.get(key, key) for key in weights}
        is_partial = model.frozen_names and model.frozen_names.isdisjoint(present)
        optional = (
            {*model.frozen_names, *model.buffer_names, *model.frozen_extra_state()} if is_partial else set()
        )
        if is_partial:
            self.contents.left_out.append(f"the frozen weights of {part.name!r}, which the files lack")
        return _SomeWeights(part.name, part.comm, model, absent=optional - present)

    def _match_optimizer(self, part: OptimizerPart) -> Part | None:
        members, shards = part.optimizer.members, part.optimizer.model.shards()
        shapes, joined = {key: tuple(shard.shape) for key, shard in shards.items()}, None
        for live, saved in zip(
            members, self._take(self.contents.optimizers, part.name, len(members)), strict=False
        ):
            if (names := conversion.names_in(saved)) is None:
                names = [group["params"] for group in live.groups()]
                sizes = [
                    [len(group["params"]) for group in each]
                    for each in (saved["param_groups"], live.groups())
                ]
                if sizes[0] != sizes[1]:
                    raise CheckpointError(
                        f"The optimizer in {self._path} has groups of {sizes[0]} parameters, and {part.name!r} of "
                        f"{sizes[1]}, so nothing was changed. Build it as it was, or load with only=['model']."
                    )
            else:
                plain, aliases = conversion.plain_names(itertools.chain(*names), shapes), live.model.aliases
                names = [[aliases.get(plain[name], plain[name]) for name in group] for group in names]
            one = conversion.convert_optimizer(saved, names, shapes)
            if joined:
                joined.document["groups"] += one.document["groups"]
                joined.document["state"] |= one.document["state"]
                joined.tensors |= one.tensors
            self.converted[part.name] = joined = joined or one
        return part if joined else None


def _live_names(given: Iterable[str], model: LiveModel, keys: list[str]) -> dict[str, str]:
    """`save_pretrained` renames weights as an export does."""
    names = conversion.plain_names(given, keys)
    if set(names.values()) <= set(keys):
        return names
    exported = export_metadata(model, model.shards(), keys).get("weights", {}).values()
    back = {name: key for file in exported for name, key in file.items() if isinstance(key, str)}
    return {name: back.get(plain, plain) for name, plain in names.items()}


class ForeignReader:
    """As much of a `Reader` as parts ask for."""

    def __init__(self, path: Any, matching: Matching) -> None:
        self.folder, self._converted = path, matching.converted
        self._sources: list[Source] = []
        parts = {
            name: PartRecord(part.kind, {key: self._record(source) for key, source in part.tensors.items()})
            for name, part in self._converted.items()
        }
        self.manifest = SimpleNamespace(parts=parts, step=matching.contents.step, version=VERSION)

    def _record(self, source: Source) -> TensorRecord:
        self._sources.append(source)
        return TensorRecord(dtype_name(source.dtype), source.shape, [], key=len(self._sources) - 1)

    def part(self, name: str) -> PartRecord:
        return self.manifest.parts[name]

    def named_tensors(self, part: str) -> dict[str, TensorRecord]:
        return dict(self.part(part).tensors)

    def read_documents(self, wanted: Mapping[str, str], devices: Any = None) -> dict[str, Any]:
        return {part: self._converted[part].document for part in wanted}

    def read(self, requests: Iterable[Request]) -> None:
        for tensor, out, start, box in requests:
            source = self._sources[tensor.key]
            for overlap in boxes.overlaps(source.shape, (), box, start, out):
                overlap.fill(source.read(overlap.start, overlap.start + overlap.length).contiguous())
