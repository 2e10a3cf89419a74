"""The manifest: what a checkpoint holds and where. Writing it is the commit.

docs/checkpoint-format.md describes it. A released version is frozen: a change that an existing reader would
misread needs a new version, and every version stays readable.
"""

import contextlib
import datetime
import functools
import itertools
import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash

from lockstep.checkpointing.format.faults import DamagedCheckpointError, NewerFormatError
from lockstep.errors import CheckpointError
from lockstep.shards import Box, box_shape
from lockstep.transfers import as_bytes
from lockstep.version import __version__

# By the name in the manifest: the name in a safetensors header. complex128 has none, and goes as bytes.
SAFETENSORS_NAMES: dict[str, str | None] = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "complex128": None,
}
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in SAFETENSORS_NAMES}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def host_memory(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor).cpu().numpy().data


def from_bytes(data: bytes | bytearray) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


MANIFEST = "manifest.json"
FORMAT = "lockstep-checkpoint"
VERSION = 2
BLOCK_BYTES = 4 * 2**20
MAX_BLOCK_BYTES = 8 * 2**20
# A tensor takes about 130 bytes, so this has room for two million.
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_MANIFEST_NESTING = 16
# The fields up to the id lie within this many bytes.
HEAD_BYTES = 128
# And those of a `Header` within this many.
HEADER_BYTES = 1024

_BLANK_CHECKSUM = "0" * 16
_CHECKSUM_FIELD = re.compile(rb'"checksum":"([0-9a-f]{16})"')
_HEAD = re.compile(rb'\{"format":"lockstep-checkpoint","version":(\d{1,9}),')
_ID_FIELD = re.compile(rb'"id":"([0-9a-f]{16})"')
_HEADER_END = re.compile(rb',"(ranks|files)":\[')
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
PartKind = Literal["model", "optimizer", "object", "per_rank"]


Digits = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]


class FileRecord(msgspec.Struct, gc=False, omit_defaults=True):
    path: str
    size: Count
    # One for each block. A manifest leaves them to the ranks' indexes.
    checksums: list[str] = []


class Piece(msgspec.Struct, array_like=True, gc=False, frozen=True, order=True):
    """`count` runs of `length` elements of a box, from `start` on. The box's end may cut the last one short.

    Run number `n` is in the files of the rank `(rank + n * stride) % world_size`.
    """

    box: tuple[tuple[Count, Positive], ...]
    start: Count
    length: Positive
    count: Positive
    rank: Count
    stride: Count


class TensorRecord(msgspec.Struct, gc=False, omit_defaults=True):
    dtype: str
    shape: Shape
    pieces: list[Piece]
    # Its `tensor_key`, which is worked out on reading and never stored.
    key: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class PartRecord(msgspec.Struct):
    kind: PartKind
    tensors: dict[str, TensorRecord]


class RankRecord(msgspec.Struct, array_like=True, gc=False):
    """The sizes of one rank's data files, and the size and checksum of its index."""

    sizes: list[Count]
    index_size: Count
    index_checksum: Digits


class Lineage(msgspec.Struct, kw_only=True, frozen=True):
    """Which run a checkpoint belongs to, and what it continues."""

    run: Digits
    # The strategy that wrote it, which is new at each restart.
    job: Digits
    generation: Count
    # The id of the save that the job last loaded or wrote.
    parent: Digits | None
    went_back_to: Count | None
    time: float


class Head(NamedTuple):
    """What the first bytes of a manifest say. They are not checked against its checksum."""

    id: str
    step: int
    lineage: Lineage | None
    score: float | None


class Header(msgspec.Struct, kw_only=True):
    """The fields that all versions have, and two that earlier writers left out."""

    format: str = FORMAT
    version: int = VERSION
    checksum: str = _BLANK_CHECKSUM
    id: Digits
    step: Count
    created: str
    written_by: str
    world_size: Positive
    data_parallel_size: Positive
    seed: int
    export: str | None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_BYTES)]
    lineage: Lineage | None = None
    score: float | None = None


class Manifest(Header, kw_only=True):
    ranks: list[RankRecord] = []
    # Those that hold no tensors of a part, as an export's.
    files: list[FileRecord] = []
    parts: dict[str, PartRecord] = {}


def new_header(
    step: int, written_by: str, *, world_size: int, data_parallel_size: int, seed: int
) -> Manifest:
    return Manifest(
        id=secrets.token_hex(8),
        step=step,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        written_by=f"lockstep {__version__}, {written_by}",
        world_size=world_size,
        data_parallel_size=data_parallel_size,
        seed=seed,
        export=None,
        block_size=BLOCK_BYTES,
    )


def tensor_key(part: str, name: str) -> int:
    """What a rank's index knows a tensor by."""
    return xxhash.xxh3_64_intdigest(f"{part}/{name}".encode())


def checksum(*pieces: bytes | memoryview) -> str:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def nesting(text: bytes) -> int:
    """How deep a JSON text's brackets go, found without recursion."""
    brackets = np.frombuffer(_JSON_STRING.sub(b"", text).translate(None, _NOT_BRACKETS), dtype=np.uint8)
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


def encode_manifest(manifest: Manifest) -> bytes:
    blank = msgspec.json.encode(msgspec.structs.replace(manifest, checksum=_BLANK_CHECKSUM)) + b"\n"
    if len(blank) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"The manifest would take {len(blank):,} bytes, over the limit of {MAX_MANIFEST_BYTES:,}. "
            "Save fewer parts in one checkpoint."
        )
    return _CHECKSUM_FIELD.sub(b'"checksum":"%s"' % checksum(blank).encode(), blank, count=1)


def check_manifest_size(size: int, where: str) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise DamagedCheckpointError(
            f"{where} has {size:,} bytes, over the limit of {MAX_MANIFEST_BYTES:,} for a manifest."
        )


def id_in(head: bytes) -> str | None:
    found = _ID_FIELD.search(head, 0, HEAD_BYTES)
    return found[1].decode() if found else None


def head_of(raw: bytes) -> Head | None:
    if not (save_id := id_in(raw)):
        return None
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        header = msgspec.json.decode(_HEADER_END.split(raw, 1)[0] + b"}", type=Header)
        return Head(save_id, header.step, header.lineage, header.score)
    return Head(save_id, 0, None, None)


@contextlib.contextmanager
def parsing(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError) as error:
        raise DamagedCheckpointError(f"{where} is damaged, or is not Lockstep's: {error}.") from error


def stated_version(head: bytes, where: str) -> int:
    with parsing(where):
        if not (found := _HEAD.match(head)):
            raise ValueError("it doesn't begin with its format and version")
    return int(found[1])


def checked_version(raw: bytes, where: str) -> int:
    """The version of a manifest that is intact. Junk is refused before any of it is parsed."""
    version = stated_version(raw, where)
    # One flipped bit turns a 2 into a 3, and that must not pass for a newer format.
    if version > VERSION and any(_matches_checksum(raw, known) for known in range(1, VERSION + 1)):
        raise DamagedCheckpointError(f"{where} is damaged: its checksum is that of another version number.")
    _check_version(version, where)
    with parsing(where):
        if not version or not _matches_checksum(raw, version):
            raise ValueError("its checksum does not match")
        if nesting(raw) > MAX_MANIFEST_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_MANIFEST_NESTING} levels")
    return version


def decode_manifest(raw: bytes, where: str) -> Manifest:
    """Parse and check a manifest of the current version that was read from `where`."""
    checked_version(raw, where)
    with parsing(where):
        manifest = msgspec.json.decode(raw, type=Manifest)
        if len(manifest.ranks) != manifest.world_size:
            raise ValueError("it doesn't list each rank's files")
        check_contents(manifest)
    return manifest


def _matches_checksum(raw: bytes, version: int) -> bool:
    head, stated = _HEAD.match(raw), _CHECKSUM_FIELD.search(raw, 0, HEAD_BYTES)
    if not head or not stated or head[1].startswith(b"0"):
        return False
    front = b"%b%d%b" % (raw[: head.start(1)], version, raw[head.end(1) : stated.start(1)])
    return stated[1].decode() == checksum(front, _BLANK_CHECKSUM.encode(), memoryview(raw)[stated.end(1) :])


def _check_version(version: int, where: str) -> None:
    # Whatever the checksum says: passing over a newer checkpoint as damaged would lose its progress.
    if version > VERSION:
        raise NewerFormatError(
            f"{where} is in format version {version}, newer than this Lockstep reads (up to {VERSION}). "
            "Upgrade Lockstep."
        )


def is_inside(path: str) -> bool:
    """Whether a relative path stays within its folder, on every system and behind every URL."""
    return all(word not in ("", ".", "..") for word in path.split("/")) and not re.search(r"[\\:\x00]", path)


def check_contents(manifest: Manifest) -> None:
    """Raises `ValueError`. It also gives each tensor its key."""
    for path in [file.path for file in manifest.files] + ([manifest.export] if manifest.export else []):
        if not is_inside(path):
            raise ValueError(f"the path {json.dumps(path)} points outside the checkpoint's folder")
    total, is_tiled = 0, functools.cache(makes_up_a_tensor)
    for part_name, part in manifest.parts.items():
        for name, tensor in part.tensors.items():
            if tensor.dtype not in DTYPES:
                raise ValueError(f"{name!r} in {part_name!r} has the unknown type {tensor.dtype!r}")
            if not is_tiled(tensor.shape, tuple(tensor.pieces)):
                raise ValueError(f"the pieces of {name!r} in {part_name!r} don't fit its shape")
            tensor.key = tensor_key(part_name, name)
            total += tensor.nbytes
    # Otherwise a small folder could make a reader allocate any amount of memory.
    if total > sum(sum(rank.sizes) for rank in manifest.ranks) + sum(file.size for file in manifest.files):
        raise ValueError("its tensors are larger than its files")


def makes_up_a_tensor(shape: tuple[int, ...], pieces: tuple[Piece, ...]) -> bool:
    """Whether the boxes form a grid over `shape`, and the runs of each, in order, cover it once."""
    ends: dict[Box, int] = {}
    for piece in pieces:
        size = math.prod(box_shape(shape, piece.box))
        last = piece.start + (piece.count - 1) * piece.length
        if piece.start != ends.get(piece.box, 0) or last >= size:
            return False
        ends[piece.box] = last + piece.length
    if any(end < math.prod(box_shape(shape, box)) for box, end in ends.items()):
        return False
    if not ends or list(ends) == [()]:
        return bool(ends) or 0 in shape
    if any(len(box) != len(shape) for box in ends):
        return False
    cuts = [sorted(set(column)) for column in zip(*ends, strict=True)]
    return math.prod(map(len, cuts)) == len(ends) and all(map(_covers, cuts, shape))


def _covers(intervals: Iterable[tuple[int, int]], size: int) -> bool:
    offsets, sizes = zip(*intervals, strict=True)
    return list(itertools.accumulate(sizes, initial=0)) == [*offsets, size]
