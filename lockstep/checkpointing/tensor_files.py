"""The bytes of a safetensors file, and their checksums.

The safetensors package writes only to a local path, without flushing, or else copies everything into one
string. Its container is a length, a JSON header and the data, so it is laid out here over live memory.
"""

import json
from collections.abc import Mapping, Sequence

import torch
import xxhash

from lockstep.checkpointing.dtypes import SAFETENSORS_NAMES, dtype_name, host_memory
from lockstep.checkpointing.manifest import BLOCK_BYTES, FileRecord
from lockstep.checkpointing.storage import Bytes


def lay_out(tensors: Mapping[str, torch.Tensor]) -> tuple[list[Bytes], dict[str, int]]:
    """The file's content in chunks, and each tensor's offset in it."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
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
