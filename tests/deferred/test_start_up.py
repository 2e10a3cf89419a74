"""Models built inside `init_context`, which under FSDP and ZeRO-3 are never whole on any rank."""

import copy

import pytest
import torch
from torch import nn

import lockstep
from lockstep.deferred import Deferred, deferring
from tests.support import models
from tests.support.parity import Job, assert_matches, distance, train
from tests.support.ranks import SHARDED_WEIGHTS, on_ranks

IDS = torch.arange(9)[None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    models.tiny_llama(tie_word_embeddings=True).save_pretrained(root / "llama", max_shard_size="8KB")
    models.tiny_llama(seed=1).to(torch.bfloat16).save_pretrained(root / "bf16")
    models.tiny_gpt2().save_pretrained(root / "gpt2")
    return root


def load(path, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path, **options)


def holds_no_matrix(model):
    return all(isinstance(parameter, Deferred) for parameter in model.parameters() if parameter.ndim > 1)


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*SHARDED_WEIGHTS, "ddp"])
def test_pretrained_models_come_out_right_one_after_another(backend, folder):
    cases = [(folder / "llama", {}), (folder / "bf16", {"dtype": torch.float32}), (folder / "gpt2", {})]
    job = Job(build=lambda: load(folder / "llama"), epochs=1)

    def run(strategy):
        results = []
        for index, (path, options) in enumerate(cases):
            with strategy.init_context():
                model = load(path, **options)
            assert holds_no_matrix(model) == (backend != "ddp")
            model = (
                strategy.prepare_eval(model)
                if index == 1
                else strategy.prepare(model, models.adamw(model))[0]
            )
            results.append((strategy.full_state_dict(model), model(IDS).logits.detach()))
            strategy.release(model)
        assert not holds_no_matrix(load(folder / "llama"))
        return results, train(strategy, job)

    results, trained = on_ranks(backend, 2, run, global_batch_size=12)[0]
    for (path, options), (state, logits) in zip(cases, results, strict=True):
        plain = load(path, **options)
        assert distance(state, plain.state_dict()) == 0
        assert distance(logits, plain(IDS).logits.detach()) < 1e-6
    assert_matches(trained, job)


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", SHARDED_WEIGHTS)
def test_changes_between_loading_and_prepare_work(backend, folder):
    import peft

    def with_lora(model):
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        )

    def resized(model):
        model.resize_token_embeddings(30, mean_resizing=False)
        return model

    def reloaded(model):
        model.load_state_dict(models.tiny_llama(seed=5, tie_word_embeddings=True).state_dict())
        return model

    def edited(model):
        original = copy.deepcopy(model)
        original.model.layers[0].mlp.up_proj.weight.data.zero_()
        weight = model.model.layers[0].mlp.up_proj.weight
        weight.data[1:3].mul_(2)
        model.model.layers[1].mlp.up_proj.weight.data = weight.data + 1
        return model.to(torch.bfloat16)

    def changed(change):
        with models.seeded(3):
            return change(load(folder / "llama"))

    changes = [with_lora, resized, reloaded, edited]

    def run(strategy):
        with strategy.init_context():
            return [strategy.full_state_dict(strategy.prepare(changed(c), models.sgd)[0]) for c in changes]

    for change, state in zip(changes, on_ranks(backend, 2, run)[0], strict=True):
        assert distance(state, changed(change).state_dict()) == 0, change.__name__


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", SHARDED_WEIGHTS)
def test_a_lazy_model_is_initialised_as_its_code_says_at_any_world_size(backend):
    def run(strategy):
        with strategy.init_context(lazy=True):
            model = models.tiny_llama(hidden_size=64, tie_word_embeddings=True, pad_token_id=4)
        assert holds_no_matrix(model)
        model, _ = strategy.prepare(model, models.sgd)
        return strategy.full_state_dict(model), model(IDS).logits.detach()

    state, logits = on_ranks(backend, 3, run)[0]
    assert distance(state, on_ranks(backend, 1, run)[0][0]) == 0
    embedding, attention = state["model.embed_tokens.weight"], "model.layers.{}.self_attn.q_proj.weight"
    assert torch.equal(embedding, state["lm_head.weight"])
    assert not embedding[4].any()
    assert float(state[attention.format(0)].std()) == pytest.approx(0.02, rel=0.1)
    assert not torch.equal(state[attention.format(0)], state[attention.format(1)])
    plain = models.tiny_llama(hidden_size=64, tie_word_embeddings=True, pad_token_id=4)
    plain.load_state_dict(state)
    assert distance(logits, plain(IDS).logits.detach()) < 1e-6


@pytest.mark.also_freed
def test_without_lazy_a_new_model_has_the_values_it_would_have_outside():
    def run(strategy):
        with strategy.init_context():
            return strategy.full_state_dict(strategy.prepare(models.tiny_lm(), models.sgd)[0])

    assert distance(on_ranks("fsdp", 2, run)[0], models.tiny_lm().state_dict()) == 0


def test_a_deferred_weight_follows_every_kind_of_initialisation():
    def build():
        layers = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(7))
        weights = [layer.weight for layer in layers]
        with models.seeded(0), torch.no_grad():
            nn.init.orthogonal_(weights[0])
            nn.init.eye_(weights[1])
            nn.init.constant_(weights[2], 2.0).t()[1].add_(1)
            weights[3].copy_(weights[2]).mul_(weights[3])
            weights[2].zero_()
            weights[4].data = torch.arange(36.0).view(6, 6)
            weights[4][:, :2] = 5
            nn.init.zeros_(weights[5]).masked_fill_(weights[4] > 20, 1)
            nn.init.trunc_normal_(weights[6], a=-0.1, b=0.1)
        return weights

    with deferring(new_parameters=True):
        lazy = build()
    assert all(isinstance(weight, Deferred) and isinstance(weight, nn.Parameter) for weight in lazy)
    for index, weight in list(enumerate(build()))[:6]:
        assert torch.equal(lazy[index].compute(), weight), index
    assert 0 < float(lazy[6].abs().max()) <= 0.1


@pytest.mark.also_freed
def test_a_file_that_changed_before_prepare_is_an_error(tmp_path):
    models.tiny_gpt2().save_pretrained(tmp_path)

    def run(strategy):
        with strategy.init_context():
            model = load(tmp_path)
        models.tiny_gpt2(seed=1).save_pretrained(tmp_path)
        with pytest.raises(lockstep.LockstepError, match="changed or removed after from_pretrained"):
            strategy.prepare(model, models.sgd)

    on_ranks("fsdp", 1, run)
