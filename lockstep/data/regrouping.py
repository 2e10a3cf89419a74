"""`accumulate(max_tokens=...)`: an update keeps its rows, and the ranks share them out anew."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lockstep.data import balance, rows
from lockstep.data.context import DataContext
from lockstep.data.counts import count_samples, count_tokens
from lockstep.data.iterators import HostWindow
from lockstep.data.rows import ModelTraits, Row
from lockstep.errors import ConfigError
from lockstep.pytree import rebuild

# The fixed cost of a micro-batch, in positions. About half of it is adding to the gradients.
OVERHEAD = {"cpu": 64, "cuda": 512}


class Costs(NamedTuple):
    """As multiples of what a position without a label costs. The defaults assume nothing."""

    # What a label adds, where only labelled positions go through the output layer.
    label: float = 0.0
    # The trained weights over those that each position reads. Every micro-batch adds to all their gradients.
    gradients: float = 1.0


class Summary(NamedTuple):
    """What a rank tells the others of its rows."""

    lengths: list[int]
    labels: list[int]
    costs: Costs
    pad_token: int | None
    is_left_padded: bool
    widest: int
    can_be_packed: bool
    fields: set[tuple[str, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regrouper:
    limit: int
    weight: Any
    traits: ModelTraits
    costs: Costs
    context: DataContext

    def __call__(self, host: HostWindow, weights: list[float]) -> tuple[HostWindow, list[float], int]:
        """This rank's new micro-batches, their weights, and the most that any rank has. Collective."""
        context, own = self.context, list[tuple[Row, float]]()
        try:
            own, summary = self._split(host.batches, weights)
            said: Any = summary
        except ConfigError as error:
            said = str(error)
        everyone = context.comm.allgather_object(said)
        if refusal := next((each for each in everyone if isinstance(each, str)), None):
            raise ConfigError(refusal)
        groups = context.mesh.ranks_by_batch()
        summaries = [everyone[group[0]] for group in groups]
        if len(set().union(*(each.fields for each in summaries))) > 1:
            rows.refuse("they have different fields. Give each batch the same ones")
        widest, is_left_padded = max(s.widest for s in summaries), any(s.is_left_padded for s in summaries)
        context.moves_left_padding |= is_left_padded
        trims = widest <= self.traits.trims_up_to
        if not trims and context.comm.rank == 0:
            context.warn_once(
                "This model's results depend on the padding of these batches, so max_tokens leaves it in place, and "
                "only shares the rows out evenly."
            )
        packs = trims and self._may_pack() and all(each.can_be_packed for each in summaries)
        # A model that keeps its left padding may read the last position, so none is added after it.
        pads = trims and (self.traits.has_relative_positions or not is_left_padded)
        width_of = functools.partial(self._width, most=self.traits.most_positions or widest) if pads else int
        plan = self._plan(summaries, packs, width_of if pads else None)
        mine = self._exchange(own, plan, sum(len(each.lengths) for each in summaries[: context.rank]))
        pad_token = next((s.pad_token for s in summaries if s.pad_token is not None), self.traits.pad_token)

        def join(members: list[Row]) -> Any:
            width = max(width_of(max(map(len, members))), context.mesh.sequence.size)
            return rebuild(
                host.spare, rows.packed(members) if packs else rows.padded(members, pad_token, width)
            )

        batches = [join([row for row, _ in group]) for group in mine]
        rounds, spare = max(map(len, plan)), host.spare
        if len(batches) < rounds:
            # Filler only has to make a pass, so one short row will do.
            spare = join([min(rows.split(spare, self.traits)[0], key=len)])
        regrouped = dataclasses.replace(host, batches=batches, spare=spare, sample_counts=None)
        return regrouped, [sum(weight for _, weight in group) for group in mine], rounds

    @property
    def _needs_few_shapes(self) -> bool:
        """cuDNN plans its attention anew for each shape."""
        return self.context.comm.device.type == "cuda"

    def _width(self, length: int, *, most: int) -> int:
        if not self._needs_few_shapes:
            return length
        return max(length, int(min(balance.usual_width(length), most, self.limit, self.traits.trims_up_to)))

    def _may_pack(self) -> bool:
        is_unsliced = self.context.mesh.sequence.size == 1
        return self.traits.keeps_packed_rows_apart and self.weight is count_tokens and is_unsliced

    def _split(self, batches: list[Any], totals: list[float]) -> tuple[list[tuple[Row, float]], Summary]:
        weigh, own, pad_token = self.weight or count_samples, list[tuple[Row, float]](), None
        for batch, total in zip(batches, totals, strict=True):
            parts, padding = rows.split(batch, self.traits)
            pad_token = pad_token if padding is None else padding
            weights = [float(weigh(rebuild(batch, rows.padded([row], 0)))) for row in parts]
            if not math.isclose(sum(weights), total, rel_tol=1e-5):
                rows.refuse(
                    "a batch's weight is not the sum of its rows'. Count samples or tokens, without padding"
                )
            own += zip(parts, weights, strict=True)
        return own, Summary(
            lengths=[len(row) for row, _ in own],
            labels=[rows.count_labels(row) for row, _ in own],
            costs=self.costs,
            pad_token=pad_token,
            is_left_padded=any(map(rows.is_left_padded, batches)),
            widest=max((batch["attention_mask"].shape[1] for batch in batches), default=0),
            can_be_packed=all(rows.can_be_packed(row) for row, _ in own),
            fields={tuple(sorted(batch)) for batch in batches},
        )

    def _plan(
        self, summaries: list[Summary], packs: bool, width_of: Callable[[int], int] | None
    ) -> list[list[balance.Group]]:
        """Without `width_of`, no row may get more padding."""
        lengths, ranks = [length for each in summaries for length in each.lengths], self.context.size
        # All ranks must work out one plan, whatever part of a model each holds.
        costs = summaries[0].costs
        extras = [round(costs.label * count) for each in summaries for count in each.labels]
        if packs:
            return balance.pack(lengths, ranks, self.limit, extras=extras)
        usual = OVERHEAD.get(self.context.comm.device.type, OVERHEAD["cuda"])
        overhead = round(usual * (1 + costs.gradients) / 2)
        return balance.balance_loads(
            list(map(width_of or int, lengths)),
            ranks,
            self.limit,
            overhead=overhead,
            pads=width_of is not None,
            extras=extras,
            has_few_counts=self._needs_few_shapes,
        )

    def _exchange(self, own: list[Any], plan: list[list[balance.Group]], first: int) -> list[list[Any]]:
        """Rows are numbered over all ranks, and this rank's from `first`. Ranks that share a batch each send theirs."""
        context, groups = self.context, self.context.mesh.ranks_by_batch()
        column = list(groups[context.rank]).index(context.comm.rank)
        outgoing: list[dict[int, Any]] = [{} for _ in range(context.comm.size)]
        for group, batches in zip(groups, plan, strict=True):
            wanted = (row for batch in batches for row in batch if 0 <= row - first < len(own))
            outgoing[group[column]] = {row: own[row - first] for row in wanted}
        arrived = {
            row: each for theirs in context.comm.alltoall_object(outgoing) for row, each in theirs.items()
        }
        return [[arrived[row] for row in batch] for batch in plan[context.rank]]
