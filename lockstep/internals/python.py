"""The standard library's private names."""

import atexit
import concurrent.futures.thread  # noqa: F401  (registers its own hook first, so that it runs after ours)
import ctypes
import threading
import weakref
from collections.abc import Callable


def before_executors_stop(callback: Callable[[], None]) -> None:
    """Call `callback` when the interpreter begins to exit, while thread pools still take work.

    `atexit` comes too late for that.
    """
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def spare_at_exit(value: object) -> None:
    """If `value` is still alive when the interpreter exits, its destructor is never run."""
    reference = weakref.ref(value)
    atexit.register(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference())))
