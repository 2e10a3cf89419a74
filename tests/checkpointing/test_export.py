"""Exports load in transformers, peft and plain PyTorch, and compute what was trained."""

import importlib
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

import lockstep
from lockstep import CheckpointError, ConfigError
from lockstep.checkpointing import export_checkpoint, inspect_checkpoint
from lockstep.checkpointing.format.reader import Reader
from tests.support import models
from tests.support.checkpoints import identical, names_in
from tests.support.parity import distance
from tests.support.ranks import BACKENDS, every_backend, on_ranks, running

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

BATCH = default_collate(models.token_rows(2))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=BATCH["input_ids"]).logits


def trained(strategy, model, rate=0.05):
    model, optimizer = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters(), lr=rate))
    strategy.backward(model(**BATCH).loss, model)
    strategy.step(optimizer)
    strategy.zero_grad(optimizer)
    return model


def pretrained(folder, kind="AutoModelForCausalLM"):
    model, info = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_lora(model):
    with models.seeded(0):
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        )


def tiny_tokenizer():
    return transformers.GPT2Tokenizer(
        vocab={"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}, merges=[("a", "b")]
    )


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend",
    [b if b in ("local", "fsdp", "zero3") else pytest.param(b, marks=pytest.mark.full) for b in BACKENDS],
)
def test_a_model_and_an_adapter_from_each_backend_give_the_trained_logits(backend, tmp_path):
    processor, _ = tiny_tokenizer(), models.tiny_llama()

    def run(strategy):
        model = trained(strategy, models.tiny_gpt2())
        model.generation_config.max_new_tokens = 3
        options = {"processor": processor, "max_shard_size": "10KB"}
        strategy.export(model, tmp_path / "model", **options)
        strategy.create_checkpoint_handle(model).save(tmp_path / "checkpoint", export=options, wait=False)
        adapted = trained(strategy, with_lora(models.tiny_llama()), rate=500)
        strategy.export(adapted, tmp_path / "adapter")
        return logits(model), logits(adapted)

    expected, adapted = on_ranks(backend, 2, run)[0]
    model = pretrained(tmp_path / "model")
    assert distance(logits(model), expected) <= 1e-5 < distance(logits(models.tiny_gpt2()), expected)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert (model.config.architectures, model.generation_config.max_new_tokens) == (["GPT2LMHeadModel"], 3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").encode("abb") == [3, 2]
    shards = [load_file(path) for path in (tmp_path / "model").glob("*.safetensors")]
    assert len(shards) > 2
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 10_000 for shard in shards)

    export_checkpoint(tmp_path / "checkpoint", tmp_path / "later", processor=processor, max_shard_size="10KB")
    inside = (tmp_path / "checkpoint" / "export").resolve()
    assert contents(tmp_path / "model") == contents(tmp_path / "later") == contents(inside)

    assert names_in(tmp_path / "adapter") == ["adapter_config.json", "adapter_model.safetensors"]
    assert all("lora_" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    loaded = peft.PeftModel.from_pretrained(models.tiny_llama(), tmp_path / "adapter")
    assert distance(logits(loaded), adapted) <= 1e-5 < distance(logits(models.tiny_llama()), adapted)


@pytest.mark.full
@every_backend
def test_distilgpt2_from_each_backend_gives_the_trained_logits(backend, tmp_path):
    def original():
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def run(strategy):
        model = trained(strategy, original(), rate=1e-4)
        strategy.export(model, tmp_path, max_shard_size="200MB")
        return logits(model)

    before = logits(original())
    expected = on_ranks(backend, 2, run)[0]
    assert distance(logits(pretrained(tmp_path)), expected) <= 1e-5 < distance(before, expected)


@pytest.mark.parametrize(
    "build", [models.tiny_gpt2, models.tiny_llama, lambda: with_lora(models.tiny_llama())]
)
def test_the_weights_and_configs_are_those_of_save_pretrained(tmp_path, build):
    build().save_pretrained(tmp_path / "theirs")
    with running("local", compile=True, activation_checkpointing=True) as strategy:
        strategy.export(strategy.prepare(build(), models.sgd)[0], tmp_path / "ours")
    assert names_in(tmp_path / "ours") == [
        name for name in names_in(tmp_path / "theirs") if name != "README.md"
    ]
    for ours in (tmp_path / "ours").iterdir():
        theirs = tmp_path / "theirs" / ours.name
        if ours.suffix == ".json":
            assert json.loads(ours.read_text()) == json.loads(theirs.read_text())
        else:
            assert identical(load_file(ours), load_file(theirs))


def lora(**settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], **settings)


def with_two_adapters(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("second", lora(use_dora=True))
    return model


def with_added_adapter(model):
    model.add_adapter(lora())
    return model


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
ADAPTERS = {
    "a whole layer too": lambda model: peft.get_peft_model(model, lora(modules_to_save=["lm_head"])),
    "two": with_two_adapters,
    "added by transformers": with_added_adapter,
    "a prompt": lambda model: peft.get_peft_model(model, peft.PromptTuningConfig(**PROMPT)),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_other_kinds_of_adapter_export_the_weights_that_peft_saves(strategy, tmp_path, kind):
    model = ADAPTERS[kind](models.tiny_llama())
    model.save_pretrained(tmp_path / "theirs")
    strategy.export(strategy.prepare(model, models.sgd)[0], tmp_path / "ours")
    names = contents(tmp_path / "ours").keys()
    expected = {name for name in contents(tmp_path / "theirs") if name.name.startswith("adapter_")}
    assert names == expected
    for name in [name for name in names if name.suffix == ".safetensors"]:
        assert identical(load_file(tmp_path / "ours" / name), load_file(tmp_path / "theirs" / name))


def test_an_adapter_with_computed_weights_saves_but_its_export_is_refused(strategy, tmp_path):
    config = peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=4)
    model, _ = strategy.prepare(peft.get_peft_model(models.tiny_llama(), config), models.sgd)
    strategy.create_checkpoint_handle(model).save(tmp_path)
    with pytest.raises(CheckpointError, match="call its save_pretrained"):
        strategy.export(model, tmp_path / "out")


OWN_CODE = """
import transformers

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig

OwnConfig.register_for_auto_class()
OwnModel.register_for_auto_class("AutoModelForCausalLM")
"""


def test_a_model_with_its_own_code_takes_the_code_along(strategy, tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module("own_code")
    model = own.OwnModel(own.OwnConfig(vocab_size=23, n_embd=4, n_layer=1, n_head=1))
    strategy.export(strategy.prepare_eval(model), tmp_path / "out")
    assert (tmp_path / "out" / "own_code.py").read_text() == OWN_CODE
    assert json.loads((tmp_path / "out" / "config.json").read_text())["auto_map"] == {
        "AutoConfig": "own_code.OwnConfig",
        "AutoModelForCausalLM": "own_code.OwnModel",
    }


@pytest.mark.parametrize(
    ("arrival", "dtype", "expected"),
    [
        (torch.bfloat16, None, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, "fp16", torch.float16),
    ],
)
def test_the_type_is_the_one_that_the_model_arrived_in_unless_given(
    strategy, tmp_path, arrival, dtype, expected
):
    model = trained(strategy, models.tiny_gpt2().to(arrival))
    strategy.export(model, tmp_path, dtype=dtype)
    loaded = pretrained(tmp_path)
    assert loaded.dtype == expected
    masters = strategy.full_state_dict(model)
    assert identical(loaded.state_dict(), {key: value.to(expected) for key, value in masters.items()})


def test_a_plain_module_exports_all_keys_for_load_state_dict(trainee, tmp_path):
    trainee.strategy.export(trainee.model, tmp_path)
    assert names_in(tmp_path) == ["model.safetensors"]
    plain = models.tiny_lm(seed=1)
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert identical(plain.state_dict(), trainee.weights())


def test_a_new_export_leaves_no_stale_weights_and_keeps_other_files(trainee, tmp_path):
    (tmp_path / "README.md").touch()
    for size in ["4GB", 1000, 2000]:
        trainee.strategy.export(trainee.model, tmp_path, max_shard_size=size)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert set(names_in(tmp_path)) == {
        "README.md",
        "model.safetensors.index.json",
        *index["weight_map"].values(),
    }
    trainee.strategy.export(trainee.model, tmp_path)
    assert names_in(tmp_path) == ["README.md", "model.safetensors"]


def test_the_manager_exports_a_named_part_inside_each_checkpoint(trainee, tmp_path):
    strategy = trainee.strategy
    handle = strategy.create_checkpoint_handle(trainee.model, critic=strategy.prepare_eval(models.mlp()))
    checkpoints = lockstep.CheckpointManager(handle, tmp_path, keep=1, export={"part": "critic"})
    for step in (1, 2):
        checkpoints.save(step)
    export = inspect_checkpoint(checkpoints.latest())["export"]
    assert names_in(tmp_path) == ["step-00000002"]
    assert identical(load_file(f"{export}/model.safetensors"), models.mlp().state_dict())


def test_an_export_holds_one_output_file_in_memory(strategy, tmp_path, monkeypatch):
    layers = torch.nn.Sequential(*(torch.nn.Linear(10, 10, bias=False) for _ in range(12)))
    strategy.create_checkpoint_handle(strategy.prepare_eval(layers)).save(tmp_path / "checkpoint")
    read_full, fetched, held = Reader.read_full, [], []

    def watched(reader, tensors):
        found = read_full(reader, tensors)
        fetched.extend(weakref.ref(tensor) for tensor in found.values() if tensor.shape == (10, 10))
        held.append(sum(reference() is not None for reference in fetched))
        return found

    monkeypatch.setattr(Reader, "read_full", watched)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "out", max_shard_size=3 * 400)
    assert (len(fetched), max(held)) == (12, 3)


def test_bad_export_options_are_refused_before_anything_is_written(trainee, tmp_path):
    for options, message in [
        ({"dtype": torch.int8}, "floating-point type"),
        ({"max_shard_size": "large"}, "such as '4GB'"),
        ({"max_shard_size": 0}, "such as '4GB'"),
        ({"processor": "gpt2"}, "with save_pretrained"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trainee.strategy.export(trainee.model, tmp_path, **options)
    for export, message in [
        ("out", "takes True or a dict"),
        ({"part": "optimizer"}, "needs a prepared model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trainee.handle.save(tmp_path, export=export)
    assert names_in(tmp_path) == []
    trainee.handle.save(tmp_path)
    with pytest.raises(CheckpointError, match="is not a prepared model"):
        export_checkpoint(tmp_path, tmp_path / "out", part="optimizer")
