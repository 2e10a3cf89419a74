"""One rank's host time for regrouping an update under `max_tokens`, and how level the ranks' work comes out.

The other ranks are simulated: their replies are made beforehand, and nothing is sent.
"""

import statistics
import time
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch

import lockstep
from benchmarks.common.options import Rounds, Size, commas
from benchmarks.common.reports import print_table, ratios, with_range
from benchmarks.common.workloads import pad_rows
from lockstep.data import balance, regrouping, rows
from lockstep.data.context import DataContext
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.mesh import ParallelMesh

LIMIT, LONGEST, BATCH_SIZE = 8192, 2048, 8
TRAITS = rows.ModelTraits(has_relative_positions=True, skips_padding=True)


class SimulatedRanks(Communicator):
    """Rank 0 of a job whose ranks have rows of these `lengths`."""

    def __init__(self, lengths: np.ndarray) -> None:
        super().__init__(rank=0, size=len(lengths), local_rank=0, local_size=1, device=torch.device("cpu"))
        self.lengths, self.loads = lengths, lengths.sum(1).tolist()
        self.replies: dict[int, list[list[float]]] = {}
        peers = balance.peer_group(lengths.sum(1), 0).tolist()
        self.samples = {rank: rows.split(self.batch(lengths[rank]), TRAITS).samples for rank in peers}

    @staticmethod
    def batch(lengths: np.ndarray) -> Any:
        return pad_rows([dict.fromkeys(("input_ids", "labels"), [1] * length) for length in lengths])

    def allgather_object(self, value: Any) -> list[Any]:
        return [value] * self.size

    def roll_call(self, call: str, values: Any = ()) -> list[list[float]]:
        if len(values) not in self.replies:
            has_loads = isinstance(values, regrouping.Facts)
            everyone = [values._replace(tokens=load) if has_loads else values for load in self.loads]
            self.replies[len(values)] = [list(map(float, each)) for each in everyone]
        return self.replies[len(values)]

    def exchange_with(self, _: object, values: dict[int, Any]) -> dict[int, Any]:
        if isinstance(values[0], regrouping.Summary):
            sizes = {
                rank: [(each.width, each.tokens, each.labels) for each in self.samples[rank]]
                for rank in values
            }
            return {rank: regrouping.Summary(sizes[rank], {}) for rank in values}
        return {rank: [(sample, 1.0) for sample in self.samples[rank]] for rank in values}


def seconds(comm: SimulatedRanks) -> float:
    context = DataContext(ParallelMesh(comm), lockstep.load_config("local"))
    regroup = regrouping.Regrouper(
        limit=LIMIT, weight=lockstep.count_tokens, traits=TRAITS, costs=regrouping.Costs(), context=context
    )
    batches = [comm.batch(part) for part in comm.lengths[0].reshape(-1, BATCH_SIZE)]
    weights, times = list(map(lockstep.count_tokens, batches)), []
    with mock.patch.object(regrouping, "exchange_with", comm.exchange_with):
        for _ in range(6):
            started = time.process_time()
            regroup(batches, weights, batches[0])
            times.append(time.process_time() - started)
    return statistics.median(times[1:])


def busiest(lengths: np.ndarray) -> float:
    """The tokens of the busiest rank of all, over the mean."""
    most, loads = 0, lengths.sum(1)
    for peers in {tuple(balance.peer_group(loads, rank)) for rank in range(len(lengths))}:
        own = lengths[list(peers)].flatten().tolist()
        overhead = regrouping.OVERHEAD["cuda"]
        plan = balance.balance_loads(
            own, len(peers), LIMIT, overhead=overhead, extras=own, is_padding_free=True
        )
        most = max(most, *(sum(own[row] for group in groups for row in group) for groups in plan))
    return most / loads.mean()


def main(
    ranks: Annotated[Any, commas("The sizes of the jobs.", int)] = (8, 64, 1024),
    rows: Size = 48,
    rounds: Rounds = 5,
) -> None:
    random, rows = np.random.default_rng(0), -(-rows // BATCH_SIZE) * BATCH_SIZE
    times: dict[int, list[float]] = {size: [] for size in ranks}
    loads: dict[int, list[tuple[float, float]]] = {size: [] for size in ranks}
    for _ in range(rounds):
        for size in ranks:
            # Like functions of source code: a median of 100 tokens, and a long tail.
            lengths = random.lognormal(4.6, 0.9, (size, rows)).astype(int).clip(2, LONGEST)
            times[size].append(seconds(SimulatedRanks(lengths)))
            loads[size].append((lengths.sum(1).max() / lengths.sum(1).mean(), busiest(lengths)))
    table = (
        [
            size,
            1e3 * statistics.median(own),
            with_range(ratios(own, times[ranks[0]])),
            *np.median(loads[size], 0),
        ]
        for size, own in times.items()
    )
    print_table(
        ["ranks", "ms", f"over {ranks[0]} ranks'", "busiest rank's tokens over the mean", "regrouped"], table
    )
