"""What a strategy tells a framework, and the calls that only frameworks make."""

import pytest
import torch
from torch import nn

import lockstep
from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import SHARDED_WEIGHTS, every_backend, on_ranks


@pytest.mark.default_cases("local", "fsdp", "zero2", "zero3")
@every_backend
def test_answers_are_true_and_syncing_follows_the_coordinator_without_harming_shards(backend):
    def build():
        return nn.Sequential(models.mlp(), nn.BatchNorm1d(3))

    def rank_main(strategy):
        kind, rank = lockstep.DistributedStrategy, strategy.rank()
        assert kind.is_model_parallel() == strategy.is_model_parallel() == (backend in SHARDED_WEIGHTS)
        assert strategy.allow_clip_gradients() == (backend in ("local", "ddp"))
        gathered = kind.gather_all_tensors_fn()(torch.ones(rank + 1))
        assert [len(part) for part in gathered] == list(range(1, strategy.size() + 1))

        model, optimizer = strategy.prepare(build(), models.adamw)
        assert strategy.prepare_for_inference(model) is model
        strategy.backward(model(torch.eye(5)).square().sum(1)[0], model)
        strategy.step(optimizer)
        before = strategy.full_state_dict(model)
        moments = [state["exp_avg"].clone() for state in optimizer.state.values()]
        mean = model[1].running_mean.clone()
        model[1].running_mean += rank
        optimizer.param_groups[0]["lr"] = 1.0 + rank
        strategy.sync_model(model)
        strategy.sync_optimizer(optimizer)
        assert torch.equal(model[1].running_mean, mean)
        assert optimizer.param_groups[0]["lr"] == 1.0
        assert all(map(torch.equal, moments, [state["exp_avg"] for state in optimizer.state.values()]))

        unprepared = models.mlp(seed=rank)
        strategy.sync_model(unprepared)
        assert distance(unprepared.state_dict(), models.mlp().state_dict()) == 0
        return before, strategy.full_state_dict(model)

    assert distance(*on_ranks(backend, 2, rank_main)[0]) == 0


def test_with_no_strategy_running_the_class_answers_for_one_process():
    kind, model = lockstep.DistributedStrategy, models.mlp()
    assert not kind.is_model_parallel()
    assert [part.tolist() for part in kind.gather_all_tensors_fn()(torch.ones(2))] == [[1, 1]]
    assert kind.extract_model_for_serialization(model) is model


def test_a_new_batch_size_changes_the_accumulation_that_keeps_the_global_batch():
    with lockstep.create_strategy("local", device="cpu", global_batch_size=12) as strategy:
        model, _ = strategy.prepare(models.mlp(), models.sgd)
        for size in (2, 6):
            strategy.set_batch_size(model, size)
            assert strategy.gradient_accumulation_steps == 12 // size
        with pytest.raises(lockstep.ConfigError, match="not a multiple"):
            strategy.set_batch_size(model, 5)
        with pytest.raises(lockstep.ConfigError, match=r"set_batch_size\(model, batch_size\)"):
            strategy.set_batch_size(4, model)


def test_scaled_gradients_are_not_offered_for_clipping():
    with lockstep.create_strategy("local", device="cpu", mixed_precision="fp16") as strategy:
        assert not strategy.allow_clip_gradients()
        assert not strategy.allow_mixed_precision()
