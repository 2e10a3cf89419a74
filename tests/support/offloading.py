"""A run that leaves the device at every point where it can, for the tests on CPUs and on CUDA."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

import lockstep
from tests.support import models


def run_with_pauses(
    strategy, pauses, build=models.tiny_lm, optimizer=models.adamw, rows=None, loss=models.lm_loss
):
    """All that two updates leave behind. With `pauses`, the models are offloaded between any two calls."""
    model, optimizer = strategy.prepare(build(), optimizer)
    frozen, ema = strategy.prepare_eval(build()), strategy.create_ema(model, 0.5)
    is_staged = strategy.config.pipeline_parallel_size > 1

    def pause():
        with strategy.offloaded(model, frozen) if pauses else contextlib.nullcontext():
            pass

    results = []
    rows = (rows or models.token_rows(16))[: 4 * strategy.data_parallel_size()]
    pause()
    for window in strategy.accumulate(strategy.prepare_loader(DataLoader(rows))):
        if is_staged:
            strategy.forward_backward(window, lambda batch: loss(model, batch))
        for batch in [] if is_staged else window:
            value = loss(model, batch) * loss(frozen, batch)
            pause()
            strategy.backward(value, model)
            pause()
        pause()
        results.append(strategy.step(optimizer, max_grad_norm=0.5))
        pause()
        strategy.zero_grad(optimizer)
        ema.update()
        pause()
    weights = strategy.full_state_dict(model)
    with ema.applied():
        pause()
        averages = strategy.full_state_dict(model)
    strategy.release(frozen)
    strategy.release(model)
    assert [result.skipped for result in results] == [False, False]
    return [(result.loss, result.grad_norm) for result in results], weights, averages


def assert_pauses_change_no_bit(strategy, **job):
    torch.testing.assert_close(
        run_with_pauses(strategy, True, **job), run_with_pauses(strategy, False, **job), rtol=0, atol=0
    )


def train_once(strategy, model, optimizer):
    ids = torch.arange(1, 6, device=strategy.device)[None] + strategy.data_parallel_rank()
    strategy.backward(model(ids, labels=ids), model)
    strategy.step(optimizer)
    strategy.zero_grad(optimizer)


def assert_state_is_readable_inside(strategy, folder):
    model, optimizer = strategy.prepare(models.tiny_lm(), models.adamw)
    ema = strategy.create_ema(model, 0.5)
    train_once(strategy, model, optimizer)
    ema.update()
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, ema=ema)

    def read(name):
        handle.save(folder / name)
        handle.save(folder / f"{name}-later", wait=False).result()
        strategy.export(model, folder / f"{name}-export")
        state = {key: value.cpu().clone() for key, value in model.state_dict().items()}
        moments = [each["exp_avg"].cpu().clone() for each in optimizer.state_dict()["state"].values()]
        streamed = dict(strategy.iter_full_weights(model))
        assert {tensor.device for tensor in streamed.values()} == {strategy.device}
        exported = (folder / f"{name}-export" / "model.safetensors").read_bytes()
        return exported, [
            state,
            moments,
            streamed,
            strategy.full_state_dict(model),
            model.blocks[1].up.weight * 2,
        ]

    file, expected = read("before")
    begun_before = strategy.iter_full_weights(model)
    first = next(begun_before)
    with strategy.offloaded(model):
        same_file, found = read("inside")
        torch.testing.assert_close(dict([first, *begun_before]), expected[2], rtol=0, atol=0)
    assert same_file == file
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for part in ("model", "ema"):
        before, *others = (
            lockstep.read_state_dict(folder / n, part) for n in ("before", "inside", "inside-later")
        )
        torch.testing.assert_close(others, [before] * 2, rtol=0, atol=0)
    # The optimizer's state shows in the next update.
    outcomes = []
    for name in ("before", "inside"):
        handle.load(folder / name)
        train_once(strategy, model, optimizer)
        outcomes.append(strategy.full_state_dict(model))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def assert_misuse_raises(strategy):
    model, optimizer = strategy.prepare(models.tiny_lm(), models.sgd)
    critic, critics_optimizer = strategy.prepare(models.tiny_lm(seed=1), models.sgd)
    ema, ids = strategy.create_ema(model, 0.5), torch.arange(5, device=strategy.device)[None]
    weights, old_loss = strategy.full_state_dict(model), model(ids, labels=ids)

    def entering(context):
        with context:
            pass

    uses = [
        lambda: model(ids),
        lambda: model.blocks[0](torch.ones(7, device=strategy.device)),
        lambda: entering(strategy.gathered(model)),
        lambda: strategy.backward(old_loss, model),
        lambda: strategy.backward(old_loss + critic(ids, labels=ids), critic),
        lambda: strategy.step(optimizer),
        lambda: strategy.full_gradient(model.embed.weight),
        lambda: entering(strategy.edit(model)),
        lambda: torch.nn.init.zeros_(model.embed.weight),
        lambda: strategy.load_full_state_dict(model, weights),
        ema.update,
        lambda: entering(ema.applied()),
    ]
    with contextlib.suppress(InterruptedError), strategy.offloaded(model, model):
        entering(strategy.offloaded(critic, model))
        for use in uses:
            with pytest.raises(lockstep.LockstepError, match=r"strategy\.offloaded"):
                use()
        train_once(strategy, critic, critics_optimizer)
        raise InterruptedError("The model must come back all the same.")
    torch.testing.assert_close(strategy.full_state_dict(model), weights, rtol=0, atol=0)
    torch.testing.assert_close(model(ids, labels=ids), old_loss, rtol=0, atol=0)

    for wrong in ([], [optimizer], [models.mlp()]):
        with pytest.raises(lockstep.ConfigError, match=r"offloaded\(model"):
            entering(strategy.offloaded(*wrong))
    with strategy.edit(model), pytest.raises(lockstep.LockstepError, match=r"inside .* strategy\.edit"):
        entering(strategy.offloaded(model))
    with strategy.offloaded(model):
        strategy.release(model)
    assert model.offset.device == strategy.device
