"""Writing a model as transformers, peft or `load_state_dict` read it, one output file at a time."""

import dataclasses
import json
import math
import posixpath
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.checkpointing.format.faults import on_coordinator, together
from lockstep.checkpointing.format.manifest import DTYPES, dtype_name, is_inside
from lockstep.checkpointing.format.tensor_files import lay_out
from lockstep.checkpointing.parts.export_recipe import ExportMetadata, export_metadata, read_tree
from lockstep.checkpointing.parts.live import LiveModel
from lockstep.checkpointing.parts.weights import state_dict_keys, warn_of_own_state_dicts
from lockstep.checkpointing.storage import Bytes, Folder, Location, open_folder
from lockstep.errors import CheckpointError, ConfigError, abridge, suggest, warn
from lockstep.host_memory import give_back_free_pages
from lockstep.ranks.communicator import Communicator

ExportOption = bool | Mapping[str, Any] | None
WriteFile = Callable[[str, Sequence[Bytes]], None]

_UNITS = {"": 1, "B": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}
_DTYPE_NICKNAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_INDEX = "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions:
    processor: Any
    dtype: torch.dtype | None
    max_shard_size: int
    part: str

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
    key: str
    dtype: torch.dtype
    nbytes: int


@dataclasses.dataclass
class ExportPlan:
    """Every file of an export, settled before the first is written."""

    weights: dict[str, list[Output]]
    texts: dict[str, bytes]

    @classmethod
    def make(
        cls, recipe: ExportMetadata, sources: Mapping[str, TensorSpec], options: ExportOptions
    ) -> "ExportPlan":
        if "refusal" in recipe:
            raise CheckpointError(f"This model can't be exported. {recipe['refusal']}.")
        plan = cls({}, {})
        if options.processor is not None:
            with tempfile.TemporaryDirectory() as scratch:
                options.processor.save_pretrained(scratch)
                plan.texts |= read_tree(scratch)
        plan.texts |= {name: text.encode() for name, text in recipe["files"].items()}
        for stem, names in recipe["weights"].items():
            if left_out := [name for name, key in names.items() if key not in sources]:
                message = f"The export leaves out extra state that is not a tensor: {abridge(left_out)}."
                warn(message)
            outputs = [
                _output(name, key, sources[key], options) for name, key in names.items() if key in sources
            ]
            plan._add_weights(stem, outputs, options.max_shard_size)
        if outside := [name for name in [*plan.weights, *plan.texts] if not is_inside(name)]:
            raise CheckpointError(f"The export's files would lie outside its folder: {abridge(outside)}.")
        return plan

    def _add_weights(self, stem: str, outputs: list[Output], limit: float) -> None:
        if stem != "model":
            # peft reads an adapter from one file only.
            limit = math.inf
        elif "config.json" in self.texts:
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
        self.texts[_INDEX] = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _output(name: str, key: str, source: TensorSpec, options: ExportOptions) -> Output:
    dtype = options.dtype if options.dtype and source.dtype.is_floating_point else source.dtype
    return Output(name, key, dtype, math.prod(source.shape) * dtype.itemsize)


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
    """A plan, and a way to fetch a whole tensor by key. Only the coordinator gets it, but all must ask."""

    plan: ExportPlan
    fetch: Callable[[str], torch.Tensor | None]
    call: str = "export"

    @classmethod
    def of_live_model(
        cls, comm: Communicator, call: str, model: LiveModel, options: ExportOptions
    ) -> "Export":
        shards, extras = model.shards(), tensor_extras(model.extra_state())
        sources = {
            key: TensorSpec(tuple(shard.shape), model.arrival_dtypes[key]) for key, shard in shards.items()
        }
        sources |= {alias: sources[key] for alias, key in model.aliases.items()}
        sources |= {key: TensorSpec(tuple(tensor.shape), tensor.dtype) for key, tensor in extras.items()}
        keys = state_dict_keys(model, [*shards, *model.aliases, *model.extra_state()])
        plan = on_coordinator(
            comm, call, lambda: ExportPlan.make(export_metadata(model, shards, keys), sources, options)
        )

        def fetch(key: str) -> torch.Tensor | None:
            return extras[key] if key in extras else comm.assemble(shards[model.aliases.get(key, key)])

        return cls(plan, fetch, call)

    def file_names(self) -> list[str]:
        return [*self.plan.weights, *self.plan.texts]

    def write(self, comm: Communicator, write_file: WriteFile) -> None:
        """Collective. The index and configs come last, so that a cut-off export does not look whole."""
        for name, outputs in self.plan.weights.items():
            self._write_weights(comm, write_file, name, outputs)
            give_back_free_pages()
        on_coordinator(comm, self.call, lambda: self._write_texts(write_file))

    def _write_texts(self, write_file: WriteFile) -> None:
        for name, content in self.plan.texts.items():
            write_file(name, [content])

    def _write_weights(
        self, comm: Communicator, write_file: WriteFile, name: str, outputs: list[Output]
    ) -> None:
        tensors = {}
        for output in outputs:
            whole = self.fetch(output.key)
            if comm.rank == 0 and whole is not None:
                tensors[output.name] = whole.to(output.dtype)
        on_coordinator(comm, self.call, lambda: write_file(name, lay_out(tensors)[0]))

    def write_to(self, comm: Communicator, folder: Folder) -> None:
        """Write over any earlier export, whose index must never list a mixture of old and new files."""
        is_sharded = _INDEX in self.plan.texts
        on_coordinator(comm, self.call, lambda: folder.remove(_INDEX) if is_sharded else None)
        self.write(comm, folder.replace)
        on_coordinator(comm, self.call, lambda: self._remove_stale_weights(folder))

    def _remove_stale_weights(self, folder: Folder) -> None:
        if any(posixpath.basename(name).startswith("model") for name in self.plan.weights):
            for name in set(folder.entries()) - set(self.file_names()):
                if _WEIGHT_FILE.fullmatch(name):
                    folder.remove(name)


def export_model(comm: Communicator, model: LiveModel, directory: Location, **given: Any) -> None:
    """What `strategy.export` calls, with its options as `given`. Collective over `comm`.

    Raises:
        CheckpointError: `model` can't be exported, or `directory` can't be written to.
    """
    comm.roll_call("export")
    folder, options = together(comm, "export", lambda: (open_folder(directory), ExportOptions.parse(given)))
    assert options is not None
    warn_of_own_state_dicts(model)
    Export.of_live_model(comm, "export", model, options).write_to(comm, folder)
