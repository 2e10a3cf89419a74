"""Lockstep's speed over the bare engine's and Accelerate's, with the three taking turns at every update.

A shared machine's speed drifts between the processes of `training` by more than the differences in question.
Here each ratio compares updates that ran within a second of each other, in the same processes.
"""

import lockstep
from benchmarks.common.options import BACKENDS, Backends, Updates
from benchmarks.common.peers import Accelerate, Lockstep, bare_engine
from benchmarks.common.processes import CPU_RANKS, import_libraries, silence_libraries
from benchmarks.common.reports import print_table, ratios, with_interval
from benchmarks.common.timing import take_turns
from benchmarks.common.workloads import LLAMA_4M, WARM_UP_UPDATES


def compare(backend: str, updates: int) -> list[str]:
    silence_libraries()
    bare, ours, accelerate = (kind(LLAMA_4M, backend) for kind in (bare_engine, Lockstep, Accelerate))
    windows = ours.windows(WARM_UP_UPDATES + updates)
    own, *others = take_turns([ours.update, bare.update, accelerate.update], windows)
    return [backend, *(with_interval(ratios(theirs, own)[WARM_UP_UPDATES:]) for theirs in others)]


def main(backends: Backends = BACKENDS, updates: Updates = 100) -> None:
    import_libraries()
    rows = (lockstep.launch(compare, CPU_RANKS, backend, updates)[0] for backend in backends)
    print_table(["Lockstep's tokens/s", "over the bare engine", "over Accelerate"], rows)
