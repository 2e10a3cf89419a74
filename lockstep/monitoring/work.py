"""Adding up what this rank's calls of models have worked on. Operations are counted only once they are asked for."""

import collections
import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from lockstep.monitoring.calls import Call, Lengths
from lockstep.monitoring.costs import Amounts, CallCost
from lockstep.monitoring.replica import Model

# A job that never steps keeps no more than these.
MOST_CALLS_IN_AN_UPDATE = 4096


@dataclasses.dataclass
class Work:
    """The sums over all finished updates."""

    by_cost: dict[CallCost, Amounts] = dataclasses.field(default_factory=dict)
    # Of trained models' calls, without and with the padding that was computed.
    tokens: float = 0
    positions: float = 0

    def copy(self) -> "Work":
        return Work(dict(self.by_cost), self.tokens, self.positions)

    def flops_since(self, earlier: "Work", device: torch.device, *, warns: bool) -> float:
        flops = 0.0
        for cost, now in self.by_cost.items():
            if now != (then := earlier.by_cost.get(cost, Amounts())):
                each = cost.per_amount(device, warns=warns)
                flops += sum(unit * (new - old) for unit, new, old in zip(each, now, then, strict=True))
        return flops


class WorkTally:
    def __init__(self) -> None:
        self.done = Work()
        self._costs: weakref.WeakKeyDictionary[Any, dict[Hashable, CallCost]] = weakref.WeakKeyDictionary()
        self._pending: collections.deque[tuple[CallCost, Lengths, int, bool, bool]] = collections.deque(
            maxlen=MOST_CALLS_IN_AN_UPDATE
        )

    def add(
        self,
        model: Model,
        module: nn.Module,
        method: str,
        args: Any,
        kwargs: dict[str, Any],
        *,
        is_packed: bool,
    ) -> None:
        """A frozen model counts only where a gradient flows through it."""
        call = Call(module, method, args, kwargs)
        if model.trained or any(tensor.requires_grad for tensor in call.tensors):
            costs = self._costs.setdefault(model, {})
            if call.kind not in costs:
                costs[call.kind] = CallCost(model, module, method, call)
            self._pending.append(
                (costs[call.kind], call.lengths(), call.elements, bool(model.trained), is_packed)
            )

    def end_step(self, *, has_waited: bool) -> None:
        """`has_waited` says that the host has waited for the device since the last call."""
        done, pending = self.done, self._pending
        while pending and (has_waited or not pending[0][1].is_in_flight):
            cost, lengths, elements, is_trained, is_packed = pending.popleft()
            tokens, squares = lengths.sums()
            useful = elements * tokens / lengths.positions if lengths.positions else elements
            sums = zip(
                done.by_cost.get(cost, Amounts()), (lengths.rows, tokens, squares, useful), strict=True
            )
            done.by_cost[cost] = Amounts(*map(sum, sums))
            done.tokens += tokens * is_trained
            done.positions += (tokens if is_packed else lengths.positions) * is_trained
