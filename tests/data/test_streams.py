"""A stream resumes from its own state without reading again, or is replayed exactly, or says that it can't."""

import io
import itertools
import multiprocessing
import random
import tarfile
import warnings

import datasets
import datasets.distributed
import pytest
import torch
import webdataset
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import lockstep
from lockstep.internals.datasets import has_shuffle_buffer
from tests.support.ranks import on_ranks, running

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning", "ignore:.*set_vital")

READS = multiprocessing.get_context("fork").Value("i", 0)


class Numbers(IterableDataset):
    def __init__(self, stop, first=0, noise=0):
        self.numbers, self.done, self.noise = range(first, stop), 0, noise

    def __iter__(self):
        worker = get_worker_info()
        mine = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        while self.done < len(mine):
            self.done += 1
            with READS.get_lock():
                READS.value += 1
            yield mine[self.done - 1] + self.noise * random.random()
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def samples(strategy, make, folder, stop=None, resumes=False):
    """The samples of each update, on all ranks, over two epochs or until `stop`."""
    loader, sharded = make(strategy)
    loader = strategy.prepare_loader(loader, sharded=sharded)
    handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(1, 1)), loader=loader)
    if resumes:
        handle.load(folder)
    windows = itertools.chain.from_iterable(strategy.accumulate(loader) for _ in range(loader.epoch, 2))
    seen = []
    for window in itertools.islice(windows, stop):
        mine = [(b["n"] if isinstance(b, dict) else b).tolist() for b in window if not strategy.is_filler()]
        seen.append(
            sorted(n for theirs in strategy.allgather_object(mine) for batch in theirs for n in batch)
        )
    if stop:
        handle.save(folder)
    return seen


def broken_and_unbroken(make, folder, stop, sizes=(2, 2)):
    options = {"global_batch_size": 8, "micro_batch_size": 2, "seed": 0}
    unbroken = on_ranks("ddp", sizes[0], samples, make, folder, **options)[0]
    first = on_ranks("ddp", sizes[0], samples, make, folder, stop, **options)[0]
    READS.value = 0
    return first, on_ranks("ddp", sizes[1], samples, make, folder, None, True, **options)[0], unbroken


def hugging_face(rows=range(60)):
    return datasets.Dataset.from_dict({"n": list(rows)}).to_iterable_dataset(num_shards=4)


def own(strategy):
    """Rank 1's is over early."""
    return Numbers(*[(50,), (110, 100)][strategy.rank()])


SHARED = {
    "noise": lambda _: (DataLoader(Numbers(60, noise=0.5), 2), False),
    "workers": lambda _: (DataLoader(Numbers(60), 2, num_workers=2), False),
    "noise in workers": lambda _: (DataLoader(Numbers(60, noise=0.5), 2, num_workers=2), False),
    "torchdata": lambda _: (
        StatefulDataLoader(Numbers(60, noise=0.5), 2, num_workers=2, persistent_workers=True),
        False,
    ),
}
OWN = {
    "own": lambda strategy: (DataLoader(own(strategy), 2), True),
    "own, with workers": lambda strategy: (DataLoader(own(strategy), 2, num_workers=2), True),
}


@pytest.mark.parametrize("name", [*SHARED, *OWN])
def test_a_stream_goes_on_from_its_state_and_reads_nothing_twice(name, tmp_path):
    sizes = (2, 1) if name in SHARED else (2, 2)
    first, rest, unbroken = broken_and_unbroken((SHARED | OWN)[name], tmp_path, 5, sizes)
    assert first + rest == unbroken
    assert READS.value == sum(map(len, rest))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_goes_on_from_its_state(workers, tmp_path):
    def counted(row):
        with READS.get_lock():
            READS.value += 1
        return row

    def make(_):
        return DataLoader(hugging_face().map(counted), 2, num_workers=workers), False

    first, rest, unbroken = broken_and_unbroken(make, tmp_path, 5, (2, 1))
    assert first + rest == unbroken
    # It may read the row that it stopped in once more.
    assert READS.value <= sum(map(len, rest)) + 2


@pytest.mark.full
def test_a_stateful_loader_over_a_shuffled_list_goes_on(tmp_path):
    def make(_):
        return StatefulDataLoader(
            range(60), 2, shuffle=True, generator=torch.Generator().manual_seed(0)
        ), False

    first, rest, unbroken = broken_and_unbroken(make, tmp_path, 10)
    assert first + rest == unbroken


class Buffered(Numbers):
    """Its state leaves out the rows that it has read ahead."""

    def __iter__(self):
        rows = super().__iter__()
        while buffer := list(itertools.islice(rows, 7)):
            yield from reversed(buffer)


class Noisy:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return index + torch.rand(()).item()


def shuffled(**options):
    return lambda _: (DataLoader(hugging_face().shuffle(0, buffer_size=16), 2, **options), False)


def split_by_node(strategy):
    rows = hugging_face().shuffle(0, buffer_size=8)
    return DataLoader(datasets.distributed.split_dataset_by_node(rows, strategy.rank(), 2), 2), True


SHORT_STATES = {
    "shuffled": shuffled(),
    "a buffer of its own": lambda _: (DataLoader(Buffered(60), 2), False),
    "noise in workers that would persist": lambda _: (
        DataLoader(Noisy(), 2, num_workers=1, persistent_workers=True),
        True,
    ),
    "shuffled, with workers": shuffled(num_workers=2),
    "shuffled and split": split_by_node,
    "a buffer in workers": lambda _: (DataLoader(Buffered(60), 2, num_workers=2), False),
    "noise in torchdata's workers": lambda _: (StatefulDataLoader(Noisy(), 2, num_workers=2), False),
}


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        pytest.param(name, stop, marks=() if number < 3 and stop > 2 else pytest.mark.full)
        for number, name in enumerate(SHORT_STATES)
        # In the first epoch and in the second, which begins later where each rank reads all rows.
        for stop in (2, 18 if "persist" in name else 10)
    ],
)
def test_a_stream_whose_state_falls_short_resumes_exactly(name, stop, tmp_path):
    first, rest, unbroken = broken_and_unbroken(SHORT_STATES[name], tmp_path, stop)
    assert rest
    assert first + rest == unbroken


def test_a_shuffle_buffer_is_found_inside_other_streams():
    plain, mixed = hugging_face(), hugging_face().shuffle(0).map(dict).filter(bool).take(50)
    streams = [
        plain.map(dict),
        mixed,
        datasets.interleave_datasets([plain, mixed]),
        ChainDataset([plain, mixed]),
    ]
    assert list(map(has_shuffle_buffer, streams)) == [False, True, True, True]


def test_a_state_that_cannot_be_used_means_reading_again_and_says_so(tmp_path):
    class Odd(Numbers):
        def state_dict(self):
            return {"done": self.done, "reader": io.BytesIO()}

    def make(kind, workers=0):
        return lambda _: (DataLoader(kind(40), 4, num_workers=workers), False)

    with running("local") as strategy:
        with pytest.warns(lockstep.LockstepWarning, match="read this stream again.*BytesIO"):
            samples(strategy, make(Odd), tmp_path, 3)
        assert samples(strategy, make(Odd), tmp_path, None, True)[0] == [12, 13, 14, 15]
        samples(strategy, make(Numbers), tmp_path, 3)
        with pytest.warns(lockstep.LockstepWarning, match="another number of workers"):
            assert samples(strategy, make(Numbers, 1), tmp_path, 1, True) == [[12, 13, 14, 15]]


def test_a_stream_whose_order_has_changed_on_one_rank_raises_on_all(tmp_path):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 30))

    def run(strategy):
        loader = strategy.prepare_loader(
            DataLoader(Unseeded() if strategy.rank() else Numbers(30), 2), sharded=True
        )
        next(strategy.accumulate(loader))
        state = loader.state_dict() | {"stream": loader.stream_state()}
        loader.load_state_dict(state)
        with pytest.raises(
            lockstep.CheckpointError, match=r"may repeat or miss.*set_epoch\(loader.epoch \+ 1\)"
        ):
            next(strategy.accumulate(loader))
        loader.set_epoch(loader.epoch + 1)
        assert len(list(strategy.accumulate(loader))) > 1
        # The first release saved no such field, and its checkpoints go on as they did.
        del state["stream"]["is_exact"]
        loader.load_state_dict(state)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(strategy.accumulate(loader))
        return any("may repeat or miss" in str(each.message) for each in caught)

    assert on_ranks("ddp", 2, run) == [False, True]


@pytest.fixture
def shards(tmp_path):
    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(13 * shard, 13 * shard + 13):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(content := str(number).encode())
                archive.addfile(member, io.BytesIO(content))
    return f"{tmp_path}/{{0..3}}.tar"


@pytest.mark.parametrize(
    "kind",
    [
        "WebLoader",
        "DataLoader",
        pytest.param("rebatched", marks=pytest.mark.full),
        pytest.param("resampled", marks=pytest.mark.full),
    ],
)
def test_a_shuffled_and_sharded_webdataset_resumes_exactly(kind, shards, tmp_path):
    def make(_):
        order = (
            {"resampled": True, "shardshuffle": False}
            if kind == "resampled"
            else {"shardshuffle": 4, "detshuffle": True}
        )
        data = webdataset.WebDataset(shards, nodesplitter=webdataset.split_by_node, **order)
        data = data.shuffle(10).decode().map(lambda sample: sample["cls"])
        if kind in ("DataLoader", "resampled"):
            return DataLoader(data.with_epoch(26) if kind == "resampled" else data, 2), True
        loader = webdataset.WebLoader(data, batch_size=2 if kind == "WebLoader" else None, num_workers=2)
        return loader if kind == "WebLoader" else loader.shuffle(5).batched(2, torch.tensor), True

    first, rest, unbroken = broken_and_unbroken(make, tmp_path / "run", 9)
    assert first + rest == unbroken
    flat = list(itertools.chain.from_iterable(unbroken))
    assert flat[:52] != flat[52:]
    assert kind == "resampled" or sorted(flat[:52]) == sorted(flat[52:]) == list(range(52))


def test_a_prepared_loader_has_the_attributes_that_other_libraries_read():
    plain = DataLoader(range(9), batch_size=2, shuffle=True, drop_last=True)
    with running("local") as strategy:
        loader = strategy.prepare_loader(plain)
    for name in (
        "dataset",
        "batch_size",
        "sampler",
        "batch_sampler",
        "collate_fn",
        "drop_last",
        "num_workers",
    ):
        assert getattr(loader, name) is getattr(plain, name)
