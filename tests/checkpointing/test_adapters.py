"""LoRA and QLoRA: small checkpoints, merged exports, and weights for a rollout engine."""

import functools
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import default_collate

import lockstep
from lockstep.checkpointing import export_checkpoint, inspect_checkpoint
from tests.support import models
from tests.support.model_parallel import family as tiny_family
from tests.support.model_parallel import job, sizes, with_lora
from tests.support.parity import assert_all_match, distance, named
from tests.support.ranks import every_way, on_ranks, running

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning", "ignore::UserWarning:peft")

BATCHES = [default_collate(models.token_rows(2, seed=seed)) for seed in range(4)]
PROBE = BATCHES[0]["input_ids"]


def adapted(base, kind=peft.LoraConfig, **settings):
    with models.seeded(1):
        start = {"init_lora_weights": False, "r": 2} if kind is peft.LoraConfig else {}
        return peft.get_peft_model(base, kind(task_type="CAUSAL_LM", **start | settings))


def train(strategy, model, optimizer, batches):
    for batch in batches:
        if strategy:
            strategy.forward_backward([batch], lambda batch: model(**batch).loss)
            strategy.step(optimizer)
        else:
            model(**batch).loss.backward()
            optimizer.step()
        optimizer.zero_grad()


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=PROBE).logits


def plain_logits(build):
    model = build()
    train(None, model, models.sgd(model), BATCHES)
    return logits_of(model)


def half_a_run(strategy, build, folder, resumes, mark=lockstep.trained_only):
    with strategy.init_context():
        model = build()
    model, optimizer = strategy.prepare(model, models.sgd)
    handle = strategy.create_checkpoint_handle(mark(model), optimizer=optimizer)
    if resumes:
        handle.load(folder / "run")
    train(strategy, model, optimizer, BATCHES[2:] if resumes else BATCHES[:2])
    handle.save(folder / "run")
    strategy.export(model, folder / "merged", merge_adapters=True)
    return logits_of(model)


def lora(seed=0):
    return adapted(models.tiny_llama(seed))


@every_way("zero3")
def test_a_checkpoint_of_what_is_trained_resumes_on_the_same_base_alone(backend, tmp_path):
    on_ranks(backend, 2, half_a_run, lora, tmp_path, False)
    assert distance(on_ranks("fsdp", 3, half_a_run, lora, tmp_path, True)[1], plain_logits(lora)) < 1e-5
    trained = sum(p.numel() for p in lora().parameters() if p.requires_grad)
    assert inspect_checkpoint(tmp_path / "run")["parts"]["model"]["elements"] == trained
    export_checkpoint(tmp_path / "run", tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(models.tiny_llama(), tmp_path / "adapter")
    assert distance(logits_of(reloaded), plain_logits(lora)) < 1e-5

    def with_two_weights_swapped():
        model = lora()
        row = model.base_model.model.lm_head.weight.data[-1]
        row[-2:] = row[-2:].flip(0)
        return model

    with pytest.raises(
        lockstep.CheckpointError, match=r"other frozen weights .*\(base_model.model.lm_head.weight\)"
    ):
        on_ranks(backend, 2, half_a_run, with_two_weights_swapped, tmp_path, True)
    with pytest.raises(lockstep.CheckpointError, match=r"lockstep\.trained_only\(model\)"):
        on_ranks("local", 1, half_a_run, lora, tmp_path, True, lambda model: model)


def with_loose_adapter():
    model = models.tiny_llama()
    with models.seeded(1):
        model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    return model


MERGED = {
    "LoRA": lora,
    "Conv1D and a tied head": lambda: adapted(models.tiny_gpt2(), fan_in_fan_out=True),
    "DoRA": lambda: adapted(models.tiny_llama(), use_dora=True, target_modules="all-linear"),
    "embeddings": lambda: adapted(
        models.tiny_llama(tie_word_embeddings=True), target_modules=["embed_tokens"]
    ),
    "a saved head": lambda: adapted(models.tiny_llama(tie_word_embeddings=True), modules_to_save=["lm_head"]),
    "IA3": lambda: adapted(models.tiny_llama(), peft.IA3Config),
    "add_adapter": with_loose_adapter,
    "experts": lambda: with_lora("mixtral"),
}


@every_way("fsdp-tight")
def test_adapters_on_experts_match(backend):
    """peft registers a parametrization for these in each pass, and so again where a block is recomputed."""
    assert_all_match({"mixtral": job(MERGED["experts"])}, backend, activation_checkpointing=True)


@every_way("fsdp-tight")
def test_a_merged_export_computes_as_the_live_model_and_is_what_a_rollout_engine_gets(backend, tmp_path):
    def run(strategy):
        for name, build in MERGED.items():
            with named(name):
                model, optimizer = strategy.prepare(build(), models.sgd)
                train(strategy, model, optimizer, BATCHES[:1])
                before = logits_of(model)
                for merge in (False, True):
                    folder = tmp_path / f"{name}-{merge}"
                    strategy.export(model, folder, merge_adapters=merge)
                    streamed = dict(sorted(strategy.iter_full_weights(model, merge_adapters=merge)))
                    (file,) = folder.glob("*.safetensors")
                    assert distance(streamed, dict(sorted(load_file(file).items()))) == 0
                assert distance(logits_of(model), before) == 0
                assert (
                    distance(logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder)), before)
                    < 1e-5
                )

    on_ranks(backend, 2, run)


@every_way("zero2")
def test_whole_weights_come_on_every_rank_as_copies_in_the_type_asked_for(backend):
    def run(strategy):
        model, _ = strategy.prepare(models.tiny_lm(), models.sgd)
        for _, tensor in strategy.iter_full_weights(model):
            tensor.zero_()
        with pytest.raises(lockstep.ConfigError, match="has none"):
            strategy.iter_full_weights(model, merge_adapters=True)
        return dict(sorted(strategy.iter_full_weights(model, dtype=torch.float16)))

    expected = {key: value.half() for key, value in sorted(models.tiny_lm().state_dict().items())}
    for weights in on_ranks(backend, 2, run, mixed_precision="bf16"):
        assert distance(weights, expected) == 0


def four_bit(folder, **settings):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map="cpu"
    )
    targets = {"llama": ["q_proj", "down_proj"], "mixtral": ["q_proj", "o_proj"], "gpt2": ["c_attn"]}
    return adapted(base, target_modules=targets[base.config.model_type]).train()


@every_way("fsdp", "zero3-tight")
@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.full)])
def test_a_4_bit_base_loads_trains_resumes_and_merges(backend, family, tmp_path):
    base = (
        models.tiny_llama(hidden_size=64, intermediate_size=128)
        if family == "llama"
        else models.tiny_gpt2(n_embd=64)
    )
    base.save_pretrained(tmp_path / "base")
    build = functools.partial(
        four_bit,
        tmp_path / "base",
        **(
            {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}
            if family == "llama"
            else {}
        ),
    )
    expected = lockstep.launch(plain_logits, 1, build)[0]
    on_ranks(backend, 2, half_a_run, build, tmp_path, False)
    assert distance(on_ranks("fsdp", 3, half_a_run, build, tmp_path, True)[2], expected) < 1e-5
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert (
        distance(logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)
        < 1e-5
    )


@pytest.mark.full
@pytest.mark.parametrize("kind", ["expert", "pipeline"])
@pytest.mark.parametrize(("backend", "size"), [("ddp", 2), ("fsdp-tight", 4), ("zero3", 4)])
def test_a_split_4_bit_base_trains_resumes_and_merges(kind, backend, size, tmp_path):
    # With larger weights at this width, plain PyTorch itself turns one ulp into 2e-4.
    base = tiny_family("mixtral", hidden_size=64, head_dim=16, initializer_range=0.02)
    base.save_pretrained(tmp_path / "base")
    build = functools.partial(four_bit, tmp_path / "base")
    expected = lockstep.launch(plain_logits, 1, build)[0]
    on_ranks("fsdp", 3, half_a_run, build, tmp_path, False)
    resumed = on_ranks(backend, size, half_a_run, build, tmp_path, True, **sizes(kind))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for logits in [*resumed, logits_of(merged)]:
        assert distance(logits, expected) < 1e-5


@every_way("fsdp")
def test_the_scales_of_4_bit_weights_go_wherever_those_do(backend, tmp_path):
    for seed in (0, 1):
        models.tiny_llama(seed, hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / f"{seed}")

    def run(strategy):
        expected = logits_of(four_bit(tmp_path / "0"))
        ours, _ = strategy.prepare(four_bit(tmp_path / f"{strategy.rank()}"), models.sgd)
        other, _ = strategy.prepare(four_bit(tmp_path / "1"), models.sgd)
        assert distance(logits_of(ours), expected) < 1e-6 < distance(logits_of(other), expected)
        strategy.create_checkpoint_handle(ours).save(tmp_path / "run")
        strategy.create_checkpoint_handle(other).load(tmp_path / "run")
        assert distance(logits_of(other), expected) < 1e-6
        if state := strategy.full_state_dict(other):
            assert distance(state, four_bit(tmp_path / "0").state_dict()) == 0
        frozen = strategy.prepare_eval(four_bit(tmp_path / "0").unload())
        strategy.export(frozen, tmp_path / "out", dtype="float32")
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "out", device_map="cpu"
        ).train()
        assert distance(logits_of(reloaded), logits_of(frozen)) < 1e-6

    on_ranks(backend, 2, run)


def test_a_learned_prompt_cannot_be_merged(tmp_path):
    with running("local") as strategy:
        model = strategy.prepare_eval(
            adapted(models.tiny_llama(), peft.PromptTuningConfig, num_virtual_tokens=2)
        )
        with pytest.raises(lockstep.ConfigError, match="learned prompt"):
            strategy.export(model, tmp_path, merge_adapters=True)


@every_way("zero3", "fsdp")
def test_a_frozen_model_may_have_a_precision_of_its_own(backend):
    x = torch.linspace(-1, 1, 10).view(2, 5)

    def run(strategy):
        exact = strategy.prepare_eval(models.mlp(), mixed_precision="no")
        usual = strategy.prepare_eval(models.mlp())
        with torch.autocast("cpu", torch.bfloat16):
            return exact(x), usual(x)

    exact, usual = on_ranks(backend, 2, run, mixed_precision="bf16")[0]
    assert distance(exact, models.mlp()(x).detach()) == 0 < distance(usual, exact)
    half = on_ranks(
        backend, 2, lambda strategy: strategy.prepare_eval(models.mlp(), mixed_precision="bf16")(x)
    )[0]
    assert distance(half, usual) == 0
