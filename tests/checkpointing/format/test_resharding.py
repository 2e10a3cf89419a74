"""Planning and reading, for layouts and numbers of ranks that no launch here could have."""

import dataclasses
import itertools
import math
import random

import pytest
import torch

from lockstep import CheckpointError
from lockstep.checkpointing import open_folder
from lockstep.checkpointing.format import planning, tensor_files
from lockstep.checkpointing.format.manifest import (
    BLOCK_BYTES,
    DTYPES,
    Manifest,
    as_bytes,
    decode_manifest,
)
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.format.reader import Reader, Request
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.writer import Save
from lockstep.shards import Shard

KINDS = {"model": "model"}


def write_as_ranks(folder, shards_by_rank, block_size=BLOCK_BYTES):
    """Each rank's own work in turn, and then the coordinator's. Returns the manifest's bytes."""
    size = len(shards_by_rank)
    facts = {"id": "0" * 16, "step": 0, "created": "", "written_by": "", "seed": 0, "export": None}
    header = Manifest(**facts, world_size=size, data_parallel_size=size, block_size=block_size)
    reports = []
    for rank, shards in enumerate(shards_by_rank):
        save = Save(folder, Snapshot(header, KINDS, [Item("model", *each) for each in shards.items()]), rank)
        save.write()
        reports.append(save.report)
    return save.build_manifest(reports)


def random_layout(chance, whole, size):
    """One shard for each rank: of the whole tensor, or of a grid of boxes as under tensor parallelism."""
    grid = [[(0, length)] for length in whole.shape]
    for dim, length in enumerate(whole.shape if whole.numel() else ()):
        count = chance.choice([n for n in range(1, length + 1) if size % n == 0])
        cuts = [0, *sorted(chance.sample(range(1, length), count - 1)), length]
        if chance.random() < 0.4:
            grid[dim], size = (
                [(start, stop - start) for start, stop in itertools.pairwise(cuts)],
                size // count,
            )
    boxes = list(itertools.product(*grid))
    if len(boxes) == 1:
        return random_runs(chance, whole, size)
    by_box = [
        [
            dataclasses.replace(shard, shape=tuple(whole.shape), box=box, rank_stride=len(boxes))
            for shard in random_runs(
                chance, whole[tuple(slice(at, at + n) for at, n in box)].contiguous(), size
            )
        ]
        for box in boxes
    ]
    return [shard for neighbours in zip(*by_box, strict=True) for shard in neighbours]


def random_runs(chance, whole, size):
    """Replicas, row blocks as in FSDP, flat fragments as in ZeRO, or a hybrid."""
    shape, count = tuple(whole.shape), whole.numel()
    replicas = chance.choice([n for n in range(1, size + 1) if size % n == 0])
    runs, chunk = size // replicas, 0
    if runs == 1:
        strided = whole.transpose(0, -1).contiguous().transpose(0, -1)
        return [Shard(shape=shape, data=strided, replica=rank, replicas=size) for rank in range(size)]
    if shape and chance.random() < 0.5:
        chunk = -(-shape[0] // runs) * math.prod(shape[1:])
        cuts = [min(count, chunk * run) for run in range(runs + 1)]
    else:
        cuts = [0, *sorted(chance.randint(0, count) for _ in range(runs - 1)), count]
    usual = {"shape": shape, "replicas": replicas, "chunk": chunk}
    shards = [
        Shard(data=whole.flatten()[start:stop], start=start, replica=replica, **usual)
        for replica in range(replicas)
        for start, stop in itertools.pairwise(cuts)
    ]
    return shards if chunk else chance.sample(shards, size)


def random_tensor(chance):
    shape = [chance.choice([0, 1, 1, 2, 3, 3, 5, 5, 7, 8]) for _ in range(chance.randint(0, 4))]
    dtype = chance.choice(list(DTYPES.values()))
    tensor = torch.empty(shape, dtype=dtype)
    raw = as_bytes(tensor)
    raw.random_(2 if dtype == torch.bool else 256, generator=torch.Generator().manual_seed(len(raw)))
    return tensor


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.full)], ids=str)
def test_random_shapes_reshard_between_random_layouts(seeds, tmp_path, monkeypatch):
    # Limits so small that tiny tensors straddle files and blocks.
    monkeypatch.setattr(planning, "FILE_BYTES", 4096)
    monkeypatch.setattr(planning, "SLICE_BYTES", 64)
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 100)
    monkeypatch.setattr("lockstep.checkpointing.format.reader.SCRATCH_BYTES", 200)
    for seed in seeds:
        chance, folder = random.Random(seed), open_folder(tmp_path / str(seed))
        tensors = {f"t{index}": random_tensor(chance) for index in range(5)}
        size = chance.randint(1, 6)
        layouts = {name: random_layout(chance, whole, size) for name, whole in tensors.items()}
        by_rank = [{name: layout[rank] for name, layout in layouts.items()} for rank in range(size)]
        reader = Reader.open(folder, write_as_ranks(folder, by_rank, block_size=100))
        saved = reader.named_tensors("model")
        for name, whole in tensors.items():
            assert saved[name].shape == whole.shape
            for shard in random_layout(chance, whole, chance.randint(1, 6)):
                out = torch.empty(shard.data.shape, dtype=whole.dtype)
                reader.read([Request(saved[name], out, shard.start, shard.box)])
                assert torch.equal(as_bytes(out), as_bytes(shard.data)), seed
                assert torch.equal(as_bytes(shard.cut(whole)), as_bytes(shard.data)), seed


@pytest.mark.parametrize("second_start", [3, 5])
def test_shards_that_overlap_or_leave_a_gap_are_never_committed(tmp_path, second_start):
    shards = [{"w": Shard(shape=(8,), data=torch.zeros(4), start=start)} for start in (0, second_start)]
    with pytest.raises(CheckpointError, match="don't make up one tensor"):
        write_as_ranks(open_folder(tmp_path), shards)


def test_a_regular_split_that_one_rank_leaves_out_is_never_committed(tmp_path):
    shards = [{"w": Shard(shape=(12,), data=torch.zeros(4), start=start, chunk=4)} for start in (0, 4)]
    with pytest.raises(CheckpointError, match="don't make up one tensor"):
        write_as_ranks(open_folder(tmp_path), [*shards, {}])


def test_replicas_write_each_byte_once_and_share_the_work(tmp_path):
    tensors = {"large": torch.zeros(2**20 + 1)} | {f"small{index}": torch.zeros(999) for index in range(200)}
    shards = [
        {name: Shard(shape=data.shape, data=data, replica=rank, replicas=4) for name, data in tensors.items()}
        for rank in range(4)
    ]
    sizes = [rank.sizes for rank in decode_manifest(write_as_ranks(open_folder(tmp_path), shards), "").ranks]
    total = sum(data.nbytes for data in tensors.values())
    assert total < sum(size for (size,) in sizes) < 1.01 * total
    assert max(size for (size,) in sizes) < 1.1 * total / 4


@pytest.mark.parametrize("replicas", [1, 4, None], ids=["sharded", "hybrid", "replicated"])
def test_the_manifest_grows_with_tensors_plus_ranks_and_a_reader_fetches_few_indexes(replicas, monkeypatch):
    monkeypatch.setattr(planning, "SLICE_BYTES", 4)

    def manifest_size(size, tensors):
        copies = replicas or size
        runs = size // copies
        usual = {"shape": (256,), "data": torch.zeros(256 // runs), "replicas": copies}
        usual["chunk"] = 256 // runs if replicas else 0
        shards = [
            Shard(start=rank % runs * 256 // runs, replica=rank // runs, **usual) for rank in range(size)
        ]
        folder = open_folder(f"memory://scaling-{replicas}-{size}-{tensors}")
        raw = write_as_ranks(
            folder, [{f"t{index:03d}": shard for index in range(tensors)} for shard in shards]
        )
        reader, read, fetched = Reader.open(folder, raw), folder.read, []
        folder.read = lambda name, *span: fetched.append(name) or read(name, *span)
        reader.plan([Request(reader.named_tensors("model")["t000"], torch.empty(1), 255)])
        assert len(fetched) == 1
        return len(raw)

    def per_tensor(size):
        return (manifest_size(size, 40) - manifest_size(size, 8)) / 32

    assert per_tensor(64) < 1.2 * per_tensor(8)
