"""What happens to running strategies at exit, and methods that use the current one."""

import functools
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from lockstep.internals.python import before_executors_stop, has_ended_normally
from lockstep.ranks import live

P = ParamSpec("P")
T = TypeVar("T")


def _finish_at_exit() -> None:
    for strategy in list(live.strategies):
        try:
            strategy.finish_background_work()
            strategy.training.history.end(has_ended_normally())
        except Exception:
            # Python would print the error of an exit hook, and still report success.
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)
    if live.strategies:
        # gloo's thread needs the GIL to drop the last collective's tensors, and aborts if Python has begun to end.
        time.sleep(0.1)


before_executors_stop(_finish_at_exit)


class also_on_class(Generic[P, T]):
    """A method that, called on the class, gets the current strategy as `self`, or None if there is none."""

    def __init__(self, method: Callable[Concatenate[Any, P], T]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: object, owner: type) -> Callable[P, T]:
        def bound(*args: P.args, **kwargs: P.kwargs) -> T:
            return self._method(instance or live.newest(), *args, **kwargs)

        return functools.update_wrapper(bound, self._method.__get__(owner))
