"""Tiny language models and their data, trained in plain PyTorch and through a strategy."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.counts import count_tokens
from lockstep.patches import Patches
from lockstep.rng import ForkedRng
from lockstep.strategies.base import DistributedStrategy
from lockstep.transforms.float8 import fp8_product, multiply_with

VOCABULARY, WIDTH, HEADS, LENGTH = 64, 32, 2, 16
UPDATES, BATCH_SIZE, MICRO_BATCHES = 4, 2, 2

Weights = dict[str, torch.Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.mlp(attended.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """It needs nothing but torch. Padding is on the right, where no token sees it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **_: Any) -> dict[str, torch.Tensor]:
        logits = self.head(self.blocks(self.embedding(input_ids)))
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": HEADS}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes))


def pack(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The documents in one row with no padding, told apart by their positions."""
    documents = [row["input_ids"][row["attention_mask"].bool()] for row in rows]
    ids = torch.cat(documents)[None]
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, IGNORED_LABEL),
    }


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    # Adam would hide a gradient that is wrong by a constant factor.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    ranks: int
    model: Callable[[], nn.Module] = Transformer
    collate: Callable[[list[Any]], Any] = default_collate
    max_tokens: int | None = None

    @property
    def global_batch_size(self) -> int:
        return self.ranks * MICRO_BATCHES * BATCH_SIZE

    def build(self) -> nn.Module:
        with ForkedRng(0).active():
            return self.model()

    def rows(self) -> list[dict[str, torch.Tensor]]:
        count, generator = UPDATES * self.global_batch_size, torch.Generator().manual_seed(0)
        ids = torch.randint(VOCABULARY, (count, LENGTH), generator=generator)
        masks = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (count, 1), generator=generator)
        return [
            {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, IGNORED_LABEL)}
            for row, mask in zip(ids, masks, strict=True)
        ]

    def train_plain(self, precision: str = "no") -> list[Weights]:
        """The weights after each update of one process on the CPU, on padded batches. fp8 is emulated."""
        model, history = self.build(), []
        optimizer = _sgd(model)
        if precision == "fp8":
            multiply_with(fp8_product(emulate=True), model, Patches())
        for batch in DataLoader(self.rows(), self.global_batch_size):  # type: ignore[arg-type]
            with torch.autocast("cpu", torch.bfloat16, enabled=precision != "no"):
                loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append({key: value.clone() for key, value in model.state_dict().items()})
        return history


class Run:
    """A job on a strategy. All of it is collective."""

    def __init__(self, strategy: DistributedStrategy, job: Job) -> None:
        self._strategy, self._job = strategy, job
        self.model, self._optimizer = strategy.prepare(job.build(), _sgd)
        loader: DataLoader = DataLoader(job.rows(), BATCH_SIZE, collate_fn=job.collate)  # type: ignore[arg-type]
        self._loader = strategy.prepare_loader(loader)

    def updates(self) -> Iterator[None]:
        strategy = self._strategy
        for window in strategy.accumulate(self._loader, count_tokens, max_tokens=self._job.max_tokens):
            strategy.forward_backward(window, lambda batch: self.model(**batch)["loss"])
            strategy.step(self._optimizer)
            strategy.zero_grad(self._optimizer)
            yield

    def finish(self) -> Weights:
        """Train to the end, and return the coordinator's weights on all ranks."""
        for _ in self.updates():
            pass
        return self._strategy.broadcast_object(self._strategy.full_state_dict(self.model))

    def weights_while_offloaded(self) -> Weights:
        with self._strategy.offloaded(self.model):
            return {name: tensor.cpu() for name, tensor in self._strategy.iter_full_weights(self.model)}

    def handle(self) -> Any:
        return self._strategy.create_checkpoint_handle(
            self.model, optimizer=self._optimizer, loader=self._loader
        )
