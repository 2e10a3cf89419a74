"""Parts that are plain values: schedulers, loaders, the user's own objects, RNG state."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import PartKind
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, rank_document
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.parts.live import LiveJob, Stateful
from lockstep.errors import CheckpointError, warn
from lockstep.pytree import tensors_in
from lockstep.rng import CPU, capture_rng_state, derive_seed, restore_rng_state, seed_rngs

# The parts that every checkpoint has.
RNG_STATE = ".generators"
LOSS_SCALER = ".loss_scaler"


@dataclasses.dataclass(frozen=True)
class Several:
    """A list of objects with state, such as the schedulers of a list of optimizers."""

    members: Sequence[Stateful]

    def state_dict(self) -> list[Any]:
        return [member.state_dict() for member in self.members]

    def load_state_dict(self, state: list[Any]) -> None:
        if not isinstance(state, list) or len(state) != len(self.members):
            raise ValueError(f"it is not that of a list of {len(self.members)} objects")
        for member, own in zip(self.members, state, strict=True):
            member.load_state_dict(own)


@dataclasses.dataclass(frozen=True)
class PlainDict:
    """A dict as a part. A load refills it in place, so that the user's own reference stays good."""

    entries: dict[Any, Any]

    def state_dict(self) -> dict[Any, Any]:
        return dict(self.entries)

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        if not isinstance(state, dict):
            raise ValueError(f"it is a {type(state).__name__}, not a dict")
        self.entries.clear()
        self.entries.update(state)


@dataclasses.dataclass
class ObjectPart(Part):
    """Anything with a state dict that is equal on all ranks."""

    kind: ClassVar[PartKind] = "object"
    target: Stateful

    def state_device(self) -> torch.device:
        # A module copies into its parameters and buffers, so their values need not lie on the GPU twice.
        module = self.target
        if isinstance(module, nn.Module) and type(module).load_state_dict is nn.Module.load_state_dict:
            own = [
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            ]
            if module.state_dict().keys() <= dict(own).keys():
                return CPU
        return super().state_device()

    def _state(self) -> Any:
        return self.target.state_dict()

    def capture(self) -> Capture:
        document = values.encode(self._state(), self.name)
        items = []
        for item in self._items(SHARED_DOCUMENT, document):
            # The text follows each rank's order of keys, so it can't be written in slices.
            if item.bulk and item.name != SHARED_DOCUMENT:
                shard = dataclasses.replace(item.shard, replica=self.comm.rank, replicas=self.comm.size)
                items.append(item._replace(shard=shard))
            elif self.comm.rank == 0:
                items.append(item)
        return Capture(items, document.fingerprint() if self.comm.size > 1 else "")

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        before = _copy_to_host(self.target.state_dict())
        return Restoration(
            lambda: self.target.load_state_dict(state), undo=lambda: self.target.load_state_dict(before())
        )


class CoordinatorPart(ObjectPart):
    def capture(self) -> Capture:
        # On all ranks, since reading a state may be collective.
        document = values.encode(self._state(), self.name)
        return Capture([] if self.comm.rank else self._items(SHARED_DOCUMENT, document))


class LoaderPart(ObjectPart):
    """A prepared loader. The state of its stream is each rank's own, in a document of its own."""

    target: Any

    def _state(self) -> Any:
        return self.target.state_dict() | {"stream": None}

    def capture(self) -> Capture:
        capture, stream = super().capture(), self.target.stream_state()
        if stream and self.target.saves_stream():
            try:
                document = values.encode(stream, f"{self.name}'s stream")
            except CheckpointError as error:
                warn(f"A resume will read this stream again from the start of the epoch. {error}")
                document = values.encode(stream | {"own": None}, self.name)
            capture.items += self._items(rank_document(self.target.stream_holder()), document)
        return capture

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        document = rank_document(self.target.stream_holder(reader.manifest.world_size))
        if document in reader.part(self.name).tensors:
            state["stream"] = reader.read_documents({self.name: document})[self.name]
        before = self.target.state_dict() | {"stream": self.target.stream_state()}
        return Restoration(
            lambda: self.target.load_state_dict(state), undo=lambda: self.target.load_state_dict(before)
        )


def _copy_to_host(state: Any) -> Callable[[], Any]:
    """Returns a function that gives `state` as it is now. Until then the copy takes no GPU memory."""
    on_gpu = [tensor for tensor in tensors_in(state) if tensor.is_cuda]
    parked = [(tensor.detach().cpu(), tensor.device) for tensor in on_gpu]
    snapshot = copy.deepcopy(
        state, {id(tensor): host for tensor, (host, _) in zip(on_gpu, parked, strict=True)}
    )
    return lambda: copy.deepcopy(snapshot, {id(host): host.to(device) for host, device in parked})


class PerRankPart(ObjectPart):
    kind = "per_rank"

    def capture(self) -> Capture:
        document = values.encode(self.target.state_dict(), self.name)
        return Capture(self._items(rank_document(self.comm.rank), document))

    def document(self, reader: Reader) -> str | None:
        if reader.manifest.world_size != self.comm.size:
            raise self._misfit(
                reader,
                f"That part has a state for each of {reader.manifest.world_size} ranks, and there are now "
                f"{self.comm.size}. Leave it out of the handle to resume at another world size.",
            )
        return rank_document(self.comm.rank)


@dataclasses.dataclass
class RngStatePart(Part):
    """This rank's own RNG state, and under "run" what else decides the later draws and their rounding."""

    kind = "per_rank"
    job: LiveJob

    def capture(self) -> Capture:
        with self.job.seeding.own_state():
            state = capture_rng_state(self.comm.device) | {"run": self.job.run_state()}
        return Capture(self._items(rank_document(self.comm.rank), values.encode(state, self.name)))

    def _has_own_state(self, reader: Reader) -> bool:
        saved = (reader.manifest.world_size, reader.manifest.data_parallel_size)
        return saved == (self.comm.size, self.job.mesh.data.size)

    def document(self, reader: Reader) -> str | None:
        return rank_document(self.comm.rank if self._has_own_state(reader) else 0)

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        def apply() -> None:
            job, manifest = self.job, reader.manifest
            seed = manifest.seed if job.seed is None else job.seed
            with job.seeding.own_state():
                # First in any case: the checkpoint may lack the RNG state of this kind of device.
                seed_rngs(derive_seed(seed, manifest.step, job.mesh.rng_rank), self.comm.device)
                if state and self._has_own_state(reader):
                    restore_rng_state(state, self.comm.device)
            # An imported checkpoint has no state.
            job.load_run_state(state and state.get("run"), manifest.step)

        return Restoration(apply)
