"""Tiny models and data. Each builder gives the same values on every call."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 23


@contextlib.contextmanager
def seeded(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 11)
        self.down = nn.Linear(11, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class TinyLM(nn.Module):
    """Tied embeddings, a frozen table, a scalar, a buffer, and no size that 2 or 3 divides."""

    def __init__(self, width=7, layers=3, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.position = nn.Parameter(torch.randn(13, width) * 0.1, requires_grad=False)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.blocks[0].up.bias.requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(VOCABULARY) * 0.1)

    def logits(self, input_ids):
        x = self.embed(input_ids) + self.position[: input_ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature + self.offset

    def forward(self, input_ids, labels=None):
        logits = self.logits(input_ids)
        if labels is None:
            return logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def tiny_lm(seed=0, **settings):
    with seeded(seed):
        return TinyLM(**settings)


def lm_loss(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def token_rows(count, length=9, seed=1):
    """Samples whose numbers of labelled tokens differ."""
    with seeded(seed):
        ids = torch.randint(VOCABULARY, (count, length))
        kept = torch.randint(2, length + 1, (count, 1))
    labels = ids.masked_fill(torch.arange(length) >= kept, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def cache_name():
    """What the installed transformers calls the key-value cache."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    return "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def tiny_gpt2(seed=0, **settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    rest = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    with seeded(seed):
        return GPT2LMHeadModel(GPT2Config(**sizes | rest | settings))


def tiny_llama(seed=0, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
    rest = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    with seeded(seed):
        return LlamaForCausalLM(LlamaConfig(**sizes | rest | settings))


def mlp(seed=0, inputs=5, outputs=3):
    """Two repeated blocks between two bare layers."""
    with seeded(seed):
        return nn.Sequential(nn.Linear(inputs, 7), Block(7, 0.0), Block(7, 0.0), nn.Linear(7, outputs))


def regression_rows(count, seed=1, inputs=5, outputs=3):
    with seeded(seed):
        return list(zip(torch.randn(count, inputs), torch.randn(count, outputs), strict=True))


def regression_loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    """Two groups, told apart by the parameters' dimensions."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    others = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0, "lr": 2e-3}]
    return torch.optim.AdamW(groups, lr=1e-3)
