"""The tutorial's own script and commands, as a newcomer runs them."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lockstep
from tests.support.parity import distance
from tests.support.ports import free_port

ROOT = Path(lockstep.__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()
MODEL = "distilbert/distilgpt2"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)


def follow_the_tutorial(folder, **variables):
    """What each command printed, and then what the last block of Python did."""
    script, generation = blocks("python")
    _install, *commands = blocks("sh")
    (folder / "train.py").write_text(script)
    outputs = []
    for command in commands:
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            # With a port, torchrun's ranks meet at 127.0.0.1 and not at the host's name.
            "PET_MASTER_PORT": str(free_port()),
            **variables,
        }
        result = subprocess.run(
            shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True
        )
        if "--kill-at" in command:
            assert (result.returncode, "SIGKILL" in result.stderr) == (1, True), result.stderr
            assert not (folder / "three" / "model").exists()
        else:
            assert result.returncode == 0, result.stderr
        outputs.append(result.stdout)

    def generate():
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(generation, {})
        return printed.getvalue()

    return outputs + lockstep.launch(generate, 1)


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def check_training(outputs):
    """The runs print the page's lines, and agree on the losses up to their last digit."""
    for output, shown in zip(outputs, blocks("text")[:-1], strict=True):
        assert re.sub(r"loss \S+", "", output) == re.sub(r"loss \S+", "", shown)
    unbroken = losses(outputs[0])
    assert unbroken[20] < unbroken[4]
    for output in outputs[1:]:
        assert losses(output) == pytest.approx({step: unbroken[step] for step in losses(output)}, abs=1.5e-4)


def save_stand_in(folder):
    """A tiny GPT-2 over bytes."""
    from tokenizers import pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {symbol: n for n, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    GPT2Tokenizer(vocab=vocabulary | {"<|endoftext|>": 256}, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=257, n_embd=32, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256)
    GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_tutorial_runs_on_a_stand_in_and_a_killed_job_ends_with_the_same_weights(tmp_path):
    # `from_pretrained` prefers a folder of that name to the hub's model.
    save_stand_in(tmp_path / MODEL)
    *training, generated = follow_the_tutorial(tmp_path, HF_HUB_OFFLINE="1")
    check_training(training)
    initial, unbroken, resumed = (
        load_file(tmp_path / folder / "model.safetensors") for folder in (MODEL, "one/model", "three/model")
    )
    assert distance(resumed, unbroken) < 1e-5 < 1e-3 < distance(resumed, initial)
    assert re.match(r"Q: What comes after \d+\? A:.", generated, re.S)


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_tutorial_prints_what_it_shows_with_the_real_model(tmp_path):
    *training, generated = follow_the_tutorial(tmp_path)
    check_training(training)
    assert losses(training[0]) == pytest.approx(losses(blocks("text")[0]), abs=1e-3)
    assert generated == blocks("text")[-1]
