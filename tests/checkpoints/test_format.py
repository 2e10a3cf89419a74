"""Format version 1 opens for ever. `fixtures/version-1` was written by `write_sample`, and never changes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import lockstep
from lockstep.checkpointing import export_checkpoint, inspect_checkpoint
from tests.checkpoints.jobs import Box, Counting, counted_step, files_in
from tests.support.ranks import on_ranks

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"
NOTES = {7: (math.inf, b"\x00"), "seen": {1, 2}, "table": np.arange(3), "best": torch.tensor([0.5])}


def sample_job(strategy, **more):
    loader = strategy.prepare_loader(DataLoader(range(12), batch_size=1))
    return Counting(strategy, loader=loader, **more), loader


def write_sample(folder):
    def run(strategy):
        job, loader = sample_job(strategy, notes=Box(NOTES), own=lockstep.per_rank(Box(strategy.rank())))
        for _, _ in zip(range(3), loader, strict=False):
            job.advance()
        job.handle.save(folder, 3, export=True)

    on_ranks("fsdp", 2, run, seed=0)


@pytest.mark.parametrize(("backend", "size"), [("local", 1), ("fsdp", 2)])
def test_a_version_1_checkpoint_resumes(backend, size):
    def run(strategy):
        job, loader = sample_job(strategy)
        job.assert_at(job.handle.load(VERSION_1))
        job.assert_at(job.advance())
        return job.counter.value, [int(batch) for batch in loader]

    everyone = on_ranks(backend, size, run)
    assert {step for step, _ in everyone} == {4}
    assert sorted(sample for _, samples in everyone for sample in samples) == [6, 7, 8, 9, 10, 11]


def test_a_version_1_checkpoint_is_read_and_exported_in_one_process(tmp_path):
    assert counted_step(VERSION_1) == 3
    assert repr(lockstep.read_state_dict(VERSION_1, "notes")) == repr(NOTES)
    assert lockstep.read_state_dict(VERSION_1, "own") == [0, 1]
    export_checkpoint(VERSION_1, tmp_path)
    for folder in [tmp_path, inspect_checkpoint(VERSION_1)["export"]]:
        assert load_file(f"{folder}/model.safetensors")["vector"].tolist() == [-6] * 5


def test_a_new_checkpoint_is_what_the_format_page_describes(tmp_path):
    write_sample(tmp_path)
    raw = (tmp_path / "manifest.json").read_bytes()
    manifest, old = json.loads(raw), json.loads((VERSION_1 / "manifest.json").read_bytes())
    assert list(manifest) == list(old)
    assert {name: (part["kind"], set(part["tensors"])) for name, part in manifest["parts"].items()} == {
        name: (part["kind"], set(part["tensors"])) for name, part in old["parts"].items()
    }
    blank = raw.replace(manifest["checksum"].encode(), b"0" * 16, 1)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(blank)
    paths = [tmp_path / file["path"] for file in manifest["files"]]
    assert sorted([*paths, tmp_path / "manifest.json"]) == files_in(tmp_path)
    for file, path in zip(manifest["files"], paths, strict=True):
        assert file["checksums"] == [xxhash.xxh3_64_hexdigest(path.read_bytes())]
    pieces = manifest["parts"]["optimizer"]["tensors"]["matrix/momentum_buffer"]["pieces"]
    data = b"".join(paths[file].read_bytes()[offset:][:length] for file, offset, length in pieces)
    assert np.frombuffer(data, "<f4").tolist() == [3] * 25
    names = {name for path in paths if path.suffix == ".safetensors" for name in load_file(path)}
    assert {"model/matrix[0:15]", "model/matrix[15:25]", "model/.state"} <= names
