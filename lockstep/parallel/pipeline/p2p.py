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


def send(comm: ProcessGroupCommunicator, message: StageMessage, stage: int) -> list[Any]:
    """Returns what to wait for."""
    header = pickle.dumps(message.header())
    raw = bytearray(len(header).to_bytes(LENGTH_BYTES) + header).ljust(FRAME_BYTES, b"\0")
    text = torch.frombuffer(raw, dtype=torch.uint8)
    # Copies, since the model may change its outputs in place while they are under way.
    copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in message.tensors]
    return send_tensors(comm, [text[:FRAME_BYTES], text[FRAME_BYTES:], *copies], stage)


def receive(comm: ProcessGroupCommunicator, stage: int) -> tuple[StageMessage, list[bool]]:
    """The message, and for each tensor whether the sender waits for its gradient."""
    (frame,) = receive_tensors(comm, [torch.empty(FRAME_BYTES, dtype=torch.uint8, device="cpu")], stage)
    length = int.from_bytes(frame[:LENGTH_BYTES].numpy().tobytes())
    (rest,) = receive_tensors(comm, [frame.new_empty(max(LENGTH_BYTES + length - FRAME_BYTES, 0))], stage)
    outline, facts = pickle.loads(torch.cat([frame[LENGTH_BYTES:], rest]).numpy().data)
    specs = [TensorSpec(*each) for each in facts]
    tensors = receive_tensors(comm, [spec.allocate(comm.device) for spec in specs], stage)
    return StageMessage(outline, tensors), [spec.requires_grad for spec in specs]


def send_tensors(comm: ProcessGroupCommunicator, tensors: list[torch.Tensor], stage: int) -> list[Any]:
    return [comm.isend(as_bytes(tensor.contiguous()), stage) for tensor in tensors if tensor.numel()]


def receive_tensors(
    comm: ProcessGroupCommunicator, blanks: list[torch.Tensor], stage: int
) -> list[torch.Tensor]:
    for blank in blanks:
        if blank.numel():
            comm.recv_(as_bytes(blank), stage)
    return blanks


def broadcast(comm: Communicator, value: Any, stage: int, cache: Any = None) -> Any:
    """The `value` of `stage`, on all stages."""
    message = StageMessage.pack(value if comm.rank == stage else None)
    outline, facts = comm.broadcast_object(message.header(), stage)
    tensors = message.tensors or [TensorSpec(*each).allocate(comm.device) for each in facts]
    for tensor in (tensors := [tensor.contiguous() for tensor in tensors]):
        comm.broadcast_(tensor, stage)
    return StageMessage(outline, tensors).unpack(tensors, cache)
