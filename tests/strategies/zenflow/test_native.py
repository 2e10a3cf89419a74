"""ZenFlow is another algorithm, so its reference is native DeepSpeed with the same file."""

import functools
import json

import pytest
from torch.utils.data import default_collate

import lockstep
from tests.support import parity
from tests.support import zenflow as jobs
from tests.support.zenflow import Case, file

BY_STEP = {"select_strategy": "step", "select_interval": 5}
CASES = {
    "selection by epoch": Case(file()),
    "selection every second epoch": Case(file(select_strategy="epoch", select_interval=2)),
    "selection by step": Case(file(**BY_STEP)),
    "warm-up": Case(file(full_warm_up_rounds=2)),
    "automatic interval": Case(file(update_interval="auto", topk_ratio=0.45)),
    "clipping": Case(file(top={"gradient_clipping": 0.05})),
    "scheduler": Case(file(), scheduler=jobs.slowing),
    "accumulation": Case(file(), micro_batch=1),
    "stage 1": Case(file(stage=1)),
    "small buckets": Case(file(zero={"reduce_bucket_size": 50})),
    # Lockstep always reduces in fp32, which rounds differently from three ranks up.
    "bf16": Case(file(update_interval=4, top={"bf16": {"enabled": True}, "communication_data_type": "fp32"})),
}
OVERLAPPED = {
    "plain": Case(file(overlap_step=True), steps=20),
    "warm-up": Case(file(overlap_step=True, full_warm_up_rounds=2, **BY_STEP), scheduler=jobs.slowing),
    "automatic interval": Case(file(overlap_step=True, update_interval="auto", topk_ratio=0.45)),
}


@functools.cache
def runs(ranks):
    return jobs.each(jobs.train, CASES, ranks), jobs.each(jobs.train_native, CASES, ranks)


def assert_same(ours, native):
    assert ours.full_updates == native.full_updates
    assert set(ours.full_updates) == {True, False}
    assert jobs.distance(ours, native) <= parity.TOLERANCE


@pytest.mark.default_cases(
    "selection by *-2",
    "warm-up-2",
    "automatic interval-2",
    "clipping-2",
    "accumulation-2",
    "stage 1-2",
    "bf16-2",
)
@pytest.mark.parametrize("ranks", [2, 1, 4])
@pytest.mark.parametrize("name", CASES)
def test_every_step_matches_native_deepspeed(name, ranks):
    ours, native = runs(ranks)
    assert_same(ours[name], native[name])


def test_the_result_names_the_full_updates():
    def full(name):
        return [step for step, is_full in enumerate(runs(2)[0][name].full_updates, 1) if is_full]

    assert full("selection by epoch") == [3, 6, 9, 12]
    # Each selection follows one.
    assert full("selection by step") == [3, 5, 6, 9, 10, 12]
    assert full("warm-up") == [1, 2, 5, 6, 8, 11, 12, 14]


@pytest.mark.full
@pytest.mark.parametrize("name", OVERLAPPED)
def test_an_overlapped_step_matches_native_deepspeed(name):
    case = OVERLAPPED[name]
    assert_same(lockstep.launch(jobs.train, 2, case)[0], lockstep.launch(jobs.train_native, 2, case)[0])


@pytest.mark.full
@pytest.mark.skipif(not jobs.SHARED_FILE.exists(), reason="needs ../shared/configs")
def test_a_published_file_matches_native_deepspeed():
    case = Case(json.loads(jobs.SHARED_FILE.read_text()), batch=16, steps=20)
    # At the file's rate, bf16 weights barely move.
    case.file["optimizer"]["params"]["lr"] = 1e-2
    assert_same(lockstep.launch(jobs.train, 2, case)[0], lockstep.launch(jobs.train_native, 2, case)[0])


# When one of these fails, DeepSpeed has mended a fault: take its repair out of internals/zenflow.py.


def test_deepspeed_alone_still_scrambles_matrices():
    def weight():
        return jobs.start_native(Case(file()), repaired=False).module[0].weight.detach().clone()

    given = jobs.rounded_mlp()[0].weight.detach()
    assert lockstep.launch(weight, 1)[0].equal(given.t().reshape(given.shape))


def test_deepspeed_alone_still_selects_other_columns_than_the_largest():
    case, model = Case(file(), steps=1), jobs.rounded_mlp()
    jobs.loss_of(model, default_collate(case.rows(1)[: case.batch])).backward()
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    largest = {
        name: set(weight.grad.abs().sum(dim=0).topk(int(0.3 * weight.shape[1])).indices.tolist())
        for name, weight in matrices.items()
    }

    def moved(run):
        changes = {name: run.weights[0][name] != weight for name, weight in matrices.items()}
        return {name: set(change.any(dim=0).nonzero().flatten().tolist()) for name, change in changes.items()}

    assert moved(lockstep.launch(jobs.train, 1, case)[0]) == largest
    assert moved(lockstep.launch(lambda: jobs.train_native(case, repaired=False), 1)[0]) != largest


def test_deepspeed_alone_still_makes_no_automatic_update():
    case = CASES["automatic interval"]
    alone = lockstep.launch(lambda: jobs.train_native(case, repaired=False), 2)[0]
    before_selections = [step % jobs.EPOCH == 0 for step in range(1, case.steps + 1)]
    assert alone.full_updates == before_selections
    assert runs(2)[0]["automatic interval"].full_updates != before_selections


@pytest.mark.full
def test_deepspeed_alone_still_never_restarts_an_overlapped_sum():
    case = OVERLAPPED["plain"]

    def summed_after_a_full_update():
        engine = jobs.start_native(case)
        for _ in range(3):
            engine.backward(jobs.loss_of(engine, default_collate(case.rows(1))))
            engine.step()
        engine.optimizer.process.kill()
        return engine.optimizer._offload_accumulated_param_ids

    assert lockstep.launch(summed_after_a_full_update, 1)[0]
