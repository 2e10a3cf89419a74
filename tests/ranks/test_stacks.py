"""A job that ends at its timeout leaves each rank's stack and last collectives in the log."""

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.monitoring import logged
from tests.support.processes import wait_until
from tests.support.ranks import DISTRIBUTED, every_way, running


@every_way("ddp", among=DISTRIBUTED)
def test_the_rank_that_is_stuck_and_the_one_that_waits_both_say_where_they_are(backend, tmp_path):
    def stuck_in_my_own_code():
        wait_until((tmp_path / "timed out").exists)

    def run():
        with logged() as messages, running(backend, timeout=4) as strategy:
            model, _ = strategy.prepare(models.mlp(), models.sgd)
            strategy.allreduce(torch.ones(7))
            if strategy.rank():
                stuck_in_my_own_code()
            else:
                with pytest.raises(lockstep.RankMismatchError):
                    strategy.backward(model(torch.ones(5)).sum(), model)
                (tmp_path / "timed out").touch()
            return [message for message in messages() if "near its timeout" in message]

    (waiting,), (stuck,) = lockstep.launch(run, 2)
    assert "rank 1 is in its own code, after allreduce" in stuck
    assert "in stuck_in_my_own_code" in stuck
    assert "strategy.backward(model(" in waiting
    for message in (waiting, stuck):
        assert "allreduce (sum) of a cpu tensor (7,)" in message
        assert "gloo:all_reduce of [[7]], finished" in message
    assert "NOT finished" not in stuck
    assert backend != "ddp" or "NOT finished" in waiting
