"""Which samples each rank gets from a prepared loader."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from transformers import BatchEncoding

import lockstep
from lockstep import ConfigError, RankMismatchError
from tests.support.data import Counting, Numbers, real_batches
from tests.support.ranks import on_ranks, running

FIXED_ORDER = {
    "a short last batch": lambda: DataLoader(range(11), batch_size=2),
    "drop_last": lambda: DataLoader(range(11), batch_size=2, drop_last=True),
    "fewer samples than ranks": lambda: DataLoader(range(1), batch_size=2),
    "no samples": lambda: DataLoader(range(0), batch_size=2),
    "no batching": lambda: DataLoader(range(5), batch_size=None),
    "a sampler": lambda: DataLoader(range(11), batch_size=2, sampler=[9, 3, 3, 1, 0]),
    "a batch sampler": lambda: DataLoader(range(11), batch_sampler=[[4], [0, 1, 2], [9, 8], [7]]),
    "a sampler of batches": lambda: DataLoader(
        torch.arange(7), batch_size=None, sampler=BatchSampler(range(7), 2, False)
    ),
    "collate_fn": lambda: DataLoader(range(7), batch_size=2, collate_fn=lambda rows: [-row for row in rows]),
    "workers": lambda: DataLoader(range(11), batch_size=2, num_workers=2),
    "persistent workers": lambda: DataLoader(range(11), batch_size=2, num_workers=1, persistent_workers=True),
    "a stream": lambda: DataLoader(Counting(9), batch_size=2),
    "a stream, drop_last": lambda: DataLoader(Counting(9), batch_size=2, drop_last=True),
    "a stream in workers": lambda: DataLoader(Counting(9), batch_size=2, num_workers=2),
}


@pytest.mark.parametrize(("backend", "size"), [("local", 1), ("ddp", 3)])
def test_ranks_are_dealt_the_batches_of_one_process_in_turn(backend, size):
    expected = {name: [torch.as_tensor(b).tolist() for b in build()] for name, build in FIXED_ORDER.items()}

    def check(strategy):
        for name, build in FIXED_ORDER.items():
            loader = strategy.prepare_loader(build(), sharded=False)
            assert real_batches(strategy, loader) == expected[name], name
            in_windows = (batch for window in strategy.accumulate(loader, steps=2) for batch in window)
            assert real_batches(strategy, in_windows) == expected[name], name
            assert loader.epoch == 2, name
            if "stream" not in name:
                assert len(loader) == -(-len(expected[name]) // size), name
                assert len(strategy.accumulate(loader, steps=2)) == -(-len(expected[name]) // (2 * size))

    on_ranks(backend, size, check)


class PythonShuffle:
    def __iter__(self):
        return iter(random.sample(range(13), 13))


SHUFFLED = {
    "shuffle": lambda _: {"shuffle": True},
    "a generator": lambda _: {"shuffle": True, "generator": torch.Generator().manual_seed(4)},
    "a subset": lambda _: {"sampler": SubsetRandomSampler(range(13))},
    "weights": lambda _: {"sampler": WeightedRandomSampler([1.0] * 13, 13, replacement=False)},
    "Python's generator": lambda _: {"sampler": PythonShuffle()},
    "DistributedSampler": lambda s: {"sampler": DistributedSampler(range(13), s.size(), s.rank())},
}


def shuffled_orders(strategy):
    orders = {}
    for name, options in SHUFFLED.items():
        loader = strategy.prepare_loader(DataLoader(range(13), batch_size=2, **options(strategy)))
        torch.rand(strategy.size())
        orders[name] = [sum(real_batches(strategy, loader), []) for _ in range(2)]  # noqa: RUF017
        loader.set_epoch(1)
        assert sum(real_batches(strategy, loader), []) == orders[name][1]  # noqa: RUF017
    return orders


def test_a_shuffled_order_has_each_sample_once_and_depends_on_seed_and_epoch_only():
    orders = on_ranks("local", 1, shuffled_orders, seed=3)[0]
    assert on_ranks("ddp", 3, shuffled_orders, seed=3)[0] == orders
    assert on_ranks("local", 1, shuffled_orders, seed=4)[0]["shuffle"] != orders["shuffle"]
    for first, second in orders.values():
        assert first != second
        assert sorted(first) == sorted(second) == list(range(13))


def test_without_a_seed_ranks_still_share_one_order():
    def order(strategy):
        torch.manual_seed(strategy.rank())
        return real_batches(strategy, strategy.prepare_loader(DataLoader(range(9), shuffle=True)))

    assert sorted(on_ranks("ddp", 2, order)[0]) == [[number] for number in range(9)]


def test_iterating_draws_nothing_from_the_global_generators():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with running("local", seed=0):
        expected = draws()
    with running("local", seed=0) as strategy:
        shuffled_orders_of = [DataLoader(range(13), **options(strategy)) for options in SHUFFLED.values()]
        for plain in [*shuffled_orders_of, DataLoader(Counting(3)), DataLoader(range(3), num_workers=1)]:
            list(strategy.prepare_loader(plain))
        assert draws() == expected


def test_a_sampler_that_follows_the_training_is_read_only_one_batch_ahead():
    class Curriculum:
        level = 0

        def __iter__(self):
            return (self.level for _ in range(5))

    with running("local") as s:
        sampler, seen = Curriculum(), []
        for window in s.accumulate(s.prepare_loader(DataLoader(Numbers(9), sampler=sampler))):
            seen += map(int, window)
            sampler.level += 1
    assert seen == [0, 0, 1, 2, 3]


def test_a_map_style_rank_loads_only_its_own_samples():
    def loaded(strategy):
        dataset = Numbers(9)
        list(strategy.prepare_loader(DataLoader(dataset, batch_size=2)))
        return dataset.loaded

    assert on_ranks("ddp", 2, loaded) == [[0, 1, 4, 5, 8], [2, 3, 6, 7]]


class Noise(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.rand(()).item() + np.random.rand() + random.random()


def test_augmentation_in_workers_does_not_depend_on_world_size():
    def noise(strategy):
        loader = strategy.prepare_loader(DataLoader(Noise(), batch_size=None, num_workers=1))
        return real_batches(strategy, loader) + real_batches(strategy, loader)

    alone = on_ranks("local", 1, noise, seed=0)[0]
    assert on_ranks("ddp", 2, noise, seed=0)[0] == alone
    assert len(set(alone)) == 10


class OwnShard(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, 8, self.num_replicas))


def test_a_loader_is_never_sharded_twice():
    def check(strategy):
        rank = strategy.rank()
        prepared = strategy.prepare_loader(DataLoader(range(8)))
        assert strategy.prepare_loader(prepared) is prepared
        by_sampler = DistributedSampler(range(8), 2, rank, shuffle=False)
        for loader in [
            prepared,
            strategy.prepare_loader(DataLoader(range(8), sampler=by_sampler)),
            strategy.prepare_loader(DataLoader(range(8), batch_sampler=BatchSampler(by_sampler, 1, False))),
            strategy.prepare_loader(DataLoader(range(8), sampler=OwnShard(range(8), 2, rank))),
            strategy.prepare_loader(DataLoader(range(rank, 8, 2)), sharded=True),
            strategy.prepare_loader(DataLoader(Counting(rank, 8, 2)), sharded=True),
            (b for window in strategy.accumulate(DataLoader(range(8), sampler=by_sampler)) for b in window),
        ]:
            assert real_batches(strategy, loader) == [[number] for number in range(8)]

    on_ranks("ddp", 2, check)


def test_data_that_would_be_repeated_or_lost_is_refused():
    def check(strategy):
        rank = strategy.rank()
        with pytest.raises(ConfigError, match="sharded=True"):
            strategy.prepare_loader(DataLoader(Counting(4)))
        with pytest.raises(ConfigError, match="prepare_loader"):
            strategy.accumulate(DataLoader(range(4)))
        with pytest.raises(ConfigError, match="takes a torch DataLoader"):
            strategy.prepare_loader([1, 2])
        with pytest.raises(ConfigError, match="in_order"):
            strategy.prepare_loader(DataLoader(range(4), num_workers=1, in_order=False))
        with pytest.raises(RankMismatchError, match="different loaders"):
            strategy.prepare_loader(DataLoader(range(4 + rank)))
        for own in [DataLoader(range(8), sampler=range(rank, 8, 2)), DataLoader(Counting(rank, 8, 2))]:
            loader = strategy.prepare_loader(own, sharded=False)
            for batches in (loader, strategy.accumulate(loader)):
                with pytest.raises(RankMismatchError, match="sharded=True"):
                    list(batches)

    on_ranks("ddp", 2, check)


Pair = collections.namedtuple("Pair", ["x", "name"])


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


NESTED = [
    (lambda x: {"inner": {"x": x}, "name": "a"}, lambda batch: batch["inner"]["x"]),
    (lambda x: ("a", [x]), lambda batch: batch[1][0]),
    (lambda x: Pair(x, "a"), lambda batch: batch.x),
    (lambda x: Record(x, "a"), lambda batch: batch.x),
    (lambda x: BatchEncoding({"input_ids": x}), lambda batch: batch.input_ids),
    (lambda x: collections.OrderedDict(x=x), lambda batch: batch["x"]),
]


def test_nested_batches_keep_their_types_as_batches_as_filler_and_on_a_device():
    def check(strategy):
        for wrap, unwrap in NESTED:
            plain = DataLoader(range(5), batch_size=2, collate_fn=lambda r, wrap=wrap: wrap(torch.tensor(r)))
            seen = []
            for batch in next(strategy.accumulate(strategy.prepare_loader(plain), steps=2)):
                moved = strategy.to_device(batch, "meta")
                assert type(batch) is type(moved) is type(wrap(None))
                assert unwrap(moved).is_meta
                seen.append((unwrap(batch).tolist(), strategy.is_filler()))
            expected = [[([0, 1], False), ([4], False)], [([2, 3], False), ([2, 3], True)]]
            assert seen == expected[strategy.rank()]

    on_ranks("ddp", 2, check)


def test_seed_gives_each_rank_its_own_stream_and_rank_0_that_of_one_process():
    first, second = on_ranks("ddp", 2, lambda _: torch.rand(()).item(), seed=5)
    assert first == torch.rand((), generator=torch.Generator().manual_seed(5)).item() != second


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"input_ids": torch.ones(2, 4), "labels": torch.tensor([[1, 2, -100, 3], [-100] * 4])}, 2),
        ({"labels": torch.ones(1, 4), "shift_labels": torch.tensor([[1, -100, -100, -100]])}, 1),
        (BatchEncoding({"input_ids": [[1, 2, 0]], "attention_mask": [[1, 1, 0]]}), 1),
        (torch.ones(2, 4), 6),
    ],
)
def test_count_tokens_counts_what_a_causal_loss_is_taken_over(batch, count):
    assert lockstep.count_tokens(batch) == count


@pytest.mark.parametrize("count", [1, 40_000])
def test_a_compact_shuffle_has_the_order_of_torchs_samplers(count):
    from lockstep.data.shuffling import CompactRandomSampler, UnshardedSampler

    def order(kind, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            return list(kind(range(count), **options))

    for options in [{}, {"num_samples": 2 * count + 7}, {"num_samples": count // 2 + 1}]:
        assert order(CompactRandomSampler, **options) == order(torch.utils.data.RandomSampler, **options)
    for shuffle in (True, False):
        theirs = torch.utils.data.DistributedSampler(range(count), 1, 0, shuffle=shuffle, seed=4)
        ours = UnshardedSampler(theirs)
        theirs.epoch = ours.epoch = 2
        assert list(ours) == list(theirs)
