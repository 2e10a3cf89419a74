"""Damage is detected and named, and a failed load changes nothing."""

import json
import re
import shutil
import tracemalloc

import pytest
import torch

import lockstep
from lockstep import CheckpointError, CheckpointNotFoundError
from lockstep.checkpointing import verify_checkpoint
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import decode_manifest
from tests.support.checkpoints import Box, Counting, files_in, flip_bit, rewrite_manifest
from tests.support.ranks import on_ranks

HARMS = {
    "first byte": lambda path: flip_bit(path, 0),
    "middle byte": lambda path: flip_bit(path, path.stat().st_size // 2),
    "last byte": flip_bit,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "gone": lambda path: path.unlink(),
}


@pytest.fixture
def job(strategy, tmp_path):
    """At step 2, with step 1 saved in `tmp_path`."""
    job = Counting(strategy)
    job.handle.save(tmp_path, job.advance())
    job.advance()
    return job


@pytest.mark.also_freed
def test_any_harm_to_any_file_raises_on_every_rank_and_changes_nothing(tmp_path):
    def run(strategy):
        job = Counting(strategy)
        job.handle.save(tmp_path, job.advance())
        job.advance()
        files = files_in(tmp_path)
        assert len(files) == 9
        for path, harm in [(path, harm) for path in files for harm in HARMS.values()]:
            original = path.read_bytes()
            strategy.barrier()
            if strategy.is_coordinator():
                harm(path)
            with pytest.raises(DamagedCheckpointError, match=re.escape(str(path))):
                job.handle.load(tmp_path)
            if strategy.is_coordinator():
                path.write_bytes(original)
            job.assert_at(2)
        assert job.handle.load(tmp_path) == 1
        job.assert_at(1)

    on_ranks("fsdp", 2, run)


@pytest.mark.parametrize("harm", HARMS)
def test_verify_catches_harm_to_any_file_of_the_export_too(job, tmp_path, harm):
    job.handle.save(tmp_path, 2, export=True)
    files = files_in(tmp_path)
    assert "model.safetensors" in [path.name for path in files]
    for path in files:
        original = path.read_bytes()
        HARMS[harm](path)
        with pytest.raises(CheckpointError, match=re.escape(str(path))):
            verify_checkpoint(tmp_path)
        path.write_bytes(original)


def test_every_bit_of_the_manifest_is_under_its_checksum(job, tmp_path):
    raw = (tmp_path / "manifest.json").read_bytes()
    for bit in range(8 * len(raw)):
        harmed = bytearray(raw)
        harmed[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedCheckpointError):
            decode_manifest(bytes(harmed), "manifest.json")


def test_a_late_block_of_a_large_file_is_checked(strategy, tmp_path):
    job = Counting(strategy, width=1500)
    job.handle.save(tmp_path, job.advance())
    job.advance()
    flip_bit(max(files_in(tmp_path), key=lambda path: path.stat().st_size), 8 * 2**20 + 5)
    with pytest.raises(CheckpointError, match="block at byte 8,388,608"):
        job.handle.load(tmp_path)
    job.assert_at(2)


def test_verify_names_all_damaged_files(job, tmp_path):
    first, second = files_in(tmp_path)[:2]
    flip_bit(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"(?s){first.name}.*{second.name}"):
        verify_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "path", ["../outside", "/outside", "a/../../outside", "..\\outside", "memory://x", ""]
)
def test_a_manifest_cannot_point_outside_its_folder(job, tmp_path, path):
    rewrite_manifest(tmp_path, lambda manifest: manifest["files"].append({"path": path, "size": 0}))
    with pytest.raises(CheckpointError, match="outside the checkpoint's folder"):
        job.handle.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [2**40]},
        {"shape": [2**40], "pieces": [[[], 0, 1, 2**40, 0, 1]]},
        {"dtype": "object"},
        {"dtype": "float64"},
        {"pieces": [[[], 0, 24, 1, 0, 0]]},
        {"pieces": [[[], 0, -1, 1, 0, 0]]},
        {"pieces": [[[], 0, 5, 5, 0, 1]]},
        {"pieces": [[[[0, 5], [0, 4]], 0, 20, 1, 0, 0]]},
    ],
    ids=str,
)
def test_a_manifest_whose_tensors_do_not_fit_its_files_is_refused(job, tmp_path, change):
    rewrite_manifest(
        tmp_path, lambda manifest: manifest["parts"]["model"]["tensors"]["matrix"].update(change)
    )
    with pytest.raises(CheckpointError, match=r"manifest\.json is damaged"):
        lockstep.read_state_dict(tmp_path)


def test_a_newer_format_is_refused_and_never_saved_over(job, tmp_path):
    rewrite_manifest(tmp_path, lambda manifest: manifest.update(version=3, files="something new"))
    before = files_in(tmp_path)
    for call in [job.handle.load, job.handle.save, lockstep.read_state_dict]:
        with pytest.raises(CheckpointError, match=r"version 3.*Upgrade Lockstep"):
            call(tmp_path)
    assert files_in(tmp_path) == before


def test_a_manifest_beyond_the_limits_is_refused(job, tmp_path):
    rewrite_manifest(tmp_path, lambda manifest: manifest.update(more=json.loads("[" * 20 + "]" * 20)))
    with pytest.raises(CheckpointError, match="limit of 16 levels"):
        job.handle.load(tmp_path)
    with (tmp_path / "manifest.json").open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(CheckpointError, match="limit of 268,435,456"):
        job.handle.load(tmp_path)


@pytest.mark.parametrize(
    "start", [b"", b'{"format":"lockstep-checkpoint","version":2,"checksum":"0123456789abcdef"']
)
def test_a_junk_manifest_is_refused_in_little_more_memory_than_its_size(tmp_path, start):
    (tmp_path / "manifest.json").write_bytes(start + b'[""' * 2**24)
    tracemalloc.start()
    try:
        with pytest.raises(DamagedCheckpointError, match="is damaged, or is not Lockstep's"):
            lockstep.read_state_dict(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < (2**26 if start else 2**20)
    finally:
        tracemalloc.stop()


def test_a_missing_checkpoint_is_told_from_a_damaged_one(job, tmp_path):
    with pytest.raises(CheckpointNotFoundError, match="no checkpoint at"):
        job.handle.load(tmp_path / "nothing")
    job.handle.save(tmp_path / "run" / "step-00000002")
    with pytest.raises(CheckpointNotFoundError, match=r"name one of them, such as .*step-00000002"):
        job.handle.load(tmp_path / "run")


def test_a_checkpoint_can_be_moved(job, tmp_path, tmp_path_factory):
    moved = shutil.move(tmp_path, tmp_path_factory.mktemp("elsewhere") / "a [b] *c")
    assert job.handle.load(moved) == 1
    job.assert_at(1)


def test_an_object_that_refuses_its_state_leaves_everything_as_it_was(strategy, tmp_path):
    class Fussy(Box):
        def load_state_dict(self, state):
            if state != self.value:
                raise ValueError("not mine")

    job, fussy = Counting(strategy), Fussy(1)
    handle = strategy.create_checkpoint_handle(job.model, counter=job.counter, fussy=fussy)
    handle.save(tmp_path, job.advance())
    fussy.value = job.advance()
    torch.rand(1)
    generator = torch.get_rng_state()
    with pytest.raises(CheckpointError, match=r"nothing was changed.*'fussy' refused.*not mine"):
        handle.load(tmp_path)
    job.assert_at(2)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_load_that_cannot_be_undone_says_so(strategy, tmp_path):
    class Stubborn(torch.nn.Linear):
        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            raise ValueError("no")

    handle = strategy.create_checkpoint_handle(strategy.prepare_eval(Stubborn(2, 2)))
    handle.save(tmp_path)
    with pytest.raises(CheckpointError, match="PARTLY loaded"):
        handle.load(tmp_path)
