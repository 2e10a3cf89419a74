"""What the bar, TensorBoard and the figures behind them cost, and the operations over the usual formula.

The cost is far below a shared machine's noise, so it is timed directly: around each of Lockstep's calls that watch.
"""

import contextlib
import os
import pty
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

import lockstep
from benchmarks.common.options import BACKENDS, Backends, Updates
from benchmarks.common.peers import Lockstep
from benchmarks.common.processes import CPU_RANKS, import_libraries, silence_libraries
from benchmarks.common.reports import print_table
from benchmarks.common.workloads import LLAMA_4M, WARM_UP_UPDATES, LanguageModel
from lockstep import spans
from lockstep.monitoring.monitor import Monitor
from lockstep.patches import do_nothing, patched
from lockstep.ranks.process_group import ProcessGroupCommunicator

# One of them has a report.
COUNTED_UPDATES = 10
LAYOUTS = {
    "tensor parallel": {"tensor_parallel_size": 2},
    "pipeline parallel": {"pipeline_parallel_size": 2},
    "sequence parallel": {"sequence_parallel_size": 2},
    "recomputed, fused loss": {"activation_checkpointing": True, "fused_loss": True},
}


def formula(llama: LanguageModel, data_parallel_size: int) -> int:
    """6 N + 12 L H Q T for each token, where N leaves out the embedding."""
    config, width = llama.config(), llama.width
    attention = 2 * width * width + 2 * width * config.num_key_value_heads * config.head_dim
    weights = llama.layers * (attention + 3 * width * config.intermediate_size) + width * llama.vocabulary
    tokens = data_parallel_size * llama.accumulation * llama.batch_size * llama.length
    return tokens * (6 * weights + 12 * llama.layers * width * llama.length)


class Stopwatch:
    seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            self.seconds += time.perf_counter() - began
            return result

        return timed


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.namespace == "c10d"
        return function(*args, **(kwargs or {}))


def count_collectives(update: Callable[[], Any]) -> float:
    """For each update, with the roll calls that go over sockets."""
    roll_call = ProcessGroupCommunicator.roll_call

    def counted(*args: Any) -> Any:
        collectives.count += 1
        return roll_call(*args)

    with Collectives() as collectives, patched(ProcessGroupCommunicator, "roll_call", counted):
        for _ in range(COUNTED_UPDATES):
            update()
    return collectives.count / COUNTED_UPDATES


@contextlib.contextmanager
def in_terminal() -> Iterator[Callable[[], None]]:
    """Yields the function that empties it."""
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    os.environ["TERM"] = "xterm-256color"

    def empty() -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(screen, 2**16)

    with open(terminal, "w") as file, patched(sys, "stderr", file):
        yield empty


def cost(backend: str, updates: int, folder: str) -> list[Any]:
    silence_libraries()
    watch = Stopwatch()
    for kind, name in [
        (spans.Span, "__enter__"),
        (spans.Span, "__exit__"),
        (Monitor, "around_call"),
        (Monitor, "after_step"),
    ]:
        setattr(kind, name, watch.around(getattr(kind, name)))
    ours = Lockstep(LLAMA_4M, backend, log_with="tensorboard", log_dir=folder, peak_flops=1e11)
    ours.windows(total := WARM_UP_UPDATES + updates + 2 * COUNTED_UPDATES)
    bar, advance = ours.strategy.progress(range(total)), watch.around(next)
    with in_terminal() as empty_terminal, contextlib.closing(bar):

        def update() -> None:
            advance(bar)
            empty_terminal()
            ours.update()

        for _ in range(WARM_UP_UPDATES):
            update()
        first, watch.seconds = watch.seconds, 0.0
        ours.strategy.stats()
        for _ in range(updates):
            update()
        spent, stats = watch.seconds / updates, ours.strategy.stats()
        watched = count_collectives(update)
    with patched(Monitor, "after_step", do_nothing), patched(spans, "recorders", []):
        unwatched = count_collectives(ours.update)
    share, flops = spent / stats.seconds_per_update, stats.flops_per_update / formula(LLAMA_4M, CPU_RANKS)
    return [backend, first, 1e3 * spent, f"{share:.2%}", f"{watched:g} / {unwatched:g}", f"{flops:.4f}"]


def operations(layout: str) -> list[str]:
    silence_libraries()
    ours = Lockstep(LLAMA_4M, "fsdp", **LAYOUTS[layout])
    ours.windows(1)
    ours.strategy.forward_backward(next(ours.reader), lambda batch: ours.model(**batch).loss)
    ours.step()
    expected = formula(LLAMA_4M, ours.strategy.data_parallel_size())
    return [layout, f"{ours.strategy.stats().flops_per_update / expected:.4f}"]


def main(backends: Backends = BACKENDS, updates: Updates = 50) -> None:
    import_libraries()
    with tempfile.TemporaryDirectory() as folder:
        headings = ["coordinator", "s at the start", "ms an update", "of its time", "collectives, on / off"]
        rows = (lockstep.launch(cost, CPU_RANKS, backend, updates, folder)[0] for backend in backends)
        print_table([*headings, "operations over the formula"], rows)
    rows = (lockstep.launch(operations, CPU_RANKS, layout)[0] for layout in LAYOUTS)
    print_table(["FSDP", "operations over the formula"], rows)
