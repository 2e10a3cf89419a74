"""`lockstep plan`, and the out-of-memory errors that point to it."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from lockstep import cli
from lockstep.cli.plan import parse_memory
from lockstep.config import load_config
from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.plan.choosing import make_plan
from tests.support import models
from tests.support.ranks import on_ranks

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
}
MODELS = """
import torch
from torch import nn
from torch.nn import functional as F


def stack(width=1024):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(16)))


def job(width=1024, rows=8):
    print("building")
    return {"model": stack(width), "data": [torch.ones(rows, width)], "loss": lambda model, x: model(x).sum()}


def long_job():
    return job(rows=8192)


def huge():
    return job(width=2**14)


def last_layer_only():
    return job() | {"optimizer": lambda model: torch.optim.AdamW(model[-1].parameters())}


def takes_ids():
    return nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100))


def with_ids():
    def loss(model, batch):
        return F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())

    ids = torch.ones(2, 5, dtype=torch.long)
    return {"model": takes_ids(), "data": [{"ids": ids, "labels": ids}], "loss": loss}


def llama(reentrant=None):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("llama"), dtype=torch.bfloat16)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def reentrant():
    return llama(True)


def not_reentrant():
    return llama(False)


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def reads_values():
    return job() | {"loss": lambda model, x: model(x).sum() * model(x).max().item()}


def four_bit():
    from bitsandbytes.nn import Linear4bit
    from lockstep.deferred import not_deferring

    # As `from_pretrained` leaves them, with values.
    with not_deferring():
        return nn.Sequential(nn.Embedding(100, 64), Linear4bit(64, 64))


def frozen():
    return takes_ids().requires_grad_(False)


def nothing():
    pass


def broken():
    raise KeyError("width")
"""
# The parameters of `stack`, and the bytes of one of `long_job`'s activations in fp32.
STACK = 16 * 1024**2
LAYER_OUTPUT = 4 * 8192 * 1024


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "deepspeed.json").write_text("{}")
    (tmp_path / "cut.json").write_text("{")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["lockstep", "plan", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def plan(target="models.py:job", devices=8, memory=10**12, **options):
    return make_plan(target, devices=devices, memory=memory, **options)


def first_rows(result, having="mixed_precision"):
    return {row.strategy: row for row in reversed(result.rows) if having in row.options}


def recomputing_rows(result):
    return {row.options.get("activation_checkpointing"): row for row in result.rows if row.strategy == "ddp"}


@pytest.mark.parametrize("target", ["llama", "llama/config.json"])
def test_a_config_gives_rows_for_each_strategy_and_a_choice(command, target):
    code, output, _ = command(f"{target} --devices 8 --memory 80GB --tokens 8192 --json")
    result = json.loads(output)
    assert code == 0
    assert (
        result["parameters"]
        == AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA)).num_parameters()
    )
    assert result["batch_shape"] == [2, 4096]
    assert {row["strategy"] for row in result["rows"]} == {"ddp", "zero1", "zero2", "fsdp", "zero3"}
    assert result["choice"]["strategy"] == "ddp"
    # Fused attention keeps neither the probabilities nor a mask, of which this would be one in bf16.
    assert result["choice"]["activations"] < 2 * 4 * 4096**2


def test_four_billion_parameters_are_planned_with_the_manuals_bytes_for_each():
    result = plan("models.py:huge", devices=64, memory=10**14)
    assert result.parameters == 16 * 2**28
    state = {name: row.state / result.parameters for name, row in first_rows(result).items()}
    # Except under DDP and ZeRO-3, the gradient is allocated within an update, and is no part of the state.
    expected = {"ddp": 18, "zero1": 2 + 12 / 64, "zero2": 2 + 12 / 64, "fsdp": 12 / 64, "zero3": 18 / 64}
    # ZeRO-3 also keeps its bucket of 50M gradients in fp32.
    expected["zero3"] += 4 * 50e6 / result.parameters
    assert state == pytest.approx(expected, rel=0.01)


def test_traffic_is_that_of_the_manuals_table_of_collectives():
    rows = first_rows(plan(mixed_precision="no", accumulation_steps=2))
    carried = {name: sum(row.collectives.values()) / (4 * STACK) for name, row in rows.items()}
    assert carried == {"ddp": 1, "fsdp": 2, "zero1": 2, "zero2": 3, "zero3": 3}
    assert rows["ddp"].sent == 2 * 4 * STACK * 7 / 8


def test_without_room_to_spare_each_micro_batch_all_gathers_twice_and_reduces():
    rows = first_rows(plan(memory=10**8, accumulation_steps=5))
    for name in ("fsdp", "zero3"):
        assert rows[name].collectives == {"all-gather": 5 * 2 * 2 * STACK, "reduce-scatter": 5 * 4 * STACK}


def test_tensor_parallelism_splits_the_state_and_all_reduces_activations():
    options = {"tokens": 64, "mixed_precision": "no", "devices": 2, "activation_checkpointing": False}
    whole, split = (plan("llama", sizes=sizes, **options) for sizes in (None, ParallelSizes(tensor=2)))
    row = first_rows(split)["ddp"]
    assert (split.parameters, row.options["tensor_parallel_size"]) == (whole.parameters, 2)
    # The norms stay whole, and so does the embedding where transformers' plan leaves it out, as in 5.17.
    is_embedding_whole = "model.embed_tokens" not in models.tiny_llama().tp_plan
    kept = 16 * (5 + 512 * is_embedding_whole) * 64
    assert row.state == pytest.approx(kept + (first_rows(whole)["ddp"].state - kept) / 2, rel=0.001)
    # Four in each block, and one each for the embedding and the output layer, whose logits are all-gathered.
    assert row.collectives == {
        "all-reduce": (10 - is_embedding_whole) * 4 * 64 * 64,
        "all-gather": 4 * 64 * 512,
        "broadcast": kept // 4,
    }
    # The gradients of replicated weights are broadcast once in an update, and under FSDP only each rank's shard.
    options |= {"devices": 4, "accumulation_steps": 3}
    rows = first_rows(plan("llama", sizes=ParallelSizes(tensor=2), **options))
    assert [rows[name].collectives["broadcast"] for name in ("ddp", "fsdp")] == [kept // 4, kept // 8]


def test_experts_are_spread_and_their_tokens_travel():
    Path("mixture.json").write_text(json.dumps(LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2}))
    whole, split = (
        first_rows(plan("mixture.json", tokens=64, sizes=sizes, activation_checkpointing=False))["ddp"]
        for sizes in (None, ParallelSizes(expert=8))
    )
    experts = 2 * 8 * 3 * 64 * 128
    # Their gradients are allocated within an update.
    assert whole.state - split.state == 18 * experts - 14 * experts / 8
    assert split.collectives["all-to-all"] >= 2 * 4 * (2 * 64) * 64 * 2


def test_a_stage_holds_the_activations_of_as_many_micro_batches_as_there_are_stages():
    options = {"mixed_precision": "no", "devices": 4, "sizes": ParallelSizes(pipeline=4)}
    few, many = (
        first_rows(plan("models.py:long_job", accumulation_steps=n, **options))["ddp"] for n in (8, 32)
    )
    assert (few.state, few.activations) == (16 * STACK / 4, many.activations)
    assert few.activations == pytest.approx(17.5 * LAYER_OUTPUT, rel=0.1)
    assert many.sent == many.collectives["send"] == 32 * LAYER_OUTPUT


def test_one_device_sends_nothing():
    assert {row.sent for row in plan(devices=1).rows} == {0}


def test_activations_are_what_autograd_saves():
    # Each tanh saves its output, and the backward pass begins by making two gradients of that size.
    row = first_rows(plan("models.py:long_job", mixed_precision="no"))["ddp"]
    assert row.activations == pytest.approx(17.5 * LAYER_OUTPUT, rel=0.05)


def test_checkpointing_and_the_fused_loss_save_activations():
    Path("wide.json").write_text(json.dumps(LLAMA | {"vocab_size": 65536}))
    plain, fused = (plan("wide.json", tokens=4096, fused_loss=flag) for flag in (False, True))
    logits = 4 * 4096 * 65536
    assert first_rows(plain)["ddp"].activations > 2 * logits
    # A quarter of the positions at eight bytes for each logit, and the output layer's gradient.
    least = logits / 2 + 4 * 65536 * 64
    recomputing = recomputing_rows(fused)[True]
    assert least < recomputing.activations < first_rows(fused)["ddp"].activations < 1.1 * least
    assert recomputing.activations < recomputing_rows(fused)["selective"].activations
    assert recomputing_rows(fused)["selective"].activations < first_rows(fused)["ddp"].activations
    assert fused.choice.options["fused_loss"] is True


@pytest.mark.full
def test_the_choice_recomputes_as_little_as_fits(command):
    Path("deep.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 4, "vocab_size": 32}))
    rows = recomputing_rows(plan("deep.json", tokens=4096))
    assert rows[True].activations < rows["selective"].activations < 0.7 * rows[None].activations
    line = f"deep.json --devices 8 --tokens 4096 --memory {rows['selective'].peak / 0.9e6 + 0.1:.1f}MB"
    assert "activation_checkpointing='selective')" in command(line)[1]
    half = recomputing_rows(plan("deep.json", tokens=4096, activation_checkpointing="0.5"))
    assert list(half) == [0.5]
    assert rows[True].activations < half[0.5].activations < 0.7 * rows[None].activations


@pytest.mark.full
def test_a_share_of_the_blocks_is_offered_where_selective_checkpointing_is_not_enough():
    Path("deep.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 8, "vocab_size": 32}))
    options = {"tokens": 4096, "devices": 1}
    most = plan("deep.json", activation_checkpointing=0.75, **options).choice
    assert plan("deep.json", memory=int(most.peak / 0.89), **options).choice.options == most.options


def test_fp8_has_the_state_and_traffic_of_bf16_and_room_for_its_casts():
    half, eighth = (
        plan("models.py:long_job", mixed_precision=name, activation_checkpointing=False).choice
        for name in ("bf16", "fp8")
    )
    assert (eighth.state, eighth.sent, eighth.options) == (half.state, half.sent, {"mixed_precision": "fp8"})
    assert half.activations < eighth.activations < half.activations + 3 * LAYER_OUTPUT


def test_it_says_that_it_does_not_count_quantized_weights(command):
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    Path("4bit.json").write_text(json.dumps(LLAMA | {"quantization_config": quantization}))
    options = "--devices 2 --memory 1GB --tokens 8 --activation-checkpointing false"
    assert "quantization is not counted" in command(f"4bit.json {options}")[1]
    assert "has 4-bit layers, which a plan can't count" in command(f"models.py:four_bit {options}")[2]


def test_only_the_optimizers_parameters_have_state():
    result = plan("models.py:last_layer_only", mixed_precision="no")
    assert result.trained_parameters == STACK / 16
    assert first_rows(result)["ddp"].state == 4 * STACK + 12 * STACK / 16


@pytest.mark.filterwarnings("ignore:activation_checkpointing found no repeated blocks")
def test_a_jobs_batch_is_resized_to_the_tokens():
    options = {"tokens": 4096, "sequence_length": 512, "mixed_precision": "no"}
    for target in ("models.py:with_ids", "models.py:takes_ids"):
        result = plan(target, **options)
        assert result.batch_shape == (8, 512)
        # The log-probabilities, their gradient and that of the logits, beside the embeddings.
        assert result.choice.activations == pytest.approx(4 * 4096 * (3 * 100 + 32), rel=0.05)


@pytest.mark.parametrize(
    ("bytes_for_each_parameter", "strategy", "offloads"),
    [(21, "ddp", False), (8, "fsdp", False), (1, "fsdp", True)],
)
def test_the_choice_is_the_cheapest_that_fits(bytes_for_each_parameter, strategy, offloads):
    memory = bytes_for_each_parameter * STACK
    choice = plan(memory=memory).choice
    assert (choice.strategy, "offload_optimizer" in choice.options) == (strategy, offloads)
    assert choice.peak < memory
    assert choice.host == (16 * STACK / 8 if offloads else 0)


def test_the_advice_is_a_call_that_works(command):
    code, output, _ = command("models.py:job --devices 8 --memory 20MB --accumulation-steps 2")
    assert code == 0
    call = output.partition("Take fsdp: lockstep.create_strategy")[2].splitlines()[0]
    config = eval(f"load_config{call}", {"load_config": load_config})
    assert (config.backend, config.offload_optimizer, config.gradient_accumulation_steps) == ("fsdp", True, 2)


@pytest.mark.parametrize(("job", "advice"), [("long_job", "fewer --tokens"), ("job", "larger devices")])
def test_it_says_so_when_nothing_fits(command, job, advice):
    code, output, _ = command(f"models.py:{job} --devices 2 --memory 1MB")
    assert code == 1
    assert "Nothing fits" in output
    assert advice in output


def test_what_the_function_prints_stays_out_of_the_json(command):
    _, output, errors = command("models.py:job --devices 2 --memory 1GB --json")
    assert json.loads(output)["parameters"] == STACK
    assert "building" in errors


def test_memory_takes_decimal_and_binary_units():
    assert list(map(parse_memory, ["80GB", "24 GiB", "1.5g", "512mb"])) == [8e10, 24 * 2**30, 1.5e9, 512e6]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama --tokens 8 --memory 80", "with a unit, as in 80GB"),
        ("llama --tokens 8 --memory 0GB", "with a unit, as in 80GB"),
        ("llama", "as in --tokens 4096"),
        ("llama --tokens 10 --sequence-length 4", "no whole number of sequences"),
        ("llama --tokens 8 --mixed-precision bfloat16", "Did you mean 'bf16'"),
        ("./absent --tokens 8", "There is no file absent"),
        (". --tokens 8", "There is no file config.json"),
        ("deepspeed.json --tokens 8", "no transformers config"),
        ("cut.json --tokens 8", "Can't read cut.json as JSON"),
        ("models.py", "names no function"),
        ("models.py:jobb", "Did you mean 'job'"),
        ("models.py:nothing", "must return an nn.Module"),
        ("models.py:broken", "raised KeyError"),
        ("models.py:frozen --tokens 8", "no parameter with requires_grad=True"),
        ("models.py:stack --tokens 8", "takes other inputs than token ids"),
        ("models.py:job --tokens 8", "Leave out --tokens"),
        ("models.py:job --fused-loss", "needs a transformers"),
        ("llama --tokens 8 --tensor-parallel-size 4", "must divide the number of ranks"),
        ("llama --tokens 8 --expert-parallel-size 2", "has no experts"),
        ("models.py:job --tensor-parallel-size 2", "has no tp_plan"),
        ("models.py:reads_values", "reads the values of its activations"),
    ],
)
def test_bad_input_gets_its_cause_and_the_fix(command, line, message):
    code, _, errors = command(f"--devices 2 --memory 1GB {line}")
    assert code == 1
    assert message in errors


@pytest.mark.full
@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 16},
        LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2},
        LLAMA | {"model_type": "qwen3", "num_key_value_heads": 2},
        LLAMA | {"model_type": "gemma2", "num_key_value_heads": 2},
        LLAMA | {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
        {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4},
        {"model_type": "t5", "num_layers": 2, "d_model": 64, "decoder_start_token_id": 0},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_families_are_traced(config):
    Path("other.json").write_text(json.dumps(config))
    few, many = (plan("other.json", tokens=tokens, sequence_length=512) for tokens in (2048, 4096))
    assert many.choice.activations == pytest.approx(2 * few.choice.activations, rel=0.1)


@pytest.mark.full
def test_lora_has_state_only_for_its_adapters():
    result = plan("models.py:lora", tokens=64, fused_loss=True)
    assert result.trained_parameters == 2 * 2 * 4 * 64
    frozen = result.parameters - result.trained_parameters
    assert first_rows(result)["ddp"].state == pytest.approx(
        2 * frozen + 18 * result.trained_parameters, rel=0.001
    )


@pytest.mark.full
def test_a_models_own_checkpointing_is_followed_whether_reentrant_or_not():
    rows = [
        first_rows(plan(f"models.py:{name}", tokens=64, memory=10**5))["fsdp"]
        for name in ("reentrant", "not_reentrant")
    ]
    assert rows[0].collectives == rows[1].collectives
    assert rows[0].peak == pytest.approx(rows[1].peak, rel=0.05)


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["local", "ddp", "fsdp"])
def test_an_out_of_memory_error_points_to_the_plan_once(backend):
    def run(strategy):
        def exhaust(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        model, optimizer = strategy.prepare(nn.Linear(2, 2), lambda m: torch.optim.AdamW(m.parameters()))
        optimizer.register_step_pre_hook(exhaust)
        strategy.backward(model(torch.ones(2)).sum(), model)
        with pytest.raises(torch.OutOfMemoryError) as step:
            strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        loss = model(torch.ones(2)).sum()
        loss.register_hook(exhaust)
        with pytest.raises(torch.OutOfMemoryError) as backward:
            strategy.backward(loss, model)
        failing = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        failing[1].forward = exhaust
        failing = strategy.prepare_eval(failing)
        with pytest.raises(torch.OutOfMemoryError) as forward:
            failing(torch.ones(2))
        return [step.value.__notes__, backward.value.__notes__, forward.value.__notes__]

    for notes in on_ranks(backend, 2, run):
        assert [["`lockstep plan " in note for note in each] for each in notes] == [[True]] * 3
