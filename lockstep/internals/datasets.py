"""Private names of Hugging Face's datasets."""

import sys
from typing import Any

SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
# How many levels of other objects to look through.
DEPTH = 4


def has_shuffle_buffer(stream: Any, depth: int = DEPTH) -> bool:
    """Whether this stream, or one inside it, shuffles through a buffer that its state leaves out."""
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None or type(stream).__name__ == SHUFFLE_BUFFER:
        return module is not None
    is_theirs = isinstance(stream, module._BaseExamplesIterable)
    members = stream[:64] if isinstance(stream, list) else getattr(stream, "__dict__", {}).values()
    iterables = (each for each in members if hasattr(type(each), "__iter__"))
    # Their own chains may be long, and have no cycles.
    return bool(depth) and any(
        has_shuffle_buffer(each, DEPTH if is_theirs else depth - 1) for each in iterables
    )
