"""Rows of unequal lengths, and language models whose output layers differ."""

import functools

import peft
import torch
import transformers

from tests.support import models
from tests.support.parity import Job

WIDTH = 24
SIZES = {"vocab_size": models.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 1,
}


def ragged(count=17, side="right", prompt=2):
    """One row is long, and one has no label."""
    rows = []
    with models.seeded(1):
        for number in range(count):
            length = WIDTH if number == 4 else 2 if number == 7 else int(torch.randint(3, 11, ()))
            ids = torch.randint(1, models.VOCABULARY, (length,))
            fields = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            fields["labels"] = ids.masked_fill(torch.arange(length) < prompt, -100)
            sides = (0, WIDTH - length) if side == "right" else (WIDTH - length, 0)
            pad = torch.nn.functional.pad
            rows.append(
                {key: pad(each, sides, value=-100 * (key == "labels")) for key, each in fields.items()}
            )
    return rows


def family(name, **settings):
    def build():
        with models.seeded(0):
            config = transformers.AutoConfig.for_model(name, **SIZES | settings)
            return transformers.AutoModelForCausalLM.from_config(config)

    return build


def lora_on_the_head():
    with models.seeded(0):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        return peft.get_peft_model(models.tiny_llama(), config)


def own_loss(model, batch):
    return model(**batch).loss


job = functools.partial(
    Job, build=models.tiny_llama, rows=ragged(), loss=own_loss, epochs=1, max_grad_norm=1.0
)

BOTH = {
    "right padding": job(max_tokens=20),
    "left padding": job(max_tokens=20, rows=ragged(side="left")),
    "absolute positions and a tied head": job(
        max_tokens=50, build=models.tiny_gpt2, rows=ragged(side="left")
    ),
    "soft-capping": job(max_tokens=20, build=family("gemma2", head_dim=4, final_logit_softcapping=0.2)),
    "LoRA on the head": job(max_tokens=20, build=lora_on_the_head),
}
