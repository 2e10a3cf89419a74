"""The examples, run as a user would."""

import re

import pytest

import lockstep
from tests.support.examples import run_script
from tests.support.parity import distance


def test_the_relay_matches_plain_pytorch():
    result = run_script("relay.py", "--steps-per-leg", 3)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"resumed at update (\d+)", result.stdout) == ["3", "6", "9"]
    assert "Sample: The " in result.stdout
    assert float(re.findall(r"Largest difference in 12 updates: (\S+)", result.stdout)[0]) < 1e-5


def test_finetune_goes_through_a_short_text_many_times_and_exports(example, tmp_path):
    finetune = example("finetune")
    (tmp_path / "text").write_text("to be or not to be, " * 10)
    flags = f"--text {tmp_path}/text --steps 12 --length 8 --export {tmp_path}/out --strategy zero2 --quiet"
    losses = lockstep.launch(finetune.main, 2, finetune.parse_arguments(flags.split()))[0]
    assert losses[12] < 0.9 * losses[1]
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_finetune_on_paragraphs_gives_the_same_losses_however_they_are_regrouped(example, tmp_path):
    finetune = example("finetune")
    (tmp_path / "text").write_text("\n\n".join("to be or not " * (1 + n % 4) for n in range(30)))
    flags = f"--text {tmp_path}/text --steps 3 --length 40 --quiet --strategy ddp --max-tokens"
    small, large = (
        lockstep.launch(finetune.main, ranks, finetune.parse_arguments([*flags.split(), limit]))[0]
        for ranks, limit in [(2, "80"), (1, "1000")]
    )
    assert distance(small, large) < 1e-5


@pytest.mark.also_freed
def test_preference_tuning_learns_the_same_in_one_process_and_sharded(example):
    main = example("preferences").main
    local, sharded = lockstep.launch(main, 1, "local")[0], lockstep.launch(main, 2, "zero3")[0]
    assert local[0] == pytest.approx(0.693147, abs=1e-5)
    assert local[-1] < 0.5 * local[0]
    assert distance(local, sharded) < 1e-5


@pytest.mark.also_freed
@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_finetuning_distilgpt2_on_two_ranks_lowers_its_loss(backend, tmp_path):
    # One batch over and over, so that the fall is not lost in the noise between batches.
    (tmp_path / "text").write_text("Every rank takes the same step, and one checkpoint fits them all. " * 10)
    flags = f"--model distilbert/distilgpt2 --text {tmp_path}/text --length 32 --batch-size 2 --global-batch-size 4"
    result = run_script("finetune.py", *flags.split(), "--steps", 8, "--ranks", 2, "--strategy", backend)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"update +\d+ +loss (\S+)", result.stdout)]
    assert losses[-1] < 0.8 * losses[0]
    assert "Sample: The " in result.stdout
