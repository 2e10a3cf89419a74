"""`stats()`: the operations that it counts, the time that it measures, and that watching changes nothing."""

import contextlib
import dataclasses
import functools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lockstep
from lockstep.monitoring.peaks import listed_peak
from lockstep.rng import capture_rng_state, fingerprints
from tests.support import model_parallel, models
from tests.support.monitoring import MLP_WIDTH, Recording, Watched, llama_flops, logged, padded_rows
from tests.support.parity import distance
from tests.support.ranks import EVERY_WAY, on_ranks, running

LENGTHS = [5, 24, 9, 17, 3, 12, 20, 7, 11, 2]
LAYOUTS = {
    **{way: (way, {}) for way in EVERY_WAY},
    **{kind: ("ddp", {f"{kind}_parallel_size": 2}) for kind in ("tensor", "pipeline", "sequence", "expert")},
    "recomputed": ("fsdp-tight", {"activation_checkpointing": True, "fused_loss": True}),
    "regrouped": ("zero2", {"max_tokens": 32}),
    "bf16": ("zero3", {"mixed_precision": "bf16"}),
    "selective": ("fsdp", {"activation_checkpointing": "selective"}),
    "fp8": ("ddp", {"mixed_precision": "fp8"}),
    "compiled": ("ddp", {"compile": True}),
}


@pytest.mark.default_cases("recomputed", "pipeline")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operations_are_those_of_the_usual_formula_without_padding_or_filler(layout, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_EMULATE_FP8", "1")
    backend, options = LAYOUTS[layout]
    experts = 4 if layout == "expert" else 0

    def run(strategy):
        mixture = experts and model_parallel.family(
            "mixtral", intermediate_size=MLP_WIDTH, experts_implementation="eager"
        )
        job = Watched(strategy, padded_rows(LENGTHS), mixture or None)
        with logged() as messages:
            results = job.epoch()
            with torch.no_grad():
                job.model(input_ids=torch.ones(2, 8, dtype=torch.long))
            return strategy.stats(), sum(result.weight for result in results), messages()

    found = on_ranks(backend, 2, run, global_batch_size=4, peak_flops=1e9, **options)
    stats, weight, messages = found[0]
    assert all(theirs == found[0] for theirs in found)
    assert (stats.updates, messages) == (3, [])
    seconds = 3 * stats.seconds_per_update
    assert 3 * stats.flops_per_update == pytest.approx(llama_flops(LENGTHS, experts), rel=1e-3)
    assert stats.mfu == pytest.approx(3 * stats.flops_per_update / seconds / (1e9 * len(found)))
    assert stats.weight_per_second * seconds == pytest.approx(weight)
    assert stats.tokens_per_second * seconds == pytest.approx(sum(LENGTHS))
    assert layout == "regrouped" or stats.padding == pytest.approx(1 - sum(LENGTHS) / 240)
    assert sum(stats.shares.values()) == pytest.approx(1)


def counted_by_lockstep(strategy, model, calls):
    model, optimizer = strategy.prepare(model, models.sgd)
    for call in calls:
        strategy.backward(call(model), model)
    strategy.step(optimizer)
    with logged() as messages:
        flops = strategy.stats().flops_per_update
    strategy.release(model)
    return flops, messages()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 3), nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        parts = [expert(x[chosen == n]) * weights[chosen == n, None] for n, expert in enumerate(self.experts)]
        return torch.cat(parts)


class Recomputing(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


def test_any_model_has_the_operations_that_pytorchs_counter_finds_for_batches_of_any_shape(strategy):
    def convolutions():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1))

    def encoder():
        return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def on(*shapes):
        return [lambda model, shape=shape: model(torch.randn(shape)).sum() for shape in shapes]

    def on_tokens(*shapes):
        return [
            lambda model, shape=shape: model(torch.ones(shape, dtype=torch.long)).sum() for shape in shapes
        ]

    def one_length():
        return nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(36, 2))

    cases = [
        (convolutions, on((2, 3, 8, 8), (3, 3, 12, 20))),
        (encoder, on((2, 5, 8), (1, 40, 8))),
        (Routed, on((9, 6))),
        (models.tiny_lm, on_tokens((2, 9), (5, 4))),
        (one_length, on_tokens((2, 9), (7, 9))),
        # Older transformers make the rotary table by one product for a whole call, which is counted on two rows.
        (model_parallel.with_lora, [lambda model: model(torch.ones(2, 7, dtype=torch.long)).logits.sum()]),
    ]
    for build, calls in cases:
        # The counter has no formula for the CPU's own attention kernel.
        with (
            FlopCounterMode(display=False) as counter,
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        ):
            for call in calls:
                call(build()).backward()
        expected = pytest.approx(counter.get_total_flops())
        assert counted_by_lockstep(strategy, build(), calls) == (expected, []), build

    recomputing = Recomputing(nn.Linear(4, 4), nn.Linear(4, 4))
    assert counted_by_lockstep(strategy, recomputing, on((3, 4))) == ((2 + 3) * 2 * 3 * 16, [])
    recurrent = [lambda model: model(torch.ones(5, 2, 3))[0].sum()]
    assert counted_by_lockstep(strategy, nn.LSTM(3, 4), recurrent) == (3 * 2 * 10 * 16 * (3 + 4), [])


def test_a_four_bit_layer_counts_as_its_full_matrix(strategy):
    from bitsandbytes.nn import Linear4bit

    model = nn.Sequential(nn.Linear(64, 64), Linear4bit(64, 128, bias=False))
    found = counted_by_lockstep(strategy, model, [lambda model: model(torch.ones(3, 64)).sum()])
    assert found == (3 * 4 * (64 * 64 + 64 * 128), [])


def test_log_probs_counts_as_a_call_of_the_model(strategy):
    batch = torch.utils.data.default_collate(padded_rows([4, 9]))
    found = counted_by_lockstep(strategy, models.tiny_llama(), [lambda m: strategy.log_probs(m, batch).sum()])
    assert found == (pytest.approx(llama_flops([4, 9]), rel=1e-3), [])


def test_a_packed_row_counts_as_its_documents(strategy):
    positions = torch.cat([torch.arange(length) for length in (4, 9, 2)])[None]
    bounds = torch.tensor([0, 4, 13, 15], dtype=torch.int32)
    batch = {"input_ids": positions, "labels": positions, "position_ids": positions, "cu_seq_lens_q": bounds}
    flops, _ = counted_by_lockstep(strategy, models.tiny_llama(), [lambda model: model(**batch).loss])
    assert flops == pytest.approx(llama_flops([4, 9, 2]), rel=1e-3)


def test_a_model_that_cannot_run_without_its_weights_is_estimated_and_says_so(strategy):
    class Checking(nn.Linear):
        def forward(self, x):
            assert x.sum() == 0, "only zeros"
            return super().forward(x)

    flops, messages = counted_by_lockstep(strategy, Checking(4, 2), [lambda m: m(torch.zeros(3, 4)).sum()])
    assert flops == 6 * 8 * 3
    (message,) = messages
    assert "Checking.forward are estimated" in message
    assert "only zeros" in message


class Restless(nn.Module):
    """Its forward pass draws from every RNG, and changes all that it can reach."""

    def __init__(self, outside):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 3))
        self.rngs = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.calls, self.count_outside = [], lambda: outside.add_(1)

    def forward(self, x):
        self.calls.append(self.count_outside().item())
        own = self.rngs[0].random() + self.rngs[1].random() + torch.rand((), generator=self.rngs[2])
        return self.layers(x * (own + random.random() + np.random.rand() + len(self.calls)))


@pytest.mark.parametrize("backend", ["fsdp-tight", pytest.param("ddp", marks=pytest.mark.full)])
def test_watching_changes_no_result_and_draws_no_random_number(backend, tmp_path):
    def train(watches):
        options = {"log_with": Recording(), "peak_flops": 1e9} if watches else {}
        with running(backend, seed=0, **options) as strategy, logged() as messages:
            with models.seeded(0):
                model, hooked = Restless(torch.tensor(0)), []
            model.layers[0].register_forward_hook(lambda *_: hooked.append(1))
            model, optimizer = strategy.prepare(model, models.adamw)
            windows = strategy.accumulate([torch.randn(4, 5) for _ in range(4)])
            with strategy.profile(tmp_path) if watches else contextlib.nullcontext():
                for window in strategy.progress(windows) if watches else windows:
                    strategy.forward_backward(window, lambda x: model(x).square().mean())
                    assert not watches or strategy.norms(model)
                    strategy.step(optimizer)
                    strategy.zero_grad(optimizer)
                    assert not watches or strategy.stats().flops_per_update == 2 * 4 * (4 * 25 + 6 * 15)
            rest = model.calls, hooked, fingerprints(capture_rng_state()), messages()
            return strategy.full_state_dict(model), rest

    for (plain, plain_rest), (watched, rest) in lockstep.launch(lambda: (train(False), train(True)), 2):
        assert rest == plain_rest
        assert not plain or distance(watched, plain) == 0


def test_each_phase_gets_its_time_and_each_call_the_updates_since_the_last(strategy, tmp_path):
    spent = dict.fromkeys(["data", "forward", "backward", "step", "checkpoint", "other"], 0.0)

    def spend(phase, *_):
        began = time.perf_counter()
        time.sleep(0.05)
        spent[phase] += time.perf_counter() - began

    class Slow:
        def state_dict(self):
            return {"none": spend("checkpoint")}

        def load_state_dict(self, state):
            pass

    model, optimizer = strategy.prepare(nn.Linear(5, 3), models.sgd)
    model.register_forward_hook(functools.partial(spend, "other"))
    model.bias.register_hook(functools.partial(spend, "backward"))
    optimizer.register_step_pre_hook(functools.partial(spend, "step"))
    handle = strategy.create_checkpoint_handle(model, slow=Slow())
    assert dataclasses.astuple(strategy.stats())[:3] == (0, 0, 0)
    time.sleep(0.2)
    began = time.perf_counter()
    for x in torch.utils.data.DataLoader(torch.eye(5)[:2], collate_fn=lambda rows: spend("data") or rows[0]):
        strategy.backward(F.mse_loss(model(x), x[:3]), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
    handle.save(tmp_path)
    seconds, stats = time.perf_counter() - began, strategy.stats()
    assert (stats.updates, stats.mfu, stats.tokens_per_second, stats.slow_ranks) == (2, None, None, ())
    assert 2 * stats.seconds_per_update == pytest.approx(seconds, abs=0.1)
    assert list(stats.shares) == list(spent)
    assert all(stats.shares[phase] * seconds > 0.8 * spent[phase] for phase in spent)
    assert stats.peak_memory > 50e6
    assert strategy.stats().updates == 0


def test_two_models_that_step_in_turn_make_one_update_and_a_teacher_adds_no_operations(strategy):
    pairs = [strategy.prepare(nn.Linear(4, 4, bias=False), models.sgd) for _ in range(2)]
    teacher = strategy.prepare_eval(nn.Linear(4, 4))
    for _ in range(3):
        for model, optimizer in pairs:
            strategy.backward(F.mse_loss(model(torch.eye(4)), teacher(torch.eye(4))), model)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
    stats = strategy.stats()
    assert (stats.updates, stats.flops_per_update) == (3, 2 * 4 * 4 * 16)


def test_the_peak_follows_the_devices_name_and_the_precision():
    assert listed_peak("NVIDIA H100 80GB HBM3", "half") == 989e12
    assert listed_peak("NVIDIA H100 PCIe", "fp8") == 1513e12
    assert listed_peak("NVIDIA A100-SXM4-80GB", "tf32") == 156e12
    assert listed_peak("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "half") is None
    assert listed_peak("NVIDIA RTX A1000", "half") is None
    with pytest.raises(lockstep.ConfigError, match="such as 989e12"):
        lockstep.load_config("ddp", peak_flops=0)
