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


def _is_large(call: fake_group.Call, ranks: int) -> bool:
    return call.nbytes > SMALL * (ranks if call.name.startswith("allgather") else 1)


def count(backend: str, ranks: int, is_lockstep: bool, frees: bool) -> dict[str, int]:
    fake_group.join_fake_group(ranks)
    if is_lockstep:
        contender = Lockstep(WORKLOAD, backend, create=fake_group.create_strategy)
    else:
        contender = bare_engine(WORKLOAD, backend, frees=frees)
    calls = fake_group.third_update(contender, contender.windows(4))
    large = [c.nbytes for c in calls if _is_large(c, ranks)]
    return {"large": len(large), "bytes": sum(large), "small": len(calls) - len(large)}


def compare(backend: str, ranks: int, bare_frees: bool = False) -> list[dict[str, int]]:
    """Lockstep's counts, and the bare engine's, which with `bare_frees` frees each block after use."""
    return [lockstep.launch(count, 1, backend, ranks, is_ours, bare_frees)[0] for is_ours in (True, False)]


def row(backend: str, ranks: int) -> list[object]:
    ours, bare = compare(backend, ranks)
    large, small = (f"{ours[kind]} / {bare[kind]}" for kind in ("large", "small"))
    return [backend, ranks, large, f"{ours['bytes'] / 1e6:.1f} / {bare['bytes'] / 1e6:.1f}", small]


def sent(backend: str, ranks: int, options: dict[str, Any]) -> int:
    """The bytes of Lockstep's large collectives that a rank sends in an update."""
    fake_group.join_fake_group(ranks)
    contender = Lockstep(WORKLOAD, backend, create=fake_group.create_strategy, **options)
    calls = fake_group.third_update(contender, contender.windows(4))
    return sum(call.sent for call in calls if _is_large(call, ranks))


def zero2_and_fsdp(ranks: int) -> list[int]:
    """Each reduces after every micro-batch: ZeRO-2 with one bucket, ZeRO-2 with small ones, and FSDP."""
    buckets = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2**21}}
    syncs = {"sync_each_batch": True, "reshard_after_forward": False}
    ways = [("zero2", {}), ("zero2", {"deepspeed_config": buckets}), ("fsdp", {"fsdp_config": syncs})]
    return [lockstep.launch(sent, 1, backend, ranks, options)[0] for backend, options in ways]


def main(
    backends: Backends = BACKENDS, ranks: Annotated[Any, commas("World sizes.", int)] = "8,64,1024"
) -> None:
    import_libraries()
    rows = itertools.starmap(row, itertools.product(backends, ranks))
    print_table(["Lockstep / bare", "ranks", "large collectives", "their MB", "small collectives"], rows)
    if "zero2" in backends:
        megabytes = ([size, *(each / 1e6 for each in zero2_and_fsdp(size))] for size in ranks)
        print_table(
            ["MB that a rank sends, at ranks", "zero2", "in small buckets", "fsdp, same syncs"], megabytes
        )
