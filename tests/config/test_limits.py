"""Files that are junk or too large get a short refusal, and their text never steers the terminal."""

import json
import re
import resource
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import lockstep
from lockstep.cli import app
from tests.support.checkpoints import rewrite_manifest


def aliases(first, levels, width, key):
    lines = [f"_a0: &a0 {first}"]
    lines += [f"_a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels + 1)]
    return "\n".join(["type: ddp", *lines, f"{key}: *a{levels}"])


FILES = {
    "nested aliases": (aliases("x" * 60, 4, 9, "mixed_precision"), "mixed_precision"),
    "aliases of a long text": (
        aliases("x" * 30_000, 4, 9, "mixed_precision"),
        "aliases expand to over 1 MiB",
    ),
    "aliases as a key": (aliases("x" * 60, 3, 9, "type2") + "\n? *a3\n: 1", "line 5"),
    "60,000 keys": (json.dumps({"fp16": {}} | {f"k{n}": 1 for n in range(60_000)}), "more than 20000 values"),
    "6,000 keys": (json.dumps({"fp16": {}} | {f"k{n}": 1 for n in range(6_000)}), "6,000 keys are not"),
    "a long key": (json.dumps({"type": "ddp", "_comment" * 9 + "x": 1, "k" * 900_000: 1}), "Unknown"),
    "a number in base 60": ("type: ddp\nseed: " + "1:" * 400_000 + "1", "line 2: .* is no int"),
    **{
        f"!!{tag}": (f"type: ddp\ncompile: !!{tag} {text}", f"line 2: .* is no {tag}")
        for tag, text in [("bool", "maybe"), ("int", '""'), ("float", "x"), ("timestamp", "soon")]
    },
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gets_a_short_refusal_within_limits_on_memory_and_processor_time(name, tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
        resource.setrlimit(resource.RLIMIT_CPU, (8, 8))

    text, cause = FILES[name]
    (tmp_path / "file").write_text(text)
    words = [sys.executable, "-m", "lockstep", "config", tmp_path / "file"]
    ending = subprocess.run(words, capture_output=True, text=True, preexec_fn=limited)
    assert (ending.returncode, ending.stderr[:7]) == (1, "error: ")
    assert len(ending.stderr) < 2100
    assert re.search(cause, ending.stderr)


ESCAPES = "é\x1b]0;title\x07\x9b2J\u202e"
SHOWN = r"é\x1b]0;title\x07\x9b2J\u202e"


def test_names_from_files_are_shown_and_not_obeyed(tmp_path):
    def output(*words):
        result = CliRunner().invoke(app, list(map(str, words)), color=True)
        return result.output + str(result.exception or "")

    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {}, ESCAPES: 1}))
    with lockstep.create_strategy("local") as strategy:
        model = strategy.prepare_eval(torch.nn.ModuleDict({ESCAPES: torch.nn.Linear(1, 1)}))
        strategy.create_checkpoint_handle(model).save(tmp_path / ESCAPES)
    texts = [
        output("config", tmp_path / "ds.json"),
        output("checkpoint", "inspect", tmp_path / ESCAPES, "--tensors"),
        output("checkpoint", "verify", tmp_path / ESCAPES),
        output("checkpoint", "export", tmp_path / ESCAPES, tmp_path / "out"),
    ]
    rewrite_manifest(
        tmp_path / ESCAPES, lambda manifest: manifest["files"].append({"path": ESCAPES, "size": 1})
    )
    texts.append(output("checkpoint", "verify", tmp_path / ESCAPES))
    for text in texts:
        assert SHOWN in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"zero_optimization": {"stage": 3}, "micro_batch_size_per_gpu": 4}, "micro_batch_size_per_gpu"),
        ({"zero_optimization": {"stage": 3}, "gradient_cliping": "auto"}, "gradient_cliping"),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}, "zero_hpz_partition_size"),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 8}}, "mics_shard_size"),
    ],
)
def test_a_key_that_changes_no_result_is_reported_and_not_refused(settings, key):
    config = lockstep.load_config(settings)
    assert (config.zero_stage, config.micro_batch_size) == (3, None)
    assert [f"{key} has no effect" in note for note in config.notes] == [True]
