"""Host memory for a snapshot, so that training can go on while it is written."""

from collections.abc import Iterator, Sequence

import torch

from lockstep.checkpointing.format.planning import WriteItem
from lockstep.transfers import empty_on_host


class Staging:
    """One buffer for each file, kept between saves: allocating and pinning cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}

    def buffers_for(self, files: Sequence[Sequence[WriteItem]]) -> Iterator[torch.Tensor]:
        pinned = any(piece.data.is_cuda for file in files for piece in file)
        for index, file in enumerate(files):
            size = sum(piece.data.nbytes for piece in file)
            if index not in self._buffers or len(self._buffers[index]) < size:
                self._buffers.pop(index, None)
                # A buffer made under inference mode could not be written to outside it.
                with torch.inference_mode(False):
                    self._buffers[index] = empty_on_host([size], torch.uint8, pinned=pinned)
            yield self._buffers[index]

    def release(self) -> None:
        self._buffers.clear()
