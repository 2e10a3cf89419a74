"""After a step, persistent buffers are those of one process that ran all ranks' micro-batches."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader

import lockstep
from tests.support import models
from tests.support.buffers import NORMS, WATCHING, Normed, Watching, train_with_rules, two_sources
from tests.support.parity import TOLERANCE, assert_all_match, distance, regression_job, train, train_plain
from tests.support.ranks import every_way, on_ranks
from tests.support.traffic import Traffic

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


@pytest.mark.also_freed
@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
@every_way("ddp", "zero3-tight")
def test_running_statistics_are_those_of_one_process(backend, size):
    assert_all_match(NORMS, backend, size, resplit=False)


def test_they_take_one_collective_and_keep_the_order_of_two_passes_and_of_a_plain_loop():
    def passes(strategy):
        model = Normed(nn.BatchNorm1d(5))
        optimizer = strategy.prepare(model, models.sgd)[1] if strategy else None
        loader = DataLoader(two_sources(8), batch_size=2)
        loader = strategy.prepare_loader(loader) if strategy else loader
        window = next(strategy.accumulate(loader, steps=2)) if strategy else loader
        for factor, batches in enumerate([window, window, loader], 1):
            for x, _ in batches:
                model(x * factor)
        if strategy:
            strategy.backward(model.eval()(x).sum(), model, share=1)
            strategy.wait_optimizer_synced(optimizer)
            with Traffic() as traffic:
                strategy.step(optimizer)
            assert [name for name, _ in traffic.calls] == ["allreduce"]
        return dict(model.named_buffers())

    for found in on_ranks("ddp", 2, passes):
        assert distance(found, passes(None)) <= TOLERANCE


@pytest.mark.also_freed
@every_way("zero1", "fsdp-tight")
def test_buffers_with_a_rule_are_those_of_one_process_and_others_stay_each_rank_s_own(backend):
    results = on_ranks(
        backend, 2, train_with_rules, WATCHING, global_batch_size=12, activation_checkpointing=True
    )
    assert distance(results[0][0].weights, train_plain(WATCHING).weights) <= TOLERANCE
    assert len({own[-1] for _, own in results}) == len(results)


@pytest.mark.also_freed
@every_way("ddp", among=["ddp", "fsdp", "zero2", "zero3"])
def test_a_buffer_with_no_rule_raises_and_the_step_can_be_taken_once_it_has_one(backend):
    def run(strategy, how):
        model = models.mlp()
        model[0].register_buffer("last", torch.zeros(()))
        model, optimizer = strategy.prepare(model, models.sgd)
        before = strategy.full_state_dict(model)
        model[0].last += 1 + strategy.rank()
        strategy.backward(model(torch.ones(5)).sum(), model)
        with pytest.raises(lockstep.RankMismatchError, match=r'merge_buffers\(model.get_buffer\("0.last"\)'):
            strategy.step(optimizer)
        assert all(
            torch.equal(before[k], v) for k, v in strategy.full_state_dict(model).items() if k != "0.last"
        )
        with pytest.raises(lockstep.ConfigError, match="'mean'"):
            strategy.merge_buffers(model, "means")
        with pytest.raises(lockstep.ConfigError, match="no persistent buffer"):
            strategy.merge_buffers(model[1], how)
        strategy.merge_buffers(model, how)
        assert not strategy.step(optimizer).skipped
        return float(model[0].last)

    rules = ["sum", "mean", "min", "max", "coordinator"]
    assert on_ranks(backend, 2, lambda s: [run(s, how) for how in rules]) == [[3, 1.5, 1, 2, 1]] * 2


class Counting(nn.Linear):
    def __init__(self, counts):
        super().__init__(5, 3)
        self.counts = counts
        self.register_buffer("uses", torch.zeros(3))
        self.register_buffer("is_set_up", torch.tensor(0))

    def forward(self, x):
        self.is_set_up.fill_(1)
        self.uses += len(x) * self.counts
        return super().forward(x)


def test_a_count_needs_a_rule_even_where_all_ranks_counted_alike_and_a_flag_needs_none():
    def run(strategy):
        train(strategy, regression_job(build=lambda: Counting(counts=False)))
        with pytest.raises(lockstep.RankMismatchError, match=r"\(uses\).*merge_buffers"):
            train(strategy, regression_job(build=lambda: Counting(counts=True), rows=two_sources(12)))

    on_ranks("ddp", 2, run, global_batch_size=12)


def test_power_iterations_and_fake_quantizers_need_no_rule():
    def run(strategy):
        with models.seeded(0):
            layer = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3))
        quantizer = quantization.FakeQuantize(quantization.MinMaxObserver)
        model = nn.Sequential(quantizer, quantization.HistogramObserver(), quantization.FakeQuantize(), layer)
        state = train(strategy, regression_job(build=lambda: model, rows=two_sources(12), epochs=1)).weights
        return state, dict(model.named_buffers())

    (state, first), (_, second) = on_ranks("ddp", 2, run, global_batch_size=12)
    alone = quantization.FakeQuantize(quantization.MinMaxObserver)
    alone(torch.stack([x for x, _ in two_sources(12)]))
    assert distance(first, second) == 0
    assert distance({key: state[f"0.{key}"] for key in alone.state_dict()}, alone.state_dict()) == 0


def test_under_a_bridge_all_ranks_get_the_coordinator_s_as_under_ddp():
    def run(strategy):
        model = nn.ModuleList([Watching(), nn.BatchNorm1d(5)])
        model, optimizer = strategy.accelerator.prepare(model, models.sgd(model))
        seed = torch.manual_seed(0).get_state()
        x = torch.tensor([[1.0], [3.0]]).repeat(1, 5) * (1 + strategy.rank())
        strategy.accelerator.backward(model[0](x).sum() + model[1](x).sum())
        optimizer.step()
        return int(model[0].seen), float(model[1].running_mean[0]), torch.equal(seed, torch.get_rng_state())

    assert on_ranks("ddp", 2, run) == [(2, pytest.approx(0.2), True)] * 2
