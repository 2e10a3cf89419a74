"""`lockstep checkpoint import`: writing another library's checkpoint as Lockstep's, a file at a time."""

import datetime
import itertools
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lockstep.checkpointing.foreign import conversion
from lockstep.checkpointing.foreign.contents import Contents, Source, as_values
from lockstep.checkpointing.foreign.conversion import Converted
from lockstep.checkpointing.foreign.layouts import read_foreign
from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import BLOCK_BYTES, Manifest
from lockstep.checkpointing.format.planning import Item, WriteItem
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, rank_document
from lockstep.checkpointing.parts.base import document_items
from lockstep.checkpointing.parts.objects import LOSS_SCALER, RNG_STATE
from lockstep.checkpointing.storage import Location, local_path, open_folder
from lockstep.checkpointing.writer import Save
from lockstep.errors import ConfigError
from lockstep.randomness import CPU
from lockstep.ranks.communicator import LocalCommunicator
from lockstep.shards import Shard
from lockstep.version import __version__


def import_checkpoint(
    source: Location, destination: Location, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Convert another library's checkpoint in one process, with no model code. Not collective.

    Args:
        source: Its folder or file, on a disk. Nothing there is changed.
        destination: A folder or an fsspec URL.
        storage_options: For the fsspec file system of `destination`.

    Returns:
        The `step`, the names of the `parts`, and what was `left_out`.

    Raises:
        CheckpointError: The source is incomplete or damaged, or a pickle in it names code.
        ConfigError: The destination lies in the source.
    """
    contents, folder = read_foreign(source), open_folder(destination, storage_options)
    origin = local_path(source)
    if origin and Path(folder.location).resolve().is_relative_to(origin.resolve()):
        raise ConfigError(f"{destination} lies in {source}, which is to stay as it is. Name another folder.")
    parts = _convert(contents)
    everything = parts | {LOSS_SCALER: Converted("object", {}), RNG_STATE: Converted("per_rank", None)}
    items = []
    for name, part in everything.items():
        document = rank_document(0) if part.kind == "per_rank" else SHARED_DOCUMENT
        items += document_items(name, document, values.encode(part.document, name))
        for key, tensor in part.tensors.items():
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            items.append(Item(name, key, Shard(shape=tensor.shape, data=blank)))
    header = Manifest(
        id=secrets.token_hex(8),
        step=contents.step,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        written_by=f"lockstep {__version__}, by import",
        world_size=1,
        data_parallel_size=1,
        seed=0,
        export=None,
        block_size=BLOCK_BYTES,
    )
    save = _StreamedSave(folder, header, {name: part.kind for name, part in everything.items()}, items, 0)
    save.parts, comm = parts, LocalCommunicator(CPU)
    save.begin(comm)
    save.write()
    save.commit(comm)
    return {
        "path": folder.location,
        "step": contents.step,
        "parts": list(parts),
        "left_out": contents.left_out,
    }


def _convert(contents: Contents) -> dict[str, Converted]:
    parts, shapes = {}, dict[str, tuple[int, ...]]()
    for name, given in contents.models.items():
        plain = conversion.plain_names(given)
        weights = {plain[key]: value for key, value in given.items()}
        parts[name] = conversion.convert_model(weights, conversion.find_aliases(weights))
        shapes |= {
            key: tuple(value.shape)
            for key, value in weights.items()
            if isinstance(value, torch.Tensor | Source)
        }
    for name, saved in contents.optimizers.items():
        if (names := conversion.names_in(saved)) is None:
            contents.left_out.append(
                f"{name!r}, whose file only numbers its parameters (handle.load_foreign reads it)"
            )
            continue
        plain = conversion.plain_names(itertools.chain(*names), shapes)
        converted = conversion.convert_optimizer(
            saved, [[plain[each] for each in group] for group in names], shapes
        )
        parts["optimizer" if len(contents.optimizers) == 1 else name] = converted
    parts |= {name: Converted("object", as_values(state)) for name, state in contents.objects.items()}
    contents.left_out += [
        repr(key) for key in contents.rest if not key.startswith("lr_scheduler") and "step" not in key
    ]
    return {name.replace("/", "_").lstrip("."): part for name, part in parts.items()}


class _StreamedSave(Save):
    """It is planned on tensors with no memory, and reads each file's elements as it comes to it."""

    parts: dict[str, Converted]

    def _with_data(self, piece: WriteItem) -> WriteItem:
        if not piece.data.is_meta:
            return piece
        source = self.parts[piece.item.part].tensors[piece.item.name]
        return piece._replace(data=source.read(piece.start, piece.start + piece.data.numel()))
