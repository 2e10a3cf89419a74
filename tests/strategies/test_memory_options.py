"""Offload, activation checkpointing, hybrid sharding and `compile` don't change the numbers."""

import pytest
import torch
from torch.utils.data import default_collate

import lockstep
from tests.support import models
from tests.support.parity import Job, assert_matches, distance, train
from tests.support.ranks import BACKENDS, EVERYTHING, on_ranks
from tests.support.sequence import packed_rows
from tests.support.unusual_models import lora, unused_job
from tests.support.zenflow import forget_adam_kernel

BATCH = default_collate(models.token_rows(2))
JOBS = [
    Job(max_grad_norm=0.5),
    Job(optimizer=models.adamw, max_grad_norm=0.5, scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 2)),
    Job(optimizer=lambda m: torch.optim.Adam(m.parameters(), weight_decay=0.1), epochs=1),
    Job(optimizer=lambda m: torch.optim.Adam(m.parameters(), amsgrad=True), epochs=1),
    Job(build=models.tiny_llama, epochs=1),
    unused_job(models.adamw),
]


def train_all(strategy):
    return [train(strategy, job) for job in JOBS]


@pytest.mark.default_cases("zero2-2-*", "zero3-2-*", "fsdp-2-*")
@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("backend", "size", "options"),
    [
        ("zero2", 2, {"offload_optimizer": True}),
        ("zero3", 2, EVERYTHING),
        ("fsdp", 2, EVERYTHING),
        ("fsdp", 4, {"fsdp_config": {"sharding_strategy": "HYBRID_SHARD", "shard_size": 2}}),
        ("zero1", 3, {"offload_optimizer": True}),
        ("zero3", 3, {"offload_optimizer": True}),
        ("zero3", 1, {"offload_parameters": True}),
        ("fsdp", 3, {"offload_optimizer": True}),
    ],
    ids=str,
)
def test_memory_options_match_plain_pytorch(backend, size, options):
    for job, run in zip(
        JOBS, on_ranks(backend, size, train_all, global_batch_size=12, **options)[0], strict=True
    ):
        assert_matches(run, job)


@pytest.mark.also_freed
def test_hybrid_sharding_splits_within_a_group_and_repeats_across_groups():
    def run(strategy):
        model, _ = strategy.prepare(models.tiny_lm(), models.sgd)
        return strategy.training.live_model(model).shards()["embed.weight"].data.view(-1, 7)

    rows = on_ranks("fsdp", 4, run, fsdp_config={"sharding_strategy": "HYBRID_SHARD", "shard_size": 2})
    whole = models.tiny_lm().embed.weight
    assert torch.equal(torch.cat(rows[:2]), whole)
    assert torch.equal(torch.cat(rows[2:]), whole)


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_offloaded_adam_runs_on_deepspeeds_kernel_and_resumes_bit_for_bit(backend, tmp_path):
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_lm(), models.adamw)
        assert strategy._training.updates[0].optimizer._host_adam is not None
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)

        def advance():
            for _ in range(7):
                strategy.backward(model(**BATCH), model)
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
            return strategy.full_state_dict(model)

        advance()
        handle.save(tmp_path / "checkpoint")
        unbroken = advance()
        handle.load(tmp_path / "checkpoint")
        return unbroken, advance()

    assert distance(*on_ranks(backend, 2, run, offload_optimizer=True, mixed_precision="bf16")[0]) == 0


def test_offloaded_adam_without_a_compiler_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")

    def run(strategy):
        forget_adam_kernel()
        model = models.mlp()
        with pytest.raises(lockstep.ConfigError, match=r"needs a C\+\+ compiler.*fused=True"):
            strategy.prepare(model, models.adamw)
        strategy.prepare(model, lambda m: torch.optim.AdamW(m.parameters(), fused=True))

    on_ranks("zero2", 1, run, offload_optimizer=True)


@pytest.mark.parametrize(
    ("backend", "option"),
    [("local", "offload_optimizer"), ("ddp", "offload_optimizer"), ("zero2", "offload_parameters")],
)
def test_an_offload_that_a_backend_lacks_is_refused_by_name(backend, option):
    with pytest.raises(lockstep.ConfigError, match=f"{option} is not available under '{backend}'"):
        lockstep.create_strategy(backend, **{option: True})


def checkpointing_itself():
    model = models.tiny_llama()
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.default_cases("ddp", "fsdp-tight", "zero3")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*BACKENDS, "fsdp-tight", "zero3-tight"])
def test_activation_checkpointing_runs_each_block_twice_and_keeps_the_gradients(backend):
    builders = [lambda: models.tiny_lm(dropout=0.3), models.tiny_llama, checkpointing_itself, lora]

    def gradients(model, backward, read):
        calls = []
        first_layer = next(m for name, m in model.named_modules() if name.endswith(("1.up", "1.mlp.up_proj")))
        first_layer.register_forward_pre_hook(lambda *_: calls.append(1))
        with models.seeded(0):
            backward(models.lm_loss(model.train(), BATCH))
        return len(calls), {name: read(p) for name, p in model.named_parameters() if p.requires_grad}

    def run(strategy):
        prepared = [strategy.prepare(build(), models.sgd)[0] for build in builders]
        # Training starts, so the ranks' RNG states part now, and not after `seeded`.
        list(strategy.accumulate([BATCH]))
        return [
            gradients(m, lambda loss, m=m: strategy.backward(loss, m), strategy.full_gradient)
            for m in prepared
        ]

    for build, (calls, found) in zip(
        builders, on_ranks(backend, 2, run, activation_checkpointing=True)[0], strict=True
    ):
        assert calls == 2
        assert distance(found, gradients(build(), torch.Tensor.backward, lambda p: p.grad)[1]) < 1e-5


def ragged_rows():
    """Two lengths, each within whole updates."""
    return models.token_rows(12, length=9) + models.token_rows(12, length=6)


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fsdp", {}),
        *(
            pytest.param(name, {}, marks=pytest.mark.full)
            for name in ["local", "ddp", "zero2", "zero3-tight"]
        ),
        pytest.param("fsdp-tight", {"activation_checkpointing": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_compiled_blocks_match_plain_pytorch_as_the_sequence_length_changes(backend, options):
    job = Job(rows=ragged_rows(), epochs=1)

    def run(strategy):
        from torch._dynamo.utils import counters

        return train(strategy, job), counters["stats"]["unique_graphs"]

    trained, graphs = on_ranks(backend, 2, run, global_batch_size=12, compile=True, timeout=600, **options)[0]
    assert graphs >= 1
    assert_matches(trained, job)


@pytest.mark.also_freed
@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_a_compiled_transformers_model_trains_with_lora_and_checkpointing_and_exports(backend, tmp_path):
    jobs = [Job(build=build, rows=ragged_rows(), epochs=1) for build in (models.tiny_llama, lora)]

    def run(strategy):
        runs = [train(strategy, job) for job in jobs]
        model, optimizer = strategy.prepare(models.tiny_llama(), models.adamw)
        strategy.create_checkpoint_handle(model, optimizer=optimizer).save(tmp_path / "checkpoint")
        strategy.export(model, tmp_path / "export")
        return runs

    options = {"global_batch_size": 12, "compile": True, "activation_checkpointing": True, "timeout": 900}
    for job, trained in zip(jobs, on_ranks(backend, 2, run, **options)[0], strict=True):
        assert_matches(trained, job)
    plain = models.tiny_llama()
    assert distance(lockstep.read_state_dict(tmp_path / "checkpoint"), plain.state_dict()) == 0
    assert distance(type(plain).from_pretrained(tmp_path / "export").state_dict(), plain.state_dict()) == 0


def test_a_training_pass_drops_its_cache_and_compile_warns_of_one_that_is_asked_for():
    def run(strategy):
        model, _ = strategy.prepare(models.tiny_llama().train(), models.sgd)
        if not strategy.config.compile:
            return model(**BATCH).get(models.cache_name())
        # No loss, so that nothing needs compiling.
        with pytest.warns(lockstep.LockstepWarning, match="use_cache=False"):
            return model(BATCH["input_ids"], use_cache=True).get(models.cache_name()).get_seq_length()

    assert models.tiny_llama()(**BATCH).get(models.cache_name()) is not None
    assert [on_ranks("local", 1, run, compile=on)[0] for on in (False, True)] == [
        None,
        BATCH["input_ids"].shape[1],
    ]


def test_under_a_bridge_packed_rows_keep_the_cache_that_the_library_would_use():
    packed = default_collate(packed_rows(2))

    def run(strategy):
        model = models.tiny_llama().train()
        model, _ = strategy.accelerator.prepare(model, models.sgd(model))
        return model(**packed).logits.detach()

    assert distance(on_ranks("local", 1, run)[0], models.tiny_llama()(**packed).logits.detach()) < 1e-5


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_with_no_memory_to_spare_the_numbers_are_the_same(backend, monkeypatch):
    monkeypatch.setattr("lockstep.strategies.backends.base.memory_for_each_rank", lambda *_: 0)
    for job, run in zip(JOBS, on_ranks(backend, 2, train_all, global_batch_size=12)[0], strict=True):
        assert_matches(run, job)


def test_with_no_memory_to_spare_ddp_accumulates_in_its_buckets(monkeypatch):
    monkeypatch.setattr("lockstep.strategies.backends.base.memory_for_each_rank", lambda *_: 0)

    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_lm(), models.sgd)
        strategy.backward(model(**BATCH), model)
        in_bucket = model.embed.weight.grad
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        with strategy.no_sync(model):
            strategy.backward(model(**BATCH), model)
        return model.embed.weight.grad.data_ptr() == in_bucket.data_ptr()

    assert on_ranks("ddp", 2, run) == [True, True]
