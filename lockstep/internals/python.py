"""The standard library's private names."""

import concurrent.futures.thread  # noqa: F401  (registers its own hook first, so that it runs after ours)
import threading
from collections.abc import Callable


def before_executors_stop(callback: Callable[[], None]) -> None:
    """Call `callback` when the interpreter begins to exit, while thread pools still take work.

    `atexit` comes too late for that.
    """
    threading._register_atexit(callback)  # type: ignore[attr-defined]
