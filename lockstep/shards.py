"""The one description of "this rank's part of a tensor" that all backends share."""

import dataclasses
import math

import torch

# For each dimension of a tensor, an offset and a size. Empty for the full tensor.
Box = tuple[tuple[int, int], ...]


def box_shape(shape: tuple[int, ...], box: Box) -> tuple[int, ...]:
    return tuple(size for _, size in box) if box else shape


def split_sizes(length: int, count: int) -> tuple[int, ...]:
    """The lengths of `count` parts of `length`, which differ by at most one."""
    return tuple(length * (index + 1) // count - length * index // count for index in range(count))


def cut_box(full: torch.Tensor, box: Box) -> torch.Tensor:
    """A view."""
    return full[tuple(slice(offset, offset + size) for offset, size in box)] if box else full


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard:
    """A shard: consecutive elements of a logical tensor, or of a `box` of it, counted in row-major order.

    Replicas, FSDP's row blocks and ZeRO's flat fragments are all such shards. `data` is live memory: writing
    to it changes the model or optimizer. It is either the full tensor in its logical shape (with any
    strides), or one-dimensional and contiguous, and then possibly empty.
    """

    shape: tuple[int, ...]
    data: torch.Tensor
    start: int = 0
    # `replicas` ranks hold this same shard, and this rank is number `replica` among them.
    replica: int = 0
    replicas: int = 1
    box: Box = ()
    # For a regular split: each shard but the last has `chunk` elements, and the next lies `rank_stride` ranks on.
    chunk: int = 0
    rank_stride: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.data.numel()

    @property
    def is_full(self) -> bool:
        return self.data.numel() == math.prod(self.shape)

    def like(self, data: torch.Tensor) -> "Shard":
        """The same shard of another tensor of this shape, such as a gradient or a moment."""
        return dataclasses.replace(self, data=data)

    def is_cut_like(self, other: "Shard") -> bool:
        """Whether the two hold the same elements of their tensors, on one device."""
        mine, theirs = ((s.shape, s.box, s.start, s.data.shape, s.data.device) for s in (self, other))
        return mine == theirs

    def cut(self, full: torch.Tensor) -> torch.Tensor:
        """The elements of `full` that this shard covers, shaped like `data`."""
        full = cut_box(full, self.box)
        if self.data.numel() == full.numel():
            return full.reshape(self.data.shape)
        return full.reshape(-1)[self.start : self.stop]

    def fill_from(self, full: torch.Tensor) -> None:
        self.data.detach().copy_(self.cut(full.detach()))

    def write_into(self, full: torch.Tensor) -> None:
        """The inverse of `fill_from`, for a contiguous `full`."""
        target = cut_box(full, self.box)
        dense = target.contiguous()
        dense.view(-1)[self.start : self.stop] = self.data.detach().reshape(-1)
        if dense is not target:
            target.copy_(dense)

    def places(self, start: int, stop: int) -> torch.Tensor:
        """Where these elements of `data` lie in the flat logical tensor."""
        places = torch.arange(self.start + start, self.start + stop, device=self.data.device)
        if not self.box:
            return places
        indices = torch.unravel_index(places, box_shape(self.shape, self.box))
        strides = torch.empty(self.shape, device="meta").stride()
        return torch.stack(
            [
                (index + offset) * stride
                for index, (offset, _), stride in zip(indices, self.box, strides, strict=True)
            ]
        ).sum(0)
