"""`max_tokens`: an update keeps its samples, and the ranks share them out anew."""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lockstep.data import balance, rows
from lockstep.data.context import DataContext
from lockstep.data.counts import count_samples
from lockstep.data.layouts import Layout, Path, refuse
from lockstep.data.rows import ModelTraits, Sample, SplitBatch
from lockstep.errors import ConfigError
from lockstep.ranks.peers import exchange_with

# The fixed cost of a micro-batch, in positions. About half of it is adding to the gradients.
OVERHEAD = {"cpu": 64, "cuda": 512}


class Costs(NamedTuple):
    """As multiples of what a position without a label costs. The defaults assume nothing."""

    # What a label adds, where only labelled positions go through the output layer.
    label: float = 0.0
    # The trained weights over those that each position reads. Every micro-batch adds to all their gradients.
    gradients: float = 1.0


class Facts(NamedTuple):
    """What a rank tells all others of its batches. Once they have met, each is an array with every rank's."""

    is_refused: Any = False
    layout: Any = 0
    widest: Any = 0
    is_left_padded: Any = False
    reads_padding: Any = False
    has_two_widths: Any = False
    tokens: Any = 0
    labels: Any = 0
    label_cost: Any = 0
    gradient_cost: Any = 0


class Summary(NamedTuple):
    """What a rank tells its peers: each sample's width, tokens and labels."""

    sizes: list[tuple[int, int, int]]
    fills: dict[Path, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regrouped:
    """This rank's part of a regrouped update."""

    batches: list[Any]
    weights: list[float]
    # The most micro-batches that any rank has, and one to copy filler from.
    rounds: int
    spare: Any
    layout: Layout
    skips_padding: bool
    # For each sample of each micro-batch, the global rank that it came from, and its number there.
    origins: list[list[tuple[int, int]]]
    peers: list[int]
    # The batches that this rank was given.
    given: list[SplitBatch]
    # Makes a batch of one short sample with this many positions, or gives None where the models can't take that.
    filler_of_width: Callable[[int], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regrouper:
    limit: int
    weight: Any
    traits: ModelTraits
    costs: Costs
    context: DataContext

    def __call__(self, batches: list[Any], weights: list[float] | None, spare: Any) -> Regrouped:
        """`spare` is any one batch, also where this rank has none. Collective."""
        context, traits = self.context, self.traits
        given, own, like, facts = self._meet(batches, weights, spare)
        widest, is_left_padded = int(facts.widest.max()), facts.is_left_padded.any()
        context.moves_left_padding |= bool(is_left_padded)
        trims = widest <= traits.trims_up_to
        if not trims and context.comm.rank == 0:
            context.warn_once(
                "This model's results depend on the padding of these batches, so max_tokens leaves it in place, and "
                "only shares the rows out evenly."
            )
        # A model that keeps its left padding may read the last position, so none is added after it.
        pads = trims and (traits.has_relative_positions or not is_left_padded)
        if facts.has_two_widths.any() and not pads:
            refuse(
                "this model's padding must stay as it is, and a sample's sequences differ in width. Pad them alike"
            )
        skips = bool(trims and traits.skips_padding and not facts.reads_padding.any())
        most = min(traits.most_positions or widest, traits.trims_up_to)
        is_rounded = pads and context.comm.device.type == "cuda" and not skips
        width_of = functools.partial(self._rounded, most=most) if is_rounded else int

        # All ranks must work out one plan, whatever part of a model each holds.
        costs = Costs(facts.label_cost[0], facts.gradient_cost[0])
        peers, is_everyone = self._peers(facts.tokens + costs.label * facts.labels)
        fills = {path: fill for each in given for path, fill in each.fills.items()}
        summary = Summary([(each.width, each.tokens, each.labels) for each, _ in own], fills)
        summaries = exchange_with(context.comm, dict.fromkeys(peers, summary))
        plan = self._plan(summaries, like.layout, costs, width_of, pads=bool(pads), skips=skips)
        mine = self._exchange(own, plan)
        rounds = max(map(len, plan.values()))
        if not is_everyone:
            rounds = int(max(context.comm.roll_call("regrouping", [rounds]))[0])

        fills = rows.usual_fills(like.layout, traits.pad_token)
        fills |= {path: fill for each in summaries.values() for path, fill in each.fills.items()}

        def join(samples: list[Sample], at_least: int = 0) -> Any:
            width = max(width_of(max(each.width for each in samples)), context.mesh.sequence.size, at_least)
            return rows.join(samples, spare, like.layout, fills, width)

        # Filler only has to make a pass, so one short sample will do.
        shortest = min(like.samples, key=lambda each: each.width)
        return Regrouped(
            batches=[join([sample for sample, _ in group]) for group in mine],
            weights=[sum(weight for _, weight in group) for group in mine],
            rounds=rounds,
            spare=join([shortest]),
            layout=like.layout,
            skips_padding=skips,
            origins=plan[context.comm.rank],
            peers=peers,
            given=given,
            filler_of_width=lambda width: join([shortest], width) if pads and width <= most else None,
        )

    def _rounded(self, width: int, *, most: float) -> int:
        """cuDNN plans its attention anew for each shape."""
        return max(width, int(min(balance.usual_width(width), most, self.limit)))

    def _meet(
        self, batches: list[Any], totals: list[float] | None, spare: Any
    ) -> tuple[list[SplitBatch], list[tuple[Sample, float]], SplitBatch, Facts]:
        """The split batches, their samples with each one's weight, one batch to go by, and all ranks' facts."""
        comm, refusal = self.context.comm, None
        try:
            given = [rows.split(batch, self.traits) for batch in batches]
            like = given[0] if given else rows.split(spare, self.traits)
            weighed = zip(given, batches, totals or itertools.repeat(None), strict=False)
            own = [pair for each in weighed for pair in self._weigh(*each)]
            widths = [{span.width for span in each.spans.values()} for each in given or [like]]
            facts = Facts(
                layout=zlib.crc32(like.layout.describe().encode())
                * all(e.layout == like.layout for e in given),
                widest=max(map(max, widths)),
                is_left_padded=any(each.is_left_padded for each in given),
                reads_padding=any(each.reads_padding for each in given),
                has_two_widths=any(len(each) > 1 for each in widths),
                tokens=sum(sample.tokens for sample, _ in own),
                labels=sum(sample.labels for sample, _ in own),
                label_cost=self.costs.label,
                gradient_cost=self.costs.gradients,
            )
        except ConfigError as error:
            refusal, facts = str(error), Facts(is_refused=True)
        facts = Facts(*np.array(comm.roll_call("regrouping", facts)).T)
        if facts.is_refused.any():
            raise ConfigError(comm.broadcast_object(refusal, int(facts.is_refused.argmax())))
        if not facts.layout.all() or np.ptp(facts.layout):
            refuse("they have different fields. Give each batch the same ones, of the same types")
        return given, own, like, facts

    def _weigh(self, split: SplitBatch, batch: Any, total: float | None) -> list[tuple[Sample, float]]:
        weights = [1.0] * len(split.samples)
        if self.weight not in (None, count_samples):
            fills = rows.usual_fills(split.layout, self.traits.pad_token) | split.fills
            alone = (rows.join([each], batch, split.layout, fills, each.width) for each in split.samples)
            weights = [float(self.weight(each)) for each in alone]
        if total is not None and not math.isclose(sum(weights), total, rel_tol=1e-5):
            refuse("a batch's weight is not the sum of its rows'. Count samples or tokens, without padding")
        return list(zip(split.samples, weights, strict=True))

    def _peers(self, loads: np.ndarray) -> tuple[list[int], bool]:
        """The global ranks that this one shares samples with, and whether those are all data-parallel ranks.

        Ranks that share a batch each send theirs.
        """
        ranks = np.asarray(self.context.mesh.data.ranks)
        members = balance.peer_group(loads[ranks], self.context.rank)
        return ranks[members].tolist(), len(members) == len(ranks)

    def _plan(
        self,
        summaries: dict[int, Summary],
        layout: Layout,
        costs: Costs,
        width_of: Callable[[int], int],
        *,
        pads: bool,
        skips: bool,
    ) -> dict[int, list[list[tuple[int, int]]]]:
        """For each peer its micro-batches, as the origins of their samples."""
        origins = [(rank, number) for rank, each in summaries.items() for number in range(len(each.sizes))]
        sizes = [size for each in summaries.values() for size in each.sizes]
        height, kind = sum(map(math.prod, layout.masks.values())), self.context.comm.device.type
        plan = balance.balance_loads(
            [width_of(width) * height for width, _, _ in sizes],
            len(summaries),
            self.limit,
            overhead=round(OVERHEAD.get(kind, OVERHEAD["cuda"]) * (1 + costs.gradients) / 2),
            pads=pads,
            extras=[round(costs.label * labels) + tokens * skips for _, tokens, labels in sizes],
            is_padding_free=skips,
            has_few_counts=kind == "cuda" and not skips,
        )
        return {
            rank: [[origins[index] for index in group] for group in groups]
            for rank, groups in zip(summaries, plan, strict=True)
        }

    def _exchange(self, own: list[Any], plan: dict[int, list[list[tuple[int, int]]]]) -> list[list[Any]]:
        comm = self.context.comm
        outgoing = {
            rank: {number: own[number] for group in groups for source, number in group if source == comm.rank}
            for rank, groups in plan.items()
        }
        arrived = exchange_with(comm, outgoing)
        return [[arrived[source][number] for source, number in group] for group in plan[comm.rank]]
