"""The manifest: what a checkpoint holds and where. Writing it is the commit.

docs/checkpoint-format.md describes it. Version 1 is frozen: a change that an existing reader would
misread needs a new version, and every version stays readable.
"""

import json
import math
import re
from typing import Annotated, Literal

import msgspec
import numpy as np
import torch
import xxhash

from lockstep.checkpointing.format.faults import DamagedCheckpointError, NewerFormatError
from lockstep.errors import CheckpointError
from lockstep.transfers import as_bytes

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
VERSION = 1
BLOCK_BYTES = 4 * 2**20
MAX_BLOCK_BYTES = 8 * 2**20
# A piece takes about 25 bytes, so this has room for 3,500 tensors on each of 2,048 ranks.
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_MANIFEST_NESTING = 16

_BLANK_CHECKSUM = "0" * 16
_CHECKSUM_FIELD = re.compile(rb'"checksum":"([0-9a-f]{16})"')
_HEAD = re.compile(rb'\{"format":"lockstep-checkpoint","version":(\d{1,9}),')
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
PartKind = Literal["model", "optimizer", "object", "per_rank"]


class FileRecord(msgspec.Struct, gc=False):
    path: str
    size: Count
    checksums: list[str]


class Piece(msgspec.Struct, array_like=True, gc=False):
    """The next `length` bytes of a tensor lie at `offset` in file number `file`."""

    file: Count
    offset: Count
    length: Positive


class TensorRecord(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class PartRecord(msgspec.Struct):
    kind: PartKind
    tensors: dict[str, TensorRecord]


class Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    checksum: str = _BLANK_CHECKSUM
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    step: Count
    created: str
    written_by: str
    world_size: Positive
    data_parallel_size: Positive
    seed: int
    export: str | None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_BYTES)]
    files: list[FileRecord]
    parts: dict[str, PartRecord]


class _Heading(msgspec.Struct):
    format: str
    version: int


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


def decode_manifest(raw: bytes, where: str) -> Manifest:
    """Parse and check a manifest that was read from `where`."""
    if head := _HEAD.match(raw):
        if int(head[1]) > VERSION and _has_damaged_version(raw, head):
            raise DamagedCheckpointError(
                f"{where} is damaged: its checksum is that of another version number."
            )
        _check_version(int(head[1]), where)
    if nesting(raw) > MAX_MANIFEST_NESTING:
        raise DamagedCheckpointError(
            f"{where} is nested deeper than the limit of {MAX_MANIFEST_NESTING} levels."
        )
    try:
        heading = msgspec.json.decode(raw, type=_Heading)
        if heading.format != FORMAT:
            raise ValueError(f"its format is {heading.format!r}")
        _check_version(heading.version, where)
        if not _matches_checksum(raw):
            raise ValueError("its checksum does not match")
        manifest = msgspec.json.decode(raw, type=Manifest)
        _check_references(manifest)
    except (ValueError, msgspec.DecodeError) as error:
        raise DamagedCheckpointError(f"{where} is damaged, or is not Lockstep's: {error}.") from error
    return manifest


def _matches_checksum(raw: bytes) -> bool:
    stated = _CHECKSUM_FIELD.search(raw, 0, 128)
    return stated is not None and stated[1].decode() == checksum(
        raw[: stated.start(1)] + _BLANK_CHECKSUM.encode() + raw[stated.end(1) :]
    )


def _has_damaged_version(raw: bytes, head: re.Match[bytes]) -> bool:
    """One flipped bit turns a 1 into a 3, and that must not pass for a newer format."""
    before, after = raw[: head.start(1)], raw[head.end(1) :]
    return any(_matches_checksum(b"%b%d%b" % (before, known, after)) for known in range(1, VERSION + 1))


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


def _check_references(manifest: Manifest) -> None:
    if manifest.version < 1:
        raise ValueError(f"there is no version {manifest.version}")
    paths = [file.path for file in manifest.files] + ([manifest.export] if manifest.export else [])
    for path in paths:
        if not is_inside(path):
            raise ValueError(f"the path {json.dumps(path)} points outside the checkpoint's folder")
    for file in manifest.files:
        if len(file.checksums) != -(-file.size // manifest.block_size):
            raise ValueError(f"not every block of {file.path} has a checksum")
    sizes = [file.size for file in manifest.files]
    total = 0
    for part_name, part in manifest.parts.items():
        for name, tensor in part.tensors.items():
            if tensor.dtype not in DTYPES:
                raise ValueError(f"{name!r} in {part_name!r} has the unknown type {tensor.dtype!r}")
            within = all(p.file < len(sizes) and p.offset + p.length <= sizes[p.file] for p in tensor.pieces)
            if not within or sum(piece.length for piece in tensor.pieces) != tensor.nbytes:
                raise ValueError(f"the pieces of {name!r} in {part_name!r} don't fit its shape and the files")
            total += tensor.nbytes
    # Otherwise a small folder could make a reader allocate any amount of memory.
    if total > sum(sizes):
        raise ValueError("its tensors are larger than its files")
