"""Overlapping reads and writes on plain threads.

`concurrent.futures` executors refuse work once the interpreter begins to exit, and that is just when the
last background save is still running.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Sequence[T], width: int) -> list[R]:
    """Results in order. The first failure stops what has not begun, and is raised once all threads end."""
    queue = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                failures.append(error)

    helpers = []
    # Some Python versions start no threads during exit. The caller's own then does all the work.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(width, len(items)) - 1):
            helper = threading.Thread(target=work, name="lockstep-io")
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
