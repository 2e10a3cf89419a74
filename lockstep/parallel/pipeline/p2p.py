"""Values on their way between stages. Each says its own shapes, so micro-batches may differ in length."""

import dataclasses
import io
import pickle
from typing import Any, NamedTuple

import torch

from lockstep.internals.transformers import is_cache
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.transfers import as_bytes

# A header that fits takes one message.
FRAME_BYTES = 256
LENGTH_BYTES = 4


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool
    requires_grad: bool

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_on_host else device)


class _Pickler(pickle.Pickler):
    """Not local to `pack`: a class is a reference cycle, and its closure would keep the activations alive."""

    def __init__(self, outline: io.BytesIO) -> None:
        super().__init__(outline)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, torch.Tensor) and id(part) not in self._numbers:
            self._numbers[id(part)] = len(self.tensors)
            self.tensors.append(part)
        return -1 if is_cache(part) else self._numbers.get(id(part))


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: list[torch.Tensor], cache: Any) -> None:
        super().__init__(io.BytesIO(outline))
        self._tensors, self._cache = tensors, cache

    def persistent_load(self, number: int) -> Any:
        return self._cache if number < 0 else self._tensors[number]


@dataclasses.dataclass
class StageMessage:
    """Any value, as its tensors and a pickle of the rest. A key-value cache is left out: each stage has its own."""

    outline: bytes
    tensors: list[torch.Tensor]

    @classmethod
    def pack(cls, value: Any) -> "StageMessage":
        pickler = _Pickler(outline := io.BytesIO())
        pickler.dump(value)
        return cls(outline.getvalue(), pickler.tensors)

    def unpack(self, tensors: list[torch.Tensor], cache: Any) -> Any:
        return _Unpickler(self.outline, tensors, cache).load()

    def copy(self) -> "StageMessage":
        """Safe from the model's later changes in place."""
        return StageMessage(self.outline, [tensor.clone() for tensor in self.tensors])

    def open(self, cache: Any) -> Any:
        return self.unpack(self.tensors, cache)

    def header(self) -> tuple[bytes, list[tuple[Any, ...]]]:
        return self.outline, [(tuple(t.shape), t.dtype, t.is_cpu, t.requires_grad) for t in self.tensors]


class Arrival:
    """Receives into `blanks` that have been posted."""

    def __init__(self, comm: ProcessGroupCommunicator, blanks: list[torch.Tensor], stage: int) -> None:
        self._blanks = blanks
        self._waits = [comm.irecv(as_bytes(blank), stage) for blank in blanks if blank.numel()]

    def wait(self) -> list[torch.Tensor]:
        for wait in self._waits:
            wait()
        return self._blanks


def send_tensors(comm: ProcessGroupCommunicator, tensors: list[torch.Tensor], stage: int) -> list[Any]:
    """Returns what to wait for."""
    return [comm.isend(as_bytes(tensor.contiguous()), stage) for tensor in tensors if tensor.numel()]


@dataclasses.dataclass
class Forecast:
    """The tensors of the next message: those of the last two if they were alike. Both ends come to the same one."""

    specs: list[TensorSpec] = dataclasses.field(default_factory=list)
    last: list[TensorSpec] = dataclasses.field(default_factory=list)

    def note(self, specs: list[TensorSpec]) -> None:
        self.specs, self.last = specs if specs == self.last else [], specs


class ActivationLink:
    """A stage's messages to the next stage, and from the one before.

    A receive needs its shapes. To be posted before the header has come, it goes by the forecast. Where that is wrong,
    the sender first sends blanks of the expected shapes.
    """

    def __init__(self, comm: ProcessGroupCommunicator) -> None:
        self.comm = comm
        self._outgoing, self._incoming = Forecast(), Forecast()
        self._posted: Arrival | None = None

    def send(self, message: StageMessage) -> list[Any]:
        """Returns what to wait for."""
        outline, facts = message.header()
        header = pickle.dumps((outline, facts))
        raw = bytearray(len(header).to_bytes(LENGTH_BYTES) + header).ljust(FRAME_BYTES, b"\0")
        frame, rest = torch.frombuffer(raw, dtype=torch.uint8).tensor_split([FRAME_BYTES])
        # Copies, since the model may change its outputs in place while they are under way.
        copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in message.tensors]
        specs, expected = [TensorSpec(*each) for each in facts], self._outgoing.specs
        self._outgoing.note(specs)
        early, late = (copies, []) if specs == expected else (self._blanks(expected), copies)
        return send_tensors(self.comm, [frame, *early, rest, *late], self.comm.rank + 1)

    def post_receive(self) -> Arrival:
        """For a message that is sure to come, and that needs nothing more from this stage."""
        if self._posted is None:
            frame = torch.empty(FRAME_BYTES, dtype=torch.uint8, device="cpu")
            self._posted = Arrival(
                self.comm, [frame, *self._blanks(self._incoming.specs)], self.comm.rank - 1
            )
        return self._posted

    def receive(self) -> tuple[StageMessage, list[bool]]:
        """The message, and for each tensor whether the sender waits for its gradient."""
        comm, arrival, self._posted = self.comm, self.post_receive(), None
        frame, *tensors = arrival.wait()
        length = int.from_bytes(frame[:LENGTH_BYTES].numpy().tobytes())
        (rest,) = Arrival(
            comm, [frame.new_empty(max(LENGTH_BYTES + length - FRAME_BYTES, 0))], comm.rank - 1
        ).wait()
        outline, facts = pickle.loads(torch.cat([frame[LENGTH_BYTES:], rest]).numpy().data)
        specs = [TensorSpec(*each) for each in facts]
        if specs != self._incoming.specs:
            tensors = Arrival(comm, self._blanks(specs), comm.rank - 1).wait()
        self._incoming.note(specs)
        return StageMessage(outline, tensors), [spec.requires_grad for spec in specs]

    def _blanks(self, specs: list[TensorSpec]) -> list[torch.Tensor]:
        return [spec.allocate(self.comm.device) for spec in specs]


def broadcast(comm: Communicator, value: Any, stage: int, cache: Any = None) -> Any:
    """The `value` of `stage`, on all stages."""
    message = StageMessage.pack(value if comm.rank == stage else None)
    outline, facts = comm.broadcast_object(message.header(), stage)
    tensors = message.tensors or [TensorSpec(*each).allocate(comm.device) for each in facts]
    for tensor in (tensors := [tensor.contiguous() for tensor in tensors]):
        comm.broadcast_(tensor, stage)
    return StageMessage(outline, tensors).unpack(tensors, cache)
