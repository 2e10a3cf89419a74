"""A checkpoint from any layout resumes on any other, and exports the plain model."""

import functools

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.deferred import Deferred
from tests.support import models
from tests.support.model_parallel import (
    cases,
    job,
    muon_and_adamw,
    ragged_rows,
    sizes,
    tied_mixtral,
    with_lora,
)
from tests.support.parity import Run, assert_matches, distance, train
from tests.support.ranks import on_ranks


def leg(strategy, task, folder, mark=lambda model: model):
    """One update, from where the last leg stopped."""
    model, optimizer = strategy.prepare(task.build(), task.optimizer)
    loader = strategy.prepare_loader(DataLoader(task.rows, batch_size=task.batch_size))
    handle = strategy.create_checkpoint_handle(mark(model), optimizer=optimizer, loader=loader)
    checkpoints = lockstep.CheckpointManager(handle, folder)
    step = checkpoints.resume()
    window = next(strategy.accumulate(loader, weight=task.weight))
    strategy.forward_backward(window, lambda batch: task.loss(model, batch))
    result = strategy.step(optimizer, max_grad_norm=task.max_grad_norm)
    checkpoints.save(step + 1)
    checkpoints.wait()
    return result, strategy.full_state_dict(model)


def assert_relay_matches(legs, folder, build=tied_mixtral, optimizer=models.adamw, **more):
    task = job(build, optimizer=optimizer, rows=ragged_rows(12 * len(legs)))
    run_leg = functools.partial(leg, task=task, folder=folder, **more)
    outcomes = [
        on_ranks(backend, size, run_leg, global_batch_size=12, **sizes(*kinds))[0]
        for backend, size, *kinds in legs
    ]
    results, weights = zip(*outcomes, strict=True)
    assert_matches(Run(weights[-1], [r.loss for r in results], [r.grad_norm for r in results]), task)


RELAYS = {
    "kinds": [("fsdp", 4, "tensor"), ("ddp", 2, "pipeline"), ("ddp", 2, "expert"), ("local", 1)],
    "from eight ranks": [("fsdp", 8, "tensor", "pipeline"), ("zero3", 3), ("local", 1)],
    "into splits": [
        ("local", 1),
        ("zero1", 4, "tensor"),
        ("zero3", 4, "expert"),
        ("zero2", 4, "pipeline"),
        ("fsdp", 3),
    ],
    "pairs": [
        ("ddp", 4, "tensor", "expert"),
        ("zero3", 4, "expert", "pipeline"),
        ("ddp", 4, "tensor", "pipeline"),
        ("zero3", 4, "tensor"),
        ("ddp", 2),
    ],
}


@pytest.mark.parametrize("name", cases(*RELAYS))
def test_a_run_is_handed_from_layout_to_layout(name, tmp_path):
    assert_relay_matches(RELAYS[name], tmp_path)


@pytest.mark.full
def test_the_state_of_whole_matrices_is_handed_on(tmp_path):
    assert_relay_matches(RELAYS["kinds"], tmp_path, optimizer=muon_and_adamw)


@pytest.mark.full
def test_adapters_alone_are_handed_on(tmp_path):
    build = functools.partial(with_lora, "mixtral", target_modules=["q_proj", "o_proj"])
    assert_relay_matches(RELAYS["kinds"], tmp_path, build=build, mark=lockstep.trained_only)


@pytest.mark.parametrize(
    ("backend", "kinds"), cases(("ddp", ["tensor", "pipeline"]), ("zero3", ["expert"]), ("fsdp", ["tensor"]))
)
def test_a_pretrained_model_is_read_in_parts_and_exported_whole(backend, kinds, tmp_path):
    tied_mixtral().save_pretrained(tmp_path / "in")

    def on_rank(strategy):
        with strategy.init_context():
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
        assert all(isinstance(p, Deferred) for p in model.parameters() if p.ndim > 1)
        model, _ = strategy.prepare(model, models.sgd)
        strategy.export(model, tmp_path / "out")
        streamed = dict(strategy.iter_full_weights(model))
        copy = strategy.extract_model_for_serialization(model)
        strategy.load_full_state_dict(model, {k: 2 * v for k, v in tied_mixtral().state_dict().items()})
        adapted, _ = strategy.prepare(with_lora("mixtral", target_modules=["q_proj", "o_proj"]), models.sgd)
        strategy.export(adapted, tmp_path / "merged", merge_adapters=True)
        return streamed, copy, strategy.full_state_dict(model)

    results, plain = on_ranks(backend, 4, on_rank, **sizes(*kinds)), tied_mixtral()
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert distance(load(tmp_path / "out").state_dict(), plain.state_dict()) == 0
    assert all(distance(streamed, results[0][0]) == 0 for streamed, *_ in results)
    _, copy, doubled = results[0]
    ids = torch.arange(6)[None]
    assert torch.equal(copy(ids).logits, plain(ids).logits)
    assert distance(doubled, {key: 2 * value for key, value in plain.state_dict().items()}) == 0
    merged = with_lora("mixtral", target_modules=["q_proj", "o_proj"]).merge_and_unload()
    assert distance(load(tmp_path / "merged").state_dict(), merged.state_dict()) < 1e-6


@pytest.mark.parametrize(
    ("backend", "kinds"),
    cases(
        ("ddp", ["tensor", "pipeline"]), ("zero3", ["expert"]), ("fsdp", ["tensor"]), ("zero2", ["tensor"])
    ),
)
def test_a_plain_pytorch_run_goes_on_in_parts(backend, kinds, tmp_path):
    batch, plain = default_collate(ragged_rows(4)), tied_mixtral()
    optimizer = models.adamw(plain)
    for _ in range(2):
        torch.save({"model": plain.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
        plain(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def on_rank(strategy):
        model, optimizer = strategy.prepare(tied_mixtral(), models.adamw)
        strategy.create_checkpoint_handle(model, optimizer=optimizer).load_foreign(tmp_path / "last.pt")
        strategy.forward_backward(next(strategy.accumulate([batch])), lambda batch: model(**batch).loss)
        strategy.step(optimizer)
        return strategy.full_state_dict(model)

    assert distance(on_ranks(backend, 4, on_rank, **sizes(*kinds))[0], plain.state_dict()) < 1e-5


@pytest.mark.parametrize("kind", cases("pipeline", "tensor", by_default=0))
def test_a_resumed_run_drops_out_the_same_features(kind, tmp_path):
    task = job(functools.partial(tied_mixtral, attention_dropout=0.3), rows=ragged_rows(24))
    options = {"global_batch_size": 12, "seed": 3} | sizes(kind)
    whole = on_ranks("ddp", 2, train, task, **options)[0]
    *_, (_, weights) = [on_ranks("ddp", 2, leg, task, tmp_path, **options)[0] for _ in range(2)]
    assert distance(weights, whole.weights) == 0
