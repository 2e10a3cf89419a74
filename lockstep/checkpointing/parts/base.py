"""What every kind of part does: become tensors, and come back from them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import PartKind, from_bytes
from lockstep.checkpointing.format.planning import SLICE_BYTES, Item
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request
from lockstep.errors import CheckpointError, ConfigError
from lockstep.ranks.communicator import Communicator
from lockstep.shards import Shard


@dataclasses.dataclass
class Capture:
    items: list[Item]
    # What must be equal on all ranks.
    fingerprint: str = ""


@dataclasses.dataclass
class Restoration:
    """A load that has been checked and has changed nothing yet. `apply` follows the reads."""

    apply: Callable[[], object]
    requests: list[Request] = dataclasses.field(default_factory=list)
    undo: Callable[[], object] | None = None
    # For the log: this job's settings that it replaces, and what `strict=False` leaves out.
    replaced: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    strict: bool = True
    hyperparameters: str = "saved"

    def __post_init__(self) -> None:
        if not isinstance(self.strict, bool):
            raise ConfigError(f"strict is True or False, but got {self.strict!r}.")
        if self.hyperparameters not in ("saved", "current"):
            raise ConfigError(f"hyperparameters is 'saved' or 'current', but got {self.hyperparameters!r}.")


@dataclasses.dataclass
class Part(abc.ABC):
    kind: ClassVar[PartKind]
    name: str
    comm: Communicator
    # Those of the load that is under way.
    options: LoadOptions = dataclasses.field(default=LoadOptions(), kw_only=True)

    @property
    def needs_saved_state(self) -> bool:
        """If not, `prepare` gets None where the checkpoint lacks this part."""
        return True

    def exchange_facts(self, *, loads: bool) -> None:  # noqa: B027
        """Whatever `capture` and `prepare` need from the other ranks. Collective, unlike those."""

    @abc.abstractmethod
    def capture(self) -> Capture: ...

    def document(self, reader: Reader) -> str | None:
        """The name of the document that this rank needs."""
        return SHARED_DOCUMENT

    def state_device(self) -> torch.device:
        """Where to put the document's tensors that were saved from a GPU."""
        return self.comm.device

    @abc.abstractmethod
    def prepare(self, reader: Reader, state: Any) -> Restoration: ...

    def _items(self, name: str, document: values.EncodedState) -> list[Item]:
        return document_items(self.name, name, document)

    def _misfit(self, reader: Reader, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint at {reader.folder} does not fit {self.name!r}, and nothing was changed. "
            f"{problem}"
        )


def document_items(part: str, name: str, document: values.EncodedState) -> list[Item]:
    """The whole document, for this rank to write."""
    tensors = {name: from_bytes(document.text())}
    tensors |= {f"{name}/{place}": tensor for place, tensor in document.tensors.items()}
    return [
        Item(part, key, Shard(shape=tuple(tensor.shape), data=tensor), bulk=tensor.nbytes >= SLICE_BYTES)
        for key, tensor in tensors.items()
    ]
