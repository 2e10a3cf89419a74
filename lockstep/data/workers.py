"""Loader workers that outlive a scheduler's warning.

Slurm sends SIGTERM to every process of a job. A worker that died of it would fail its rank before that has saved.
Workers still end with their loader, and with their rank.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

WARNING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@functools.cache
def _exit_notice(pid: int) -> Any:
    """It turns readable when the process `pid` exits. multiprocessing would wait for SIGTERM to end the workers."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    multiprocessing.util.Finalize(None, writer.send_bytes, [b""], exitpriority=0)
    return reader


@dataclasses.dataclass
class WorkerStart:
    """A `worker_init_fn` around the user's."""

    inner: Callable[[int], None] | None
    exit_notice: Any = None

    def __call__(self, worker: int) -> None:
        for number in WARNING_SIGNALS:
            # Unlike SIG_IGN, a handler is not passed on to programs that the dataset runs.
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNING_SIGNALS)
        threading.Thread(target=self._end_with_the_rank, daemon=True).start()
        if self.inner:
            self.inner(worker)

    def _end_with_the_rank(self) -> None:
        parent = os.getppid()
        while os.getppid() == parent and not self.exit_notice.poll(1):
            pass
        os._exit(0)


@contextlib.contextmanager
def starting_workers(loader: DataLoader) -> Iterator[None]:
    """Around `iter(loader)`, for a loader that is not the user's own object."""
    if not loader.num_workers:
        yield
        return
    if not isinstance(loader.worker_init_fn, WorkerStart):
        loader.worker_init_fn = WorkerStart(loader.worker_init_fn)
    loader.worker_init_fn.exit_notice = _exit_notice(os.getpid())
    # Workers are born with these blocked, until they have their handlers. A fork server would stay so.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else WARNING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
