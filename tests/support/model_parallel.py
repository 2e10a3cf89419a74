"""Tiny models of transformers' families, and jobs that all three kinds of model parallelism can split."""

import functools

import pytest
import torch
import transformers

from tests.support import models
from tests.support.parity import Job

KINDS = ["tensor", "expert", "pipeline"]
SIZES = {
    "vocab_size": models.VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that every layer's gradient shows in the norm.
    "initializer_range": 0.2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_local_experts": 4,
    "num_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 4,
    "ffn_dim": 24,
    "word_embed_proj_dim": 16,
    "rotary_dim": 2,
}


def family(kind, **settings):
    """Without dropout, unless `settings` ask for it."""
    default = transformers.AutoConfig.for_model(kind)
    sizes = {key: value for key, value in SIZES.items() if _can_set(default, key)}
    if hasattr(default, "kv_lora_rank"):
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    floats = [key for key, value in vars(default).items() if isinstance(value, float)]
    rates = {key: 0.0 for key in floats if "drop" in key or "jitter" in key}
    config = transformers.AutoConfig.for_model(kind, **sizes | rates | settings)
    with models.seeded(0):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _can_set(config, key):
    is_alias = config.attribute_map.get(key) in SIZES or isinstance(
        getattr(type(config), key, None), property
    )
    return hasattr(config, key) and not is_alias


def ragged_rows(count=17, length=9):
    """Padded on the right. Token 0 has a zero embedding, whose norm would blow up the gradient, so it only pads."""
    rows = []
    for row in models.token_rows(count, length):
        mask = row["labels"] != -100
        ids = row["input_ids"].clamp(min=1) * mask
        rows.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return rows


def trimmed_loss(model, batch):
    """Micro-batches then differ in length."""
    length = int(batch["attention_mask"].sum(1).max())
    return model(**{key: value[:, :length] for key, value in batch.items()}).loss


def job(build, **changes):
    """The last window is short, and leaves ranks with filler."""
    usual = {"rows": ragged_rows(), "loss": trimmed_loss, "epochs": 1, "max_grad_norm": 1.0}
    return Job(build=build, **usual | changes)


def family_job(kind, settings=None, **changes):
    return job(functools.partial(family, kind, **settings or {}), **changes)


def with_lora(kind="llama", **settings):
    import peft

    usual = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
    with models.seeded(1):
        return peft.get_peft_model(family(kind), peft.LoraConfig(**usual | settings))


def tied_mixtral(**settings):
    """All three kinds can split it."""
    return family("mixtral", tie_word_embeddings=True, **settings)


def sizes(*kinds, size=2):
    return {f"{kind}_parallel_size": size for kind in kinds if kind != "data"}


def cases(*rows, by_default=1):
    """All but the first rows run in the full suite."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    return [
        pytest.param(*row, marks=pytest.mark.full if n >= by_default else ()) for n, row in enumerate(rows)
    ]


def muon_and_adamw(model):
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and "proj" in name]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, lr=1e-4), torch.optim.AdamW(others, lr=1e-3)]
