"""`handle.load_foreign`: another library's files, made to look like a checkpoint of the handle's own parts."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from torch import nn

from lockstep.checkpointing.foreign import conversion
from lockstep.checkpointing.foreign.contents import Source, as_values
from lockstep.checkpointing.foreign.layouts import read_foreign
from lockstep.checkpointing.foreign.paths import ForeignPath
from lockstep.checkpointing.foreign.pretrained import as_state_dict
from lockstep.checkpointing.foreign.unpickling import load_torch
from lockstep.checkpointing.parts import AveragePart, ModelPart, Part
from lockstep.checkpointing.parts.base import LoadOptions
from lockstep.checkpointing.parts.export_recipe import export_metadata, keys_of_export
from lockstep.checkpointing.parts.live import LiveJob
from lockstep.checkpointing.parts.objects import LoaderPart, ObjectPart, PerRankPart, Several
from lockstep.checkpointing.parts.optimizer import OptimizerPart
from lockstep.checkpointing.parts.schedulers import SchedulerPart
from lockstep.checkpointing.restore import restore
from lockstep.checkpointing.streaming import StreamedPart, StreamedReader
from lockstep.errors import CheckpointError, abridge, warn
from lockstep.ranks.agreement import together
from lockstep.shards import Shard

# The name of a copy of the weights that is not the one that was trained.
AVERAGE = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher|target)(?![a-z])")


def load_foreign(
    job: LiveJob, path: ForeignPath, parts: Sequence[Part], only: Any, optional: Container[str] = ()
) -> int:
    """Collective. Each rank reads its own shards. `optional` parts stay as they are where the files lack them."""
    sources = dict(only) if isinstance(only, Mapping) else {}
    matching = together(job.comm, "load_foreign", lambda: Matching(path, parts, sources, optional))
    reader = StreamedReader(path.folder, matching.contents.step, matching.converted)
    step = restore(job, reader, matching.parts, LoadOptions()).step
    left_out = [each for each in matching.left_out() if each.strip("'") not in optional]
    if job.comm.rank == 0 and only is None and left_out:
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
    """Each part gets what `sources` names, or what has its name in the files, or the only one that can be meant."""

    def __init__(
        self, path: ForeignPath, parts: Sequence[Part], sources: Mapping[str, str], optional: Container[str]
    ) -> None:
        self.contents = read_foreign(path)
        self.converted: dict[str, StreamedPart] = {}
        self._path, self._sources = path, sources
        self._names = {sources.get(part.name, part.name) for part in parts}
        matches = {part.name: self._match(part) for part in parts}
        self.parts = [part for part in matches.values() if part]
        lacking = [part for part in parts if not matches[part.name] and part.name not in optional]
        if not self.parts:
            raise CheckpointError(f"{path} has none of the parts {abridge(matches)}, so nothing was changed.")
        if lacking:
            advice = ""
            if any(isinstance(part, LoaderPart) for part in lacking):
                advice = " A loader then starts at epoch 0: call its set_epoch, and skip what was trained on."
            raise CheckpointError(
                f"{path} has nothing for {abridge(repr(part.name) for part in lacking)}, so the run would not go on as "
                f"it was, and nothing was changed. To load the rest, pass only={[part.name for part in self.parts]}."
                f"{advice}"
            )

    def left_out(self) -> list[str]:
        contents = self.contents
        rest = [
            key for key in contents.rest if key not in ("lr_scheduler", "lr_schedulers") and "step" not in key
        ]
        return [
            *contents.left_out,
            *(["a loader's position"] if contents.loaders else []),
            *map(
                repr, [*contents.models, *contents.optimizers, *contents.schedulers, *contents.objects, *rest]
            ),
        ]

    def _take(
        self, table: dict[str, Any], name: str, count: int, kind: str, fits: Callable[[str], bool] = bool
    ) -> list[Any]:
        source = self._sources.get(name, name)
        free = [key for key in table if key not in self._names]
        # Accelerate and Lightning number theirs, in the order in which they were prepared.
        if not all(re.fullmatch(rf"{kind}(_\d+)?", key) for key in free) and source not in table:
            free = [key for key in free if fits(key)] or free
            if len(free) > count and source == name:
                raise CheckpointError(
                    f"{self._path} has {abridge(map(repr, free))}, and it is not plain which is {name!r}, so nothing "
                    f"was changed. Name each part's entry, as in only={{{name!r}: {free[0]!r}}}."
                )
        keys = [source, *free][:count] if source in table else free[:count] if source == name else []
        return [table.pop(key) for key in keys] if len(keys) == count else []

    def _match(self, part: Any) -> Part | None:
        if isinstance(part, PerRankPart) and (file := self.contents.loaders.pop(part.name, None)):
            # Accelerate too gives every rank the coordinator's.
            self.converted[part.name] = StreamedPart("object", as_values(load_torch(file)))
            return ObjectPart(part.name, part.comm, part.target)
        if isinstance(part, AveragePart | LoaderPart | PerRankPart):
            return None
        if isinstance(part, ModelPart):
            return self._match_model(part)
        if isinstance(part, OptimizerPart):
            return self._match_optimizer(part)
        members = part.target.members if isinstance(part.target, Several) else [part.target]
        contents, source = self.contents, self._sources.get(part.name, part.name)
        named = [table for table in contents.tables() if source in table]
        if isinstance(part, SchedulerPart):
            # Only a scheduler can be told without its name.
            states = self._take(contents.schedulers, part.name, len(members), "scheduler")
        else:
            states = []
        if not states and named and len(members) == 1:
            states = [named[0].pop(source)]
        if states:
            state = states if isinstance(part.target, Several) else states[0]
            self.converted[part.name] = StreamedPart("object", as_values(state))
        return part if states else None

    def _match_model(self, part: ModelPart) -> Part | None:
        model, module = part.model, part.model.module
        # Models that share an optimizer are prepared as one.
        is_joined = isinstance(module, nn.ModuleDict) and list(module) == [str(n) for n in range(len(module))]
        shards, extra = model.shards(), model.extra_state()
        keys = [*shards, *model.aliases, *extra]

        recipe = functools.cache(lambda: export_metadata(model, shards, keys))

        def own_keys(saved: Mapping[str, Any]) -> dict[str, Any]:
            names = conversion.plain_names(saved, keys)
            state = {names[key]: value for key, value in saved.items()}
            is_as_it_is = state.keys() <= set(keys) and not self.contents.is_pretrained
            return state if is_as_it_is else as_state_dict(state, model, recipe())

        def fits(name: str) -> bool:
            return not AVERAGE.search(name) and own_keys(self.contents.models[name]).keys() <= set(keys)

        members = self._take(self.contents.models, part.name, len(module), "model") if is_joined else []  # type: ignore[arg-type]
        given = {
            f"{index}.{key}": value for index, member in enumerate(members) for key, value in member.items()
        }
        if not members and not (
            given := next(iter(self._take(self.contents.models, part.name, 1, "model", fits)), {})
        ):
            return None
        weights = own_keys(given)
        ties = {alias: key for alias, key in model.aliases.items() if alias in weights and key in weights}
        ties = {
            a: key for a, key in ties.items() if Source.of(weights[a]).has_values_of(Source.of(weights[key]))
        }
        self.converted[part.name] = conversion.convert_model(weights, ties, extra)
        present = {model.aliases.get(key, key) for key in weights}
        absent = {*model.frozen_names, *model.buffer_names, *model.frozen_extra_state()} - present
        if absent and not (model.frozen_names and model.frozen_names.isdisjoint(present)):
            # With some of the frozen weights in the files, only those may lack that an export leaves out too.
            exported = keys_of_export(recipe()) if "weights" in recipe() else keys
            absent -= {model.aliases.get(key, key) for key in exported}
        if absent:
            self.contents.left_out.append(f"the frozen weights of {part.name!r}, which the files lack")
        return _SomeWeights(part.name, part.comm, model, absent=absent)

    def _match_optimizer(self, part: OptimizerPart) -> Part | None:
        members, shards = part.optimizer.members, part.optimizer.model.shards()
        shapes, joined = {key: tuple(shard.shape) for key, shard in shards.items()}, None
        for live, saved in zip(
            members, self._take(self.contents.optimizers, part.name, len(members), "optimizer"), strict=False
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
                joined.tensors = {**joined.tensors, **one.tensors}
            self.converted[part.name] = joined = joined or one
        return part if joined else None
