"""`strategy.offloaded` on CPU ranks, where nothing moves, allows and refuses what it does on a GPU."""

import pytest

import lockstep
from tests.support import models, offloading
from tests.support.ranks import every_way, on_ranks


@every_way("fsdp-tight")
def test_an_offloaded_model_can_be_read_and_not_used(backend, tmp_path):
    def run(strategy):
        offloading.assert_misuse_raises(strategy)
        offloading.assert_state_is_readable_inside(strategy, tmp_path)

    on_ranks(backend, 2, run)


def test_ranks_that_offload_different_models_are_told_so():
    def run(strategy):
        both = [strategy.prepare_eval(models.mlp()) for _ in range(2)]
        with (
            pytest.raises(lockstep.RankMismatchError, match=r"offloaded, with the prepared models \[2\]"),
            strategy.offloaded(both[strategy.rank()]),
        ):
            pass

    on_ranks("ddp", 2, run)
