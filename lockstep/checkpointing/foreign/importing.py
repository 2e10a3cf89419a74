"""`lockstep checkpoint import`: writing another library's checkpoint as Lockstep's, a file at a time."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.foreign import conversion
from lockstep.checkpointing.foreign.contents import Contents, Source, as_values
from lockstep.checkpointing.foreign.layouts import read_foreign
from lockstep.checkpointing.foreign.paths import opened
from lockstep.checkpointing.foreign.unpickling import unreadable
from lockstep.checkpointing.storage import Location, local_path, open_folder
from lockstep.checkpointing.streaming import StreamedPart, write_streamed
from lockstep.errors import CheckpointError, ConfigError
from lockstep.ranks.communicator import LocalCommunicator
from lockstep.rng import CPU


def import_checkpoint(
    source: Location, destination: Location, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Convert another library's checkpoint in one process, with no model code. Not collective.

    Args:
        source: Its folder, file or fsspec URL. Nothing there is changed.
        destination: A folder or an fsspec URL.
        storage_options: For the fsspec file system of `destination`, and of a `source` on the same kind of store.

    Returns:
        The `step`, the names of the `parts`, and what was `left_out`.

    Raises:
        CheckpointError: The source is incomplete or damaged, or a pickle in it names code.
        ConfigError: The destination lies in the source.
    """
    is_remote = [local_path(each) is None for each in (source, destination)]
    folder = open_folder(destination, storage_options if is_remote[1] or not is_remote[0] else None)
    is_same_store = (
        not is_remote[1] or str(source).partition("://")[0] == str(destination).partition("://")[0]
    )
    with opened(
        LocalCommunicator(CPU), source, storage_options if is_remote[0] and is_same_store else None
    ) as path:
        if f"{folder.identity}/".startswith(f"{path.folder.identity}/"):
            raise ConfigError(f"{folder} lies in {path}, which is to stay as it is. Name another folder.")
        contents = read_foreign(path)
        if not 0 <= contents.step <= 2**62:
            raise CheckpointError(
                f"{path} gives its step as {contents.step}, but a step is a whole number from 0 up, so nothing was "
                "written. Correct it in the file, or take it out."
            )
        try:
            parts = _convert(contents)
            write_streamed(folder, contents.step, "by import", parts)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise unreadable(path, error) from error
    return {
        "path": str(folder),
        "step": contents.step,
        "parts": list(parts),
        "left_out": contents.left_out,
    }


def _convert(contents: Contents) -> dict[str, StreamedPart]:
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
    parts |= {
        name: StreamedPart("object", as_values(state))
        for name, state in (contents.schedulers | contents.objects).items()
    }
    contents.left_out += ["a loader's position"] if contents.loaders else []
    contents.left_out += [
        repr(key) for key in contents.rest if not key.startswith("lr_scheduler") and "step" not in key
    ]
    return {name.replace("/", "_"): part for name, part in parts.items()}
