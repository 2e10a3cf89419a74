"""Rows of unequal lengths, and language models whose output layers differ."""

import contextlib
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


@contextlib.contextmanager
def counting_positions(model):
    """The positions of each call of the model's first block in training."""
    first = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))[0]
    counts = []

    def count(_, args):
        counts.extend([args[0].shape[:2].numel()] * torch.is_grad_enabled())

    with first.register_forward_pre_hook(count):
        yield counts


def plain_log_probs(model, batch, temperature=1.0):
    """Each token's log-probability and entropy, from whole logits."""
    ids, mask, positions = batch["input_ids"], batch.get("attention_mask"), batch.get("position_ids")
    given = {name: batch[name] for name in ("attention_mask", "position_ids") if name in batch}
    every = (model(ids, **given, use_cache=False).logits[:, -ids.shape[1] : -1] / temperature).log_softmax(-1)
    is_scored = batch.get("labels", ids)[:, 1:] != -100
    if mask is not None:
        is_scored &= (mask[:, 1:] * mask[:, :-1]).bool()
    elif positions is not None:
        is_scored &= positions[:, 1:] > 0
    scores = every.gather(2, ids[:, 1:, None])[..., 0], -(every.exp() * every).sum(-1)
    return [torch.nn.functional.pad(each * is_scored, (1, 0)) for each in scores]
