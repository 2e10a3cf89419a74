"""An average of the weights is that of plain PyTorch, on every backend and across a resume."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

import lockstep
from lockstep.checkpointing import export_checkpoint
from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import every_way, on_ranks, running
from tests.support.traffic import Traffic

BATCHES = [default_collate(models.token_rows(2, seed=seed)) for seed in range(6)]
PROBE = BATCHES[0]["input_ids"]


def warming_up(count):
    return (1 + count) / (3 + count)


def plain_run():
    model, averaged = models.tiny_lm(), models.tiny_lm()
    optimizer = models.sgd(model)
    for count, batch in enumerate(BATCHES):
        model(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        for average, weight in zip(averaged.parameters(), model.parameters(), strict=True):
            average.data = warming_up(count) * average.data + (1 - warming_up(count)) * weight.data
    return model, averaged


def half_a_run(strategy, folder, resumes):
    model, optimizer = strategy.prepare(models.tiny_lm(), models.sgd)
    ema = strategy.create_ema(model, warming_up)
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, ema=ema)
    if resumes:
        handle.load(folder / "run")
    for batch in BATCHES[3:] if resumes else BATCHES[:3]:
        strategy.backward(model(**batch), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        ema.update()
        before = strategy.full_state_dict(model)
        with ema.applied(), torch.no_grad():
            logits = model(PROBE)
            strategy.export(model, folder / "out")
        after = strategy.full_state_dict(model)
        assert all(torch.equal(before[key], after[key]) for key in before)
    handle.save(folder / "run")
    return after, logits


@every_way("ddp", "zero2", "fsdp-tight")
def test_an_average_is_applied_exported_and_resumed(backend, tmp_path):
    on_ranks(backend, 2, half_a_run, tmp_path, False)
    weights, logits = on_ranks("ddp" if "fsdp" in backend else "zero3", 3, half_a_run, tmp_path, True)[0]
    model, averaged = plain_run()
    assert distance(weights, model.state_dict()) < 1e-5
    assert distance(logits, averaged(PROBE).detach()) < 1e-4
    expected = averaged.state_dict()
    for found in (
        load_file(tmp_path / "out/model.safetensors"),
        lockstep.read_state_dict(tmp_path / "run", "ema"),
    ):
        assert "embed.weight" in found
        assert distance(found, {key: expected[key] for key in found}) < 1e-5


@every_way("zero1")
def test_an_average_is_one_fp32_shard_and_updates_alone(backend):
    def run(strategy):
        model, _ = strategy.prepare(models.mlp().bfloat16(), models.sgd)
        ema = strategy.create_ema(model, 0.999)
        with Traffic() as traffic:
            ema.update()
        assert not traffic.calls
        assert {shard.data.dtype for shard in ema.shards().values()} == {torch.float32}
        return sum(shard.data.numel() for shard in ema.shards().values())

    sizes = on_ranks(backend, 2, run, mixed_precision="bf16")
    assert sum(sizes) == sum(p.numel() for p in models.mlp().parameters())
    assert max(sizes) < 1.2 * sum(sizes) / len(sizes)


def test_what_would_mix_the_average_with_the_weights_is_refused(tmp_path):
    with running("local") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        for decay in (1.5, "0.9", True):
            with pytest.raises(lockstep.ConfigError, match="from 0 to 1"):
                strategy.create_ema(model, decay)
        with pytest.raises(lockstep.ConfigError, match="frozen"):
            strategy.create_ema(strategy.prepare_eval(models.mlp()), 0.9)
        ema = strategy.create_ema(model, 1)
        handle = strategy.create_checkpoint_handle(model, ema=ema)
        strategy.backward(model(torch.ones(5)).sum(), model)
        with pytest.raises(lockstep.LockstepError, match="between backward and step"), ema.applied():
            pass
        strategy.step(optimizer)
        handle.save(tmp_path / "run")
        trained = strategy.full_state_dict(model)
        calls = [ema.update, lambda: strategy.step(optimizer), strategy.edit(model).__enter__]
        calls += [
            lambda: handle.save(tmp_path / "run"),
            lambda: handle.load(tmp_path / "run", only=["model"]),
        ]
        for call in [*calls, lambda: strategy.load_full_state_dict(model, trained)]:
            with pytest.raises(lockstep.LockstepError, match="holds the average"), ema.applied():
                call()
            assert distance(strategy.full_state_dict(model), trained) == 0
    export_checkpoint(tmp_path / "run", tmp_path / "out", part="ema")
    first = models.mlp().state_dict()
    assert (
        distance(
            dict(sorted(load_file(tmp_path / "out/model.safetensors").items())), dict(sorted(first.items()))
        )
        == 0
    )
