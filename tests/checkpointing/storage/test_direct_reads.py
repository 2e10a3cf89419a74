"""A shard that is not in the page cache is read past it, and checked like any other."""

import os
import sys

import pytest

from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.storage import direct
from tests.support.checkpoints import Counting, files_in, flip_bit
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="O_DIRECT is Linux's.")


@pytest.fixture(autouse=True)
def _nothing_is_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(direct, "_is_cached", lambda *_: False)
    monkeypatch.setattr(direct, "FEWEST_BYTES", 1)
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("This file system has no O_DIRECT.")
    (tmp_path / "probe").unlink()


@pytest.mark.parametrize(("start", "sizes"), [(0, [4096]), (1, [3, 9000]), (4095, [2]), (12_000, [345])])
def test_any_range_is_read(start, sizes, tmp_path):
    content = bytes(n % 251 for n in range(12_345))
    (tmp_path / "file").write_bytes(content)
    buffers = [memoryview(bytearray(size)) for size in sizes]
    assert direct.DirectReads().read_into(str(tmp_path / "file"), start, buffers) == sum(sizes)
    assert b"".join(buffers) == content[start : start + sum(sizes)]


@pytest.mark.also_freed
def test_shards_load_and_damage_is_found(tmp_path, monkeypatch):
    def run(strategy):
        job = Counting(strategy, width=70)
        job.handle.save(tmp_path, job.advance())
        job.advance()
        job.handle.load(tmp_path)
        job.assert_at(1)
        if strategy.is_coordinator():
            flip_bit(max(files_in(tmp_path), key=os.path.getsize))
        with pytest.raises(DamagedCheckpointError):
            job.handle.load(tmp_path)
        return len(reads)

    reads, read = [], direct.DirectReads._read
    monkeypatch.setattr(direct.DirectReads, "_read", lambda *args: reads.append(args) or read(*args))
    assert all(on_ranks("fsdp", 2, run))
