"""Writing a model as transformers, diffusers, peft or `load_state_dict` read it, one output file at a time."""

import contextlib
import copy
import dataclasses
import itertools
import json
import math
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.checkpointing.format.manifest import DTYPES, dtype_name, is_inside
from lockstep.checkpointing.format.tensor_files import lay_out
from lockstep.checkpointing.parts.conversions import Conversion, Source, keys_behind
from lockstep.checkpointing.parts.export_recipe import (
    ExportMetadata,
    export_metadata,
    merged_metadata,
    read_tree,
)
from lockstep.checkpointing.parts.live import LiveModel
from lockstep.checkpointing.parts.merging import MergedModel
from lockstep.checkpointing.parts.weights import state_dict_keys
from lockstep.checkpointing.prefetching import BlockPrefetcher
from lockstep.checkpointing.storage import Bytes, Folder, Location, open_folder
from lockstep.checkpointing.storage.folder import final_name, partial_name
from lockstep.config.values import as_bool
from lockstep.errors import CheckpointError, ConfigError, abridge, suggest, warn
from lockstep.host_memory import give_back_free_pages
from lockstep.ranks.agreement import on_coordinator, together
from lockstep.ranks.communicator import Communicator

ExportOption = bool | Mapping[str, Any] | None
WriteFile = Callable[[str, Sequence[Bytes]], None]

_UNITS = {"": 1, "B": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}
_DTYPE_NICKNAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# Adapters are read from one file only.
_SHARDABLE_STEMS = ("model", "diffusion_pytorch_model")
_WEIGHT_FILE = re.compile(
    rf"({'|'.join(_SHARDABLE_STEMS)})(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?"
)
# Those of a 4-bit weight.
_SCALES = re.compile(r"\.weight\.(nested_)?(absmax|quant_map)$")
_INDEX = ".safetensors.index.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions:
    processor: Any
    dtype: torch.dtype | None
    max_shard_size: int
    part: str
    merge_adapters: bool = False

    @classmethod
    def parse(cls, option: ExportOption) -> "ExportOptions | None":
        if option is None or option is False:
            return None
        if option is not True and not isinstance(option, Mapping):
            raise ConfigError(
                f"export= takes True or a dict such as {{'dtype': 'bfloat16'}}, but got {option!r}."
            )
        given = {} if option is True else option
        names = [field.name for field in dataclasses.fields(cls)]
        for key in given:
            if key not in names:
                raise ConfigError(f"export has no option {key!r}. {suggest(key, names)}")
        processor = given.get("processor")
        if processor is not None and not hasattr(processor, "save_pretrained"):
            raise ConfigError(
                "processor= takes a tokenizer or processor with save_pretrained, "
                f"not a {type(processor).__name__}."
            )
        return cls(
            processor=processor,
            dtype=_parse_dtype(given.get("dtype")),
            max_shard_size=_parse_size(given.get("max_shard_size", "4GB")),
            part=given.get("part", "model"),
            merge_adapters=as_bool("merge_adapters", given.get("merge_adapters", False)),
        )


def _parse_dtype(given: Any) -> torch.dtype | None:
    if given is None:
        return None
    name = str(given).removeprefix("torch.")
    dtype = DTYPES.get(_DTYPE_NICKNAMES.get(name, name))
    if dtype is None or not dtype.is_floating_point:
        raise ConfigError(
            f"dtype= takes a floating-point type such as 'bfloat16' or torch.float16, not {given!r}."
        )
    return dtype


def _parse_size(given: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Z]*)", str(given).strip().upper())
    if match and match[2] in _UNITS and (size := int(float(match[1]) * _UNITS[match[2]])):
        return size
    raise ConfigError(
        f"max_shard_size takes a number of bytes or a size such as '4GB' or '500MiB', not {given!r}."
    )


class TensorSpec(NamedTuple):
    """A tensor that can be exported: its shape, and the type that it has by default."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Output(NamedTuple):
    name: str
    source: Source
    # The state-dict keys that it is made from.
    keys: tuple[str, ...]
    dtype: torch.dtype
    nbytes: int


@dataclasses.dataclass
class ExportPlan:
    """Every file of an export, settled before the first is written."""

    weights: dict[str, list[Output]]
    texts: dict[str, bytes]
    steps: list[list[Any]] = dataclasses.field(default_factory=list)
    metadata: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def make(
        cls, recipe: ExportMetadata, sources: Mapping[str, TensorSpec], options: ExportOptions
    ) -> "ExportPlan":
        if "refusal" in recipe:
            raise CheckpointError(f"This model can't be exported. {recipe['refusal']}.")
        if "warning" in recipe:
            warn(recipe["warning"])
        metadata = {f"{stem}.safetensors": entries for stem, entries in recipe.get("metadata", {}).items()}
        plan = cls({}, {}, recipe.get("steps", []), metadata)
        shapes = Conversion(plan.steps, lambda key: torch.empty(sources[key].shape, device="meta"))
        if options.processor is not None:
            with tempfile.TemporaryDirectory() as scratch:
                options.processor.save_pretrained(scratch)
                plan.texts |= read_tree(scratch)
        plan.texts |= {name: text.encode() for name, text in recipe["files"].items()}
        for stem, names in recipe["weights"].items():
            keys = {
                name: tuple(dict.fromkeys(keys_behind(source, plan.steps))) for name, source in names.items()
            }
            if left_out := [name for name in names if keys[name][0] not in sources]:
                message = f"The export leaves out extra state that is not a tensor: {abridge(left_out)}."
                warn(message)
            # Those from the same tensors are neighbours, so that each is fetched once.
            by_keys: dict[tuple[str, ...], list[Output]] = {}
            for name in (name for name in names if name not in left_out):
                dtype = sources[keys[name][0]].dtype
                is_weight = dtype.is_floating_point and not _SCALES.search(name)
                dtype = options.dtype if options.dtype and is_weight else dtype
                size = shapes.compute(names[name]).numel() * dtype.itemsize
                by_keys.setdefault(keys[name], []).append(Output(name, names[name], keys[name], dtype, size))
            outputs = [output for alike in by_keys.values() for output in alike]
            plan._add_weights(stem, outputs, options.max_shard_size)
        if outside := [name for name in [*plan.weights, *plan.texts] if not is_inside(name)]:
            raise CheckpointError(f"The export's files would lie outside its folder: {abridge(outside)}.")
        return plan

    def _add_weights(self, stem: str, outputs: list[Output], limit: float) -> None:
        if stem not in _SHARDABLE_STEMS:
            limit = math.inf
        elif stem == "model" and "config.json" in self.texts:
            floats = [output.dtype for output in outputs if output.dtype.is_floating_point]
            self.texts["config.json"] = _with_dtype(
                self.texts["config.json"], floats[0] if floats else torch.float32
            )
        groups: list[list[Output]] = [[]]
        size = 0
        for output in outputs:
            if groups[-1] and size + output.nbytes > limit:
                groups.append([])
                size = 0
            groups[-1].append(output)
            size += output.nbytes
        if len(groups) == 1:
            self.weights[f"{stem}.safetensors"] = groups[0]
            return
        files = {
            f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)
        }
        index = {
            "metadata": {"total_size": sum(output.nbytes for output in outputs)},
            "weight_map": {output.name: file for file, group in files.items() for output in group},
        }
        self.weights |= files
        self.texts[stem + _INDEX] = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _with_dtype(config: bytes, dtype: torch.dtype) -> bytes:
    """`from_pretrained` loads in the type that the config names, and so do the configs within it."""
    settings = json.loads(config)
    inner = [value for value in settings.values() if isinstance(value, dict) and "model_type" in value]
    for each in [settings, *(value for value in inner if "dtype" in value)]:
        each["dtype"] = dtype_name(dtype)
    return json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"


def tensor_extras(extra_state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in extra_state.items() if isinstance(value, torch.Tensor)}


@dataclasses.dataclass
class Export:
    """A plan, and a way to fetch a full tensor by key. Only the coordinator gets it, but all must ask."""

    plan: ExportPlan
    fetch: Callable[[str], torch.Tensor | None]
    call: str = "export"
    merged: MergedModel | None = None

    @classmethod
    def of_live_model(
        cls,
        comm: Communicator,
        call: str,
        model: LiveModel,
        options: ExportOptions,
        *,
        prefetcher: BlockPrefetcher | None = None,
    ) -> "Export":
        """With a `prefetcher`, every rank gets what is fetched, on its device."""
        shards, extras = model.shards(), tensor_extras(model.extra_state())

        def fetch(key: str) -> torch.Tensor | None:
            if key in extras:
                return extras[key].to(comm.device, copy=True) if prefetcher else extras[key]
            key = model.aliases.get(key, key)
            return prefetcher.fetch(key) if prefetcher else comm.gather_full(shards[key], dst=0)

        if options.merge_adapters:
            merged = together(comm, call, lambda: MergedModel(model, fetch))
            specs = {
                key: TensorSpec(shard.shape, merged.arrival_dtypes[key])
                for key, shard in merged.shards.items()
            }
            plan = on_coordinator(
                comm, call, lambda: ExportPlan.make(merged_metadata(merged), specs, options)
            )
            return cls(plan, merged.fetch, call, merged)
        sources = {
            key: TensorSpec(tuple(shard.shape), model.arrival_dtypes[key]) for key, shard in shards.items()
        }
        sources |= {alias: sources[key] for alias, key in model.aliases.items()}
        sources |= {key: TensorSpec(tuple(tensor.shape), tensor.dtype) for key, tensor in extras.items()}
        keys = state_dict_keys(model, [*shards, *model.aliases, *model.extra_state()])
        plan = on_coordinator(
            comm, call, lambda: ExportPlan.make(export_metadata(model, shards, keys), sources, options)
        )
        return cls(plan, fetch, call)

    def requests(self) -> Iterator[dict[str, torch.dtype | None]]:
        """For each output, the live model's keys behind it. Those that are only rearranged have the output's type."""
        for output in itertools.chain.from_iterable(self.plan.weights.values()):
            if self.merged:
                yield {
                    live: output.dtype if is_kept else None
                    for key in output.keys
                    for live, is_kept in self.merged.keys_behind(key)
                }
            else:
                yield dict.fromkeys(output.keys, output.dtype)

    def file_names(self) -> list[str]:
        return [*self.plan.weights, *self.plan.texts]

    def write(self, comm: Communicator, write_file: WriteFile) -> None:
        """Collective. The index and configs come last, so that a cut-off export does not look complete."""
        for name, outputs in self.plan.weights.items():
            self._write_weights(comm, write_file, name, outputs)
            give_back_free_pages()
        on_coordinator(comm, self.call, lambda: self._write_texts(write_file))

    def _write_texts(self, write_file: WriteFile) -> None:
        for name, content in self.plan.texts.items():
            write_file(name, [content])

    def compute(self, outputs: list[Output], *, is_wanted: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Collective, also on a rank that wants none of them."""
        for keys, alike in itertools.groupby(outputs, lambda output: output.keys):
            fetched: Any = {key: self.fetch(key) for key in keys}
            conversion = Conversion(self.plan.steps, lambda key, fetched=fetched: fetched[key].contiguous())  # type: ignore[misc]
            if is_wanted:
                for output in alike:
                    yield output.name, conversion.compute(output.source).to(output.dtype).contiguous()

    def _write_weights(
        self, comm: Communicator, write_file: WriteFile, name: str, outputs: list[Output]
    ) -> None:
        tensors = dict(self.compute(outputs, is_wanted=comm.rank == 0))
        metadata = self.plan.metadata.get(name)
        on_coordinator(comm, self.call, lambda: write_file(name, lay_out(tensors, metadata)[0]))

    def write_to(self, comm: Communicator, folder: Folder) -> None:
        """Write over any earlier export, whose index must never list a mixture of old and new files."""
        indexes = [name for name in self.plan.texts if name.endswith(_INDEX)]
        folder = copy.copy(folder)
        on_coordinator(comm, self.call, lambda: _inherit_access(folder))
        # The old files stay until all new ones have arrived.
        is_staged = on_coordinator(comm, self.call, lambda: any(map(folder.exists, indexes)))
        staged = {name: partial_name(name) for name in self.plan.weights if is_staged}

        def write_file(name: str, chunks: Sequence[Bytes]) -> None:
            if name in staged:
                folder.write(staged[name], chunks)
                return
            if staged:
                for index in indexes:
                    folder.remove(index)
            while staged:
                weights, partial = staged.popitem()
                folder.move(partial, weights)
            folder.replace(name, chunks)

        try:
            self.write(comm, write_file)
        finally:
            if comm.rank == 0:
                with contextlib.suppress(CheckpointError):
                    for partial in staged.values():
                        folder.remove(partial)
        on_coordinator(comm, self.call, lambda: self._remove_stale_weights(folder))

    def _remove_stale_weights(self, folder: Folder) -> None:
        stems = {match[1] for name in self.plan.weights if (match := _WEIGHT_FILE.fullmatch(name))}
        if not stems:
            return
        for name in set(folder.entries()) - set(self.file_names()):
            if (match := _WEIGHT_FILE.fullmatch(final_name(name))) and match[1] in stems:
                folder.remove(name)


def _inherit_access(folder: Folder) -> None:
    """Weights that were private stay so, also where they now go into files of other names."""
    if earlier := sorted(name for name in folder.entries() if name.endswith(".safetensors")):
        folder.inherit_access(earlier[0])


def export_model(comm: Communicator, model: LiveModel, directory: Location, **given: Any) -> None:
    """What `strategy.export` calls, with its options as `given`. Collective over `comm`.

    Raises:
        CheckpointError: `model` can't be exported, or `directory` can't be written to.
    """
    model.require_agreed_weights("export")
    folder, options = together(comm, "export", lambda: (open_folder(directory), ExportOptions.parse(given)))
    assert options is not None
    Export.of_live_model(comm, "export", model, options).write_to(comm, folder)


def iter_full_weights(
    comm: Communicator, model: LiveModel, **given: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    """What `strategy.iter_full_weights` calls, with its options as `given`. Collective over `comm`.

    Raises:
        CheckpointError: `model` can't be exported.
    """
    model.require_agreed_weights("iter_full_weights")
    options = together(comm, "iter_full_weights", lambda: ExportOptions.parse(given))
    assert options is not None
    prefetcher = BlockPrefetcher(comm, "iter_full_weights", model)
    export = Export.of_live_model(comm, "iter_full_weights", model, options, prefetcher=prefetcher)
    prefetcher.expect(export.requests())
    # Adapters beside the default one have a folder of their own.
    return (
        (posixpath.join(posixpath.dirname(file), name), tensor)
        for file, outputs in export.plan.weights.items()
        for name, tensor in export.compute(outputs)
    )
