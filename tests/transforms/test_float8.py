"""`mixed_precision="fp8"`, with torchao's emulation."""

import copy
import dataclasses
import functools
import statistics
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from transformers import get_cosine_schedule_with_warmup

import lockstep
from lockstep.config import load_config
from lockstep.environment import changed_environment
from lockstep.models.linear import LinearProducts
from lockstep.transforms import float8
from tests.support import models
from tests.support.model_parallel import family, job, with_lora
from tests.support.parity import Job, distance, train
from tests.support.ranks import DISTRIBUTED, EVERYTHING, FREED, on_ranks, running
from tests.support.unusual_models import lora

# No count of tokens is a multiple of 16, and neither is the MLP's width.
JOBS = [job(build, rows=job(None).rows[:12]) for build in (models.tiny_llama, lora, models.tiny_gpt2)]


@pytest.fixture(autouse=True)
def _emulated(monkeypatch):
    monkeypatch.setenv(float8.EMULATION_VARIABLE, "1")


def first_updates(strategy, jobs=JOBS):
    return [train(strategy, each) for each in jobs]


@functools.cache
def in_one_process(precision):
    return on_ranks("local", 1, first_updates, global_batch_size=12, mixed_precision=precision)[0]


def relative_distance(run, other, start):
    """Between two updates of the weights `start`."""
    steps = [
        torch.cat([(each.weights[key] - start[key]).flatten() for key in start]) for each in (run, other)
    ]
    return float((steps[0] - steps[1]).norm() / steps[1].norm())


@pytest.mark.parametrize("tokens", [1, 21, 32])
def test_a_layer_computes_what_torchaos_own_does(tokens):
    with models.seeded(0):
        ours, x = nn.Linear(32, 48).bfloat16(), torch.randn(1, tokens, 32).bfloat16().requires_grad_()
    recipe = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(ours), config=recipe)
    with torch.autocast("cpu", torch.bfloat16):
        output = LinearProducts(ours, float8.fp8_product(emulate=True))(x)
    found, expected = (
        [y, *torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()])]
        for y, layer in [(output, ours), (theirs(x), theirs)]
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(output, ours(x))


def test_it_takes_the_blocks_large_layers_and_no_adapter_router_or_output_layer():
    def names(model):
        chosen = float8.large_layers(model)
        return {
            name.split(".1.")[1] for name, layer in model.named_modules() if layer in chosen and ".1." in name
        }

    layers = ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    assert names(with_lora()) == {f"{name}.base_layer" for name in layers}
    assert names(family("mixtral")) == set(layers[:2])
    assert len(float8.large_layers(models.tiny_gpt2())) == 2 * 4


def test_an_update_is_near_that_of_bf16_and_leaves_fp32_weights():
    for task, run, half in zip(JOBS, in_one_process("fp8"), in_one_process("bf16"), strict=True):
        assert 0.01 < relative_distance(run, half, task.build().state_dict()) < 0.15
        assert {tensor.dtype for tensor in run.weights.values()} == {torch.float32}


@pytest.mark.default_cases("fsdp-tight-*")
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *((name, {}) for name in DISTRIBUTED),
        *((name, {"activation_checkpointing": "selective"}) for name in FREED),
        ("zero2", {"offload_optimizer": True}),
        ("zero3", EVERYTHING),
        ("fsdp", EVERYTHING),
        ("ddp", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_the_first_update_is_that_of_one_process_up_to_fp32_rounding(backend, options):
    runs = on_ranks(backend, 2, first_updates, global_batch_size=12, mixed_precision="fp8", **options)[0]
    for run, local in zip(runs, in_one_process("fp8"), strict=True):
        assert run.losses == pytest.approx(local.losses, rel=1e-6)
        # A tied weight's two gradients are added in bf16 in one process, and in fp32 between stages.
        assert distance(run.weights, local.weights) < (1e-4 if "pipeline_parallel_size" in options else 1e-6)


@pytest.mark.default_cases("ddp-{}")
@pytest.mark.parametrize(
    ("backend", "options"),
    [("ddp", {}), ("zero3", {"activation_checkpointing": "selective"}), ("fsdp", {"max_tokens": 20})],
    ids=str,
)
def test_tensor_parallel_slices_are_multiplied_in_fp8(backend, options):
    """They have scales of their own, and their sums are rounded to bf16, so equal numbers can't be expected."""
    settings = {"global_batch_size": 12, "mixed_precision": "fp8", "tensor_parallel_size": 2, **options}
    runs = on_ranks(backend, 2, first_updates, JOBS[:2], **settings)[0]
    for task, run, local, half in zip(
        JOBS, runs, in_one_process("fp8"), in_one_process("bf16"), strict=False
    ):
        start = task.build().state_dict()
        assert relative_distance(run, local, start) < relative_distance(run, half, start) < 0.15


def test_a_run_moves_between_bf16_and_fp8_and_a_frozen_model_computes_as_the_trained_one(tmp_path):
    batch = default_collate(JOBS[0].rows[:2])

    def run():
        weights, losses = None, {}
        for index, (backend, precision) in enumerate([("ddp", "bf16"), ("fsdp", "fp8"), ("ddp", "bf16")]):
            with running(backend, mixed_precision=precision) as strategy:
                model, optimizer = strategy.prepare(family("llama"), models.adamw)
                frozen = strategy.prepare_eval(family("llama"), offload=True)
                losses[precision] = model(**batch).loss.item()
                assert frozen(**batch).loss.item() == losses[precision]
                handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
                if index:
                    handle.load(tmp_path / str(index - 1))
                    assert distance(strategy.full_state_dict(model), weights) == 0
                strategy.backward(model(**batch).loss, model)
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
                handle.save(tmp_path / str(index))
                weights = strategy.full_state_dict(model)
                assert {each.dtype for each in lockstep.read_state_dict(tmp_path / str(index)).values()} == {
                    torch.float32
                }
        with running("local") as strategy:
            model = strategy.prepare_eval(family("llama"), mixed_precision="fp8")
            assert model(**batch).loss.item() == losses["fp8"] != losses["bf16"]
            strategy.release(model)
            assert model(**batch).loss == family("llama")(**batch).loss

    lockstep.launch(run, 1)


def test_it_raises_without_fp8_or_with_wrong_kernels_and_warns_where_it_has_no_effect(monkeypatch):
    def run():
        with running("local", mixed_precision="fp8") as strategy, pytest.warns(match="computes in bf16"):
            strategy.prepare(models.mlp(), models.sgd)
        float8._try_kernels.cache_clear()
        monkeypatch.setattr(float8, "fp8_product", lambda _: lambda left, right, _: 1.5 * left @ right)
        with pytest.raises(lockstep.ConfigError, match="off by 50%"):
            lockstep.create_strategy("local", mixed_precision="fp8")
        monkeypatch.delenv(float8.EMULATION_VARIABLE)
        with pytest.raises(lockstep.ConfigError, match=r"needs a GPU with fp8.*this is a CPU"):
            lockstep.create_strategy("fsdp", mixed_precision="fp8")
        with running("local") as strategy, pytest.raises(lockstep.ConfigError, match="needs a GPU with fp8"):
            strategy.prepare_eval(models.mlp(), mixed_precision="fp8")

    lockstep.launch(run, 1)


def test_files_and_the_launcher_choose_it_and_their_bf16_agrees_with_it():
    zero = {"zero_optimization": {"stage": 2}}
    for spec in [
        {"distributed_type": "FSDP", "mixed_precision": "fp8", "fsdp_config": {"mixed_precision": "bf16"}},
        {"type": "zero2", "mixed_precision": "fp8", "deepspeed_config": zero | {"bf16": {"enabled": True}}},
    ]:
        assert load_config(spec).mixed_precision == "fp8"
    for block in ({"fp16": {"enabled": True}}, {"bf16": {"enabled": False}}):
        with pytest.raises(lockstep.ConfigError, match="conflicts"):
            load_config(zero | block, mixed_precision="fp8")
    with changed_environment({"ACCELERATE_MIXED_PRECISION": "fp8", "ACCELERATE_FP8_BACKEND": "TE"}):
        config = load_config()
    assert config.mixed_precision == "fp8"
    assert ["row-wise recipe" in note for note in config.notes] == [True]


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel_size": 2, "activation_checkpointing": "selective"}], ids=str
)
def test_blocks_compile_whole_and_once_more_for_all_other_lengths(options):
    task = job(models.tiny_llama, rows=models.token_rows(10), global_batch_size=2)
    lengths = iter([9, 9, 8, 7, 5])
    task.loss = lambda model, batch: (
        model(**dict.fromkeys(batch, batch["input_ids"][:, : next(lengths)])).loss
    )

    def run(strategy):
        from torch._dynamo.utils import counters

        return train(strategy, task), counters["stats"]["unique_graphs"], list(counters["graph_break"])

    backend, settings = (
        "fsdp" if options else "local",
        {"global_batch_size": 2, "mixed_precision": "fp8", **options},
    )
    (eager, *_), (compiled, graphs, breaks) = (
        on_ranks(backend, 2, run, compile=on, **settings)[0] for on in (False, True)
    )
    # The blocks and the loss, each for the first length and for any.
    assert (graphs, breaks) == (4, [])
    assert compiled.losses == pytest.approx(eager.losses, rel=0.02)
    assert relative_distance(compiled, eager, task.build().state_dict()) < 0.15


@pytest.mark.full
def test_the_loss_curve_is_within_one_percent_of_bf16s_over_300_updates():
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    rows = torch.tensor(list(text[: len(text) // 33 * 33])).view(-1, 33)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: 300 * 6]]
    task = Job(
        build=lambda: models.tiny_llama(vocab_size=256, hidden_size=64, intermediate_size=128),
        optimizer=models.adamw,
        rows=[{"input_ids": row, "labels": row} for row in rows],
        scheduler=lambda optimizer: get_cosine_schedule_with_warmup(optimizer, 30, 300),
        batch_size=6,
        epochs=1,
        max_grad_norm=1.0,
    )
    half, eighth = (
        on_ranks("local", 1, train, task, global_batch_size=6, mixed_precision=name)[0].losses
        for name in ("bf16", "fp8")
    )
    gaps = [abs(ours / theirs - 1) for ours, theirs in zip(eighth, half, strict=True)]
    print(
        f"From {half[0]:.2f} to {half[-1]:.2f}. Mean gap {statistics.mean(gaps):.3%}, largest {max(gaps):.3%}"
    )
    assert len(half) == 300
    assert half[-1] < 0.6 * half[0]
    assert 0 < max(gaps) < 0.01
