"""The bytes of a safetensors file, and their checksums.

The safetensors package writes only to a local path, without flushing, or else copies everything into one
string. Its container is a length, a JSON header and the data, so it is laid out here over live memory.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import xxhash

from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import (
    BLOCK_BYTES,
    SAFETENSORS_NAMES,
    FileRecord,
    checksum,
    dtype_name,
    host_memory,
)
from lockstep.checkpointing.storage import Bytes, Folder


def lay_out(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> tuple[list[Bytes], dict[str, int]]:
    """The file's content in chunks, and each tensor's offset in it."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    starts, chunks, end = {}, [], 0
    # The format allows no padding between tensors. With the widest first, each one is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        code = SAFETENSORS_NAMES[dtype_name(tensor.dtype)]
        starts[name], end = end, end + tensor.nbytes
        shape = list(tensor.shape) if code else [tensor.nbytes]
        header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [starts[name], end]}
        chunks.append(host_memory(tensor))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return [head, *chunks], {name: len(head) + start for name, start in starts.items()}


def describe_file(path: str, chunks: Sequence[Bytes]) -> FileRecord:
    checksums, digest, size = [], xxhash.xxh3_64(), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            taken = rest[: BLOCK_BYTES - size % BLOCK_BYTES]
            digest.update(taken)
            rest, size = rest[len(taken) :], size + len(taken)
            if size % BLOCK_BYTES == 0:
                checksums.append(digest.hexdigest())
                digest.reset()
    if size % BLOCK_BYTES:
        checksums.append(digest.hexdigest())
    return FileRecord(path, size, checksums)


# Bytes to fill, with their offset in the file.
Target = tuple[int, torch.Tensor]


@dataclasses.dataclass
class ChecksumBlock:
    start: int
    stop: int
    checksum: str
    targets: list[Target]


@dataclasses.dataclass
class Span:
    """Consecutive blocks, which are one read."""

    file: FileRecord
    blocks: list[ChecksumBlock]


def spans_for(file: FileRecord, targets: Iterable[Target], block_size: int, read_size: int) -> list[Span]:
    wanted: dict[int, list[Target]] = {}
    for offset, target in targets:
        indices = range(offset // block_size, (offset + target.numel() - 1) // block_size + 1)
        for index in indices:
            begin = max(offset, index * block_size)
            inside = (
                target if len(indices) == 1 else target[begin - offset : (index + 1) * block_size - offset]
            )
            wanted.setdefault(index, []).append((begin, inside))
    return _join(file, wanted, block_size, read_size)


def all_spans(file: FileRecord, block_size: int, read_size: int) -> list[Span]:
    return _join(file, {index: [] for index in range(len(file.checksums))}, block_size, read_size)


def _join(file: FileRecord, wanted: dict[int, list[Target]], block_size: int, read_size: int) -> list[Span]:
    spans: list[Span] = []
    for index in sorted(wanted):
        start = index * block_size
        if (
            not spans
            or spans[-1].blocks[-1].stop != start
            or len(spans[-1].blocks) >= read_size // block_size
        ):
            spans.append(Span(file, []))
        spans[-1].blocks.append(
            ChecksumBlock(start, min(start + block_size, file.size), file.checksums[index], wanted[index])
        )
    return spans


def fetch(folder: Folder, span: Span) -> int:
    """Fill the targets, and return the bytes read. After an error, the targets may hold damaged data."""
    buffers = [_read_buffers(block) for block in span.blocks]
    start = span.blocks[0].start
    size = folder.read_into(span.file.path, start, [tile for tiles, _ in buffers for tile in tiles])
    for block, (tiles, to_copy) in zip(span.blocks, buffers, strict=True):
        if block.stop > start + size or checksum(*tiles) != block.checksum:
            raise DamagedCheckpointError(
                f"{folder.locate(span.file.path)} is damaged: the checksum of the block at byte "
                f"{block.start:,} does not match."
            )
        _copy_to_targets(tiles[0], block.start, to_copy)
    return size


def _read_buffers(block: ChecksumBlock) -> tuple[list[memoryview], list[Target]]:
    """The memory that the block is read into, and the targets that must then be copied out of it.

    Targets take their bytes directly, with scratch memory between, unless any overlap or are on a device.
    """
    tiles, position = [], block.start
    for offset, target in sorted(block.targets, key=lambda pair: pair[0]):
        if offset < position or target.device.type != "cpu":
            return [_scratch(block.stop - block.start)], block.targets
        if offset > position:
            tiles.append(_scratch(offset - position))
        tiles.append(target.numpy().data)
        position = offset + len(target)
    return [*tiles, _scratch(block.stop - position)], []


def _scratch(size: int) -> memoryview:
    return np.empty(size, dtype=np.uint8).data


def _copy_to_targets(data: memoryview, start: int, targets: Sequence[Target]) -> None:
    for offset, target in targets:
        source = np.frombuffer(data[offset - start :][: len(target)], dtype=np.uint8)
        if target.device.type == "cpu":
            # PyTorch's copy would start threads of its own within each of ours.
            np.copyto(target.numpy(), source)
        else:
            target.copy_(torch.from_numpy(source))
