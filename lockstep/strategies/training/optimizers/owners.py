"""One owner for each whole tensor: choosing them, gathering shards to them, and scattering back."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lockstep.models.parameters import ParamInfo
from lockstep.ranks.communicator import Communicator
from lockstep.shards import Box, Shard, cut_box
from lockstep.transfers import as_bytes


def orthogonalisation_work(shape: tuple[int, ...]) -> int:
    """Up to a factor, the multiplications of a Newton-Schulz step."""
    numel = math.prod(shape)
    return numel * min(shape[0], numel // shape[0]) if shape and numel else numel


def choose_owners(params: Sequence[ParamInfo], size: int) -> dict[ParamInfo, int]:
    """Costliest first, each goes to the rank whose larger share, of the state or of the work, stays smallest."""
    costs = torch.tensor([[p.numel, orthogonalisation_work(p.shape)] for p in params], device="cpu").double()
    costs = costs.view(-1, 2) / costs.sum(0)
    loads, owners = costs.new_zeros(size, 2), {}
    for index in costs.amax(1).argsort(descending=True, stable=True).tolist():
        owners[index] = rank = int((loads + costs[index]).amax(1).argmin())
        loads[rank] += costs[index]
    return {info: owners[index] for index, info in enumerate(params)}


class Span(NamedTuple):
    """One rank's bytes within a box of a tensor, and whether it is the one of their holders that sends them."""

    box: Box
    bytes: slice
    is_source: bool


class Owners:
    """Each gather or scatter is one all-to-all. Building one is collective."""

    def __init__(
        self, comm: Communicator, masters: Mapping[ParamInfo, Shard], owner_of: dict[ParamInfo, int]
    ):
        self.owner_of = owner_of
        self._comm = comm
        self._masters = masters
        self._by_owner: list[list[ParamInfo]] = [[] for _ in range(comm.size)]
        for info, rank in owner_of.items():
            self._by_owner[rank].append(info)
        self.mine = self._by_owner[comm.rank]
        is_offloaded = any(masters[info].data.device.type == "cpu" for info in owner_of)
        self._device = torch.device("cpu") if is_offloaded else comm.bulk_device
        heard = comm.alltoall_object([[self._span(info) for info in theirs] for theirs in self._by_owner])
        # For each rank, what it holds of each tensor that this one owns.
        self._spans = [dict(zip(self.mine, spans, strict=True)) for spans in heard]

    def _span(self, info: ParamInfo) -> Span:
        master = self._masters[info]
        width = master.data.itemsize
        return Span(master.box, slice(master.start * width, master.stop * width), self._is_source(info))

    def _is_source(self, info: ParamInfo) -> bool:
        master = self._masters[info]
        return master.replica == self.owner_of[info] % master.replicas

    def gather(self, shards: Mapping[ParamInfo, torch.Tensor]) -> dict[ParamInfo, torch.Tensor]:
        """Of `shards`, which has the same keys on all ranks, the whole tensors that this rank owns. Collective."""
        sent = [
            [shards[i] for i in theirs if i in shards and self._is_source(i)] for theirs in self._by_owner
        ]
        full_tensors = {info: shards[info].new_empty(info.shape) for info in self.mine if info in shards}
        boxes = self._dense_boxes(full_tensors)
        places = [
            [
                as_bytes(boxes[i, span.box])[span.bytes]
                for i, span in spans.items()
                if span.is_source and i in full_tensors
            ]
            for spans in self._spans
        ]
        self._transfer(sent, places)
        for (info, box), dense in boxes.items():
            if box:
                cut_box(full_tensors[info], box).copy_(dense)
        return full_tensors

    def scatter(self, full_tensors: Mapping[ParamInfo, torch.Tensor]) -> None:
        """Make the `full_tensors` of all owners the master weights. Collective."""
        boxes = self._dense_boxes(full_tensors)
        sent = [
            [as_bytes(boxes[i, span.box])[span.bytes] for i, span in spans.items()] for spans in self._spans
        ]
        dense = {info: self._masters[info].data.detach().contiguous() for info in self.owner_of}
        self._transfer(sent, [[as_bytes(dense[info]) for info in theirs] for theirs in self._by_owner])
        for info, value in dense.items():
            if not self._masters[info].data.is_contiguous():
                self._masters[info].data.detach().copy_(value)

    def _dense_boxes(
        self, full_tensors: Mapping[ParamInfo, torch.Tensor]
    ) -> dict[tuple[ParamInfo, Box], torch.Tensor]:
        keys = {(info, spans[info].box) for spans in self._spans for info in full_tensors}
        return {(info, box): cut_box(full_tensors[info], box).contiguous() for info, box in keys}

    def _transfer(self, sent: list[list[torch.Tensor]], places: list[list[torch.Tensor]]) -> None:
        flat = [place for theirs in places for place in theirs]
        sizes = [[len(place) for place in theirs] for theirs in places]
        for place, received in zip(flat, self._exchange(sent, sizes), strict=True):
            place.copy_(received)

    def _exchange(self, sent: list[list[torch.Tensor]], sizes: list[list[int]]) -> Sequence[torch.Tensor]:
        """Both have a list for each rank: the tensors for it, and the sizes in bytes of those from it."""
        pieces = [as_bytes(tensor).to(self._device) for theirs in sent for tensor in theirs]
        joined = torch.cat([torch.empty(0, dtype=torch.uint8, device=self._device), *pieces])
        lengths = [sum(tensor.nbytes for tensor in theirs) for theirs in sent]
        received = self._comm.all_to_all(joined, lengths, list(map(sum, sizes)))
        return received.split_with_sizes([size for theirs in sizes for size in theirs])
