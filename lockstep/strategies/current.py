"""Which strategies are alive in this process."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from lockstep.errors import LockstepError

if TYPE_CHECKING:
    from lockstep.strategies.base import DistributedStrategy

P = ParamSpec("P")
T = TypeVar("T")

live: list[Any] = []
# A forked child shares none of its parent's connections.
os.register_at_fork(after_in_child=live.clear)


def current_strategy() -> "DistributedStrategy":
    """The newest strategy that has not been shut down."""
    if not live:
        raise LockstepError("No strategy is running in this process. Call lockstep.create_strategy first.")
    return live[-1]


class also_on_class(Generic[P, T]):
    """A method that, called on the class, gets the current strategy as `self`, or None if there is none."""

    def __init__(self, method: Callable[Concatenate[Any, P], T]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: object, owner: type) -> Callable[P, T]:
        def bound(*args: P.args, **kwargs: P.kwargs) -> T:
            return self._method(instance or (live[-1] if live else None), *args, **kwargs)

        return functools.update_wrapper(bound, self._method.__get__(owner))
