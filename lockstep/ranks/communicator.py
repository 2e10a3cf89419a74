"""What the rest of Lockstep needs from a group of ranks."""

import abc
import contextlib
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch.nn import functional as F

from lockstep.errors import LockstepError, RankMismatchError, abridge
from lockstep.patches import do_nothing
from lockstep.ranks.shard_layout import ShardLayout, targets_in
from lockstep.shards import Shard
from lockstep.transfers import as_bytes

T = TypeVar("T")

REDUCTIONS = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {abridge(ranks)}"


def describe_by_rank(facts: Mapping[int, str] | Sequence[str]) -> str:
    """One clause for each distinct fact, such as "ranks 0, 2: in barrier; rank 1: in step"."""
    holders: dict[str, list[int]] = {}
    by_rank = facts if isinstance(facts, Mapping) else dict(enumerate(facts))
    for rank, fact in by_rank.items():
        holders.setdefault(fact, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {fact}" for fact, ranks in holders.items())


def different_calls(calls: Mapping[int, str]) -> RankMismatchError:
    places = describe_by_rank({rank: f"in {call}" for rank, call in calls.items()})
    return RankMismatchError(
        f"The ranks are in different calls ({places}). "
        "Every rank must make the same collective calls in the same order: look for one that stands "
        "under a condition such as `if strategy.is_coordinator()`."
    )


class Communicator(abc.ABC):
    """The ranks of one job, as one of them sees it, and the collectives between them.

    Only `allgather_object` has to be written. The other collectives are built on it, and a subclass overrides
    those that it can do faster. A method that takes a `call`, the name of what the caller is doing, first checks
    that all ranks are in that call. The others don't, and belong after one that does. Any collective raises
    `RankMismatchError` where a rank is gone. Building one is not collective.

    Args:
        rank: This process's global rank.
        size: The world size.
        local_rank: This process's rank on its machine.
        local_size: The number of ranks on this machine.
        device: The device that this rank computes on.
    """

    def __init__(
        self, *, rank: int, size: int, local_rank: int, local_size: int, device: torch.device
    ) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.local_size = local_size
        self.device = device

    @abc.abstractmethod
    def allgather_object(self, value: T) -> list[T]:
        """Every rank's picklable `value`, in rank order. Collective."""

    def roll_call(self, call: str, values: Sequence[float] = ()) -> list[list[float]]:
        """Wait until all ranks are in `call`, and return each one's `values` (at most 15 numbers). Collective.

        This is one small all-gather on the host, cheap enough for every training step.

        Raises:
            RankMismatchError: The ranks are in different calls.
        """
        calls, rows = zip(*self.allgather_object((call, [float(value) for value in values])), strict=True)
        if len(set(calls)) > 1:
            raise different_calls(dict(enumerate(calls)))
        return list(rows)

    def alltoall_object(self, values: Sequence[T]) -> list[T]:
        """Send each rank its entry of the picklable `values`, and return what each sent here. Collective."""
        return [theirs[self.rank] for theirs in self.allgather_object(values)]

    def exchange(self, call: str, value: T) -> list[T]:
        """All-gather `value`, once all ranks are in `call`. Collective."""
        self.roll_call(call)
        return self.allgather_object(value)

    def total(self, call: str, values: torch.Tensor) -> list[float]:
        """All-reduce a few `values` that lie on the device, once all ranks are in `call`. Collective."""
        return [sum(column) for column in zip(*self.roll_call(call, values.tolist()), strict=True)]

    def require_equal(self, call: str, subject: str, facts: Mapping[str, str]) -> None:
        """Check that all ranks are in `call` and hold the same `facts`, which describe `subject`. Collective.

        Raises:
            RankMismatchError: On every rank, where they don't.
        """
        digest = hashlib.blake2b(ascii(sorted(facts.items())).encode(), digest_size=6).digest()
        digests = [theirs for (theirs,) in self.roll_call(call, [int.from_bytes(digest)])]
        if len(set(digests)) == 1:
            return
        # One rank speaks for all that agree with it, since each may hold thousands of facts.
        kinds = list(dict.fromkeys(digests))[:4]
        told = {kind: self.broadcast_object(dict(facts), digests.index(kind)) for kind in kinds}
        keys = dict.fromkeys(key for theirs in told.values() for key in theirs)
        odd = [key for key in keys if len({theirs.get(key) for theirs in told.values()}) > 1]

        def describe(key: str) -> str:
            seen = {rank: told[kind].get(key, "absent") for rank, kind in enumerate(digests) if kind in told}
            return f"{key} ({describe_by_rank(seen)})"

        raise RankMismatchError(
            f"The ranks were given different {subject} in {call}: "
            f"{abridge([*map(describe, odd[:4]), *odd[4:]], 4)}. Give every rank the same {subject}."
        )

    def broadcast_object(self, value: T, src: int = 0) -> T:
        """The picklable `value` of the rank `src`. Collective."""
        received = self.allgather_object(value if self.rank == src else None)[src]
        return value if self.rank == src else received  # type: ignore[return-value]

    def allgather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's `tensor`, whatever its shape, on this one's device. Collective."""
        # Pickling a view would send all of its base.
        sent = tensor.detach().to("cpu", copy=True)
        return [theirs.to(tensor.device) for theirs in self.allgather_object(sent)]

    def allreduce_(self, tensor: torch.Tensor, op: str = "sum") -> None:
        """All-reduce `tensor` in place. `op` is "sum", "min" or "max". Collective."""
        tensor.copy_(REDUCTIONS[op](torch.stack(self.allgather(tensor)), dim=0))  # type: ignore[operator]

    def broadcast_(self, tensor: torch.Tensor, src: int = 0) -> None:
        """Overwrite `tensor` with that of the rank `src`. Collective."""
        sent = tensor.detach().to("cpu", copy=True) if self.rank == src else tensor.new_empty(0)
        tensor.detach().copy_(self.broadcast_object(sent, src))

    def all_to_all(self, sent: torch.Tensor, sent_lengths: list[int], lengths: list[int]) -> torch.Tensor:
        """Send each rank its part of the flat `sent`, and return the parts of `lengths` from all, joined. Collective.

        `sent_lengths` are the lengths of the parts to send.
        """
        parts = [part.to("cpu", copy=True) for part in sent.split_with_sizes(sent_lengths)]
        return torch.cat([theirs[self.rank] for theirs in self.allgather_object(parts)]).to(sent.device)

    def allgather_into(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        """Fill the flat `output` with every rank's flat `tensor`, which are equally long. Collective."""
        torch.cat(self.allgather(tensor), out=output)

    def start_allgather(self, output: torch.Tensor, tensor: torch.Tensor) -> Callable[[], None]:
        """Start `allgather_into`, whose `tensor` may lie in `output`. Returns what waits for it. Collective."""
        self.allgather_into(output, tensor)
        return do_nothing

    def start_broadcast(self, tensor: torch.Tensor, src: int) -> Callable[[], None]:
        """Start `broadcast_` of a flat tensor of bytes. Returns what waits for it. Collective."""
        self.broadcast_(tensor, src)
        return do_nothing

    def gather_into(self, outputs: Sequence[torch.Tensor], tensor: torch.Tensor, dst: int) -> None:
        """Send each rank's bytes `tensor` to `dst`, whose `outputs` are CPU tensors of those lengths. Collective.

        The other ranks' `outputs` are ignored.
        """
        everyone = self.allgather_object(tensor.to("cpu", copy=True))
        if self.rank == dst:
            for output, theirs in zip(outputs, everyone, strict=True):
                output.copy_(theirs)

    @property
    def bulk_device(self) -> torch.device:
        """Where full weights should lie for the fastest collectives. Not collective."""
        return torch.device("cpu")

    @overload
    def gather_full(self, shard: Shard, dst: None = None) -> torch.Tensor: ...

    @overload
    def gather_full(self, shard: Shard, dst: int | None) -> torch.Tensor | None: ...

    def gather_full(self, shard: Shard, dst: int | None = None) -> torch.Tensor | None:
        """A new full tensor from every rank's `shard` of it. Collective, unless every rank holds all of it.

        Args:
            shard: This rank's. It is empty on a rank that holds none of the tensor.
            dst: The only rank that gets the tensor, on the CPU, while the others get None. By default every
                rank gets it, on its device.

        Raises:
            LockstepError: The shards don't add up to the tensor.
        """
        device = self.device if dst is None else torch.device("cpu")
        is_receiver = dst in (None, self.rank)
        data, shape = shard.data.detach(), shard.shape
        if shard.replicas == self.size or not math.prod(shape):
            return data.to(device, copy=True).reshape(shape) if is_receiver else None
        # A rank's own shard doesn't tell how the others' lie, and all ranks must choose the same collectives.
        rows = self.roll_call(f"gathering a tensor of shape {tuple(shape)}", ShardLayout.of(shard))
        layouts = [ShardLayout(*map(int, row)) for row in rows]
        if (held := sum(layout.length for layout in layouts if not layout.replica)) != math.prod(shape):
            raise LockstepError(
                f"The ranks' shards of a tensor of shape {tuple(shape)} have {held} elements."
            )
        is_allgather = dst is None and all(layout.is_regular for layout in layouts)
        layouts = [
            layout.sent_by_all_replicas() if is_allgather else layout.sent_by_first_replica()
            for layout in layouts
        ]
        own = layouts[self.rank]
        sent = data.reshape(-1)[own.start - shard.start :][: own.length].to(self.bulk_device)
        if dst is not None and not is_receiver:
            self.gather_into([], as_bytes(sent), dst)
            return None
        full = torch.empty(shape, dtype=data.dtype, device=self.bulk_device if dst is None else device)
        with targets_in(full, layouts) as targets:
            # NCCL and gloo each refuse some dtypes, and both take bytes.
            outputs = [as_bytes(target) for target in targets]
            if dst is not None:
                self.gather_into(outputs, as_bytes(sent), dst)
            elif is_allgather:
                self._allgather_padded(outputs, as_bytes(sent), as_bytes(full))
            else:
                self._broadcast_each(outputs, as_bytes(sent))
        return full.to(device)

    def _allgather_padded(self, outputs: list[torch.Tensor], sent: torch.Tensor, full: torch.Tensor) -> None:
        longest = max(map(len, outputs))
        if all(
            len(output) == longest and output.data_ptr() == full.data_ptr() + rank * longest
            for rank, output in enumerate(outputs)
        ):
            return self.allgather_into(full, sent)
        arrived = sent.new_empty(self.size, longest)
        self.allgather_into(arrived.view(-1), F.pad(sent, (0, longest - len(sent))))
        for output, row in zip(outputs, arrived, strict=True):
            output.copy_(row[: len(output)])

    def _broadcast_each(self, outputs: list[torch.Tensor], sent: torch.Tensor) -> None:
        """Where a few ranks hold most of a tensor, an all-gather would send mostly padding."""
        outputs[self.rank].copy_(sent)
        for src, output in enumerate(outputs):
            if len(output):
                self.broadcast_(output, src)

    def subset(self, ranks: Sequence[int], *, has_host_group: bool = True) -> "Communicator":
        """A communicator over the global `ranks`, for one dimension of the mesh. Collective.

        Without `has_host_group` it carries only tensors on the device, and makes no roll calls.
        """
        return UnconnectedCommunicator(rank=ranks.index(self.rank), size=len(ranks), device=self.device)

    def inside(self, call: str) -> contextlib.AbstractContextManager[None]:
        """A context in which an engine communicates for `call`, so that failures are explained. Not collective."""
        return contextlib.nullcontext()

    def pass_milestone(self, number: int) -> None:  # noqa: B027
        """Let `meet_before_milestone` on other ranks know that this one is past `number`. Not collective."""

    def meet_before_milestone(self, number: int, complaint: str) -> None:  # noqa: B027
        """Wait for all ranks, which may instead have passed the milestone `number` for good. Collective.

        Raises:
            RankMismatchError: With `complaint`, where one has.
        """

    def post_progress(self, meeting: int, stage: int) -> None:  # noqa: B027
        """Let `unless_overtaken` on other ranks know of this `stage` after that `meeting`. Not collective."""

    def unless_overtaken(
        self, meeting: int, stage: int, complaint: str
    ) -> contextlib.AbstractContextManager[None]:
        """A context whose roll calls don't wait for a rank that has posted a later `stage` after the same `meeting`.

        They raise `RankMismatchError` with `complaint`. Not collective.
        """
        return contextlib.nullcontext()

    def for_background(self) -> "Communicator | None":
        """The same ranks on connections that another thread may use, or None where there are none.

        The first call is collective.
        """
        return None

    def new_background(self) -> "Communicator | None":
        """Like `for_background`, on further connections, for a third thread. Collective."""
        return None

    def send_and_receive(
        self, sent: Sequence[tuple[int, torch.Tensor]], received: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        """Send the CPU tensors of `sent` to their ranks, and fill those of `received` in order. Collective."""
        payloads = [[tensor.clone() for dst, tensor in sent if dst == rank] for rank in range(self.size)]
        arrived = self.alltoall_object(payloads)
        for src, tensor in received:
            tensor.copy_(arrived[src].pop(0))

    def abort(self) -> None:  # noqa: B027
        """After a failure on this rank, drop the collectives that `close` would wait for. Not collective."""

    def close(self) -> None:  # noqa: B027
        """Release what this communicator created. Not collective."""


class UnconnectedCommunicator(Communicator):
    """Some of the ranks of a communicator that has no process groups. It knows only their number."""

    def __init__(self, *, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank=rank, size=size, local_rank=0, local_size=1, device=device)

    def allgather_object(self, value: T) -> list[T]:
        raise LockstepError(
            "This strategy's communicator has no collectives among only some of its ranks. Use 'ddp', 'fsdp' or a "
            "ZeRO stage."
        )


class LocalCommunicator(Communicator):
    """One process, with no process group."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(rank=0, size=1, local_rank=0, local_size=1, device=device)

    def allgather_object(self, value: Any) -> list[Any]:
        return [value]

    def allreduce_(self, tensor: torch.Tensor, op: str = "sum") -> None:
        pass

    def broadcast_(self, tensor: torch.Tensor, src: int = 0) -> None:
        pass

    def for_background(self) -> Communicator:
        return self

    def new_background(self) -> Communicator:
        return self
