"""Using a checkpoint in one process, with no strategy, no model code and no DeepSpeed."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
import torch

from lockstep.checkpointing.export import Export, ExportOptions, ExportPlan, TensorSpec, tensor_extras
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import DTYPES, MANIFEST
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, rank_document, stat_files
from lockstep.checkpointing.format.rereading import read_consistently, until_steady
from lockstep.checkpointing.parts.optimizer import read_owned_state
from lockstep.checkpointing.series import Series, checkpoint_or_newest
from lockstep.checkpointing.storage import Location, open_folder
from lockstep.errors import CheckpointError
from lockstep.ranks.communicator import LocalCommunicator
from lockstep.rng import CPU

T = TypeVar("T")

StorageOptions = Mapping[str, Any] | None
# Told how many more bytes are done, and the total.
OnProgress = Callable[[int, int], object]


def read_state_dict(path: Location, name: str = "model", *, storage_options: StorageOptions = None) -> Any:
    """Read one part of a checkpoint, with full CPU tensors. Not collective, and it needs no strategy.

    Args:
        path: A checkpoint's folder or fsspec URL, or a manager's root for its newest one.
        name: The part.
        storage_options: For the URL's fsspec file system.

    Returns:
        For a model, what the plain model's `load_state_dict` takes. For an optimizer, its `algorithm`,
            `param_groups` and `state`, by parameter name. For a `per_rank` part, a list in rank order.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CheckpointError: It is damaged, or has no such part.

    Examples:
        >>> _ = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(4, 2))).save("final")
        >>> read_state_dict("final")["weight"].shape
        torch.Size([2, 4])
    """
    return _with_reader(path, storage_options, lambda reader: _read_part(reader, name))


def _with_reader(path: Location, storage_options: StorageOptions, read: Callable[[Reader], T]) -> T:
    root, comm = open_folder(path, storage_options), LocalCommunicator(CPU)

    def newest(hold_seconds: float) -> T:
        folder = checkpoint_or_newest(root)
        return read_consistently(comm, folder, lambda: read(Reader.open(folder)), hold_seconds)

    return newest(0) if root.exists(MANIFEST) else until_steady(comm, root, Series(root).view, newest)


def _read_part(reader: Reader, name: str) -> Any:
    reader.check_sizes()
    kind = reader.part(name).kind
    if kind == "per_rank":
        ranks = range(reader.manifest.world_size)
        return [reader.read_documents({name: rank_document(rank)})[name] for rank in ranks]
    document = reader.read_documents({name: SHARED_DOCUMENT})[name]
    if kind == "object":
        return document
    tensors = reader.read_full(reader.named_tensors(name))
    if kind == "model":
        tensors |= {alias: tensors[key] for alias, key in document["aliases"].items()}
        tensors |= document["extra_state"]
        return {key: tensors[key] for key in document["keys"]}
    document["state"] |= read_owned_state(reader, name, document, lambda _: True)
    for label, tensor in tensors.items():
        parameter, _, key = label.rpartition("/")
        document["state"].setdefault(parameter, {})[key] = tensor
    return {
        "algorithm": document["algorithm"],
        "param_groups": document["groups"],
        "state": document["state"],
    }


def inspect_checkpoint(path: Location, *, storage_options: StorageOptions = None) -> dict[str, Any]:
    """A summary from the manifest alone. Its `export` is the folder for `from_pretrained`, or None. Not collective.

    Args:
        path: A folder or an fsspec URL.
        storage_options: For the URL's fsspec file system.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CheckpointError: The manifest is damaged.
    """
    reader = _with_reader(path, storage_options, lambda reader: reader)
    manifest, files = reader.manifest, reader.index.files()
    parts = {}
    for name, part in manifest.parts.items():
        tensors = reader.named_tensors(name)
        parts[name] = {
            "kind": part.kind,
            "bytes": sum(tensor.nbytes for tensor in part.tensors.values()),
            "elements": sum(math.prod(tensor.shape) for tensor in tensors.values()),
            "tensors": {
                key: {"dtype": each.dtype, "shape": list(each.shape)} for key, each in tensors.items()
            },
        }
    return {
        "path": str(reader.folder),
        "format_version": manifest.version,
        "step": manifest.step,
        "created": manifest.created,
        "written_by": manifest.written_by,
        "id": manifest.id,
        "lineage": msgspec.to_builtins(manifest.lineage),
        "score": manifest.score,
        "world_size": manifest.world_size,
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "export": reader.folder.locate(manifest.export) if manifest.export else None,
        "parts": parts,
    }


def verify_checkpoint(
    path: Location, *, storage_options: StorageOptions = None, progress: OnProgress = lambda done, total: None
) -> dict[str, Any]:
    """Check every byte against its checksum, and return a summary. Not collective.

    Args:
        path: A folder or an fsspec URL.
        storage_options: For the URL's fsspec file system.
        progress: Called with the further bytes that are done, and the total.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        DamagedCheckpointError: A `CheckpointError` that names each damaged file.
    """
    return _with_reader(path, storage_options, lambda reader: _verify(reader, progress))


def _verify(reader: Reader, progress: OnProgress) -> dict[str, Any]:
    files = reader.index.files()
    total = sum(file.size for file in files)
    try:
        reader.check_sizes()
        reader.verify(files, lambda done: progress(done, total))
    except DamagedCheckpointError as first:
        # The quick pass stops at the first fault. Whoever repairs from a copy needs them all.
        faults = []
        for file in files:
            try:
                stat_files(reader.folder, [file])
                reader.verify([file])
            except DamagedCheckpointError as error:
                faults.append(str(error))
        raise DamagedCheckpointError("\n".join(dict.fromkeys(faults)) or str(first)) from None
    return {"path": str(reader.folder), "step": reader.manifest.step, "files": len(files), "bytes": total}


def export_checkpoint(
    path: Location,
    directory: Location,
    *,
    part: str = "model",
    processor: Any = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "4GB",
    storage_options: StorageOptions = None,
    progress: OnProgress = lambda done, total: None,
) -> list[str]:
    """Write what `strategy.export` would have at the time of the save, and return the files' names. Not collective.

    Args:
        path: The checkpoint's folder or fsspec URL.
        directory: Where to write.
        part: Which model.
        processor: As for `strategy.export`.
        dtype: As for `strategy.export`.
        max_shard_size: As for `strategy.export`.
        storage_options: For the fsspec file system of `path`.
        progress: Called with the further bytes that are done, and the total.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CheckpointError: It is damaged, or the part is no model that can be exported.
    """
    options = ExportOptions.parse({"processor": processor, "dtype": dtype, "max_shard_size": max_shard_size})
    assert options is not None
    return _with_reader(
        path, storage_options, lambda reader: _export(reader, part, directory, options, progress)
    )


def _export(
    reader: Reader, part: str, directory: Location, options: ExportOptions, progress: OnProgress
) -> list[str]:
    reader.check_sizes()
    if reader.part(part).kind != "model":
        raise CheckpointError(
            f"{part!r} in {reader.folder} is not a prepared model, so it can't be exported."
        )
    document = reader.read_documents({part: SHARED_DOCUMENT})[part]
    tensors, extras = reader.named_tensors(part), tensor_extras(document["extra_state"])
    sources = {
        key: TensorSpec(each.shape, DTYPES[document["arrival_dtypes"][key]]) for key, each in tensors.items()
    }
    sources |= {alias: sources[key] for alias, key in document["aliases"].items()}
    sources |= {key: TensorSpec(tuple(tensor.shape), tensor.dtype) for key, tensor in extras.items()}
    plan = ExportPlan.make(document["export"], sources, options)
    size_of = {key: math.prod(source.shape) * source.dtype.itemsize for key, source in sources.items()}
    fetched = [keys for outputs in plan.weights.values() for keys in {output.keys for output in outputs}]
    total = sum(size_of[key] for keys in fetched for key in keys)

    def fetch(key: str) -> torch.Tensor:
        full = (
            extras if key in extras else reader.read_full({key: tensors[document["aliases"].get(key, key)]})
        )
        progress(size_of[key], total)
        return full[key]

    export = Export(plan, fetch)
    export.write_to(LocalCommunicator(CPU), open_folder(directory))
    return export.file_names()
