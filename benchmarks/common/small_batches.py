"""Workloads whose updates are so short on a GPU that the host's own work shows."""

import dataclasses
from typing import Any, Self

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.common.peers import Lockstep
from benchmarks.common.workloads import Batch, LanguageModel, Window, Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallBatches(Workload):
    """Batches come collated and pinned, and every contender uploads them within its update."""

    device: str = "cuda"
    bf16: bool = True
    accumulation: int = 1
    # Tokens in a sample, or 1 for an image.
    length: int = 1

    def build_model(self) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            return self.build_unseeded().train()

    def build_unseeded(self) -> Any:
        raise NotImplementedError

    def build_optimizer(self, model: nn.Module, **kernel: bool) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.learning_rate, weight_decay=self.weight_decay, **kernel)

    def draw(self, generator: torch.Generator) -> Batch:
        raise NotImplementedError

    def window(self, update: int, rank: int, device: torch.device | str = "cpu") -> Window:
        generator = torch.Generator().manual_seed(1000 * update + rank)
        batches = [self.draw(generator) for _ in range(self.accumulation)]
        pin = torch.Tensor.pin_memory if self.device == "cuda" else torch.Tensor.detach
        return [{name: pin(values) for name, values in batch.items()} for batch in batches]

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(**{name: each.to(self.device, non_blocking=True) for name, each in batch.items()}).loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bert(SmallBatches):
    """Every label is the same, so that the loss falls fast. Contenders would draw different dropout, so it is off."""

    width: int = 768
    layers: int = 12
    batch_size: int = 32
    length: int = 128
    learning_rate: float = 1e-5

    def shrink(self) -> Self:
        return self.replace(width=24, batch_size=4, length=8, learning_rate=1e-3)

    def build_unseeded(self) -> Any:
        from transformers import BertConfig, BertForSequenceClassification

        sizes = {
            "hidden_size": self.width,
            "intermediate_size": 4 * self.width,
            "num_hidden_layers": self.layers,
        }
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return BertForSequenceClassification(BertConfig(vocab_size=40 * self.width, **sizes, **dropout))

    def draw(self, generator: torch.Generator) -> Batch:
        ids = torch.randint(64, (self.batch_size, self.length), generator=generator)
        return {"input_ids": ids, "labels": torch.zeros(self.batch_size, dtype=torch.long)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNet(SmallBatches):
    width: int = 64
    layers: int = 50
    batch_size: int = 32
    pixels: int = 224

    def shrink(self) -> Self:
        return self.replace(width=4, batch_size=8, pixels=32, learning_rate=1e-2)

    def build_unseeded(self) -> Any:
        from transformers import ResNetConfig, ResNetForImageClassification

        widths = [self.width * factor for factor in (4, 8, 16, 32)]
        config = ResNetConfig(embedding_size=self.width, hidden_sizes=widths, num_labels=1000)
        return ResNetForImageClassification(config).to(memory_format=torch.channels_last)

    def draw(self, generator: torch.Generator) -> Batch:
        images = torch.randn(self.batch_size, self.pixels, self.pixels, 3, generator=generator)
        return {
            "pixel_values": images.permute(0, 3, 1, 2),
            "labels": torch.zeros(self.batch_size, dtype=torch.long),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora(SmallBatches):
    """Adapters on every linear layer of a Llama in bf16."""

    width: int = 2048
    layers: int = 22
    accumulation: int = 4
    length: int = 512

    def shrink(self) -> Self:
        return self.replace(width=64, length=16, learning_rate=1e-3)

    def build_unseeded(self) -> Any:
        from peft import LoraConfig, get_peft_model

        sizes = {"width": self.width, "layers": self.layers, "vocabulary": 32000 * self.width // 2048}
        base = LanguageModel(**sizes, heads=32, key_value_heads=4).build_unseeded().bfloat16()
        return get_peft_model(base, LoraConfig(r=max(2, self.width // 128), target_modules="all-linear"))

    def draw(self, generator: torch.Generator) -> Batch:
        ids = torch.randint(64, (self.batch_size, self.length), generator=generator)
        return {"input_ids": ids, "labels": ids}


class LockstepOnBatches(Lockstep):
    """Its loader hands out the collated batches, as the peers get them."""

    def windows(self, updates: int) -> list[Window]:
        ranks = range(self.strategy.data_parallel_size())
        batches = [
            batch
            for update in range(updates)
            for row in zip(*(self.workload.window(update, rank) for rank in ranks), strict=True)
            for batch in row
        ]
        loader = self.strategy.prepare_loader(DataLoader(batches, batch_size=None))
        self.reader = self.strategy.accumulate(loader)
        return [[] for _ in range(updates)]
