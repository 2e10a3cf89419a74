"""Each planted fault is named rightly and once, and a healthy run says nothing."""

import os
import re
import time

import pytest
from torch.utils.data import default_collate

import lockstep
from lockstep.checkpointing.storage.local import LocalFolder
from tests.support import models
from tests.support.monitoring import Watched, logged, padded_rows
from tests.support.ranks import DISTRIBUTED, FREED, every_way, running

UPDATES = 11


def watch(backend, *, lengths=(24, 24), block=0.0, loader=0.0, disk=0.0, folder=None, **options):
    """The delays are seconds: in a block and in the loader of rank 1, and in each save of rank 0."""

    def collate(rows):
        time.sleep(loader * strategy.rank())
        return default_collate(rows)

    class SlowDisk(LocalFolder):
        def write(self, name, chunks):
            time.sleep(disk * (strategy.rank() == 0 and name.endswith(".index")))
            super().write(name, chunks)

    with running(backend, **options) as strategy, logged() as messages:
        model = models.tiny_llama()
        model.model.layers[1].mlp.register_forward_hook(lambda *_: time.sleep(block * strategy.rank()))
        rows = padded_rows(lengths, 24) * UPDATES * strategy.data_parallel_size()
        job = Watched(strategy, rows, model, collate_fn=collate)
        handle = strategy.create_checkpoint_handle(job.model)
        for update, window in enumerate(job.windows(), 1):
            job.update(window)
            if disk and update in (2, 6):
                handle.save(SlowDisk(folder))
        return strategy.stats(), messages()


def long_delay(healthy):
    """Long beside an update, however busy the machine is."""
    return max(0.08, 1.5 * healthy.seconds_per_update)


def only_advice(found, pattern):
    (stats, (advice,)), (_, others) = found
    assert others == []
    assert 20 < int(re.fullmatch(rf"This run spends (\d+)% of its time {pattern}.*", advice)[1]) <= 100
    return stats


@every_way("fsdp-tight", among=[*DISTRIBUTED, *FREED])
def test_a_slow_rank_loader_or_disk_and_heavy_padding_are_each_named(backend, tmp_path):
    def run():
        healthy = watch(backend)
        delay = long_delay(healthy[0])
        return (
            healthy,
            watch(backend, block=delay),
            watch(backend, loader=delay),
            watch(backend, disk=max(1.1, 3 * delay), folder=tmp_path),
            watch(backend, lengths=(2, 3)),
        )

    healthy, rank, loader, disk, padding = zip(*lockstep.launch(run, 2), strict=True)
    assert [(stats.slow_ranks, messages) for stats, messages in healthy] == [((), [])] * 2

    stats = only_advice(rank, "waiting for rank 1. strategy.profile")
    assert (stats.slow_ranks, max(stats.shares, key=stats.shares.get)) == ((1,), "forward")

    stats = only_advice(loader, "waiting for data on rank 1. Give the DataLoader more num_workers")
    assert (stats.slow_ranks, max(stats.shares, key=stats.shares.get)) == ((1,), "data")

    stats = only_advice(disk, "waiting for saves. Save with wait=False")
    assert (stats.slow_ranks, stats.shares["checkpoint"] > 0.2) == ((), True)

    stats = only_advice(padding, "on padding, which is 90% of its batches. Pass max_tokens")
    assert (stats.slow_ranks, stats.padding) == ((), pytest.approx(1 - 5 / 48))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["tensor", "pipeline", "sequence"])
def test_a_slow_rank_is_named_among_ranks_that_share_a_batch(kind):
    def run():
        healthy = watch("ddp", **{f"{kind}_parallel_size": 2})
        return healthy, watch("ddp", block=long_delay(healthy[0]), **{f"{kind}_parallel_size": 2})

    healthy, slow = zip(*lockstep.launch(run, 2), strict=True)
    assert [(stats.slow_ranks, messages) for stats, messages in healthy] == [((), [])] * 2
    assert only_advice(slow, "waiting for rank 1").slow_ranks == (1,)


@pytest.mark.full
def test_a_rank_that_shares_its_core_with_another_program_raises_no_alarm(tmp_path):
    cores = sorted(os.sched_getaffinity(0))

    def run():
        rank = int(os.environ["RANK"])
        os.sched_setaffinity(0, [cores[-min(rank, 1)]])
        if rank > 1:
            while not (tmp_path / "done").exists():
                sum(range(100_000))
            return None
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        with running("ddp") as strategy, logged() as messages:
            model = models.tiny_llama(hidden_size=256, intermediate_size=704)
            Watched(strategy, padded_rows([64] * 4 * 21), model).epoch()
            found = strategy.stats().slow_ranks, messages()
        (tmp_path / "done").touch()
        return found

    assert lockstep.launch(run, 4)[:2] == [((), [])] * 2
