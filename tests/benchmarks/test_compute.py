"""The benchmarks of recomputation and of the GPU targets, at their smallest sizes."""

import os
from unittest import mock

import pytest

import lockstep
from benchmarks import gpu, recompute
from benchmarks.common.workloads import LLAMA_1B
from tests.support import gpu_ranks

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def _environment_is_restored():
    with mock.patch.dict(os.environ):
        yield


def table(capsys):
    return [
        line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")
    ][2:]


def test_selective_checkpointing_holds_at_most_half_and_repeats_at_most_a_quarter():
    [[selective, half, _]] = lockstep.launch(recompute.rows, 1, "", recompute.MODELS["Llama 1.1B"])
    assert float(selective[2]) <= 0.5
    assert selective[3] <= 0.25
    assert half[3] == 0.5


def test_a_tokens_operations_are_six_for_each_weight_and_those_of_attention():
    weights = 1_100_048_384 - 32000 * 2048 - 45 * 2048
    assert gpu.flops_for_each_token(LLAMA_1B) == 6 * weights + 22 * 3 * 2 * 2 * 2048 * 2048 // 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", gpu.TARGETS)
def test_each_target_is_rehearsed_on_the_cpu_and_its_losses_agree(target, capsys):
    gpu.main([target], tiny=True)
    (_, name, _, ratio, wanted, *_), *peers = table(capsys)
    assert (name, float(wanted)) == ("Lockstep", gpu.TARGETS[target].ratio)
    assert float(ratio) > 0
    assert "1.00" in [row[3] for row in peers]


def test_lora_takes_fewer_waits_operators_and_calls_than_under_accelerate(capsys):
    try:
        gpu.main(["lora"], counts=True)
    finally:
        gpu_ranks.close_all()
    ours, theirs, _ = ([float(cell) for cell in row[2:6]] for row in table(capsys))
    assert all(0 < own < other for own, other in zip(ours, theirs, strict=True))
