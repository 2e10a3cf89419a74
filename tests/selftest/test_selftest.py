"""`lockstep selftest` on CPUs."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import lockstep
from lockstep.cli import app
from lockstep.selftest import checks
from tests.support.ports import free_port
from tests.support.selftest import assert_all_passed


@pytest.fixture
def without_extras(monkeypatch):
    monkeypatch.setattr(checks, "find_spec", lambda name: name == "torch")


def test_every_backend_and_feature_passes_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_EMULATE_FP8", "1")
    result = CliRunner().invoke(app, ["selftest", "--json", "--checkpoints", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert_all_passed(json.loads(result.stdout), 2)
    (in_fp8,) = [row for row in json.loads(result.stdout)["results"] if row["precision"] == "fp8"]
    assert in_fp8["difference"] > in_fp8["allowed"] / 4
    assert not list(tmp_path.iterdir())


@pytest.mark.also_freed
@pytest.mark.usefixtures("without_extras")
def test_wrong_numbers_and_errors_fail_it_and_missing_libraries_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(lockstep.DistributedStrategy, "zero_grad", lambda *_: None)
    (tmp_path / "file").touch()
    result = CliRunner().invoke(app, ["selftest", "--ranks", "1", "--checkpoints", str(tmp_path / "file")])
    assert result.exit_code == 1
    assert "passed" not in result.stdout
    assert "background save (fsdp, fp32) failed: " in result.stdout
    assert "training (zero3, bf16) skipped: deepspeed is not installed" in result.stdout
    assert "TFLOP/s" in result.stdout


@pytest.mark.full
@pytest.mark.usefixtures("without_extras")
def test_an_error_on_one_rank_ends_it_within_a_few_timeouts(monkeypatch):
    step = lockstep.DistributedStrategy.step
    monkeypatch.setattr(lockstep.DistributedStrategy, "step", lambda s, o: 1 / 0 if s.rank() else step(s, o))
    result = CliRunner().invoke(app, ["selftest", "--timeout", "5"])
    assert result.exit_code == 1
    assert "ZeroDivisionError" in result.stdout


@pytest.mark.full
def test_it_runs_under_a_launcher_whatever_backend_that_names():
    launched = os.environ | {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_MIXED_PRECISION": "fp16"}
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=3"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *meeting,
        "-m",
        "lockstep",
        "selftest",
        "--json",
    ]
    assert_all_passed(json.loads(subprocess.check_output(command, env=launched)), 3)
