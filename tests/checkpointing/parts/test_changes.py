"""Loading into a job that has changed: other settings, another schedule, another head. And what modules keep."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import lockstep
from lockstep import CheckpointError, ConfigError, LockstepWarning
from tests.support import models
from tests.support.changed_jobs import Loop, halving, keeping_state, layers
from tests.support.checkpoints import Box, identical
from tests.support.parity import TOLERANCE, distance
from tests.support.ranks import every_way, on_ranks


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 8)


def warm_then_cosine(optimizer):
    stages = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), cosine(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, stages, [2])


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)


CHANGES = [
    (cosine, halving),
    (halving, warm_then_cosine),
    (None, one_cycle),
    (one_cycle, None),
    (cosine, cosine),
]


@pytest.mark.also_freed
@every_way("local", "fsdp")
def test_current_settings_go_on_from_the_saved_step_with_the_saved_moments(backend, tmp_path):
    def run(strategy):
        results = []
        for number, (old, new) in enumerate(CHANGES):
            before = Loop(strategy, models.mlp(), old)
            before.train(3)
            lockstep.CheckpointManager(before.handle, tmp_path / str(number)).save(3, wait=True)
            after = Loop(strategy, models.mlp(1), new, 0.05, 0.3)
            # The second time, its schedule is past the saved step.
            for _ in range(2):
                checkpoints = lockstep.CheckpointManager(after.handle, tmp_path / str(number))
                assert checkpoints.resume(hyperparameters="current") == 3
                results.append(after.train(3))
        return results

    found = on_ranks(backend, 2, run)[0]
    for number, (old, new) in enumerate(CHANGES):
        (before := Loop(None, models.mlp(), old)).train(3)
        expected = Loop(None, models.mlp(1), new, 0.05, 0.3).take_over(before, 3).train(3)
        assert max(distance(each, expected) for each in found[2 * number : 2 * number + 2]) < TOLERANCE, (
            number
        )


def test_a_deepspeed_files_schedule_goes_on_from_the_saved_step_at_the_current_rate(tmp_path, caplog):
    def run(lr, action):
        block = {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}}
        with lockstep.create_strategy(
            "zero1", device="cpu", deepspeed_config={"scheduler": block}
        ) as strategy:
            return action(Loop(strategy, models.mlp(), lr=lr)), caplog.messages

    def go_on(loop):
        loop.handle.load(tmp_path, hyperparameters="current")
        return loop.train(3)

    lockstep.launch(run, 1, 0.01, lambda loop: loop.train(3) and loop.handle.save(tmp_path).result())
    assert not [
        line
        for line in lockstep.launch(run, 1, 0.01, lambda loop: loop.handle.load(tmp_path))[0][1]
        if "replaced" in line
    ]
    (before := Loop(None, models.mlp(), halving)).train(3)
    expected = Loop(None, models.mlp(), halving, 0.05).take_over(before, 3).train(3)
    assert distance(lockstep.launch(run, 1, 0.05, go_on)[0][0], expected) < TOLERANCE


def test_an_object_that_has_an_optimizer_and_a_step_is_not_taken_for_a_schedule(strategy, tmp_path):
    class Learner(Box):
        optimizer = None

        def step(self):
            self.value += 1

    handle = strategy.create_checkpoint_handle(
        strategy.prepare_eval(models.mlp()), learner=(learner := Learner(7))
    )
    handle.save(tmp_path, 3)
    learner.value = 0
    handle.load(tmp_path, hyperparameters="current")
    assert learner.value == 7


def test_one_line_names_the_settings_that_were_replaced_and_none_comes_otherwise(strategy, tmp_path, caplog):
    (before := Loop(strategy, models.mlp(), halving)).train(3)
    before.handle.save(tmp_path)
    Loop(strategy, models.mlp(), halving).handle.load(tmp_path)
    assert not caplog.messages
    after = Loop(strategy, models.mlp(), lambda optimizer: lr_scheduler.StepLR(optimizer, 7, 0.5), 0.5)
    after.handle.load(tmp_path)
    [line] = caplog.messages
    assert "optimizer's lr (0.5 by 0.01), scheduler's step_size (7 by 2)." in line
    assert after.optimizer.param_groups[0]["lr"] == 0.005
    with pytest.raises(ConfigError, match="'saved' or 'current'"):
        after.handle.load(tmp_path, hyperparameters="new")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (cosine, halving),
        (halving, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)),
        (warm_then_cosine, lambda each: lr_scheduler.SequentialLR(each, [halving(each), cosine(each)], [2])),
    ],
)
def test_a_scheduler_refuses_the_state_of_another_kind(old, new, strategy, tmp_path):
    (before := Loop(strategy, models.mlp(), old)).train(1)
    before.handle.save(tmp_path)
    after = Loop(strategy, models.mlp(1), new)
    with pytest.raises(CheckpointError, match=r"another kind of scheduler.*hyperparameters='current'"):
        after.handle.load(tmp_path)
    assert identical(after.train(0), models.mlp(1).state_dict())


def test_an_optimizer_that_is_not_prepared_refuses_another_kind_and_keeps_current_settings(
    strategy, tmp_path
):
    def handle(kind, lr):
        optimizer = kind([nn.Parameter(torch.ones(1))], lr)
        return optimizer, strategy.create_checkpoint_handle(
            strategy.prepare_eval(models.mlp()), other=optimizer
        )

    handle(torch.optim.Adam, 0.1)[1].save(tmp_path)
    with pytest.raises(CheckpointError, match="another kind of optimizer"):
        handle(torch.optim.SGD, 0.1)[1].load(tmp_path)
    optimizer, own = handle(torch.optim.Adam, 0.2)
    own.load(tmp_path, hyperparameters="current")
    assert optimizer.param_groups[0]["lr"] == 0.2


@pytest.mark.also_freed
@every_way("local", "zero2")
def test_a_load_that_is_not_strict_takes_what_fits_with_its_optimizer_state(backend, tmp_path, caplog):
    def old():
        return layers(0, trunk=6, gone=6, head=3)

    def new():
        return layers(1, trunk=6, added=6, head=4)

    def run(strategy):
        (before := Loop(strategy, old())).train(3)
        before.handle.save(tmp_path, 3)
        after = Loop(strategy, new())
        with pytest.raises(CheckpointError, match="Misshapen keys"):
            after.handle.load(tmp_path)
        assert after.handle.load(tmp_path, strict=False) == 3
        return after.train(2), caplog.text

    found, log = on_ranks(backend, 2, run)[0]
    (before := Loop(None, old())).train(3)
    assert distance(found, Loop(None, new()).take_over(before, 0).train(2)) < TOLERANCE
    assert all(name in log for name in ("added.weight", "gone.bias", "head.weight"))


def test_a_plain_dict_is_refilled_in_place(strategy, tmp_path):
    model, progress, own = strategy.prepare_eval(models.mlp()), {"best": 0.5, "seen": [1]}, {"rank": 0}
    handle = strategy.create_checkpoint_handle(model, progress=progress, own=lockstep.per_rank(own))
    handle.save(tmp_path)
    progress.update(best=0.1, later=True)
    own.clear()
    handle.load(tmp_path)
    assert (progress, own) == ({"best": 0.5, "seen": [1]}, {"rank": 0})


@pytest.mark.also_freed
@every_way("local", "fsdp-tight", "zero3-tight")
def test_state_that_modules_add_to_their_state_dicts_is_saved_and_restored(backend, tmp_path):
    def run(strategy):
        before = Loop(strategy, keeping_state())
        before.train(1)
        for seen, layer in enumerate(before.model, 7):
            layer.seen = seen
        before.handle.save(tmp_path)
        after = Loop(strategy, keeping_state())
        after.handle.load(tmp_path)
        return [layer.seen for layer in after.model], after.train(1)

    results, expected = on_ranks(backend, 2, run), Loop(None, keeping_state()).train(2)
    assert all(seen == [7, 8, 9] for seen, _ in results)
    assert all(
        distance(results[0][1][key], expected[key].float()) < TOLERANCE for key in ("0.weight", "1.weight")
    )
    (plain := keeping_state()).load_state_dict(lockstep.read_state_dict(tmp_path))
    assert [layer.seen for layer in plain] == [7, 8, 9]


def test_a_state_dict_that_needs_the_values_of_the_weights_gets_a_warning(strategy, tmp_path):
    class Packed(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[f"{prefix}scale"] = self.weight.abs().max().item()

    handle = strategy.create_checkpoint_handle(strategy.prepare_eval(Packed(1, 1)))
    with pytest.warns(LockstepWarning, match="Packed builds its own state dict"):
        handle.save(tmp_path)
