"""`log_probs` gives the values and gradients of whole logits."""

import dataclasses

import peft
import pytest
import torch
from torch.utils.data import default_collate

import lockstep
from lockstep import sequence
from lockstep.transforms import output_layer
from tests.support import models
from tests.support.less_work import family, job, lora_on_the_head, plain_log_probs, ragged
from tests.support.parity import TOLERANCE, assert_matches, distance, named, train
from tests.support.ranks import every_way, on_ranks
from tests.support.traffic import Traffic

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(output_layer, "rows_in_chunk", lambda *_: 5)


def with_advantages(rows):
    with models.seeded(2):
        return [row | {"advantages": torch.randn(len(row["input_ids"]))} for row in rows]


def policy_loss(scores, batch):
    log_probs, entropy = scores
    return -(log_probs.expm1() * batch["advantages"] + 0.1 * entropy).sum(1).mean()


def prompt_tuned():
    with models.seeded(0):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(models.tiny_llama(), config)


def policy(build=models.tiny_llama, rows=None, **changes):
    return job(
        build=build,
        rows=with_advantages(rows or ragged(12)),
        weight=lockstep.count_samples,
        epochs=2,
        loss=lambda model, batch: policy_loss(plain_log_probs(model, batch, 0.7), batch),
        **changes,
    )


PACKED = [
    {"input_ids": row["input_ids"], "position_ids": torch.arange(9) % 4} for row in models.token_rows(12)
]
JOBS = {
    "regrouped": policy(rows=ragged(12, "left"), max_tokens=30),
    "a tied head": policy(family("llama", tie_word_embeddings=True)),
    "soft-capping": policy(family("gemma2", head_dim=4, final_logit_softcapping=0.2)),
    "LoRA on the head": policy(lora_on_the_head),
    "packed rows": policy(rows=PACKED),
}
MORE = {"a bias": policy(family("phi")), "a learned prompt": policy(prompt_tuned)}


def assert_all_match(jobs, backend, size=2, **options):
    def run(strategy):
        def loss(model, batch):
            batch = sequence.whole(batch)
            return policy_loss(strategy.log_probs(model, batch, temperature=0.7, entropy=True), batch)

        return {name: train(strategy, dataclasses.replace(task, loss=loss)) for name, task in jobs.items()}

    for name, trained in on_ranks(backend, size, run, global_batch_size=12, **options)[0].items():
        with named(name):
            assert_matches(trained, jobs[name])


@every_way("zero3-tight")
def test_a_policy_loss_matches_plain_pytorch(backend):
    assert_all_match(JOBS, backend)


@pytest.mark.default_cases("tensor-fsdp-2", "sequence-ddp-2")
@pytest.mark.parametrize(("backend", "size"), [("ddp", 2), ("fsdp", 2), ("zero3-tight", 4)])
@pytest.mark.parametrize("kind", ["tensor", "sequence", "pipeline"])
def test_it_matches_where_the_model_is_split(kind, backend, size):
    names = ["regrouped", "a tied head", *(["soft-capping", "LoRA on the head", "packed rows"] * (size > 2))]
    assert_all_match({name: JOBS[name] for name in names}, backend, size, **{f"{kind}_parallel_size": 2})


@pytest.mark.full
def test_it_matches_for_other_heads_and_beside_the_fused_loss():
    assert_all_match(MORE | JOBS, "fsdp-tight", fused_loss=True, activation_checkpointing=True)


@every_way("fsdp-tight")
def test_frozen_models_are_scored_in_their_precision(backend):
    batch = default_collate(ragged(4, "left"))
    del batch["labels"]

    def run(strategy):
        expected, _ = plain_log_probs(models.tiny_llama(), batch)
        for options, tolerance in [({}, TOLERANCE), ({"offload": True, "mixed_precision": "bf16"}, 0.05)]:
            found = strategy.log_probs(strategy.prepare_eval(models.tiny_llama(), **options), batch)
            assert (found.dtype, found.requires_grad) == (torch.float32, False)
            assert distance(found, expected.detach()) <= tolerance

    on_ranks(backend, 2, run)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "fsdp-tight", "zero3-tight"])
def test_half_precision_gives_the_gradients_of_whole_logits(backend, monkeypatch):
    monkeypatch.setattr(output_layer, "rows_in_chunk", lambda *_: 100)
    batch = default_collate(with_advantages(models.token_rows(2)))

    def run(strategy):
        norms = []
        for build in (models.tiny_llama, lora_on_the_head):
            model, optimizer = strategy.prepare(build(), lambda m: torch.optim.SGD(m.parameters(), lr=0))
            for scores in (strategy.log_probs, lambda *args, entropy: plain_log_probs(*args)):
                strategy.backward(policy_loss(scores(model, batch, entropy=True), batch), model)
                norms.append(strategy.step(optimizer).grad_norm)
                strategy.zero_grad(optimizer)
        return norms

    norms = on_ranks(backend, 2, run, mixed_precision="bf16")[0]
    assert norms[0::2] == pytest.approx(norms[1::2], rel=0.02)


def test_a_head_with_dropout_is_differentiated_as_it_was_computed():
    def run(strategy):
        config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.5)
        model, _ = strategy.prepare(peft.get_peft_model(models.tiny_llama(), config), models.sgd)
        weight = model.get_output_embeddings().lora_B["default"].weight

        def total(change):
            with torch.no_grad():
                weight.add_(change)
            torch.manual_seed(0)
            return strategy.log_probs(model, default_collate(ragged(2))).sum()

        (gradient,) = torch.autograd.grad(total(0), weight)
        step = 0.01 * gradient / gradient.norm()
        return float((total(step) - total(-2 * step)).detach() / 0.02 / gradient.norm())

    assert on_ranks("local", 1, run)[0] == pytest.approx(1, abs=0.01)


def test_a_slice_of_a_sequence_gets_its_own_scores():
    batch = default_collate(ragged(4, "left"))

    def run(strategy):
        model = strategy.prepare_eval(models.tiny_llama())
        return strategy.log_probs(model, sequence.split(batch))

    found = torch.cat(on_ranks("ddp", 2, run, sequence_parallel_size=2), 1)
    assert distance(found, plain_log_probs(models.tiny_llama(), batch)[0].detach()) <= TOLERANCE


def test_each_rank_keeps_its_slice_of_the_vocabulary():
    def sent(strategy, words):
        model, _ = strategy.prepare(family("llama", vocab_size=words)(), models.sgd)
        batch = default_collate(ragged(12, prompt=0))
        with Traffic() as traffic, strategy.no_sync():
            strategy.backward(model(**batch).loss + strategy.log_probs(model, batch).mean(), model)
        strategy.release(model)
        return sum(size for _, size in traffic.calls)

    few, many = on_ranks(
        "ddp", 2, lambda s: (sent(s, 101), sent(s, 1101)), tensor_parallel_size=2, fused_loss=True
    )[0]
    # Each of the two calls gathers one position's logits, to learn their count and type.
    assert many - few <= 2 * 1000 * 4


def test_what_cannot_be_scored_raises():
    class Normalizing(torch.nn.Sequential):
        def forward(self, ids):
            return super().forward(ids).softmax(-1)

    def run(strategy):
        batch = default_collate(ragged(2, "left"))
        llama, own = strategy.prepare_eval(models.tiny_llama()), strategy.prepare_eval(models.tiny_lm())
        layers = torch.nn.Embedding(models.VOCABULARY, 4), torch.nn.Linear(4, models.VOCABULARY)
        cases = {
            "not a model that this strategy prepared": (models.tiny_llama(), batch),
            "with an output layer": (strategy.prepare_eval(models.tiny_llama().model), batch),
            "more than scaling": (
                strategy.prepare_eval(Normalizing(*layers)),
                {"input_ids": batch["input_ids"]},
            ),
            "takes no attention_mask": (own, batch),
            "input_ids of two dimensions": (llama, batch["input_ids"]),
            "labels in the shape": (llama, batch | {"labels": torch.ones(2)}),
        }
        for message, arguments in cases.items():
            with pytest.raises(lockstep.ConfigError, match=message):
                strategy.log_probs(*arguments)
        with pytest.raises(lockstep.ConfigError, match="temperature"):
            strategy.log_probs(llama, batch, temperature=0)
        assert llama(batch["input_ids"]).logits.isfinite().all()

    on_ranks("local", 1, run)
