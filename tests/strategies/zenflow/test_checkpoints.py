import functools
import warnings

import pytest
import torch

import lockstep
from tests.support import models, parity
from tests.support import zenflow as jobs
from tests.support.ranks import BACKENDS, on_ranks
from tests.support.zenflow import Case, Loop, file, strategy_for

BF16 = {"bf16": {"enabled": True}}
CASES = {
    "plain": Case(file(), scheduler=jobs.slowing),
    "bf16": Case(file(top=BF16)),
    "automatic interval": Case(file(update_interval="auto", topk_ratio=0.45)),
    "overlap_step": Case(file(overlap_step=True)),
    "overlap_step in bf16, after a warm-up": Case(file(overlap_step=True, full_warm_up_rounds=2, top=BF16)),
}


def unbroken_and_resumed(case, folder, stops):
    with strategy_for(case.file) as strategy:
        unbroken = Loop(strategy, case).run(case.steps)
        saver, done = Loop(strategy, case), 0
        for stop in stops:
            saver.run(stop - done)
            saver.handle.save(folder / str(stop), stop, wait=False)
            done = stop
        ends = [saver.run(case.steps - done)]
        saver.handle.wait()
        for number, stop in enumerate(stops):
            # Into a new model, and into one that has trained.
            loop = saver if number % 2 else Loop(strategy, case)
            ends.append(loop.run(case.steps - loop.handle.load(folder / str(stop))))
        return unbroken, ends


@pytest.mark.default_cases("bf16-some", "automatic interval-some", "overlap_step-some")
@pytest.mark.parametrize("stops", [(3, 4, 9), tuple(range(13))], ids=["some", "all"])
@pytest.mark.parametrize("name", CASES)
def test_a_resume_from_any_step_matches_the_unbroken_run(name, stops, tmp_path):
    unbroken, ends = lockstep.launch(unbroken_and_resumed, 2, CASES[name], tmp_path, stops)[0]
    for end in ends:
        left = len(end.weights)
        assert end.full_updates == unbroken.full_updates[-left:]
        assert jobs.distance(end, jobs.Run(unbroken.weights[-left:])) <= 1e-6


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Between two full updates, when the host's copy of the weights is out of date."""
    path = tmp_path_factory.mktemp("zenflow") / "checkpoint"

    def save():
        with strategy_for(file()) as strategy:
            loop = Loop(strategy, Case(file()))
            run = loop.run(4)
            loop.handle.save(path, 4)
            strategy.export(loop.model, path.with_name("export"))
            return run.weights[-1], strategy.full_state_dict(loop.model)

    live, whole = lockstep.launch(save, 2)[0]
    return path, live, whole


def test_saved_and_exported_weights_are_those_that_the_model_computes_with(saved):
    from safetensors.torch import load_file

    path, live, whole = saved
    exported = load_file(path.with_name("export") / "model.safetensors")
    for state in (whole, lockstep.read_state_dict(path), {key: exported[key] for key in live}):
        assert parity.distance(dict(state), live) == 0


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend", [name if name == "fsdp" else pytest.param(name, marks=pytest.mark.full) for name in BACKENDS]
)
def test_the_weights_load_on_any_backend_and_the_optimizer_is_refused(backend, saved):
    path, live, _ = saved

    def load(strategy):
        model, optimizer = strategy.prepare(models.mlp(seed=5), lambda m: torch.optim.AdamW(m.parameters()))
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
        with pytest.raises(lockstep.CheckpointError, match=r"saved from ZenFlow.*only=\['model'\]"):
            handle.load(path)
        handle.load(path, only=["model"])
        return strategy.full_state_dict(model)

    assert parity.distance(on_ranks(backend, 2, load)[0], live) == 0


def host_moments(path):
    state = lockstep.read_state_dict(path, "optimizer")["state"]
    return {f"{name}/{key}": state[name][key] for name in state for key in ("exp_avg", "pending_gradient")}


def test_another_world_size_keeps_the_hosts_state_and_selects_anew(saved, tmp_path):
    path, live, _ = saved

    def resume():
        with strategy_for(file()) as strategy, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loop = Loop(strategy, Case(file()))
            loop.handle.load(path, only=["model", "optimizer"])
            loop.handle.save(tmp_path / "again")
            return loop.run(3), [str(warning.message) for warning in caught]

    run, said = lockstep.launch(resume, 3)[0]
    assert any("selects anew" in message for message in said)
    assert parity.distance(host_moments(tmp_path / "again"), host_moments(path)) == 0
    assert run.full_updates == [False, True, False]
    moved = [(weights["1.up.weight"] != live["1.up.weight"]).any(dim=0) for weights in run.weights]
    assert 0 < moved[0].sum() < 7
    assert moved[1].all()


@pytest.mark.parametrize("overlap", [False, True])
def test_loaded_weights_are_not_undone_by_the_hosts_copy(overlap):
    other = models.mlp(seed=9).state_dict()

    def load_and_stand_still():
        with strategy_for(file(overlap_step=overlap, select_strategy="step", select_interval=99)) as strategy:
            loop = Loop(strategy, Case({}))
            loop.run(7)
            strategy.load_full_state_dict(loop.model, other)
            loop.optimizer.param_groups[0]["lr"] = 0.0
            return loop.run(6).weights

    for weights in lockstep.launch(load_and_stand_still, 2)[0]:
        assert parity.distance(weights, dict(other)) == 0


def test_the_optimizers_own_state_dict_is_refused():
    with strategy_for(file()) as strategy:
        _, optimizer = strategy.prepare(models.mlp())
        for call in (optimizer.state_dict, functools.partial(optimizer.load_state_dict, {})):
            with pytest.raises(lockstep.LockstepError, match="create_checkpoint_handle"):
                call()
