"""Each accepted family of transformers models computes on slices what it does on whole sequences."""

import pytest
import torch

from lockstep import sequence
from lockstep.parallel.sequence.eligibility import FAMILIES
from tests.parallel.sequence.families import build, compare
from tests.support import sequence as jobs
from tests.support.parity import distance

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
