"""Programs that were written against an earlier release keep working."""

import contextlib
import importlib
from pathlib import Path

import pytest
import torch
from lockstep.strategies.models.taps import GradientTaps

import lockstep
from lockstep.strategies.backends import replicated
from lockstep.strategies.backends.base import Backend, Engine, Plan, Role
from lockstep.testing import check_strategy

# Each line has a module's path, and then its names.
RELEASED = [line.split() for line in (Path(__file__).parent / "released_names.txt").read_text().splitlines()]


def test_every_released_module_and_name_imports():
    def missing():
        modules = [(importlib.import_module(path), names) for path, *names in RELEASED]
        return [(module, name) for module, names in modules for name in names if not hasattr(module, name)]

    assert lockstep.launch(missing, 1) == [[]]


def test_an_old_name_is_the_same_object_as_the_new():
    from lockstep.ranks.team import Team

    from lockstep.strategies.backends.base import BackwardMode, ModelPlan

    assert (Team, lockstep.Team) == (lockstep.Communicator, lockstep.Communicator)
    assert (Plan, Role) == (ModelPlan, BackwardMode)


class AveragingEngine(Engine):
    """As the first release had engines written: its names, and a mean over ranks."""

    def __init__(self, plan):
        super().__init__(plan)
        for slot in plan.slots:
            slot.arrive(self.team, self.team.device)
        self.masters = {slot: replicated.whole_shard(slot, plan.team) for slot in plan.slots}
        self.taps = GradientTaps([slot.parameter for slot in self.trained])

    def call(self, function, /, *args, **kwargs):
        return function(*args, **kwargs)

    def backward_pass(self, role):
        return contextlib.nullcontext()

    def gradients(self):
        replicated.average_gradients(self.taps.leaves, self.team)
        return [leaf.grad for leaf in self.taps.leaves]

    def clear_gradients(self):
        for leaf in self.taps.leaves:
            leaf.grad = None

    def publish(self, *, everything):
        pass


class OwnReduction(replicated.ReplicatedEngine):
    def reduce(self):
        for leaf in self.taps.leaves:
            leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad / self.team.size
            self.team.allreduce_(leaf.grad)


@pytest.mark.parametrize("engine", [AveragingEngine, OwnReduction])
def test_an_engine_that_averages_still_gives_the_right_update(engine):
    class OwnBackend(Backend):
        def create_engine(self, plan):
            return engine(plan)

    class OwnStrategy(lockstep.AccelerateStrategy):
        def create_backend(self, team):
            return OwnBackend(team=team, config=self.config)

    checks = ["preparation", "updates", "streams", "framework_loop", "checkpoints"]
    assert check_strategy(OwnStrategy, 3, checks=checks, device="cpu", timeout=120) == checks


def test_a_strategy_that_makes_its_own_groups_still_decides():
    class OwnGroups(lockstep.AccelerateStrategy):
        def create_groups(self, team):
            return "data group", super().create_groups(team)[1]

    def run():
        with OwnGroups(device="cpu") as strategy:
            return strategy.data_parallel_group(), strategy.data_parallel_rank(), strategy.team.size

    assert lockstep.launch(run, 2) == [("data group", 0, 2), ("data group", 1, 2)]
