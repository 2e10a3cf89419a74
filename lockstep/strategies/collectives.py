"""The members of a strategy that tell a rank where it is, and let it talk to the others."""

import builtins
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from lockstep.errors import ConfigError, RankMismatchError, suggest
from lockstep.ranks.team import Team

T = TypeVar("T")

OPERATIONS = ("sum", "mean", "min", "max")


class Collectives:
    """Collectives span all ranks. Ranks that are in different ones raise `RankMismatchError`."""

    @property
    def team(self) -> Team:
        raise NotImplementedError

    def rank(self) -> int:
        return self._place.rank

    def size(self) -> int:
        return self._place.size

    def local_rank(self) -> int:
        return self._place.local_rank

    def local_size(self) -> int:
        return self._place.local_size

    def is_coordinator(self) -> bool:
        return self.rank() == 0

    @property
    def device(self) -> torch.device:
        return self._place.device

    # The team, for questions that still have an answer after `shutdown`.
    _place: Team

    def barrier(self) -> None:
        self.team.roll_call("barrier")

    def allreduce(self, t: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """A new tensor: the "sum", "mean", "min" or "max" of `t` over all ranks."""
        _require_tensor(t, 'allreduce(tensor, op="sum")')
        if op not in OPERATIONS:
            raise ConfigError(f"allreduce has no op {op!r}. {suggest(op, OPERATIONS)}")
        self.team.roll_call(f"allreduce ({op}) of {_describe(t)}")
        # Neither NCCL nor gloo reduces these two types.
        result = t.detach().to(torch.int64 if t.dtype in (torch.bool, torch.int16) else t.dtype, copy=True)
        self.team.allreduce_(result, "sum" if op == "mean" else op)
        if op == "mean":
            return result / self.size()
        # Adding booleans counts them, as `torch.sum` does.
        return result if op == "sum" and t.dtype == torch.bool else result.to(t.dtype)

    def broadcast(self, t: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Overwrite `t` with that of rank `src`, and return it."""
        _require_tensor(t, "broadcast(tensor, src=0), or broadcast_object(value)")
        if type(src) is not int or not 0 <= src < self.size():
            raise ConfigError(f"broadcast's src must be a rank from 0 to {self.size() - 1}, not {src!r}.")
        self.team.roll_call(f"broadcast from rank {src} of {_describe(t)}")
        self.team.broadcast_(t, src)
        return t

    def allgather(self, t: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, in rank order. Their shapes may differ."""
        _require_tensor(t, "allgather(tensor), or allgather_object(value)")
        self.team.roll_call(f"allgather of {t.device.type} tensors")
        return self.team.allgather(t)

    def broadcast_object(self, v: T, name: str | None = None) -> T:
        """The coordinator's `v`. A `name` must be the same on all ranks, and appears in errors."""
        if not isinstance(name, str | None):
            raise ConfigError(
                f"broadcast_object's second argument is a name, not {name!r}. It always sends from the "
                "coordinator: call it as broadcast_object(value)."
            )
        self.team.roll_call(f"broadcast_object ({name})" if name else "broadcast_object")
        return self.team.broadcast_object(v)

    def allgather_object(self, v: T) -> list[T]:
        return self.team.exchange("allgather_object", v)

    def return_first(self, fn: Callable[..., T]) -> Callable[..., T | None]:
        """Wrap `fn` so that all ranks run it, and only the coordinator gets its result."""
        if not callable(fn):
            raise ConfigError(
                f"return_first wraps a function, not {fn!r}. Call it as return_first(fn)(*args)."
            )

        @functools.wraps(fn)
        def wrapped(*args: Any, **kwargs: Any) -> T | None:
            result = fn(*args, **kwargs)
            return result if self.is_coordinator() else None

        return wrapped

    @contextlib.contextmanager
    def coordinator_first(self) -> Iterator[None]:
        """The other ranks enter once the coordinator has left, as for a download into a shared cache."""
        if not self.is_coordinator():
            if self.team.roll_call("coordinator_first", [False])[0][0]:
                raise RankMismatchError("The coordinator failed inside coordinator_first: see its error.")
            yield
            return
        try:
            yield
        except Exception as error:
            # After a mismatch the others have had the same error, and wait no more.
            if not isinstance(error, RankMismatchError):
                self.team.roll_call("coordinator_first", [True])
            raise
        self.team.roll_call("coordinator_first", [False])

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the coordinator only."""
        if self.is_coordinator():
            builtins.print(*args, **kwargs)


def _require_tensor(value: object, right_call: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise ConfigError(f"Expected a tensor, not a {type(value).__name__}. Call it as {right_call}.")


def _describe(tensor: torch.Tensor) -> str:
    return f"a {tensor.device.type} tensor {tuple(tensor.shape)} of {tensor.dtype}"
