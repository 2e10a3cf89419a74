"""Planning and reading, for layouts and numbers of ranks that no launch here could have."""

import itertools
import math
import random
import sys

import msgspec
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
    encode_manifest,
)
from lockstep.checkpointing.format.planning import Item, merge_reports
from lockstep.checkpointing.format.reader import Reader, Request
from lockstep.checkpointing.writer import Save
from lockstep.shards import Shard

KINDS = {"model": "model"}


def write_as_ranks(folder, shards_by_rank, block_size=BLOCK_BYTES):
    """Each rank's own work in turn, and then the coordinator's. Returns the manifest's bytes."""
    size = len(shards_by_rank)
    facts = {"id": "0" * 16, "step": 0, "created": "", "written_by": "", "seed": 0, "export": None}
    header = Manifest(
        **facts, world_size=size, data_parallel_size=size, block_size=block_size, files=[], parts={}
    )
    reports = []
    for rank, shards in enumerate(shards_by_rank):
        save = Save(folder, header, KINDS, [Item("model", *each) for each in shards.items()], rank)
        save.write()
        reports.append(save.report)
    files, parts = merge_reports(reports, KINDS)
    return encode_manifest(msgspec.structs.replace(header, files=files, parts=parts))


def random_layout(chance, whole, size):
    """One shard for each rank: replicas, row blocks as in FSDP, flat fragments as in ZeRO, or a hybrid."""
    shape, count = tuple(whole.shape), whole.numel()
    replicas = chance.choice([n for n in range(1, size + 1) if size % n == 0])
    runs = size // replicas
    if runs == 1:
        strided = whole.transpose(0, -1).contiguous().transpose(0, -1)
        return [Shard(shape=shape, data=strided, replica=rank, replicas=size) for rank in range(size)]
    if shape and chance.random() < 0.5:
        block = -(-shape[0] // runs) * math.prod(shape[1:])
        cuts = [min(count, block * run) for run in range(runs + 1)]
    else:
        cuts = [0, *sorted(chance.randint(0, count) for _ in range(runs - 1)), count]
    shards = [
        Shard(shape=shape, data=whole.flatten()[start:stop], start=start, replica=replica, replicas=replicas)
        for start, stop in itertools.pairwise(cuts)
        for replica in range(replicas)
    ]
    chance.shuffle(shards)
    return shards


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
                reader.read([Request(saved[name], out, shard.start)])
                assert torch.equal(as_bytes(out), as_bytes(shard.data)), seed


@pytest.mark.parametrize("second_start", [3, 5])
def test_shards_that_overlap_or_leave_a_gap_are_never_committed(tmp_path, second_start):
    shards = [{"w": Shard(shape=(8,), data=torch.zeros(4), start=start)} for start in (0, second_start)]
    with pytest.raises(CheckpointError, match="don't make up one tensor"):
        write_as_ranks(open_folder(tmp_path), shards)


def test_replicas_write_each_byte_once_and_share_the_work(tmp_path):
    tensors = {"large": torch.zeros(2**20 + 1)} | {f"small{index}": torch.zeros(999) for index in range(200)}
    shards = [
        {name: Shard(shape=data.shape, data=data, replica=rank, replicas=4) for name, data in tensors.items()}
        for rank in range(4)
    ]
    manifest = decode_manifest(write_as_ranks(open_folder(tmp_path), shards), "")
    total = sum(data.nbytes for data in tensors.values())
    assert len(manifest.files) == 4
    assert total < sum(file.size for file in manifest.files) < 1.01 * total
    assert max(file.size for file in manifest.files) < 1.1 * total / 4


def count_lines(action):
    """The lines of Python that `action` runs, a measure of work that no other load on the machine changes."""
    count, outer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        return action(), count
    finally:
        sys.settrace(outer)


@pytest.mark.parametrize("replicas", [1, 8], ids=["sharded", "hybrid"])
def test_planning_and_the_manifest_grow_no_faster_than_the_number_of_shards(replicas):
    def cost_per_shard(size):
        run = torch.zeros(2**14 // (size // replicas))
        names = [f"layers.{index}.weight" for index in range(6)]
        shards = [
            dict.fromkeys(
                names,
                Shard(
                    shape=(2**7, 2**7),
                    data=run,
                    start=rank // replicas * len(run),
                    replica=rank % replicas,
                    replicas=replicas,
                ),
            )
            for rank in range(size)
        ]
        folder = open_folder(f"memory://scaling-{replicas}-{size}")
        folder.concurrency = 1
        raw, saving = count_lines(lambda: write_as_ranks(folder, shards))

        def load_as_last_rank():
            reader, out = Reader.open(folder, raw), torch.empty_like(run)
            reader.read(Request(t, out, 2**14 - len(run)) for t in reader.named_tensors("model").values())

        _, loading = count_lines(load_as_last_rank)
        return [cost / (size * len(names)) for cost in (saving, loading, len(raw))]

    costs = [cost_per_shard(size) for size in (8, 64, 1024)]
    for fewer, more in itertools.pairwise(costs):
        # Indices have more digits among more ranks, and replicas fill more files.
        assert all(later <= 1.1 * earlier for earlier, later in zip(fewer, more, strict=True)), costs
