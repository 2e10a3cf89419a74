"""A weight, a gradient or an optimizer's moment of which each rank holds a shard, as the user reads and writes it."""

import abc
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import outside_torch_functions
from lockstep.patches import Patches
from lockstep.ranks.agreement import are_alike
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.requests import RequestKind, RequestServer
from lockstep.ranks.shared_tensors import gather_to_host
from lockstep.shards import Shard
from lockstep.strategies.guards.writes import adopt_values, different_writes_error, fingerprint

# Its first member says which kind of tensor it is. It is the same on all ranks.
Key = tuple[Hashable, ...]


class ShardedTensor(abc.ABC):
    # What an error offers to a rank that reads it alone.
    remedy = "strategy.full_state_dict"

    def __init__(
        self, ranks: "TensorRequests", key: Key, name: str, shape: Sequence[int], dtype: torch.dtype
    ):
        self.ranks, self.key, self.name = ranks, key, name
        self.shape, self.dtype = tuple(shape), dtype
        self.writes = 0
        # What the user holds of it, by id.
        self.aliases: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._blank: torch.Tensor | None = None

    @property
    def generation(self) -> tuple[int, int]:
        """It changes with the values."""
        return self.ranks.generation, self.writes

    @property
    def is_alive(self) -> bool:
        """False once the engine has dropped it. A copy that the user holds is then just that."""
        return self.ranks.is_open

    def blank(self) -> torch.Tensor:
        """Of the logical shape and type, with one element of memory."""
        if self._blank is None:
            filling = math.nan if self.dtype.is_floating_point else 0
            with torch.inference_mode(False):
                element = torch.full((), filling, dtype=self.dtype, device=self.ranks.comm.device)
                self._blank = element.expand(self.shape)
        return self._blank

    @abc.abstractmethod
    def shard(self) -> Shard:
        """Not collective."""

    def writable_shard(self) -> Shard | None:
        """Where a write to the shard, followed by `after_write`, is all that a change of the tensor takes."""
        return self.shard()

    def before_write(self) -> None:  # noqa: B027
        """Raise where a new value would not last."""

    def after_write(self) -> None:
        self.writes += 1

    def in_pass(self) -> torch.Tensor | None:
        """What stands for it while the model computes."""
        return None

    def local_copy(self) -> torch.Tensor | None:
        """A new full tensor, where reading takes no other rank."""
        return None

    def gather(self) -> torch.Tensor:
        """A new full tensor on the device. Collective."""
        full: Any = self.ranks.comm.gather_full(self.shard())
        return full

    def store(self, full: torch.Tensor) -> None:
        """Take the value that all ranks have. Not collective."""
        self.before_write()
        shard = self.shard()
        shard.like(raw_data(shard.data)).fill_from(full)
        self.after_write()

    def hand_out(self, full: torch.Tensor) -> None:  # noqa: B027
        """The user has got `full` as an ordinary tensor, where plain PyTorch would have given an alias."""

    def pass_on_writes(self) -> None:  # noqa: B027
        """Those to the copies that were handed out. Collective where there is one."""

    def with_gradient(self, full: torch.Tensor) -> torch.Tensor:
        """`full`, as a node of the graph through which a loss trains this tensor."""
        return full


class TensorRequests:
    """The collectives behind the reads and writes of one model's sharded tensors."""

    def __init__(
        self, comm: Communicator, server: RequestServer, patches: Patches, *, is_served: bool
    ) -> None:
        self.comm, self._server = comm, server
        self.is_served = is_served
        self.is_open = True
        # Whether `state_dict()` keeps its aliases, which read their values only when they are used.
        self.defers_state_dicts = False
        # Counts the changes that reach many tensors at once, as an update does.
        self.generation = 0
        # For each kind, the tensor that the rest of a key names.
        self.finders: dict[Hashable, Callable[..., ShardedTensor]] = {}
        # What this rank's waiting request brings with it.
        self._offer: Any = None
        self._read = server.register(RequestKind.READ, self._serve_read, patches, is_served=is_served)
        self._ask = server.register(RequestKind.READ, self._serve_question, patches, is_served=is_served)
        self._write = server.register(RequestKind.WRITE, self._serve_write, patches, is_served=is_served)
        self._share = server.register(
            RequestKind.STATE_DICT, self._serve_sharing, patches, is_served=is_served
        )
        patches.on_undo(setattr, self, "is_open", False)

    def _find(self, key: Key) -> ShardedTensor:
        return self.finders[key[0]](*key[1:])

    def read(self, tensor: ShardedTensor) -> torch.Tensor:
        return self._read(f"a read of {tensor.name}, {ON_ALL_RANKS} {tensor.remedy}", tensor.key)

    def _serve_read(self, key: Key, _: object) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad(), outside_torch_functions():
            return self._find(key).gather()

    def read_to_host(self, tensors: Sequence[ShardedTensor], call: str) -> list[torch.Tensor]:
        return self._share(call, [tensor.key for tensor in tensors])

    def _serve_sharing(self, keys: list[Key], askers: list[int]) -> list[torch.Tensor]:
        with torch.inference_mode(False), torch.no_grad(), outside_torch_functions():
            return gather_to_host(self.comm, [self._find(key).shard() for key in keys], askers)

    def all_write_shards(self, tensor: ShardedTensor, operation: Any, *, can: bool, operands: float) -> bool:
        """Whether all ranks are in this `operation`, with `operands` of one fingerprint, and `can` do it on shards."""
        self._offer = [can, operands]
        try:
            return self._ask(_writing(tensor), (tensor.key, operation))
        finally:
            self._offer = None

    def _serve_question(self, _: object, askers: list[int]) -> bool:
        if len(askers) < self.comm.size:
            return False
        answers = self.comm.roll_call("a write to sharded tensors", self._offer)
        return all(can and operands == answers[0][1] for can, operands in answers)

    def write(self, tensor: ShardedTensor, full: torch.Tensor) -> None:
        self._offer = full.detach()
        try:
            self._write(_writing(tensor), tensor.key)
        finally:
            self._offer = None

    def _serve_write(self, key: Key, askers: list[int]) -> None:
        tensor, comm = self._find(key), self.comm
        with torch.inference_mode(False), torch.no_grad(), outside_torch_functions():
            has_asked = comm.rank in askers
            found = comm.roll_call(
                "a write to sharded tensors", [float(fingerprint(self._offer)) if has_asked else 0]
            )
            are_equal = all(are_alike(found[askers[0]], found[rank]) for rank in askers)
            if not (are_equal or self._server.takes_first_write):
                raise different_writes_error([tensor.name])
            full = (
                self._offer
                if has_asked
                else torch.empty(tensor.shape, dtype=tensor.dtype, device=comm.device)
            )
            if len(askers) < comm.size or any(found[rank] != found[0] for rank in askers):
                full = full.to(comm.device, tensor.dtype, copy=True)
                compares = has_asked and not self._server.takes_first_write
                if not adopt_values(comm, full, askers[0], compares=compares):
                    raise different_writes_error([tensor.name])
            tensor.store(full)


ON_ALL_RANKS = "which is sharded, so do that on all ranks or use"


def _writing(tensor: ShardedTensor) -> str:
    return f"a write to {tensor.name}, {ON_ALL_RANKS} strategy.edit"
