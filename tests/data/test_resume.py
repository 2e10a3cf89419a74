"""A resumed loader hands out exactly what an unbroken run would."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lockstep import CheckpointError
from tests.support import models
from tests.support.data import Counting, Numbers, real_batches
from tests.support.ranks import on_ranks, running

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


def handle_for(strategy, **loaders):
    model, optimizer = strategy.prepare(models.mlp(), models.sgd)
    return strategy.create_checkpoint_handle(model, optimizer=optimizer, **loaders)


def samples(strategy, window):
    return [number for batch in real_batches(strategy, window) for number in batch]


def three_epochs(strategy, plain, path, *, save_at=None, sharded=False):
    loader = strategy.prepare_loader(plain, sharded=sharded)
    handle = handle_for(strategy, loader=loader)
    step = 0 if save_at else handle.load(path)
    windows = []
    for _ in range(loader.epoch, 3):
        for window in strategy.accumulate(loader):
            windows.append(samples(strategy, window))
            step += 1
            if step == save_at:
                handle.save(path, step)
    return windows


class Buckets:
    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.batches = [[(start + epoch) % 19, (start + epoch + 1) % 19] for start in range(0, 18, 2)]

    def __iter__(self):
        return iter(self.batches)


LOADERS = {
    "shuffled": lambda: DataLoader(range(19), batch_size=2, shuffle=True),
    "prefetched": lambda: DataLoader(range(19), batch_size=2, shuffle=True, num_workers=1),
    "buckets": lambda: DataLoader(range(19), batch_sampler=Buckets()),
    "stream": lambda: DataLoader(Counting(19), batch_size=2),
}
OPTIONS = {"global_batch_size": 8, "micro_batch_size": 2}


@pytest.mark.also_freed
def test_a_resume_in_a_later_epoch_at_another_world_size_sees_the_rest(tmp_path):
    def run(strategy, steps):
        return {
            (name, step): three_epochs(strategy, build(), tmp_path / f"{name}{step}", save_at=steps and step)
            for name, build in LOADERS.items()
            for step in ([4, 6] if name == "shuffled" else [4])
        }

    unbroken = on_ranks("ddp", 2, run, True, seed=0, **OPTIONS)[0]
    for backend, size in [("fsdp", 3), ("local", 1)]:
        for (name, step), windows in on_ranks(backend, size, run, None, **OPTIONS)[0].items():
            assert windows == unbroken[name, step][step:], name


def test_a_resume_loads_no_skipped_sample_and_may_change_the_batch_size(tmp_path):
    def run(strategy, batch_size, save_at):
        dataset = Numbers(19)
        plain = DataLoader(dataset, batch_size=batch_size, shuffle=True)
        return three_epochs(strategy, plain, tmp_path / "c", save_at=save_at), dataset.loaded

    unbroken, _ = on_ranks("local", 1, run, 4, 7, global_batch_size=8, seed=0)[0]
    (windows, first), (_, second) = on_ranks("ddp", 2, run, 2, None, global_batch_size=8, seed=0)
    assert windows == unbroken[7:]
    assert sorted(first + second) == sorted(unbroken[7] + unbroken[8])


def test_streams_of_their_own_resume_on_as_many_ranks_and_are_refused_on_others(tmp_path):
    def run(strategy, save_at):
        plain = DataLoader(Counting(*[(0, 9), (100, 103)][strategy.rank()]), batch_size=2)
        return three_epochs(strategy, plain, tmp_path / "c", save_at=save_at, sharded=True)

    unbroken = on_ranks("ddp", 2, run, 7)[0]
    assert on_ranks("ddp", 2, run, None)[0] == unbroken[7:]
    with pytest.raises(CheckpointError, match="2 separate streams"):
        on_ranks("local", 1, run, None)


def test_plain_iteration_continues_once_after_a_load_and_a_changed_dataset_is_reported(tmp_path):
    with running("local") as strategy:
        loader = strategy.prepare_loader(DataLoader(range(4), batch_size=None))
        handle = handle_for(strategy, loader=loader)
        next(iter(loader))
        handle.save(tmp_path / "c")
        handle.load(tmp_path / "c")
        assert [list(loader), list(loader)] == [[1, 2, 3], [0, 1, 2, 3]]
        next(strategy.accumulate(loader))
        handle.save(tmp_path / "c")
        longer = strategy.prepare_loader(DataLoader(range(5), batch_size=None))
        handle_for(strategy, loader=longer).load(tmp_path / "c")
        for batches in (longer, strategy.accumulate(longer)):
            with pytest.raises(CheckpointError, match=r"over 4 samples, and now has 5.*set_epoch"):
                list(batches)
        longer.set_epoch(longer.epoch + 1)
        assert list(longer) == [0, 1, 2, 3, 4]


class Drifting:
    """Its order depends on how often this object has been iterated."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, self.passes + 4))


class DriftingStream(Drifting, IterableDataset):
    pass


def test_a_stream_whose_order_a_resume_can_t_repeat_raises(tmp_path):
    with running("local") as strategy:
        three_epochs(strategy, DataLoader(DriftingStream()), tmp_path / "c", save_at=6)
        with pytest.raises(CheckpointError, match="gives other batches than before"):
            three_epochs(strategy, DataLoader(DriftingStream()), tmp_path / "c")


@pytest.mark.parametrize("build", [lambda: DataLoader(range(9), sampler=Drifting())])
def test_an_order_that_a_resume_can_t_repeat_is_reported(build, tmp_path):
    with running("local") as strategy:
        three_epochs(strategy, build(), tmp_path / "c", save_at=6)
        with pytest.raises(CheckpointError, match="not the one it had"):
            three_epochs(strategy, build(), tmp_path / "c")


def test_a_load_inside_the_loop_rolls_the_loader_back(tmp_path):
    with running("local") as strategy:
        loader = strategy.prepare_loader(DataLoader(range(4)))
        handle, seen = handle_for(strategy, loader=loader), []
        for window in strategy.accumulate(loader):
            seen += samples(strategy, window)
            if len(seen) == 2:
                handle.save(tmp_path / "c")
            if len(seen) == 4:
                handle.load(tmp_path / "c")
        assert seen == [0, 1, 2, 3, 2, 3]


@pytest.mark.parametrize("name", LOADERS)
def test_a_look_at_some_batches_costs_nothing_and_len_counts_the_windows_that_come(name, tmp_path):
    def run(strategy, looks):
        loader = strategy.prepare_loader(LOADERS[name](), sharded=False)
        handle, seen, kept = handle_for(strategy, loader=loader), [], []
        for _ in range(4):
            if looks:
                next(iter(loader))
                handle.save(tmp_path / "c")
                handle.load(tmp_path / "c")
                list(itertools.islice(loader, 2))
                kept.append(iter(loader))
                next(kept[-1])
            windows = strategy.accumulate(loader)
            if name in ("shuffled", "prefetched"):
                assert (len(windows), windows.per_epoch) == (3 - len(seen) % 3, 3)
            seen.append(samples(strategy, next(windows)))
        return seen, loader.epoch

    assert on_ranks("ddp", 2, run, True, seed=0, **OPTIONS) == on_ranks(
        "ddp", 2, run, False, seed=0, **OPTIONS
    )


def test_batches_that_a_plain_loop_trained_on_are_not_given_back_and_len_stays_during_a_pass():
    with running("local") as strategy:
        model, _ = strategy.prepare(models.mlp(), models.sgd)
        loader = strategy.prepare_loader(DataLoader(torch.arange(4.0)[:, None].repeat(1, 5)))
        for batch in loader:
            strategy.backward(model(batch).sum(), model)
            break
        windows = strategy.accumulate(loader)
        assert [(int(batch[0, 0]), len(windows)) for (batch,) in windows] == [(1, 3), (2, 3), (3, 3)]
        assert len(windows) == 4
