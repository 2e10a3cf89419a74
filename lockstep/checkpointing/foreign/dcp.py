"""A folder of `torch.distributed.checkpoint`: `.metadata`, and chunks of tensors that `torch.save` wrote."""

import functools
import math
from typing import Any

import torch

from lockstep.checkpointing.foreign.contents import Source
from lockstep.checkpointing.foreign.paths import ForeignPath
from lockstep.checkpointing.foreign.unpickling import load_pickle, load_torch, unreadable
from lockstep.checkpointing.format.manifest import is_inside
from lockstep.errors import CheckpointError

METADATA = ".metadata"


def is_dcp(folder: ForeignPath) -> bool:
    return folder.has(METADATA) or any(folder.glob("*.distcp"))


def read_dcp(folder: ForeignPath) -> dict[str, Any]:
    """The nested dict that was saved, with a `Source` for each tensor."""
    metadata = load_pickle(folder / METADATA)
    places = {
        (index.field("fqn"), tuple(index.state.get("offset") or ())): place.state
        for index, place in metadata.field("storage_data").items()
    }
    for name in {place["relative_path"] for place in places.values()}:
        if not is_inside(name) or not (folder / name).is_file():
            raise unreadable(folder / name, FileNotFoundError())
    if any(place.get("transform_descriptors") for place in places.values()):
        raise CheckpointError(
            f"{folder} was saved with a stream extension, such as compression. Save it without."
        )

    # A large chunk is asked for again and again when it is converted.
    @functools.lru_cache(maxsize=1)
    def load(key: str, offsets: tuple[int, ...]) -> Any:
        place = places[key, offsets]
        file = folder / place["relative_path"]
        return load_torch(file.read_bytes(place["offset"], place["offset"] + place["length"]), file)

    paths, root = metadata.field("planner_data") or {}, {}  # type: ignore[var-annotated]
    for key, entry in metadata.field("state_dict_metadata").items():
        is_tensor = "chunks" in (entry.state or ())
        *parents, name = paths.get(key, [key])
        node = functools.reduce(lambda node, word: node.setdefault(word, {}), parents, root)
        node[name] = _tensor(entry, functools.partial(load, key)) if is_tensor else load(key, ())
    return _with_lists(root)


def _tensor(entry: Any, load: Any) -> Source:
    shape, dtype = tuple(entry.field("size")), entry.field("properties").state[0]
    chunks = [(tuple(chunk.field("offsets")), tuple(chunk.field("sizes"))) for chunk in entry.field("chunks")]
    if sum(math.prod(sizes) for _, sizes in chunks) != math.prod(shape):
        raise ValueError("the chunks of a tensor don't make up its shape")
    if not shape:
        return Source.of(load(()))

    def rows(first: int, last: int) -> torch.Tensor:
        out = torch.empty(last - first, *shape[1:], dtype=dtype, device="cpu")
        for offsets, sizes in chunks:
            begin, end = max(first, offsets[0]), min(last, offsets[0] + sizes[0])
            if begin < end and 0 not in sizes:
                box = [
                    slice(offset, offset + size) for offset, size in zip(offsets[1:], sizes[1:], strict=True)
                ]
                out[begin - first : end - first, *box] = load(offsets)[begin - offsets[0] : end - offsets[0]]
        return out

    return Source.of_rows(shape, dtype, rows)


def _with_lists(node: Any) -> Any:
    """In a path, a number is a place in a list. The keys of a dict have become text."""
    if type(node) is not dict:
        return node
    node = {key: _with_lists(member) for key, member in node.items()}
    return (
        [node[place] for place in range(len(node))] if node and set(node) == set(range(len(node))) else node
    )
