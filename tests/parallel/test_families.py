"""Other people's models, unchanged, under each kind of model parallelism."""

import pytest

from tests.support.model_parallel import cases, family_job, ragged_rows, sizes
from tests.support.parity import assert_all_match

# The first line of each runs by default.
FAMILIES = {
    "tensor": [
        "llama qwen3 gemma3_text phi3 olmo2 gpt_neox apertus deepseek_v3",
        "mistral qwen2 gemma gemma2 cohere granite phi starcoder2 glm gptj nemotron smollm3 mixtral qwen3_moe",
    ],
    "expert": [
        "mixtral qwen2_moe deepseek_v3 gpt_oss",
        "qwen3_moe deepseek_v2 olmoe phimoe granitemoe glm4_moe ernie4_5_moe",
    ],
    "pipeline": [
        "llama gpt2 opt gemma2",
        "qwen3 phi3 gpt_neox bloom falcon gptj mixtral deepseek_v3 starcoder2",
    ],
}


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(("backend", "line"), cases(("ddp", 0), ("ddp", 1), ("fsdp-tight", 0), ("zero3", 0)))
def test_families_match_plain_pytorch(kind, backend, line):
    rows = {"rows": ragged_rows(7), "global_batch_size": 4}
    jobs = {name: family_job(name, **rows) for name in FAMILIES[kind][line].split()}
    assert_all_match(jobs, backend, 2 if backend == "ddp" else 4, **sizes(kind))


@pytest.mark.parametrize("kind", cases("pipeline", "expert", "tensor"))
def test_a_balancing_loss_matches_on_the_same_micro_batches(kind):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    assert_all_match({"mixtral": family_job("mixtral", settings)}, "ddp", resplit=False, **sizes(kind))


def test_the_styles_of_other_transformers_releases_match():
    plan = {
        "model.layers.*.self_attn.q_proj": "colwise",
        "model.layers.*.self_attn.k_proj": "unit_colwise",
        "model.layers.*.self_attn.v_proj": "unit_colwise",
        "model.layers.*.self_attn.o_proj": "unit_rowwise",
        "model.layers.*.mlp.experts.gate_up_proj": "packed_rowwise",
        "model.layers.*.mlp.experts.down_proj": "rowwise",
        "model.layers.*.mlp.experts": "moe_tp_experts",
        "lm_head": "colwise_rep",
    }
    task = family_job("mixtral", rows=ragged_rows(7), global_batch_size=4, splitting={"tp_plan": plan})
    assert_all_match({"mixtral": task}, "ddp", **sizes("tensor"))
