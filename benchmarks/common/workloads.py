"""The models that the benchmarks train, and their rows.

transformers is imported on use, so that it adds nothing to the restarts that `snapshots` times.
"""

import ast
import dataclasses
import functools
import random
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Self

import torch
from torch import nn

import lockstep

MAX_GRAD_NORM = 1.0
WARM_UP_UPDATES = 3

Batch = dict[str, torch.Tensor]
Window = list[Batch]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """All that a peer knows of the job that it runs."""

    width: int
    layers: int
    device: str = "cpu"
    bf16: bool = False
    batch_size: int = 1
    # Micro-batches on each rank in one update.
    accumulation: int = 2
    learning_rate: float = 1e-4
    weight_decay: float = 0.01

    @property
    def mixed_precision(self) -> str:
        return "bf16" if self.bf16 else "no"

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def build_model(self) -> Any:
        raise NotImplementedError

    def build_optimizer(self, model: nn.Module, **kernel: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            model.parameters(), self.learning_rate, weight_decay=self.weight_decay, **kernel
        )

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        raise NotImplementedError

    def window(self, update: int, rank: int, device: torch.device | str = "cpu") -> Window:
        """The micro-batches of one data-parallel rank in one update."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def weight(self) -> Callable[[Any], Any]:
        """What counts the terms of a batch's loss."""
        return lockstep.count_samples


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModel(Workload):
    """A Llama, or with `experts` a Mixtral."""

    vocabulary: int
    # By default 11/4 of the width, as in Llama.
    mlp_width: int | None = None
    heads: int = 8
    # By default one for each head.
    key_value_heads: int | None = None
    experts: int = 0
    length: int = 16

    def shrink(self) -> Self:
        """The same code paths, at a size for a rehearsal."""
        return self.replace(vocabulary=256, width=64, mlp_width=64, layers=4, heads=8, length=16)

    def config(self, **settings: Any) -> Any:
        from transformers import AutoConfig

        sizes = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width or self.width * 11 // 4,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads or self.heads,
            "max_position_embeddings": max(self.length, 2048),
            "use_cache": False,
        }
        if self.experts:
            return AutoConfig.for_model("mixtral", num_local_experts=self.experts, **sizes | settings)
        return AutoConfig.for_model("llama", **sizes | settings)

    def build_model(self) -> Any:
        torch.manual_seed(0)
        # On a GPU, initialising a billion weights takes a moment, and on its host a quarter of a minute.
        with torch.device(self.device):
            return self.build_unseeded()

    def build_unseeded(self) -> Any:
        """From the caller's RNG state, on the caller's default device."""
        import transformers

        kind = transformers.MixtralForCausalLM if self.experts else transformers.LlamaForCausalLM
        return kind(self.config())

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        return model.model.layers

    def window(self, update: int, rank: int, device: torch.device | str = "cpu") -> Window:
        """Few distinct tokens, so that the loss falls fast and a contender that learns less stands out."""
        generator = torch.Generator().manual_seed(1000 * update + rank)
        ids = torch.randint(64, (self.accumulation, self.batch_size, self.length), generator=generator)
        return [{"input_ids": batch, "labels": batch} for batch in ids.to(device)]

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(**batch).loss

    def weight(self) -> Callable[[Any], Any]:
        return lockstep.count_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearLayers(Workload):
    """Square fp32 layers, whose state under AdamW is there to be saved."""

    width: int = 2048
    batch_size: int = 2
    accumulation: int = 1

    @classmethod
    def with_state(cls, gigabytes: float, *, at_least: int, device: str = "cpu") -> Self:
        return cls(layers=max(at_least, round(gigabytes * 1e9 / cls(layers=1).state_bytes)), device=device)

    @property
    def state_bytes(self) -> int:
        """A weight and AdamW's two moments take four bytes each."""
        return 12 * self.layers * self.width**2

    def build_model(self) -> nn.Sequential:
        layers = (nn.Linear(self.width, self.width, bias=False) for _ in range(self.layers))
        return nn.Sequential(*map(nn.Sequential, layers))

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        return model

    def window(self, update: int, rank: int, device: torch.device | str = "cpu") -> Window:
        generator = torch.Generator().manual_seed(1000 * update + rank)
        inputs = torch.randn(self.accumulation, self.batch_size, self.width, generator=generator)
        return [{"input": batch} for batch in inputs.to(device)]

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(batch["input"]).sum()


LLAMA_4M = LanguageModel(vocabulary=2048, width=256, layers=4, key_value_heads=2, batch_size=2, length=128)
LLAMA_1B = LanguageModel(
    device="cuda",
    bf16=True,
    vocabulary=32000,
    width=2048,
    layers=22,
    heads=32,
    key_value_heads=4,
    batch_size=4,
    length=2048,
)


def manual_rows(length: int) -> torch.Tensor:
    """The bytes of Python's own manual."""
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    return torch.tensor(list(text[: len(text) // length * length])).view(-1, length)


def function_rows(encode: Callable[[str], Iterable[int]], count: int, longest: int) -> list[dict[str, list]]:
    """Functions of Python's standard library. Each one's first line and docstring have no labels."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py")):
        lines = path.read_text("utf-8").splitlines(keepends=True)
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef) and (body := node.body[bool(ast.get_docstring(node)) :]):
                middle = max(body[0].lineno - 1, node.lineno)
                found.append((lines[node.lineno - 1 : middle], lines[middle : node.end_lineno]))
    rows = []
    for parts in random.Random(0).sample(found, count):
        # GPT-2 spends a token on each space of an indentation.
        prompt, answer = (list(encode("".join(line.lstrip(" ") for line in part))) for part in parts)
        prompt = prompt[: longest // 2]
        labels = [-100] * len(prompt) + answer
        rows.append({"input_ids": (prompt + answer)[:longest], "labels": labels[:longest]})
    return rows


def pad_rows(rows: list[dict[str, list]]) -> Batch:
    fills = {"input_ids": 0, "labels": -100, "attention_mask": 0}
    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return {
        name: pad([torch.tensor(row[name]) for row in rows], padding_value=fill)
        for name, fill in fills.items()
    }
