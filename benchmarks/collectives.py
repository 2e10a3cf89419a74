"""The collectives of one update in a large job, for Lockstep and the bare engines.

One process plays rank 0 of PyTorch's fake process group, which sends nothing.
"""

import itertools
from typing import Annotated, Any

# Once here, and not in each process that `compare` forks.
import transformers.models.llama.modeling_llama  # noqa: F401

import lockstep
from benchmarks.common import fake_group
from benchmarks.common.options import BACKENDS, Backends, commas
from benchmarks.common.peers import Lockstep, bare_engine
from benchmarks.common.processes import import_libraries
from benchmarks.common.reports import print_table
from benchmarks.common.workloads import LanguageModel

# Every first dimension divides by 1,024, so that padding doesn't blur the comparison.
WORKLOAD = LanguageModel(vocabulary=1024, width=1024, mlp_width=1024, layers=2, length=4)
# A collective is small if it carries at most this many bytes for each rank.
SMALL = 128


def count(backend: str, ranks: int, is_lockstep: bool, frees: bool) -> dict[str, int]:
    fake_group.join_fake_group(ranks)
    if is_lockstep:
        contender = Lockstep(WORKLOAD, backend, create=fake_group.create_strategy)
    else:
        contender = bare_engine(WORKLOAD, backend, frees=frees)
    calls = fake_group.third_update(contender, contender.windows(4))
    large = [c.nbytes for c in calls if c.nbytes > SMALL * (ranks if c.name.startswith("allgather") else 1)]
    return {"large": len(large), "bytes": sum(large), "small": len(calls) - len(large)}


def compare(backend: str, ranks: int, bare_frees: bool = False) -> list[dict[str, int]]:
    """Lockstep's counts, and the bare engine's, which with `bare_frees` frees each block after use."""
    return [lockstep.launch(count, 1, backend, ranks, is_ours, bare_frees)[0] for is_ours in (True, False)]


def row(backend: str, ranks: int) -> list[object]:
    ours, bare = compare(backend, ranks)
    large, small = (f"{ours[kind]} / {bare[kind]}" for kind in ("large", "small"))
    return [backend, ranks, large, f"{ours['bytes'] / 1e6:.1f} / {bare['bytes'] / 1e6:.1f}", small]


def main(
    backends: Backends = BACKENDS, ranks: Annotated[Any, commas("World sizes.", int)] = "8,64,1024"
) -> None:
    import_libraries()
    rows = itertools.starmap(row, itertools.product(backends, ranks))
    print_table(["Lockstep / bare", "ranks", "large collectives", "their MB", "small collectives"], rows)
