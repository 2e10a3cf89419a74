"""Averaging and comparing checkpoints in one process, a range of a tensor at a time."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lockstep.checkpointing.format import layout, values
from lockstep.checkpointing.format.manifest import DTYPES, TensorRecord
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request
from lockstep.checkpointing.offline import StorageOptions
from lockstep.checkpointing.parts.weights import key_differences
from lockstep.checkpointing.series import checkpoint_or_newest
from lockstep.checkpointing.storage import Location, open_folder
from lockstep.checkpointing.streaming import StreamedPart, write_streamed
from lockstep.errors import CheckpointError, ConfigError

# Elements of one tensor that are in memory at a time.
CHUNK = 2**21
HOLD_SECONDS = 3600


@contextlib.contextmanager
def _opened(paths: Sequence[Location], storage_options: StorageOptions) -> Iterator[list[Reader]]:
    with contextlib.ExitStack() as holds:
        readers = [Reader.open(checkpoint_or_newest(open_folder(path, storage_options))) for path in paths]
        for reader in readers:
            # A trainer may be pruning there, and a reader may have no right to write.
            with contextlib.suppress(CheckpointError):
                holds.enter_context(layout.holding(reader.folder, reader.manifest.id, HOLD_SECONDS))
            reader.check_sizes()
        yield readers


def _read(reader: Reader, tensor: TensorRecord, start: int, stop: int) -> torch.Tensor:
    out = torch.empty(stop - start, dtype=DTYPES[tensor.dtype], device="cpu")
    reader.read([Request(tensor, out, start)] if stop > start else [])
    return out


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


@dataclasses.dataclass
class _Mean:
    shape: tuple[int, ...]
    dtype: torch.dtype
    terms: list[tuple[Reader, TensorRecord]]

    def read(self, start: int, stop: int) -> torch.Tensor:
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return _read(*self.terms[-1], start, stop)
        out = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        for first in range(start, stop, CHUNK):
            last = min(first + CHUNK, stop)
            total: Any = sum(_widened(_read(*term, first, last)) for term in self.terms)
            out[first - start : last - start] = total / len(self.terms)
        return out


def average_checkpoints(
    sources: Sequence[Location],
    destination: Location,
    *,
    part: str = "model",
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Write a checkpoint with the mean of the weights of some others, and return a summary. Not collective.

    Integers and extra state are those of the source with the highest step.

    Args:
        sources: Folders or fsspec URLs. A manager's root stands for its newest checkpoint.
        destination: Where to write.
        part: The model to average. It is "model" in the result, which has no other part.
        storage_options: For the fsspec file system of all of them.

    Raises:
        ConfigError: There is no source, or the destination is one of them.
        CheckpointError: A source is damaged, or holds another model.
    """
    if isinstance(sources, str) or not sources:
        raise ConfigError("Name the checkpoints to average, and then where to write the result.")
    folder = open_folder(destination, storage_options)
    with _opened(sources, storage_options) as readers:
        if folder.identity in {reader.folder.identity for reader in readers} or layout.current_id(folder):
            raise ConfigError(
                f"{folder} holds a checkpoint, which the average would replace. Name a new folder last."
            )
        readers.sort(key=lambda reader: reader.manifest.step)
        document, tensors = _model_of(readers[-1], part)
        for reader in readers[:-1]:
            _require_same_model(reader, readers[-1], part)
        means = {
            key: _Mean(each.shape, DTYPES[each.dtype], [(r, r.part(part).tensors[key]) for r in readers])
            for key, each in tensors.items()
        }
        step = readers[-1].manifest.step
        write_streamed(folder, step, "by average", {"model": StreamedPart("model", document, means)})
    return {"path": str(folder), "step": step, "sources": [str(reader.folder) for reader in readers]}


def _model_of(reader: Reader, part: str) -> tuple[Any, dict[str, TensorRecord]]:
    if reader.part(part).kind != "model":
        raise CheckpointError(
            f"{part!r} in {reader.folder} is not a prepared model, so it can't be averaged."
        )
    return reader.read_documents({part: SHARED_DOCUMENT})[part], reader.named_tensors(part)


def _require_same_model(reader: Reader, last: Reader, part: str) -> None:
    (theirs, given), (ours, live) = _model_of(reader, part), _model_of(last, part)
    problems = key_differences(*({key: each.shape for key, each in side.items()} for side in (live, given)))  # type: ignore[arg-type]
    if theirs.get("frozen") != ours.get("frozen"):
        problems.append("They were trained on different frozen weights.")
    if problems:
        raise CheckpointError(
            f"{reader.folder} holds another model than {last.folder}, so nothing was written. {' '.join(problems)}"
        )


def diff_checkpoints(
    one: Location, other: Location, *, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """Compare two checkpoints, whichever backends and world sizes saved them. Not collective.

    Args:
        one: A folder, an fsspec URL or a manager's root.
        other: Another.
        storage_options: For the fsspec file system of both.

    Returns:
        Their `paths` and `steps`, whether they are `identical`, how many tensors were `compared`, and the
            `differences`. Each of those has a `part`, a `name` and a `note`, and for values that differ `max_abs` and
            `relative`, the norm of the difference over that of the first tensor. RNG states are left out.

    Raises:
        CheckpointError: One is missing or damaged.
    """
    differences, compared = [], 0
    with _opened([one, other], storage_options) as readers:
        for part in dict.fromkeys(name for r in readers for name in r.manifest.parts if name[0] != "."):
            if lacking := [r for r in readers if part not in r.manifest.parts]:
                differences.append({"part": part, "name": "", "note": f"not in {lacking[0].folder}"})
                continue
            sides = [reader.named_tensors(part) for reader in readers]
            for name in sides[0] | sides[1]:
                compared += 1
                if found := _compare_tensors(readers, [side.get(name) for side in sides]):
                    differences.append({"part": part, "name": name} | found)
            states = [_state_of(reader, part) for reader in readers]
            differences += [
                {"part": part, "name": name, "note": "differs"}
                for name in states[0] | states[1]
                if states[0].get(name) != states[1].get(name)
            ]
    return {
        "paths": [str(reader.folder) for reader in readers],
        "steps": [reader.manifest.step for reader in readers],
        "identical": not differences,
        "compared": compared,
        "differences": differences,
    }


def _compare_tensors(readers: list[Reader], tensors: list[Any]) -> dict[str, Any] | None:
    if None in tensors:
        return {"note": f"not in {readers[tensors.index(None)].folder}"}
    if tensors[0].shape != tensors[1].shape:
        return {"note": f"shapes {list(tensors[0].shape)} and {list(tensors[1].shape)}"}
    size, largest, squares, own = math.prod(tensors[0].shape), 0.0, 0.0, 0.0
    for start in range(0, size, CHUNK):
        a, b = (
            _widened(_read(*side, start, min(start + CHUNK, size)))
            for side in zip(readers, tensors, strict=True)
        )
        gap = (a - b).abs().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
        if not gap.isfinite().all():
            return {"note": "differs in values that are not finite"}
        largest, squares = max(largest, float(gap.max())), squares + float(gap.square().sum())
        own += float(a.abs().nan_to_num_(0, 0).square().sum())
    types = f"types {tensors[0].dtype} and {tensors[1].dtype}" if tensors[0].dtype != tensors[1].dtype else ""
    if not largest and not types:
        return None
    return {"note": types, "max_abs": largest, "relative": math.sqrt(squares / own) if own else None}


def _state_of(reader: Reader, part: str) -> dict[str, str]:
    """A fingerprint of each entry of the part's documents, without those that only tell how it was sharded."""
    kind, entries = reader.part(part).kind, dict[str, Any]()
    for name in (name for name in reader.part(part).tensors if name[0] == "." and "/" not in name):
        document = reader.read_documents({part: name})[part]
        if kind == "model":
            entries |= document["extra_state"] | {
                key: document[key] for key in ("frozen", "updates") if key in document
            }
        elif kind == "optimizer":
            own = document["state"] if name == SHARED_DOCUMENT else document
            entries |= {
                f"{parameter}/{key}": value for parameter in own for key, value in own[parameter].items()
            }
            entries |= {key: document[key] for key in ("algorithm", "groups") if name == SHARED_DOCUMENT}
        elif name == SHARED_DOCUMENT and isinstance(document, dict):
            entries |= {str(key): value for key, value in document.items()}
        else:
            entries[name] = document
    return {name: values.encode(value, name).fingerprint() for name, value in entries.items()}
