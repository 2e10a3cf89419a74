"""Parts that have settings beside their state: schedulers, and optimizers that are not prepared."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.parts import hyperparameters
from lockstep.checkpointing.parts.base import Restoration
from lockstep.checkpointing.parts.objects import ObjectPart, Several
from lockstep.errors import abridge

ADVICE = "Build the same one, or leave it out with only=[...]"


@dataclasses.dataclass
class SchedulerPart(ObjectPart):
    """One scheduler, or a list of them."""

    def __post_init__(self) -> None:
        self._members = self.target.members if isinstance(self.target, Several) else [self.target]
        # A job that goes back while it runs has to replay its schedule from here.
        self._rewind = self._bookmark()

    def _bookmark(self) -> Callable[[], None]:
        state = copy.deepcopy(self.target.state_dict())
        rates: list[dict[str, Any]] = [
            {key: copy.deepcopy(group[key]) for key in ("lr", "momentum", "betas") if key in group}
            for group in hyperparameters.groups_of(self._members)
        ]

        def go_back() -> None:
            self.target.load_state_dict(copy.deepcopy(state))
            for group, own in zip(hyperparameters.groups_of(self._members), rates, strict=False):
                group.update(copy.deepcopy(own))

        return go_back

    @property
    def needs_saved_state(self) -> bool:
        return self.options.hyperparameters == "saved"

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        states = state if isinstance(state, list) and isinstance(self.target, Several) else [state]
        is_paired = len(states) == len(self._members)
        if self.needs_saved_state:
            pairs = list(zip(self._members, states, strict=False))
            odd = [key for member, own in pairs for key in hyperparameters.another_kind(member, own)]
            odd += ["its number of groups" for member, own in pairs if _has_other_groups(member, own)]
            if not odd and (is_paired or self.options.strict):
                return self._restoration(reader, state, pairs)
            if self.options.strict:
                raise self._misfit(
                    reader,
                    f"It is from another kind of scheduler: see {abridge(odd)}. {ADVICE}. To go on with this "
                    "schedule, load with hyperparameters='current'.",
                )
        states = states if is_paired else [state] * len(self._members)

        def apply() -> None:
            steps = hyperparameters.steps_in(state)
            done = hyperparameters.steps_in(self.target.state_dict())
            if done is None or done > (reader.manifest.step if steps is None else steps):
                self._rewind()
            hyperparameters.advance(self._members, states, reader.manifest.step)

        skipped = ["its settings, which are another kind's"] if self.needs_saved_state else []
        return Restoration(apply, undo=self._bookmark(), skipped=skipped)

    def _restoration(self, reader: Reader, state: Any, pairs: list[tuple[Any, Any]]) -> Restoration:
        replaced = []
        for member, own in pairs:
            live = member.state_dict()
            replaced += hyperparameters.replaced_in_scheduler(live, own)
            if isinstance(own, dict) and "lr_lambdas" in live:
                own.setdefault("lr_lambdas", live["lr_lambdas"])
        return dataclasses.replace(super().prepare(reader, state), replaced=replaced)


def _has_other_groups(scheduler: Any, saved: Any) -> bool:
    rates = getattr(scheduler, "base_lrs", None)
    return isinstance(saved, dict) and rates is not None and len(saved.get("base_lrs", rates)) != len(rates)


class PlainOptimizerPart(ObjectPart):
    """An optimizer of parameters that no prepared model has."""

    target: Any

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        if odd := hyperparameters.another_kind(self.target, state):
            if not self.options.strict:
                return Restoration(lambda: None, skipped=["all, which is another kind of optimizer's"])
            raise self._misfit(reader, f"It is from another kind of optimizer: see {abridge(odd)}. {ADVICE}.")
        restoration = super().prepare(reader, state)
        groups = state.get("param_groups", []) if isinstance(state, dict) else []
        pairs = list(zip(self.target.param_groups, groups, strict=False))
        load = restoration.apply

        def keep_settings() -> None:
            # Only now, since a scheduler has just set the rates.
            for index, (ours, theirs) in enumerate(pairs):
                groups[index] = hyperparameters.with_settings(
                    theirs, hyperparameters.settings_of(self.target, ours)
                )
            load()

        if self.options.hyperparameters == "current":
            return dataclasses.replace(restoration, apply=keep_settings)
        for ours, theirs in pairs:
            settings = hyperparameters.settings_of(self.target, ours)
            restoration.replaced += hyperparameters.replaced_settings(theirs, settings)
        return restoration
