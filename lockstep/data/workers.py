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

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lockstep.rng import capture_rng_state, restore_rng_state

WARNING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
RNG_STATE = "lockstep_rng_state"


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
    saves_rng: bool = False

    def __call__(self, worker: int) -> None:
        for number in WARNING_SIGNALS:
            # Unlike SIG_IGN, a handler is not passed on to programs that the dataset runs.
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNING_SIGNALS)
        threading.Thread(target=self._end_with_the_rank, daemon=True).start()
        if self.inner:
            self.inner(worker)
        if self.saves_rng and (info := get_worker_info()):
            _add_rng_to_state(info.dataset)

    def _end_with_the_rank(self) -> None:
        parent = os.getppid()
        while os.getppid() == parent and not self.exit_notice.poll(1):
            pass
        os._exit(0)


def _add_rng_to_state(dataset: Any) -> None:
    """torchdata saves the state of a worker's dataset, and would start the worker's random numbers over."""
    save, load = getattr(dataset, "state_dict", None), getattr(dataset, "load_state_dict", None)
    # A stream with no state is read again, which draws the same numbers.
    if not hasattr(dataset, "__dict__") or (isinstance(dataset, IterableDataset) and not (save and load)):
        return

    def load_state_dict(state: Any) -> None:
        if isinstance(state, dict) and RNG_STATE in state:
            restore_rng_state(state[RNG_STATE])
            state = state["dataset"]
        if load:
            load(state)

    vars(dataset).update(
        state_dict=lambda: {"dataset": save() if save else None, RNG_STATE: capture_rng_state()},
        load_state_dict=load_state_dict,
    )


@contextlib.contextmanager
def starting_workers(loader: DataLoader, *, saves_rng: bool = False) -> Iterator[None]:
    """Around `iter(loader)`, for a loader that is not the user's own object."""
    if not loader.num_workers:
        yield
        return
    if not isinstance(loader.worker_init_fn, WorkerStart):
        loader.worker_init_fn = WorkerStart(loader.worker_init_fn, saves_rng=saves_rng)
    loader.worker_init_fn.exit_notice = _exit_notice(os.getpid())
    # Workers are born with these blocked, until they have their handlers. A fork server would stay so.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else WARNING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
