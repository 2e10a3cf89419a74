"""What people train with, on a split model."""

import functools

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import lockstep
from tests.support import models
from tests.support.model_parallel import (
    KINDS,
    cases,
    family,
    job,
    muon_and_adamw,
    ragged_rows,
    sizes,
    tied_mixtral,
    with_lora,
)
from tests.support.parity import assert_all_match, distance, train, train_plain
from tests.support.ranks import on_ranks


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def only_the_last_block(model):
    model.requires_grad_(False).model.layers[-1].requires_grad_(True)
    return model


def clamp_weights(model, optimizer, strategy):
    with strategy.edit(model) if strategy else torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 - 0.01 * parameter.abs().max())


def without_labels(rows):
    """One micro-batch has no weight, and a loss of NaN."""
    return [
        row | {"labels": torch.full_like(row["labels"], -100)} if n < 2 else row for n, row in enumerate(rows)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("backend", "size"), cases(("ddp", 2), ("fsdp-tight", 4), ("zero1", 4), ("zero3", 4))
)
def test_recipes_match_plain_pytorch(kind, backend, size):
    attention = ["q_proj", "v_proj", "o_proj"]
    jobs = {
        "Muon and AdamW": job(tied_mixtral, optimizer=muon_and_adamw),
        "Adafactor": job(tied_mixtral, optimizer=adafactor),
        "LoRA": job(functools.partial(with_lora, "mixtral", target_modules=attention)),
        "mostly frozen": job(lambda: only_the_last_block(family("mixtral"))),
        "edit": job(tied_mixtral, after_step=clamp_weights),
        "no weight": job(tied_mixtral, rows=without_labels(ragged_rows())),
        "max_tokens": job(tied_mixtral, max_tokens=16, loss=models.lm_loss),
    }
    assert_all_match(jobs, backend, size, **sizes(kind))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("backend", "size"), cases(("ddp", 2), ("fsdp-tight", 4), ("zero3-tight", 4)))
def test_activation_checkpointing_and_the_fused_loss_match(kind, backend, size):
    jobs = {"tied": job(tied_mixtral)}
    if kind != "expert":
        jobs["capped"] = job(functools.partial(family, "gemma2"))
        jobs["LoRA on the head"] = job(functools.partial(with_lora, target_modules=["lm_head", "up_proj"]))
    assert_all_match(jobs, backend, size, activation_checkpointing=True, fused_loss=True, **sizes(kind))


class ReadsItsHead(torch.nn.Module):
    """As a chunked loss does, it never calls the output layer."""

    def __init__(self, build):
        super().__init__()
        self.inner = build()

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.inner.get_decoder()(input_ids, attention_mask).last_hidden_state
        logits = checkpoint(F.linear, hidden, self.inner.lm_head.weight, use_reentrant=False)
        return CausalLMOutput(loss=F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]))


@pytest.mark.parametrize(("backend", "size"), cases(("ddp", 2), ("fsdp-tight", 4), ("zero3-tight", 4)))
def test_a_split_output_layer_is_read_whole(backend, size):
    builds = {"tied": tied_mixtral, "frozen": lambda: only_the_last_block(family("llama"))}
    jobs = {name: job(functools.partial(ReadsItsHead, build)) for name, build in builds.items()}
    assert_all_match(jobs, backend, size, **sizes("tensor"))


@pytest.mark.parametrize(
    ("backend", "kinds"),
    cases(("ddp", ["tensor"]), ("fsdp-tight", ["tensor", "pipeline"]), ("zero3", ["tensor"])),
)
def test_a_loss_on_attention_weights_gets_all_heads(backend, kinds):
    def loss(model, batch):
        output = model(**batch, output_attentions=True)
        return output.loss + sum(each[:, 1:, 1, 0].square().mean() for each in output.attentions)

    # The GPT-J of older transformers releases has no plan, and can't run on some of its heads.
    has_gptj = "pipeline" not in kinds and transformers.GPTJConfig.base_model_tp_plan
    jobs = {
        kind: job(
            functools.partial(family, kind, attn_implementation="eager"),
            loss=loss,
            weight=lockstep.count_samples,
        )
        for kind in ("llama", "phi3", "gpt_neox", "gptj")[: 4 if has_gptj else 3]
    }
    assert_all_match(jobs, backend, 2 * len(kinds), resplit=False, **sizes(*kinds))


@pytest.mark.parametrize(("backend", "size"), cases(("ddp", 2), ("fsdp", 4), ("zero2", 4)))
def test_lora_matches_around_every_style_of_layer(backend, size):
    jobs = {
        "all linear": job(functools.partial(with_lora, "qwen3")),
        "fused projections": job(functools.partial(with_lora, "phi3")),
        "embeddings": job(functools.partial(with_lora, target_modules=["embed_tokens", "q_proj"])),
        "saved modules": job(functools.partial(with_lora, "qwen3", modules_to_save=["lm_head", "q_norm"])),
    }
    assert_all_match(jobs, backend, size, tensor_parallel_size=2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("backend", "size", "precision"),
    cases(("ddp", 2, "bf16"), ("fsdp", 4, "bf16"), ("zero2", 4, "bf16"), ("zero3", 4, "fp16")),
)
def test_half_precision_is_as_near_to_fp32_as_on_one_rank(kind, backend, size, precision):
    # With every expert chosen, rounding can't send a token elsewhere.
    task = job(functools.partial(tied_mixtral, num_experts_per_tok=4))
    options = {"mixed_precision": precision, "global_batch_size": task.global_batch_size}
    if precision == "fp16":
        options["deepspeed_config"] = {"fp16": {"enabled": True, "loss_scale": 128}}
    split = on_ranks(backend, size, train, task, **sizes(kind), **options)[0]
    (alone,), exact = on_ranks(backend, 1, train, task, **options), train_plain(task)
    for field in ("weights", "norms", "losses"):
        rounding = distance(getattr(alone, field), getattr(exact, field))
        assert 0 < distance(getattr(split, field), getattr(exact, field)) <= 10 * rounding
    assert all(weight.dtype == torch.float32 for weight in split.weights.values())


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_blocks_match(kind):
    def count_graphs(model, optimizer, strategy):
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        assert strategy is None or len(graphs) < 2 or graphs[-1] > 0

    graphs = []
    build = tied_mixtral if kind == "expert" else functools.partial(family, "qwen3")
    task = job(build, loss=models.lm_loss, after_step=count_graphs, epochs=2)
    assert_all_match({kind: task}, "ddp", compile=True, **sizes(kind))


@pytest.mark.parametrize(
    ("kinds", "backend", "size"),
    cases(
        *[(kind, *layout) for layout in [("ddp", 2), ("fsdp-tight", 4), ("zero3", 4)] for kind in KINDS],
        *[(f"sequence {kind}", "ddp", 4) for kind in ("expert", "pipeline")],
        ("tensor pipeline", "zero2", 4),
        by_default=3,
    ),
)
def test_every_rank_evaluates_and_generates_as_the_plain_model(kinds, backend, size):
    def use(model, rank):
        batch = torch.utils.data.default_collate(ragged_rows()[2 * rank : 2 * rank + 2])
        with torch.no_grad():
            output = model(**batch, output_hidden_states=True)
            embedded = model.model.embed_tokens(batch["input_ids"])
        tokens = model.generate(batch["input_ids"][:, :2], max_new_tokens=3 + rank, do_sample=False)
        return [output.loss, output.logits, *output.hidden_states, embedded, tokens]

    def on_rank(strategy):
        trained, _ = strategy.prepare(tied_mixtral(), models.sgd)
        rank = strategy.data_parallel_rank()
        return rank, use(trained.eval(), rank), use(strategy.prepare_eval(tied_mixtral()), rank)

    for rank, *results in on_ranks(backend, size, on_rank, **sizes(*kinds.split())):
        for result in results:
            torch.testing.assert_close(result, use(tied_mixtral().eval(), rank))


def decode(model):
    """By hand with the cache that a call returns, and with each kind that `generate` makes."""
    ids = torch.arange(1, 13).view(2, 6)
    with torch.no_grad():
        cache = model(ids[:, :4], use_cache=True).past_key_values
        found = [model(ids[:, n : n + 1], past_key_values=cache).logits for n in (4, 5)]
    lengths = []
    hook = model.register_forward_pre_hook(
        lambda _, __, given: lengths.append(given["input_ids"].shape[1]), with_kwargs=True
    )
    for settings in ({"num_beams": 2}, {"cache_implementation": "static"}):
        found.append(model.generate(ids, max_new_tokens=3, min_new_tokens=3, **settings))
    hook.remove()
    return found, lengths


@pytest.mark.parametrize(
    ("backend", "size", "kinds"),
    cases(("ddp", 2, ""), ("fsdp-tight", 4, ""), ("zero3", 4, "tensor"), ("ddp", 4, "sequence")),
)
def test_stages_decode_with_a_cache(backend, size, kinds):
    builds = [functools.partial(family, "llama"), functools.partial(family, "gemma2", sliding_window=3)]

    def on_rank(strategy):
        return [decode(strategy.prepare_eval(build())) for build in builds]

    for found in on_ranks(backend, size, on_rank, **sizes("pipeline", *kinds.split())):
        torch.testing.assert_close(found, [decode(build().eval()) for build in builds])


def test_a_recurrent_state_is_not_continued_across_stages():
    build = functools.partial(family, "mamba", state_size=2)
    ids = torch.arange(1, 5)[None]

    def on_rank(strategy):
        model = strategy.prepare_eval(build())
        tokens, state = model.generate(ids, max_new_tokens=3), model(ids, use_cache=True).cache_params
        with pytest.raises(lockstep.LockstepError, match="use_cache=False"):
            model(ids[:, :1], cache_params=state)
        return tokens

    for tokens in on_ranks("ddp", 2, on_rank, **sizes("pipeline")):
        assert torch.equal(tokens, build().eval().generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("backend", "size"), cases(("ddp", 2), ("zero3", 4)))
def test_whole_gradients_and_an_average_are_the_plain_models(kind, backend, size):
    batch = torch.utils.data.default_collate(ragged_rows(2))

    def on_rank(strategy):
        model, optimizer = strategy.prepare(tied_mixtral(), lambda m: torch.optim.SGD(m.parameters(), 0.1))
        average = strategy.create_ema(model, 0.75)
        strategy.forward_backward([batch], lambda batch: model(**batch).loss)
        gradients = [strategy.full_gradient(parameter) for parameter in model.parameters()]
        strategy.step(optimizer)
        average.update()
        with average.applied():
            return gradients, strategy.full_state_dict(model)

    results, plain = on_ranks(backend, size, on_rank, **sizes(kind)), tied_mixtral()
    plain(**batch).loss.backward()
    for gradients, _ in results:
        torch.testing.assert_close(gradients, [parameter.grad for parameter in plain.parameters()])
    torch.optim.SGD(plain.parameters(), 0.025).step()
    torch.testing.assert_close(results[0][1], dict(plain.state_dict()))
