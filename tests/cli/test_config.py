"""`lockstep config` and `lockstep env`."""

import json
import subprocess
import sys

import pytest
import torch

from lockstep import cli

YAML = """\
distributed_type: FSDP
mixed_precision: bf16
num_processes: 8
fsdp_config:
  fsdp_sharding_strategy: SHARD_GRAD_OP
  fsdp_use_orig_params: true
"""


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lockstep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def file(tmp_path):
    (tmp_path / "fsdp.yaml").write_text(YAML)
    return tmp_path / "fsdp.yaml"


def test_config_shows_the_options_and_the_keys_with_no_effect(command, file):
    code, out, _ = command("config", file)
    rows = [line.split() for line in out.splitlines()]
    assert code == 0
    for row in (["backend", "fsdp"], ["mixed_precision", "bf16"], ["fsdp.reshard_after_forward", "false"]):
        assert row in rows
    assert "fsdp_use_orig_params has no effect" in out
    assert "not acted on here: num_processes" in out


def test_config_counts_ranks_that_share_a_batch_once(command, tmp_path):
    file = tmp_path / "zero.json"
    batches = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 5}
    file.write_text(json.dumps({"tensor_parallel": {"autotp_size": 2}, "pipeline": {"stages": 4}} | batches))
    shown = json.loads(command("config", file, "--ranks", 16, "--json")[1])
    assert (shown["tensor_parallel_size"], shown["pipeline_parallel_size"]) == (2, 4)
    assert shown["update"] == {"data_parallel_size": 2, "micro_batches": 2 * 5, "samples": 2 * 5 * 3}
    code, _, errors = command("config", file, "--ranks", 12)
    assert code == 1
    assert "tensor_parallel_size=2 must divide" in errors


def test_config_prints_json_for_a_file_or_a_name(command, file):
    shown = json.loads(command("config", file, "--json")[1])
    assert (shown["backend"], shown["launcher_keys"], len(shown["no_effect"])) == (
        "fsdp",
        ["num_processes"],
        1,
    )
    assert json.loads(command("config", "zero3", "--json")[1])["zero_stage"] == 3


def test_a_bad_file_ends_with_one_line_and_status_1(command, file):
    file.write_text(YAML.replace("bf16", "fp4"))
    code, out, err = command("config", file, "--json")
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert err.startswith(f"error: {file}: ")
    assert "fp4" in err


def test_env_shows_versions_devices_the_launcher_and_the_backends(command):
    code, out, _ = command("env")
    assert code == 0
    assert {"Versions", "Devices", "Launcher", "Backends"} <= set(out.splitlines())
    shown = json.loads(command("env", "--json")[1])
    assert torch.__version__.startswith(shown["versions"]["torch"])
    assert shown["launcher"]["name"] == "python"
    assert {shown["backends"][name] for name in ("local", "ddp", "fsdp", "zero3")} == {"can run"}


def test_env_says_why_a_backend_cannot_run(command, monkeypatch):
    with monkeypatch.context() as changed:
        changed.setitem(sys.modules, "deepspeed", None)
        changed.setenv("RANK", "1")
        changed.setenv("WORLD_SIZE", "2")
        backends = json.loads(command("env", "--json")[1])["backends"]
        changed.delenv("RANK")
        broken = json.loads(command("env", "--json")[1])
    assert "2 ranks were started" in backends["local"]
    assert "pip install" in backends["zero2"]
    assert backends["fsdp"] == "can run"
    assert "RANK is not set" in broken["launcher"]["error"]


def test_help_lists_every_command(command):
    code, out, _ = command("--help")
    assert code == 0
    assert {"config", "env", "check", "checkpoint"} <= set(out.split())


def test_reading_a_config_imports_no_torch(file):
    command = [sys.executable, "-X", "importtime", "-m", "lockstep", "config", file]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "deepspeed", "accelerate"}
