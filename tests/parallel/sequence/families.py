"""Tiny models of transformers' families, run on slices and on whole sequences."""

from torch.utils.data import default_collate
from transformers import AutoConfig, AutoModelForCausalLM

from lockstep import sequence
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
