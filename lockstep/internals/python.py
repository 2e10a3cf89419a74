"""The standard library's private names."""

import atexit
import concurrent.futures.thread  # noqa: F401  (registers its own hook first, so that it runs after ours)
import ctypes
import dis
import sys
import threading
import types
import weakref
from collections.abc import Callable


def before_executors_stop(callback: Callable[[], None]) -> None:
    """Call `callback` when the interpreter begins to exit, while thread pools still take work.

    `atexit` comes too late for that.
    """
    threading._register_atexit(callback)  # type: ignore[attr-defined]


_main_frame: types.FrameType | None = None


def watch_main_program() -> None:
    """Keep the outermost frame of the main thread, for `has_ended_normally`."""
    global _main_frame
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    _main_frame = frame


def thread_frames() -> dict[int, types.FrameType]:
    """The innermost frame of each thread that is running Python code."""
    return sys._current_frames()


def has_ended_normally() -> bool | None:
    """At exit. None after `sys.exit`, whose code Python tells no exit hook."""
    if hasattr(sys, "last_value"):
        return False
    if _main_frame and dis.opname[_main_frame.f_code.co_code[_main_frame.f_lasti]].startswith("RETURN"):
        return True
    return None


def spare_at_exit(value: object) -> None:
    """If `value` is still alive when the interpreter exits, its destructor is never run."""
    reference = weakref.ref(value)
    atexit.register(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference())))
