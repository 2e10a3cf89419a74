"""The running statistics of norm layers, joined as if one process had run all ranks' micro-batches in order.

A call maps a statistic r to `decay * r + term`. So each rank notes where its statistics stood before each
micro-batch, multiplies each term by the decays of all later calls on any rank, and one all-reduce adds them up.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.data.context import Position
from lockstep.internals.torch import RunningNorm, is_in_backward_pass
from lockstep.patches import Hook
from lockstep.ranks.mesh import ParallelMesh

# Passes in training mode that no step follows must not fill the memory. Further ones count as part of the last.
MOST_SEGMENTS = 1024


class Segment(NamedTuple):
    """This rank's calls for one micro-batch, with one momentum for each layer. NaN stands for a plain average."""

    position: Position
    momenta: tuple[float, ...]


def keeps_running_statistics(module: nn.Module) -> bool:
    """`SyncBatchNorm` joins the ranks' batches by itself."""
    is_own = isinstance(module, RunningNorm) and not isinstance(module, nn.SyncBatchNorm)
    return is_own and module.running_mean is not None and module.running_var is not None


class RunningStatistics:
    def __init__(self, layers: Sequence[Any], mesh: ParallelMesh, counts_here: Sequence[bool]) -> None:
        """`counts_here` says of each layer whether this rank is the one that speaks for its batches."""
        self.layers, self._mesh = list(layers), mesh
        self._device = device = mesh.comm.device
        widths = torch.tensor([2 * layer.num_features for layer in layers], device="cpu")
        self._layer_of = torch.repeat_interleave(widths).to(device)
        self._counts_here = torch.tensor(counts_here, device=device)
        # `InstanceNorm` leaves `num_batches_tracked` alone.
        self._own_counts: dict[nn.Module, torch.Tensor] = {
            layer: torch.zeros((), dtype=torch.int64, device=device)
            for layer in layers
            if isinstance(layer, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
        }
        self._hooks = [layer.register_forward_hook(Hook(self._count)) for layer in self._own_counts]
        self.forget()

    def _count(self, layer: nn.Module, *_: object) -> None:
        if layer.training and not is_in_backward_pass():
            self._own_counts[layer].add_(1)

    def counters(self) -> list[torch.Tensor]:
        return [self._own_counts.get(layer, layer.num_batches_tracked) for layer in self.layers]

    def _statistics(self) -> list[torch.Tensor]:
        return [statistic for layer in self.layers for statistic in (layer.running_mean, layer.running_var)]

    def forget(self) -> None:
        self.segments: list[Segment] = []
        # The statistics and the counts of calls before each segment.
        self._values: list[torch.Tensor] = []
        self._counts: list[torch.Tensor] = []

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def before_pass(self, position: Position) -> None:
        if not any(layer.training for layer in self.layers) or len(self.segments) == MOST_SEGMENTS:
            return
        momenta = tuple(
            layer.momentum if layer.momentum is not None else 0.0 if layer in self._own_counts else math.nan
            for layer in self.layers
        )
        if Segment(position, momenta) not in self.segments[-1:]:
            self.segments.append(Segment(position, momenta))
            self._values.append(torch.cat(self._statistics()))
            self._counts.append(torch.stack(self.counters()))

    def _all_counts(self) -> torch.Tensor:
        return torch.stack([*self._counts, torch.stack(self.counters())])

    def checksum(self, prime: int) -> Any:
        """Equal on ranks that made the same calls for batches in turn, and inf where they must compare anyway."""
        if not self.segments:
            return 0
        if self._mesh.pipeline.size > 1:
            return math.inf
        calls = self._all_counts().diff(dim=0).flatten()
        known = zlib.crc32(repr(self._as_on(0)).encode())
        checksum = (
            known + (calls * torch.arange(1, len(calls) + 1, device=self._device).square()).sum()
        ) % prime
        # A count falls where the statistics were reset or loaded.
        return checksum.double().masked_fill((calls < 0).any(), math.inf)

    def _as_on(self, rank: int) -> list[Segment]:
        shift = rank - self._mesh.data.rank
        return [Segment(at._replace(place=at.place + shift), momenta) for at, momenta in self.segments]

    @torch.no_grad()
    def join(self, *, are_alike: bool) -> None:
        """`are_alike` says that all ranks had one `checksum`. Collective."""
        mesh, own = self._mesh, self._mesh.data.rank
        if are_alike:
            logs = [self._as_on(rank) for rank in range(mesh.data.size)]
            calls = self._all_counts().diff(dim=0).repeat(mesh.data.size, 1)
        else:
            logs, calls = self._exchange_logs()
        values = torch.stack([*self._values, torch.cat(self._statistics())]).double()
        counts = self._all_counts().double()
        segments = [segment for log in logs for segment in log]
        first = sum(map(len, logs[:own]))
        order = sorted(range(len(segments)), key=lambda index: segments[index].position)
        rows = {index: row for row, index in enumerate(order)}
        mine = self._upload([rows[first + index] for index in range(len(self.segments))], torch.int64)
        momenta = self._upload([segments[index].momenta for index in order], torch.float64)
        momenta = momenta.view(len(order), len(self.layers))
        calls = calls.double().index_select(0, self._upload(order, torch.int64))

        decays = _decays(momenta, calls, counts[0] + calls.cumsum(0))
        # Row n is the product of the decays from the nth segment on.
        later = torch.cat([decays, torch.ones_like(counts[:1])]).flip(0).cumprod(0).flip(0)
        own_decays = _decays(momenta[mine], counts.diff(dim=0), counts[1:])
        # A plain average gives a call less weight among all ranks' calls than among its own rank's.
        factors = later[mine + 1] * ((1 - decays[mine]) / (1 - own_decays)).nan_to_num(0, 0, 0)
        terms = values[1:] - own_decays[:, self._layer_of] * values[:-1]
        total = (factors[:, self._layer_of] * terms).sum(0)
        count = counts[-1] - counts[0]
        if own == 0:
            total, count = total + later[0, self._layer_of] * values[0], counts[-1]
        counts_here = torch.cat([self._counts_here[self._layer_of], self._counts_here])
        joined = torch.cat([total, count]).where(counts_here, 0)
        mesh.comm.allreduce_(joined)
        targets = [*self._statistics(), *self.counters()]
        for target, piece in zip(targets, joined.split([each.numel() for each in targets]), strict=True):
            target.data.copy_(piece.view(target.shape))
        self.forget()

    def _exchange_logs(self) -> tuple[list[list[Segment]], torch.Tensor]:
        """Each data-parallel rank's segments, and the calls of each layer in all of them."""
        mesh, calls = self._mesh, self._all_counts().diff(dim=0).cpu()
        if resets := (calls < 0).any(1).nonzero().flatten().tolist():
            del (
                self.segments[: resets[-1] + 1],
                self._values[: resets[-1] + 1],
                self._counts[: resets[-1] + 1],
            )
            calls = calls[resets[-1] + 1 :]
        everyone = mesh.comm.allgather_object((self.segments, calls.tolist()))
        # Of the ranks that share each batch, the one in this rank's role, which has this stage's layers.
        groups = mesh.ranks_by_batch()
        role = list(groups[mesh.data.rank]).index(mesh.comm.rank)
        logs, tables = zip(*(everyone[group[role]] for group in groups), strict=True)
        rows = [row for table in tables for row in table]
        return list(logs), self._upload(rows, torch.int64).view(len(rows), len(self.layers))

    def _upload(self, numbers: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(self._device, non_blocking=True)


def _decays(momenta: torch.Tensor, calls: torch.Tensor, counts_after: torch.Tensor) -> torch.Tensor:
    return torch.where(momenta.isnan(), 1 - calls / counts_after.clamp(min=1), (1 - momenta) ** calls)
