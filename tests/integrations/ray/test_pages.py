"""The example and the blocks of docs/ray.md, as a user would run them."""

import re

import pytest

import lockstep
from tests.support import ROOT
from tests.support.parity import TOLERANCE, distance
from tests.support.ray import on_driver, raylets, run_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]


def test_the_blocks_of_the_page_run_and_tune_finds_the_better_rate(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.S)
    outcome = """
assert (weights["weight"] - 1).abs().max() < 0.3, weights
assert best.config == {"rate": 0.1}
assert (best_weights["weight"] - weights["weight"]).abs().max() < 1e-5
assert model.weight.shape == (1, 4)
"""
    (tmp_path / "page.py").write_text("\n".join([*blocks, outcome]))
    run_python("page.py", cwd=tmp_path)
    (last,) = (tmp_path / "runs" / "linear").glob("step-00000012-*")
    run_python("-m", "lockstep", "checkpoint", "export", last, "weights", cwd=tmp_path)
    assert (tmp_path / "weights" / "model.safetensors").exists()


def test_the_example_starts_a_cluster_goes_on_in_an_existing_one_and_matches_one_process(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} and {n + 1} make {2 * n + 1}. " for n in range(200)))
    job = ["--text", "text.txt", "--length", "16", "--learning-rate", "1e-4", "--checkpoints"]
    example = [ROOT / "examples" / "ray_finetune.py", *job, "runs"]

    def on_a_running_cluster():
        import subprocess
        import sys

        with raylets(1) as (cluster, _):
            more = ["--address", cluster.address, "--workers", "1", "--strategy", "ddp", "--steps", "4"]
            return subprocess.check_output([sys.executable, *example, *more], text=True)

    first = run_python(*example, "--strategy", "fsdp", "--steps", "2", cwd=tmp_path)
    second = on_driver(on_a_running_cluster, cwd=tmp_path)
    run_python(
        ROOT / "examples" / "finetune.py", *job, "alone", "--strategy=local", "--steps=4", cwd=tmp_path
    )

    assert "update 2  loss" in first
    assert "update 4  loss" in second
    assert len([*(tmp_path / "runs" / "finetune").glob("step-*")]) == 2
    found = lockstep.read_state_dict(re.search(r"Checkpoint: (\S+)", second)[1])
    assert distance(found, lockstep.read_state_dict(tmp_path / "alone" / "step-00000004")) <= TOLERANCE
