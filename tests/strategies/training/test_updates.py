"""`backward`, `no_sync`, `step` and `full_gradient`, outside the usual loop too."""

import contextlib
import copy
import math

import pytest
import torch
from torch.utils.data import default_collate

import lockstep
from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import BACKENDS, every_backend, on_ranks
from tests.support.traffic import Traffic

BATCHES = [default_collate(models.regression_rows(3, seed)) for seed in range(8)]


def plain_update(batches, max_grad_norm=math.inf):
    model = models.mlp()
    loss = sum(models.regression_loss(model, batch) for batch in batches) / len(batches)
    loss.backward()
    gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    models.sgd(model).step()
    return model.state_dict(), gradients, loss.item()


def every_way_to_accumulate(strategy):
    own = BATCHES[: 4 * strategy.size()][strategy.rank() :: strategy.size()]

    def never_deferred(model, index, batch):
        strategy.backward(models.regression_loss(model, batch), model)

    def deferred_until_the_last(model, index, batch):
        with strategy.no_sync(model) if index < 3 else contextlib.nullcontext():
            never_deferred(model, index, batch)

    def always_deferred(model, index, batch):
        with strategy.no_sync(model):
            never_deferred(model, index, batch)

    def synced_in_the_middle(model, index, batch):
        with strategy.no_sync(model) if index != 1 else contextlib.nullcontext():
            never_deferred(model, index, batch)

    def as_a_framework_does(model, index, batch):
        with strategy.prepare_model_update(model, should_step=index == 3):
            loss = models.regression_loss(model, batch) / 4
        strategy.backward(loss, model, share=1)

    def with_a_look_at_the_gradient(model, index, batch):
        always_deferred(model, index, batch)
        strategy.full_gradient(model[0].weight)

    def with_an_evaluation(model, index, batch):
        deferred_until_the_last(model, index, batch)
        with torch.inference_mode():
            model(batch[0])

    results = []
    ways = [
        never_deferred,
        deferred_until_the_last,
        always_deferred,
        synced_in_the_middle,
        as_a_framework_does,
    ]
    for way in [*ways, with_a_look_at_the_gradient, with_an_evaluation]:
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        # What was discarded leaves no trace.
        way(model, 0, BATCHES[7])
        strategy.zero_grad(optimizer)
        for index, batch in enumerate(own):
            way(model, index, batch)
        untouched = strategy.full_state_dict(model)
        gradients = {name: strategy.full_gradient(parameter) for name, parameter in model.named_parameters()}
        loss = strategy.step(optimizer).loss
        results.append((untouched, gradients, loss, strategy.full_state_dict(model)))
        strategy.release(model)
    return results


@pytest.mark.default_cases("local", "ddp", "zero2", "fsdp-tight", "zero3")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*BACKENDS, "zero0", "fsdp-tight", "zero3-tight"])
def test_no_sync_never_changes_the_result_and_backward_never_steps(backend):
    everyone = on_ranks(backend, 2, every_way_to_accumulate, gradient_accumulation_steps=4, max_grad_norm=0.3)
    weights, gradients, loss = plain_update(BATCHES[: 4 * len(everyone)], max_grad_norm=0.3)
    for untouched, _, _, updated in everyone[0]:
        assert distance(untouched, models.mlp().state_dict()) == 0
        assert distance(updated, weights) < 1e-5
    for _, found_gradients, found_loss, _ in (result for results in everyone for result in results):
        assert distance(found_gradients, gradients) < 1e-5
        assert found_loss == pytest.approx(loss, abs=1e-5)


@pytest.mark.default_cases("ddp", "fsdp", "zero3")
@every_backend
def test_share_zero_adds_nothing_even_from_nan_and_no_weight_skips_the_update(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        strategy.backward(models.regression_loss(model, BATCHES[1]) * math.nan, model, share=0)
        empty = strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        strategy.backward(models.regression_loss(model, BATCHES[0]), model)
        strategy.backward(models.regression_loss(model, BATCHES[1]) * math.nan, model, share=0)
        return empty, strategy.step(optimizer), strategy.full_state_dict(model)

    empty, result, state = on_ranks(backend, 2, run)[0]
    weights, _, loss = plain_update(BATCHES[:1])
    assert (empty.skipped, empty.loss, result.skipped) == (True, 0, False)
    assert result.loss == pytest.approx(loss)
    assert distance(state, weights) < 1e-5


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["ddp", "zero0", "zero1", "fsdp", "zero2", "zero3"])
def test_a_window_sends_no_gradients_before_its_last_batch_and_an_update_adds_one_small_collective(
    backend, blocks_are_freed, monkeypatch
):
    # As between machines, so that roll calls go through gloo, where they are counted.
    monkeypatch.setattr("lockstep.ranks.local_sockets.MOST_RANKS", 1)

    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        for window in strategy.accumulate(BATCHES, steps=4):
            passes = []
            for batch in window:
                with Traffic() as traffic:
                    strategy.backward(models.regression_loss(model, batch), model)
                passes.append(traffic.calls)
            with Traffic() as traffic:
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
        return passes, traffic.calls

    passes, step = on_ranks(backend, 2, run)[0]
    assert passes[3]
    if blocks_are_freed:
        # With no room to keep anything, each pass gathers the root, and both blocks twice.
        assert passes == [passes[3]] * 4
        assert sum("gather" in name for name, _ in passes[3]) == 5
    else:
        assert not any("gather" in name for calls in passes[1:] for name, _ in calls)
        if backend not in ("zero2", "zero3"):
            assert not any("reduce" in name for name, _ in passes[0])
            assert passes[1] == passes[2] == []
    # ZeRO-1 and ZeRO-2 also gather the new weights.
    assert len(step) == (2 if backend in ("zero1", "zero2") else 1)
    # One roll call: 16 doubles from each rank.
    assert step[0][1] <= 2 * 16 * 8


def generate_on_each_rank(strategy, can_gather):
    model, optimizer = strategy.prepare(models.tiny_gpt2(), models.sgd)
    strategy._training.models[0].engine.can_gather = can_gather
    batch = default_collate(models.token_rows(2))
    outputs = []
    for _ in range(2):
        strategy.backward(model.train()(**batch).loss, model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        outputs.append(complete(model.eval(), strategy.rank()))
    with strategy.gathered(model), torch.no_grad():
        for _ in range(1 + strategy.rank()):
            logits = model(batch["input_ids"]).logits
    return outputs, logits


def complete(model, rank):
    prompt = torch.tensor([[1 + rank, 2, 3]])
    length = 2 + 3 * rank
    return model.generate(
        prompt, max_new_tokens=length, min_new_tokens=length, do_sample=False, pad_token_id=0
    )


@pytest.mark.default_cases("zero2-True", "fsdp-True", "fsdp-tight-True", "zero3-tight-False")
@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("backend", "can_gather"),
    [
        *((backend, True) for backend in BACKENDS),
        ("fsdp-tight", False),
        ("zero3-tight", False),
        ("fsdp-tight", True),
    ],
)
def test_ranks_generate_different_lengths_between_updates(backend, can_gather):
    everyone = on_ranks(backend, 2, generate_on_each_rank, can_gather)
    plain = models.tiny_gpt2()
    optimizer = models.sgd(plain)
    batch = default_collate(models.token_rows(2))
    for update in range(2):
        plain.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for rank, (outputs, _) in enumerate(everyone):
            assert torch.equal(outputs[update], complete(plain.eval(), rank))
    assert distance(everyone[-1][1], plain(batch["input_ids"]).logits.detach()) < 1e-5


@pytest.mark.default_cases("ddp", "fsdp", "zero2", "zero3")
@every_backend
def test_a_copy_is_plain_and_what_would_be_lost_is_refused(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_lm(), models.sgd)
        batch = default_collate(models.token_rows(2))
        twin = copy.deepcopy(model)
        twin(**batch).backward()
        assert model.embed.weight.grad is None
        assert model.to(strategy.device) is model
        with pytest.raises(lockstep.LockstepError, match="can't be converted"):
            model.half()
        model.extra = torch.nn.Linear(1, 1)
        state = strategy.full_state_dict(model)
        assert ("extra.weight" in state) == strategy.is_coordinator()
        del model.extra
        strategy.backward(model(**batch), model)
        strategy.step(optimizer)
        with pytest.warns(lockstep.LockstepWarning, match="no zero_grad in between"):
            strategy.backward(model(**batch), model)
        model.position.requires_grad_(True)
        with pytest.raises(lockstep.LockstepError, match=r"changed \(position\) between backward and step"):
            model(**batch)

    on_ranks(backend, 2, run, mixed_precision="bf16")


@pytest.mark.default_cases("no-local", "no-zero1", "no-zero3", "bf16-ddp", "bf16-fsdp")
@every_backend
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_clamping_a_weight_in_place_takes_effect(backend, precision):
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), lambda m: torch.optim.SGD(m.parameters(), lr=0.0))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.01, 0.01)
        strategy.backward(models.regression_loss(model, BATCHES[0]), model)
        strategy.step(optimizer)
        return max(
            (float(value.abs().max()) for value in strategy.full_state_dict(model).values()), default=0.01
        )

    for outcome in on_ranks(backend, 2, run, mixed_precision=precision):
        assert outcome == pytest.approx(0.01)


@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_giving_a_weight_new_memory_takes_effect(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), lambda m: torch.optim.SGD(m.parameters(), lr=0.0))
        model[3].bias.data = torch.ones(3)
        strategy.backward(models.regression_loss(model, BATCHES[0]), model)
        strategy.step(optimizer)
        assert strategy.full_state_dict(model)["3.bias"].tolist() == [1, 1, 1]

    on_ranks(backend, 1, run)


@pytest.mark.also_freed
def test_a_model_keeps_its_weights_when_the_engine_refuses_to_start():
    def run(strategy):
        model = models.mlp()
        with pytest.raises(lockstep.ConfigError, match="DeepSpeed refuses this config"):
            strategy.prepare(model, models.sgd)
        return model.state_dict()

    state = on_ranks("zero3", 1, run, deepspeed_config={"deterministic_mode": True})[0]
    assert distance(state, models.mlp().state_dict()) == 0


def test_arguments_of_the_wrong_kind_show_the_right_call():
    with lockstep.create_strategy("local") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        loss = models.regression_loss(model, BATCHES[0])
        mistakes = {
            r"prepare\(model, optimizer\)": lambda: strategy.prepare(optimizer, model),
            r"backward\(loss, model\)": lambda: strategy.backward(model, loss),
            r"Call backward\(loss, model\) with": lambda: strategy.backward(loss, optimizer),
            r"step\(optimizer\)": lambda: strategy.step(model),
            r"step\(optimizer, max_grad_norm=1.0\)": lambda: strategy.step(optimizer, 1.0),
            r"steps=4": lambda: strategy.accumulate(BATCHES, 4),
            r"optimizer=optimizer": lambda: strategy.create_checkpoint_handle(model, optimizer),
            r"broadcast_object\(value\)": lambda: strategy.broadcast({"a": 1}),
            r"Did you mean 'mean'": lambda: strategy.allreduce(loss, "meen"),
            "no gradient": lambda: strategy.backward(loss.detach(), model),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(lockstep.ConfigError, match=message):
                mistake()
        for window in strategy.accumulate(BATCHES[:2], steps=2):
            total = sum(models.regression_loss(model, batch) for batch in window)
            with pytest.raises(lockstep.LockstepError, match="which batch's share"):
                strategy.backward(total, model)


@pytest.mark.parametrize("backend", ["local", "ddp"])
def test_gradients_that_went_round_backward_are_refused(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        with pytest.raises(lockstep.LockstepError, match="none came through strategy"):
            strategy.step(optimizer)
        return strategy.full_state_dict(model)

    assert distance(on_ranks(backend, 2, run)[0], models.mlp().state_dict()) == 0


@pytest.mark.parametrize("backend", ["zero1", "zero2"])
def test_a_copy_of_a_model_with_whole_fp32_weights_is_a_plain_model(backend):
    def run(strategy):
        model, _ = strategy.prepare(models.tiny_lm(), models.sgd)
        twin = copy.deepcopy(model)
        twin(**default_collate(models.token_rows(2))).backward()
        assert model.embed.weight.grad is None
        return twin.state_dict()

    assert distance(on_ranks(backend, 2, run)[0], models.tiny_lm().state_dict()) == 0
