"""What a checkpoint needs from a running job. Strategies provide it; nothing here knows a backend."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import torch

from lockstep.checkpointing.background import BackgroundSaves
from lockstep.checkpointing.history import History
from lockstep.data.seeding import Seeding
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.mesh import ParallelMesh
from lockstep.shards import Shard


class LiveModel(Protocol):
    """A prepared model, trained or frozen."""

    # The user's own module, with its plain names. Its parameters may be sharded.
    module: torch.nn.Module
    # State-dict keys of tied tensors, each with the key in `shards()` that it shares.
    aliases: dict[str, str]
    # The type that each key of `shards()` had before `prepare`.
    arrival_dtypes: dict[str, torch.dtype]
    # Keys of `shards()` that are buffers. Replicas of these may differ, and rank 0's count.
    buffer_names: frozenset[str]
    # Keys of `shards()` that are parameters which no optimizer trains.
    frozen_names: frozenset[str]

    @property
    def is_offloaded(self) -> bool:
        """Whether it is inside `strategy.offloaded`. Shards from before a change of that are no longer live."""

    def shards(self) -> dict[str, Shard]:
        """This rank's shard of each distinct parameter's master weights and each persistent buffer."""

    def require_agreed_weights(self, call: str) -> None:
        """Raise `CheckpointError` where a write was lost, or the ranks' replicas have drifted apart. Collective."""

    def require_writable(self) -> None:
        """Raise where new weights would not last."""

    def extra_state(self) -> dict[str, Any]:
        """What modules return from `get_extra_state` or add to their own state dicts, by key."""

    def without_hooked(self, keys: Iterable[str]) -> list[str]:
        """Of these keys of extra state, those that no module's own state-dict code could have added."""

    def frozen_extra_state(self) -> dict[str, torch.Tensor]:
        """The part of it that belongs to frozen weights: the scales of quantized ones."""

    def load_extra_state(self, state: dict[str, Any]) -> None:
        """What `state` lacks stays as it is."""

    def copy_of(self, part: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        """A plain copy of a submodule, with these full parameters by key."""

    def publish(self) -> None:
        """After writing into `shards()`: make the model compute with the new values. Collective."""


class LiveOptimizer(Protocol):
    """A prepared optimizer, seen by parameter names."""

    # The algorithm's name, such as "AdamW". Kernels for the same algorithm share it.
    algorithm: str
    model: LiveModel
    # Itself, or the optimizers of a list.
    members: list[Any]

    def groups(self) -> list[dict[str, Any]]:
        """Each group's settings, without the choice of kernel, and its parameters' names as "params"."""

    def state(self) -> dict[str, dict[str, Any]]:
        """By parameter name and key: a `Shard` for element-wise state, else a value equal on all ranks.

        A parameter that has an owner is listed there alone.
        """

    def owners(self) -> dict[str, int]:
        """For each parameter whose whole state lies on one rank, that rank."""

    def holds(self, parameter: str) -> bool:
        """Whether this rank keeps any of its state."""

    def allocate(self, parameter: str, key: str, dtype: torch.dtype) -> Shard:
        """Memory into which to read this rank's shard of one element-wise state. Nothing live changes."""

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        """Replace settings and all state, given in the forms above with shards from `allocate`."""


class LiveAverage(Protocol):
    """An average of a prepared model's trained weights."""

    model: Any
    updates: int

    def shards(self) -> dict[str, Shard]: ...


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class LiveJob(Protocol):
    """The strategy, as a checkpoint handle sees it."""

    mesh: ParallelMesh
    seed: int | None
    seeding: Seeding
    # A `Stateful` that is equal on all ranks, and loads whatever precision it was saved under.
    loss_scaler: Any
    history: History
    background_saves: BackgroundSaves

    @property
    def comm(self) -> Communicator: ...

    def live_model(self, candidate: object) -> LiveModel | None:
        """The prepared model that `candidate` is, if it is one."""

    def refresh(self, module: torch.nn.Module, also_trained: Collection[str] = ()) -> bool:
        """Prepare a model again if its parameters have changed, or to train those named. Collective if it does."""

    def live_optimizer(self, candidate: object) -> LiveOptimizer | None: ...

    def live_average(self, candidate: object) -> LiveAverage | None: ...

    def is_mid_update(self) -> bool:
        """Whether some model on this rank has had a `backward` and no `step` or `zero_grad` since."""

    def discard_gradients(self) -> None: ...

    def run_state(self) -> dict[str, Any]:
        """What the random numbers of later windows, and the rounding of their gradients, depend on."""

    def load_run_state(self, state: dict[str, Any] | None, step: int) -> None:
        """`state` is None for a checkpoint that has none."""

    def on_shutdown(self, callback: Any) -> None:
        """Call `callback()` at `shutdown` or normal exit, while collectives still work. Its error is raised."""
