"""A loss over all ranks' rows gives the update of one process on the joined batch."""

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.gather_for_loss import joined_jobs, train_joined
from tests.support.parity import assert_matches
from tests.support.ranks import FREED, every_way, on_ranks


@every_way("ddp", *FREED)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_a_loss_on_joined_rows_matches_one_process(backend, size):
    jobs = joined_jobs(1 if backend == "local" else size)
    (global_batch_size,) = {job.global_batch_size for job in jobs.values()}
    runs = on_ranks(backend, size, train_joined, jobs, global_batch_size=global_batch_size)[0]
    for run, job in zip(runs, jobs.values(), strict=True):
        assert_matches(run, job, resplit=False)


def test_rows_come_in_order_without_filler_and_a_loss_on_allgather_raises():
    def run(s):
        loader = s.prepare_loader(torch.utils.data.DataLoader(range(7), batch_size=2))
        assert [s.gather_for_loss(batch).tolist() for batch in loader] == [[0, 1, 2, 3, 4, 5], [6]]
        with pytest.raises(lockstep.ConfigError, match="Pad them"):
            s.gather_for_loss(torch.ones(1, 1 + s.rank()))
        with pytest.raises(lockstep.ConfigError, match="once for each tensor"):
            s.gather_for_loss([torch.ones(1)])
        model, _ = s.prepare(models.mlp(), models.sgd)
        x = model(torch.ones(5))
        assert not any(each.requires_grad for each in s.allgather(x.detach()))
        with pytest.raises(lockstep.LockstepError, match=r"strategy\.gather_for_loss"):
            s.backward((x * sum(s.allgather(x))).sum(), model)

    on_ranks("ddp", 3, run)
