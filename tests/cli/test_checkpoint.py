"""`lockstep checkpoint inspect`, `verify` and `export`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import lockstep
from lockstep.cli.checkpoint import app
from tests.support import models
from tests.support.checkpoints import Counting, files_in, flip_bit, names_in
from tests.support.ranks import on_ranks


@pytest.fixture
def root(strategy, tmp_path):
    job = Counting(strategy)
    for _ in range(2):
        lockstep.CheckpointManager(job.handle, tmp_path / "run").save(job.advance(), wait=True)
    return tmp_path / "run"


def command(*words, **options):
    return CliRunner().invoke(app, list(map(str, words)), **options)


def test_inspect_shows_the_newest_checkpoint_of_a_series_or_the_one_named(root):
    summary = json.loads(command("inspect", root, "--json").stdout)
    assert (summary["ok"], summary["step"], summary["world_size"]) == (True, 2, 1)
    assert summary["parts"]["model"]["elements"] == 30
    assert summary["parts"]["model"]["tensors"]["matrix"] == {"dtype": "float32", "shape": [5, 5]}
    rows = [
        line.split() for line in command("inspect", root / "step-00000001", "--tensors").stdout.split("\n")
    ]
    assert ["step", "1"] in rows
    assert ["optimizer", "vector/momentum_buffer", "float32", "[5]"] in rows


def test_verify_passes_an_intact_checkpoint_and_names_a_damaged_file(root):
    result = command("verify", root)
    assert result.exit_code == 0
    assert "step-00000002 is intact" in result.stdout
    victim = files_in(root / "step-00000002")[0]
    flip_bit(victim)
    result = command("verify", root, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)
    assert str(victim) in json.loads(result.stdout)["error"]


def test_export_takes_a_type_and_a_shard_size(root, tmp_path):
    result = command("export", root, tmp_path / "out", "--dtype", "bf16", "--max-shard-size", "50", "--json")
    assert sorted(json.loads(result.stdout)["files"]) == names_in(tmp_path / "out")
    vector = load_file(tmp_path / "out" / "model-00002-of-00002.safetensors")["vector"]
    assert (vector.dtype, vector.tolist()) == (torch.bfloat16, [-3] * 5)


def test_export_adds_a_processor(root, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1}, merges=[]).save_pretrained(tmp_path / "in")
    assert command("export", root, tmp_path / "out", "--processor", tmp_path / "in").exit_code == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("a") == [1]


def test_a_terminal_gets_a_progress_bar_beside_clean_json(root, tmp_path):
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
    for words, title in [(["verify", root], "Verifying"), (["export", root, tmp_path / "out"], "Exporting")]:
        result = command(*words, "--json", env=terminal)
        assert title in result.stderr
        assert json.loads(result.stdout)["ok"]


def test_bad_input_gets_its_cause(root, tmp_path):
    for words, message in [
        (["inspect", tmp_path / "nothing"], "There is no checkpoint at"),
        (["verify", root, "--storage-options", "anon"], "takes a JSON object"),
        (["verify", "nowhere://run"], "Can't open nowhere://run"),
        (["export", root, tmp_path / "out", "--part", "modle"], "Did you mean 'model'"),
        (["export", root, tmp_path / "out", "--dtype", "int4"], "floating-point type"),
    ]:
        result = command(*words, "--json")
        assert result.exit_code == 1
        assert message in json.loads(result.stdout)["error"]
    assert names_in(tmp_path) == ["run"]


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "deepspeed", "peft", "ray", "transformers"]))
from lockstep.cli import app
assert "torch" not in sys.modules
checkpoint, out = sys.argv[1:]
for words in [["inspect", checkpoint], ["verify", checkpoint], ["export", checkpoint, out]]:
    app(["checkpoint", *words], standalone_mode=False)
"""


@pytest.mark.also_freed
def test_a_zero_checkpoint_is_exported_with_no_gpu_no_deepspeed_and_no_transformers(tmp_path):
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_gpt2(), models.adamw)
        strategy.create_checkpoint_handle(model, optimizer=optimizer).save(tmp_path / "checkpoint")

    on_ranks("zero3", 2, run)
    words = [sys.executable, "-c", WITHOUT_EXTRAS, tmp_path / "checkpoint", tmp_path / "out"]
    ending = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert ending.returncode == 0, ending.stderr
    plain = models.tiny_gpt2()
    assert torch.equal(plain.from_pretrained(tmp_path / "out").lm_head.weight, plain.lm_head.weight)
