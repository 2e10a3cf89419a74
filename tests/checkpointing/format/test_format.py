"""Each format version opens for ever. Its fixture was written by `write_sample`, and never changes."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import lockstep
from lockstep.checkpointing import clean_root, export_checkpoint, inspect_checkpoint, verify_checkpoint
from tests.support.checkpoints import Box, Counting, counted_step, files_in, flip_bit, names_in
from tests.support.ranks import on_ranks

FIXTURES = [Path(__file__).parent / "fixtures" / f"version-{version}" for version in (1, 2)]
every_version = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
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


@pytest.mark.also_freed
@pytest.mark.parametrize(("backend", "size"), [("local", 1), ("fsdp", 2)])
@every_version
def test_a_checkpoint_resumes(fixture, backend, size):
    def run(strategy):
        job, loader = sample_job(strategy)
        job.assert_at(job.handle.load(fixture))
        job.assert_at(job.advance())
        return job.counter.value, [int(batch) for batch in loader]

    everyone = on_ranks(backend, size, run)
    assert {step for step, _ in everyone} == {4}
    assert sorted(sample for _, samples in everyone for sample in samples) == [6, 7, 8, 9, 10, 11]


@every_version
def test_a_checkpoint_is_read_and_exported_in_one_process(fixture, tmp_path):
    assert counted_step(fixture) == 3
    assert repr(lockstep.read_state_dict(fixture, "notes")) == repr(NOTES)
    assert lockstep.read_state_dict(fixture, "own") == [0, 1]
    export_checkpoint(fixture, tmp_path)
    for folder in [tmp_path, inspect_checkpoint(fixture)["export"]]:
        assert load_file(f"{folder}/model.safetensors")["vector"].tolist() == [-6] * 5


@every_version
def test_a_checkpoint_can_be_damaged_saved_over_and_pruned(fixture, strategy, tmp_path):
    job, _ = sample_job(strategy)
    for step in (1, 2):
        shutil.copytree(fixture, tmp_path / f"step-{step:08d}")
    flip_bit(next(tmp_path.glob("step-00000002/data-*/rank00001-0000.safetensors")))
    checkpoints = lockstep.CheckpointManager(job.handle, tmp_path, keep=1)
    with pytest.warns(lockstep.LockstepWarning, match="DAMAGED checkpoint of step 2"):
        assert checkpoints.resume() == 3
    checkpoints.save(2, wait=True)
    assert names_in(tmp_path) == ["step-00000002"]
    assert verify_checkpoint(tmp_path)["step"] == 2
    clean_root(tmp_path)
    assert len(names_in(tmp_path / "step-00000002")) == 2


def test_a_new_checkpoint_is_what_the_format_page_describes(tmp_path):
    write_sample(tmp_path)
    raw = (tmp_path / "manifest.json").read_bytes()
    manifest, old = json.loads(raw), json.loads((FIXTURES[-1] / "manifest.json").read_bytes())
    assert list(manifest) == [*list(old)[:-3], "lineage", "score", *list(old)[-3:]]
    assert {name: (part["kind"], set(part["tensors"])) for name, part in manifest["parts"].items()} == {
        name: (part["kind"], set(part["tensors"])) for name, part in old["parts"].items()
    }
    blank = raw.replace(manifest["checksum"].encode(), b"0" * 16, 1)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(blank)
    assert manifest["parts"]["optimizer"]["tensors"]["matrix/momentum_buffer"] == {
        "dtype": "float32",
        "shape": [5, 5],
        "pieces": [[[], 0, 15, 2, 0, 1]],
    }
    listed, data = [tmp_path / "manifest.json"], b""
    for rank, (sizes, index_size, index_checksum) in enumerate(manifest["ranks"]):
        index = tmp_path / f"data-{manifest['id']}" / f"rank{rank:05d}.index"
        assert (index.stat().st_size, xxhash.xxh3_64_hexdigest(index.read_bytes())) == (
            index_size,
            index_checksum,
        )
        paths = [index.with_name(f"{index.stem}-{number:04d}.safetensors") for number in range(len(sizes))]
        assert [path.stat().st_size for path in paths] == sizes
        paths += [tmp_path / file["path"] for file in manifest["files"] if rank == 0]
        words = np.fromfile(index, "<u8")
        assert words[: len(paths)].tolist() == [xxhash.xxh3_64_intdigest(path.read_bytes()) for path in paths]
        for key, file, offset, length in words[len(paths) :].reshape(-1, 4).tolist():
            if key == xxhash.xxh3_64_intdigest(b"optimizer/matrix/momentum_buffer"):
                data += paths[file].read_bytes()[offset:][:length]
        listed += [index, *paths]
    assert sorted(listed) == files_in(tmp_path)
    assert np.frombuffer(data, "<f4").tolist() == [3] * 25
    names = {name for path in listed if path.suffix == ".safetensors" for name in load_file(path)}
    assert {"model/matrix[0:15]", "model/matrix[15:25]", "model/.state"} <= names
