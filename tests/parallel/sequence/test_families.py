"""Each accepted family of transformers models computes on slices what it does on whole sequences."""

import pytest
import torch
from torch.utils.data import default_collate
from transformers import AutoConfig, AutoModelForCausalLM

from lockstep import sequence
from lockstep.parallel.sequence.eligibility import FAMILIES
from tests.support import models
from tests.support import sequence as jobs
from tests.support.parity import distance

SMALL = {
    "vocab_size": models.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "use_cache": False,
    # Shorter than the sequence, and longer than a slice.
    "sliding_window": 6,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
    "v_head_dim": 4,
}
SPECIAL = {"deepseek_v3": {"num_key_value_heads": 4}, "gpt_bigcode": {"num_key_value_heads": 1}}


def build(family, attention):
    usual = AutoConfig.for_model(family)
    sizes = {name: value for name, value in SMALL.items() if hasattr(usual, name)} | SPECIAL.get(family, {})
    with models.seeded(0):
        config = AutoConfig.for_model(family, **sizes)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def compare(strategy, build_model, plain=None):
    plain = plain or build_model()
    model, optimizer = strategy.prepare(build_model(), models.sgd)
    for rows in (jobs.padded_rows(4), jobs.packed_rows(4)):
        expected = plain(**default_collate(rows))
        expected.loss.backward()
        output = model(**jobs.sliced(strategy, rows))
        strategy.backward(output.loss, model, share=1)
        assert distance(sequence.gather(output.logits.detach()), expected.logits.detach()) < 1e-5
        assert distance(output.loss.detach(), expected.loss.detach()) < 1e-5
    strategy.wait_optimizer_synced(optimizer)
    for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert distance(mine.grad, theirs.grad) < 1e-5
    strategy.release(model)


QUICK = {"gpt2", "gpt_oss", "mistral"}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in sorted(FAMILIES)],
)
def test_logits_loss_and_gradients_match_one_process(family):
    # None is sdpa, where the model has it.
    kinds = {build(family, None).config._attn_implementation, "eager"}

    def check(strategy):
        for attention in sorted(kinds):
            compare(strategy, lambda attention=attention: build(family, attention))

    jobs.on_shared("ddp", 2, check)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "original_max_position_embeddings": 6,
            "short_factor": [1.0, 1.0],
            "long_factor": [3.0, 5.0],
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_tables_that_depend_on_the_length_use_that_of_the_whole_sequence(rope):
    def stretched():
        return jobs.llama(max_position_embeddings=6, rope_parameters={"rope_theta": 10.0, **rope})

    jobs.on_shared("ddp", 2, compare, stretched)


@pytest.mark.parametrize(("size", "heads", "key_heads"), [(2, 4, 1), (2, 6, 3), (3, 6, 2), (4, 4, 2)])
def test_key_value_heads_need_not_divide_among_the_ranks(size, heads, key_heads):
    def grouped():
        return jobs.llama(hidden_size=24, num_attention_heads=heads, num_key_value_heads=key_heads)

    jobs.on_shared("ddp", size, compare, grouped, sharing=size)


def test_packed_documents_stay_apart_whatever_the_config_says_of_a_cache():
    def check(strategy):
        compare(strategy, lambda: jobs.llama(use_cache=True), plain=jobs.llama())
        row, plain = jobs.packed_rows(1)[0], jobs.llama()
        logits = strategy.prepare_eval(jobs.llama())(**jobs.sliced(strategy, [row])).logits
        apart = [plain(document[None]).logits.detach() for document in row["input_ids"].split([3, 6])]
        assert distance(sequence.gather(logits), torch.cat(apart, dim=1)) < 1e-5

    jobs.on_shared("ddp", 2, check)
