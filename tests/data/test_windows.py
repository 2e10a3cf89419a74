"""What `accumulate` hands out, and how it moves a loader's position."""

import gc
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader

import lockstep
from lockstep import ConfigError
from tests.support.data import Counting, real_batches
from tests.support.ranks import on_ranks, running


def contents(window):
    return [number for batch in window for number in batch.tolist()]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_global_batch_size_fixes_each_window_at_any_world_size(size):
    def windows_of(strategy):
        windows = strategy.accumulate(strategy.prepare_loader(DataLoader(range(9), batch_size=2)))
        return len(windows), [real_batches(strategy, window) for window in windows]

    length, windows = on_ranks("ddp", size, windows_of, global_batch_size=4)[0]
    assert windows == [[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8]]]
    assert length == 3


@pytest.mark.parametrize(("dataset", "workers"), [(range(6), 0), (range(6), 1), (Counting(6), 1)])
def test_after_a_break_accumulate_continues_and_plain_iteration_starts_over(dataset, workers):
    with running("local", gradient_accumulation_steps=2) as strategy:
        loader = strategy.prepare_loader(DataLoader(dataset, num_workers=workers))
        assert contents(next(strategy.accumulate(loader))) == [0, 1]
        assert contents(next(strategy.accumulate(loader, steps=1))) == [2]
        loader.set_epoch(0)
        assert contents(next(strategy.accumulate(loader))) == [3, 4]
        assert contents(loader) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("dataset", [range(4), Counting(4)])
def test_handing_out_the_last_window_moves_to_the_next_epoch(dataset):
    with running("local") as strategy:
        loader = strategy.prepare_loader(DataLoader(dataset))
        assert [loader.epoch for _ in strategy.accumulate(loader, steps=2)] == [0, 1]


def test_a_window_can_be_iterated_again_though_its_batches_were_taken_apart():
    with running("local") as strategy:
        window = next(strategy.accumulate([{"x": torch.tensor([n])} for n in range(2)], steps=2))
        assert [contents(batch.pop("x") for batch in window) for _ in range(2)] == [[0, 1], [0, 1]]


@pytest.mark.parametrize("dataset", [range(60), Counting(60)])
def test_shutdown_ends_the_workers_of_a_loop_that_was_left(dataset):
    def run():
        gc.disable()
        with running("local") as strategy:
            loader = strategy.prepare_loader(DataLoader(dataset, num_workers=1))
            next(strategy.accumulate(loader))
            workers = multiprocessing.active_children()
        return [worker.is_alive() for worker in workers]

    assert lockstep.launch(run, 1) == [[False]]


def test_a_rank_s_own_iterable_is_not_read_ahead_of_the_update():
    made = []

    def rollouts():
        while True:
            made.append(len(made))
            yield torch.zeros(1)

    with running("local") as strategy:
        windows = strategy.accumulate(rollouts(), steps=2)
        next(windows)
        assert made == [0, 1]
        with pytest.raises(TypeError, match="no length"):
            len(windows)


def test_an_evaluation_inside_a_window_leaves_its_filler_known():
    def fillers(strategy):
        train, test = (strategy.prepare_loader(DataLoader(range(count))) for count in (1, 3))
        for _ in next(strategy.accumulate(train)):
            during = [strategy.is_filler() for _ in test]
            after = strategy.is_filler()
        return during, after, strategy.is_filler()

    assert on_ranks("ddp", 2, fillers) == [([False, False], False, False), ([False, True], True, False)]


def test_bad_weights_and_sizes_are_refused_on_all_ranks():
    def check(strategy):
        batches = [torch.zeros(2)]
        with pytest.raises(ConfigError, match="negative or non-finite"):
            list(strategy.accumulate(batches, weight=lambda _: -strategy.rank()))
        with pytest.raises(ConfigError, match="weight=fn"):
            list(strategy.accumulate([object()]))
        with pytest.raises(ConfigError, match="found no 'labels'"):
            list(strategy.accumulate([(1, 2)], weight=lockstep.count_tokens))
        with pytest.raises(ConfigError, match="iterable of batches"):
            strategy.accumulate(4)
        with pytest.raises(ConfigError, match="set_epoch"):
            strategy.prepare_loader(DataLoader(range(2))).set_epoch(-1)

    on_ranks("ddp", 2, check)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_drop_last_leaves_out_a_window_that_is_not_full(size):
    def run(strategy):
        found = {}
        for count in (5, 12, 17, 18):
            for kind, dataset in [("indexed", range(count)), ("stream", Counting(count))]:
                loader = strategy.prepare_loader(DataLoader(dataset, batch_size=2), sharded=False)
                epochs = [strategy.accumulate(loader, drop_last=True) for _ in range(2)]
                found[count, kind] = [[real_batches(strategy, window) for window in each] for each in epochs]
                assert loader.epoch == 2
            loader = strategy.prepare_loader(DataLoader(range(count), batch_size=2))
            assert len(strategy.accumulate(loader, drop_last=True)) == count // 6
        return found

    for (count, _), epochs in on_ranks("ddp", size, run, global_batch_size=6)[0].items():
        assert epochs == [torch.arange(count // 6 * 6).view(-1, 3, 2).tolist()] * 2


def test_drop_last_ends_when_any_rank_s_own_batches_fall_short():
    def run(strategy):
        own = [torch.tensor([strategy.rank()])] * (7 - 2 * strategy.rank())
        windows = strategy.accumulate(own, steps=2, drop_last=True)
        return len(windows), [len(contents(window)) for window in windows]

    assert on_ranks("ddp", 2, run) == [(2, [2, 2])] * 2


def test_with_drop_last_the_last_full_window_moves_to_the_next_epoch():
    with running("local") as strategy:
        loader = strategy.prepare_loader(DataLoader(range(5)))
        assert [loader.epoch for _ in strategy.accumulate(loader, steps=2, drop_last=True)] == [0, 1]
