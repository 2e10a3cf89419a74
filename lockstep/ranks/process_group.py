"""A communicator on `torch.distributed` process groups."""

import array
import atexit
import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lockstep.config.launcher import Launcher
from lockstep.environment import changed_environment
from lockstep.errors import LockstepError
from lockstep.internals.python import spare_at_exit
from lockstep.internals.torch import abort_nccl, all_gather_flat, drop_process_group, new_subgroup
from lockstep.patches import patched
from lockstep.ranks import network, open_files, pickling
from lockstep.ranks.communicator import Communicator, different_calls
from lockstep.ranks.devices import choose_device, choose_transport, require_own_gpu
from lockstep.ranks.local_sockets import MOST_RANKS, LocalSockets
from lockstep.ranks.rendezvous import find_place, job_store, wait_for_ranks
from lockstep.ranks.watchdog import Watchdog
from lockstep.transfers import as_bytes

T = TypeVar("T")

ROLL_CALL_WIDTH = 16
REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class ProcessGroupCommunicator(Communicator):
    """Two process groups: `group` carries the engine's tensors, and a gloo group on the CPU the roll calls.

    Every roll call is an all-gather of one size, so ranks in different calls meet there and can say so. In
    the engine's group they would hang or abort. Ranks on one machine make roll calls over Unix sockets instead.
    """

    def __init__(self, place: Launcher, device: torch.device, transport: str, timeout: float) -> None:
        local = {"local_rank": place.local_rank, "local_size": place.local_size}
        super().__init__(rank=place.rank, size=place.size, device=device, **local)
        self.transport = transport
        # The global rank of each member.
        self.ranks: Sequence[int] = range(place.size)
        self._subgroups = itertools.count()
        self._place = place
        self._timeout = timeout
        self._cleanup = contextlib.ExitStack()
        self._background: Communicator | None = None
        self._foreground: ProcessGroupCommunicator | None = None
        self.watchdog: Watchdog | None = None
        self.group: Any = None
        self._host_group: Any = None
        self._sockets: LocalSockets | None = None
        self._gloo_settings: dict[str, str] = {}
        # Each process group that this communicator made, with its transport.
        self._groups: list[tuple[Any, str]] = []
        self._is_aborted = False
        self._refusal = ""

    @classmethod
    def connect(
        cls, *, device: str = "auto", transport: str = "auto", timeout: float = 1800.0
    ) -> "ProcessGroupCommunicator":
        """Join the job that started this process, adopting the caller's process group if there is one."""
        adopted = dist.is_initialized()
        place = find_place(timeout)
        chosen = choose_device(device, place.local_rank)
        comm = cls(place, chosen, choose_transport(transport, chosen), timeout)
        # The store, the roll calls and background saves each reach all ranks. Better to learn now than at a save.
        meshes = 3 + (comm.transport == "gloo")
        open_files.make_room(meshes * place.size + min(place.size, MOST_RANKS), place.size)
        try:
            comm._open(job_store(place, timeout), adopted)
        except BaseException:
            comm.abort()
            comm.close()
            raise
        return comm

    def _open(self, store: dist.Store, adopted: bool) -> None:
        if self.size > 1:
            self.watchdog = Watchdog(store, rank=self.rank, size=self.size, timeout=self._timeout)
            atexit.register(self.watchdog.close)
            self._cleanup.callback(atexit.unregister, self.watchdog.close)
        with self.inside("create_strategy"):
            network.announce_address(store, self._place)
            wait_for_ranks(store, self.size, self._timeout)
            if interface := network.choose_interface(store, self._place):
                self._gloo_settings = {network.INTERFACE_VARIABLE: interface}
            is_gloo = self.transport == "gloo"
            with network.explaining_gloo_failure() if is_gloo else contextlib.nullcontext():
                # The caller's group has the caller's timeout, and may be in use by the caller.
                self.group = self.new_group() if adopted else self._init_default_group(store)
            with network.explaining_gloo_failure():
                self._host_group = self.new_group(transport="gloo")
            self._connect_sockets(self._cleanup)
            if not is_gloo:
                require_own_gpu(self)

    def _connect_sockets(self, cleanup: contextlib.ExitStack) -> None:
        self._sockets = LocalSockets.connect(self, self._timeout)
        if self._sockets:
            cleanup.callback(self._sockets.close)

    def _init_default_group(self, store: dist.Store) -> Any:
        """With no `device_id`, NCCL starts only at its first collective."""
        with changed_environment(self._gloo_settings):
            dist.init_process_group(
                self.transport,
                store=dist.PrefixStore("group", store),
                rank=self.rank,
                world_size=self.size,
                timeout=datetime.timedelta(seconds=self._timeout),
            )
        self._own(dist.group.WORLD, self.transport)
        return dist.group.WORLD

    def new_group(self, ranks: Sequence[int] | None = None, *, transport: str | None = None) -> Any:
        """A process group with this communicator's timeout and lifetime.

        Every rank calls it at the same point, with the `ranks` of its own group, or None for all.
        """
        transport = transport or self.transport
        if transport == "gloo":
            open_files.make_room(self.size if ranks is None else len(ranks), self.size)
        options = {"timeout": datetime.timedelta(seconds=self._timeout), "backend": transport}
        with changed_environment(self._gloo_settings):
            if ranks is None:
                group = dist.new_group(**options)  # type: ignore[arg-type]
            else:
                name = f"{self.group.group_name}-{next(self._subgroups)}-{ranks[0]}"
                group = new_subgroup(ranks, name, **options)
        if group is not None:
            self._own(group, transport)
        return group

    def _own(self, group: Any, transport: str) -> None:
        self._cleanup.callback(self._destroy, group, transport)
        self._groups.append((group, transport))

    def subset(self, ranks: Sequence[int], *, has_host_group: bool = True) -> "ProcessGroupCommunicator":
        """It has process groups of its own, which this communicator closes."""
        place = dataclasses.replace(self._place, rank=ranks.index(self.rank), size=len(ranks))
        subset = ProcessGroupCommunicator(place, self.device, self.transport, self._timeout)
        subset.ranks, subset.watchdog = ranks, self.watchdog
        subset.group = subset._host_group = self.new_group(ranks)
        if has_host_group:
            subset._host_group = self.new_group(ranks, transport="gloo")
            subset._connect_sockets(self._cleanup)
        return subset

    def start_nccl(self) -> None:
        """Create the communicator of each NCCL group so far, which its first collective would. Collective."""
        with self.inside("create_strategy"):
            for group in (group for group, transport in self._groups if transport == "nccl"):
                dist.all_reduce(token := torch.zeros(1, device=self.device), group=group)
                token.item()

    def connect_neighbours(self, step: int) -> None:
        """Create what NCCL needs for `isend` to the rank `step` further on, which the first would. Collective."""
        token = torch.zeros(1, device=self.device)
        if 0 <= self.rank - step < self.size:
            self.irecv(token, self.rank - step)()
            token.item()
        if 0 <= self.rank + step < self.size:
            with self.inside("create_strategy"):
                self.isend(token, self.rank + step).wait()
                token.item()

    def connect_all_pairs(self) -> None:
        """Make the connections of an all-to-all, which NCCL makes at the first. Collective."""
        ones = [1] * self.size
        self.all_to_all(torch.zeros(self.size, device=self.device), ones, ones).tolist()

    def inside(self, call: str) -> contextlib.AbstractContextManager[None]:
        if self._foreground and self._foreground.watchdog:
            return self._foreground.watchdog.explaining(call)
        return self.watchdog.inside(call) if self.watchdog else contextlib.nullcontext()

    def refusing_roll_calls(self, reason: str) -> contextlib.AbstractContextManager[None]:
        """For a stretch in which the ranks are known to be at different places. Not collective."""
        return patched(self, "_refusal", reason)

    def pass_milestone(self, number: int) -> None:
        if self.watchdog:
            self.watchdog.milestone = number

    def meet_before_milestone(self, number: int, complaint: str) -> None:
        if self.watchdog:
            self.watchdog.meet_before_milestone(number, complaint, self.ranks)

    def post_progress(self, meeting: int, stage: int) -> None:
        if self.watchdog:
            self.watchdog.progress = [meeting, stage]

    def unless_overtaken(
        self, meeting: int, stage: int, complaint: str
    ) -> contextlib.AbstractContextManager[None]:
        if not self.watchdog:
            return contextlib.nullcontext()
        wait = functools.partial(self.watchdog.run_unless_overtaken, meeting, stage, complaint)
        return patched(self, "_run_roll_call", wait)

    def _run_roll_call(self, function: Callable[..., Any], /, *args: Any) -> Any:
        return function(*args)

    def roll_call(self, call: str, values: Sequence[float] = ()) -> list[list[float]]:
        if self._refusal:
            raise LockstepError(f"{call} {self._refusal}")
        if self.size == 1:
            return [[float(value) for value in values]]
        padding = [0.0] * (ROLL_CALL_WIDTH - 1 - len(values))
        with self.inside(call):
            rows = self._run_roll_call(self._allgather_rows, [zlib.crc32(call.encode()), *values, *padding])
        if any(row[0] != rows[0][0] for row in rows):
            raise different_calls(dict(zip(self.ranks, self.allgather_object(call), strict=True)))
        return [row[1 : 1 + len(values)] for row in rows]

    def _allgather_rows(self, row: list[float]) -> list[list[float]]:
        if self._sockets:
            flat = array.array("d", self._sockets.allgather(array.array("d", row).tobytes())).tolist()
            return [flat[start : start + len(row)] for start in range(0, len(flat), len(row))]
        mine = torch.tensor(row, dtype=torch.float64, device="cpu")
        everyone = mine.new_empty(self.size, len(row))
        dist.all_gather(list(everyone), mine, group=self._host_group)
        return everyone.tolist()

    def total(self, call: str, values: torch.Tensor) -> list[float]:
        if self.transport != "nccl" or self.size == 1:
            return [sum(column) for column in zip(*self.roll_call(call, values.tolist()), strict=True)]
        # Summed on the device, the numbers cost one wait for the GPU and no round of host messages.
        with self.inside(call):
            dist.all_reduce(values, group=self.group)
            return values.tolist()

    def allgather_object(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        pickles: list[Any] = [None] * self.size
        with self.inside("allgather_object"):
            dist.all_gather_object(pickles, pickle.dumps(value), group=self._host_group)
        return [pickling.loads(theirs, self.device) for theirs in pickles]

    def alltoall_object(self, values: Sequence[T]) -> list[T]:
        if self.size == 1:
            return list(values)
        payloads = [pickle.dumps(value) for value in values]
        sizes = torch.tensor(list(map(len, payloads)), device="cpu")
        theirs = torch.empty_like(sizes)
        with self.inside("alltoall_object"):
            dist.all_to_all_single(theirs, sizes, group=self._host_group)
            sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
            arrived = sent.new_empty(int(theirs.sum()))
            dist.all_to_all_single(arrived, sent, theirs.tolist(), sizes.tolist(), group=self._host_group)
        return [
            pickling.loads(payload.numpy().data, self.device) for payload in arrived.split(theirs.tolist())
        ]

    def broadcast_object(self, value: T, src: int = 0) -> T:
        if self.size == 1:
            return value
        box = [pickle.dumps(value) if self.rank == src else None]
        with self.inside("broadcast_object"):
            dist.broadcast_object_list(box, group_src=src, group=self._host_group)
        return value if self.rank == src else pickling.loads(box[0], self.device)

    def allgather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        layouts = self.allgather_object((tensor.shape, tensor.dtype))
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        padded = torch.zeros(max(*sizes, 1), dtype=torch.uint8, device=tensor.device)
        padded[: sizes[self.rank]] = as_bytes(tensor.detach().contiguous())
        received = [torch.empty_like(padded) for _ in sizes]
        with self.inside("allgather"):
            dist.all_gather(received, padded, group=self.group_for(tensor))
        return [
            raw[:size].view(dtype).reshape(shape)
            for raw, size, (shape, dtype) in zip(received, sizes, layouts, strict=True)
        ]

    def allreduce_(self, tensor: torch.Tensor, op: str = "sum") -> None:
        with self._contiguous(tensor, "allreduce") as dense:
            dist.all_reduce(dense, op=REDUCE_OPS[op], group=self.group_for(dense))

    def broadcast_(self, tensor: torch.Tensor, src: int = 0) -> None:
        if self.size > 1 and tensor.numel():
            # NCCL and gloo each refuse some dtypes, and both take bytes.
            with self._contiguous(tensor, "broadcast") as dense:
                dist.broadcast(as_bytes(dense), group_src=src, group=self.group_for(dense))

    def all_to_all(self, sent: torch.Tensor, sent_lengths: list[int], lengths: list[int]) -> torch.Tensor:
        if self.size == 1:
            return sent
        received = sent.new_empty(sum(lengths))
        with self.inside("all-to-all"):
            dist.all_to_all_single(received, sent, lengths, sent_lengths, group=self.group_for(sent))
        return received

    def isend(self, tensor: torch.Tensor, dst: int) -> Any:
        """Start sending a contiguous `tensor` to a rank that calls `irecv`. The result has `wait()`."""
        # Gloo sends from host memory only.
        sent = tensor if self.transport == "nccl" else tensor.cpu()
        return dist.isend(sent, group_dst=dst, group=self.group_for(sent))

    def irecv(self, tensor: torch.Tensor, src: int) -> Callable[[], None]:
        """Post a receive of what the rank `src` sends next into a contiguous `tensor`. Returns what waits for it."""
        is_direct = self.transport == "nccl" or tensor.is_cpu
        arriving = tensor if is_direct else torch.empty_like(tensor, device="cpu")
        call = f"receiving from rank {self.ranks[src]}"
        wait = self._start(call, dist.irecv, arriving, group_src=src, group=self.group_for(arriving))

        def wait_and_upload() -> None:
            wait()
            tensor.copy_(arriving)

        return wait if is_direct else wait_and_upload

    def allgather_into(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        with self.inside("allgather"):
            all_gather_flat(output, tensor, group=self.group_for(tensor))

    def start_allgather(self, output: torch.Tensor, tensor: torch.Tensor) -> Callable[[], None]:
        return self._start(
            "allgather", all_gather_flat, output, tensor, group=self.group_for(tensor), async_op=True
        )

    def start_broadcast(self, tensor: torch.Tensor, src: int) -> Callable[[], None]:
        return self._start(
            "broadcast", dist.broadcast, tensor, group_src=src, group=self.group_for(tensor), async_op=True
        )

    def _start(
        self, call: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Callable[[], None]:
        with self.inside(call):
            work = function(*args, **kwargs)

        def wait() -> None:
            with self.inside(call):
                work.wait()

        return wait

    def gather_into(self, outputs: Sequence[torch.Tensor], tensor: torch.Tensor, dst: int) -> None:
        with self.inside("gathering a tensor"):
            if tensor.is_cuda and self.transport == "nccl":
                self._gather_over_nccl(outputs, tensor, dst)
            elif self.rank == dst:
                outputs[dst].copy_(tensor)
                for src, output in enumerate(outputs):
                    if src != dst and len(output):
                        # Unlike `dist.recv`, this still serves a background save after `destroy_process_group`.
                        self._host_group.recv([output], src, 0).wait()
            elif len(tensor):
                self._host_group.send([tensor.cpu()], dst, 0).wait()

    def _gather_over_nccl(self, outputs: Sequence[torch.Tensor], tensor: torch.Tensor, dst: int) -> None:
        """One uneven all-to-all. With send and recv, NCCL would set up a communicator for each pair of ranks."""
        lengths = [len(output) for output in outputs] if self.rank == dst else [0] * self.size
        sent_lengths = [len(tensor) if rank == dst else 0 for rank in range(self.size)]
        arrived = tensor.new_empty(sum(lengths))
        dist.all_to_all_single(arrived, tensor, lengths, sent_lengths, group=self.group)
        if self.rank == dst:
            for output, theirs in zip(outputs, arrived.split(lengths), strict=True):
                output.copy_(theirs)

    @property
    def bulk_device(self) -> torch.device:
        return self.device if self.transport == "nccl" and self.size > 1 else super().bulk_device

    def for_background(self) -> Communicator:
        self._background = self._background or self.new_background()
        return self._background

    def new_background(self) -> Communicator:
        background = ProcessGroupCommunicator(self._place, torch.device("cpu"), "gloo", self._timeout)
        self.roll_call("opening background connections")
        background.group = background._host_group = self.new_group(transport="gloo")
        background._foreground = self
        return background

    def send_and_receive(
        self, sent: Sequence[tuple[int, torch.Tensor]], received: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        with self.inside("send and receive"):
            works = [self._host_group.recv([tensor], src, 0) for src, tensor in received]
            works += [self._host_group.send([tensor], dst, 0) for dst, tensor in sent]
            for work in works:
                work.wait()

    def abort(self) -> None:
        self._is_aborted = True
        for group, _ in self._groups:
            # Gloo can't abort, and its destructor waits for collectives that are under way.
            spare_at_exit(group)
        abort_nccl([group for group, transport in self._groups if transport == "nccl"])

    def close(self) -> None:
        if self.watchdog:
            self.watchdog.close()
            self.watchdog = None
        if not self._is_aborted:
            self._groups.clear()
        self._cleanup.close()

    def _destroy(self, group: Any, transport: str) -> None:
        # The caller may have destroyed the default group, and every other one with it.
        with contextlib.suppress(ValueError):
            if dist.is_initialized() and self._is_aborted and transport == "nccl":
                drop_process_group(group)
            elif dist.is_initialized():
                dist.destroy_process_group(group)

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self._host_group if tensor.device.type == "cpu" else self.group

    @contextlib.contextmanager
    def _contiguous(self, tensor: torch.Tensor, call: str) -> Iterator[torch.Tensor]:
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
        with self.inside(call):
            yield dense
        if dense.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(dense)
