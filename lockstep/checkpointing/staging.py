"""Host memory that holds a copy of this rank's slices while a background save writes them."""

import torch

from lockstep.checkpointing.planning import Slice


class Staging:
    """One buffer for each file, kept between saves: allocating and pinning cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}

    def copy(self, files: list[list[Slice]]) -> list[list[Slice]]:
        devices = {piece.data.device for file in files for piece in file if piece.data.is_cuda}
        staged = [self._copy_file(index, file, pinned=bool(devices)) for index, file in enumerate(files)]
        for device in devices:
            torch.cuda.synchronize(device)
        return staged

    def release(self) -> None:
        self._buffers.clear()

    def _copy_file(self, index: int, file: list[Slice], pinned: bool) -> list[Slice]:
        size = sum(piece.data.nbytes for piece in file)
        if index not in self._buffers or len(self._buffers[index]) < size:
            self._buffers.pop(index, None)
            # A buffer made under inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self._buffers[index] = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        by_type: dict[torch.dtype, list[Slice]] = {}
        for piece in file:
            by_type.setdefault(piece.data.dtype, []).append(piece)
        staged, rest = [], self._buffers[index]
        # Widest first, so that each slice is aligned.
        for dtype in sorted(by_type, key=lambda dtype: -dtype.itemsize):
            counts = [piece.data.numel() for piece in by_type[dtype]]
            room, rest = rest.tensor_split([sum(counts) * dtype.itemsize])
            for piece, target in zip(by_type[dtype], room.view(dtype).split(counts), strict=True):
                target.copy_(piece.data, non_blocking=piece.data.is_cuda)
                staged.append(Slice(piece.item, piece.start, target))
        return staged
