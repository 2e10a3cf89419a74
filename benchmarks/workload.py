"""The one job that every contender runs."""

import dataclasses

import torch
from transformers import LlamaConfig, LlamaForCausalLM

MAX_GRAD_NORM = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    device: str
    ranks: int
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_value_heads: int
    batch_size: int
    length: int
    # Micro-batches on each rank in one update.
    accumulation: int = 2
    bf16: bool
    warm_up_updates: int = 3
    timed_updates: int

    def build_model(self) -> LlamaForCausalLM:
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            max_position_embeddings=self.length,
            use_cache=False,
        )
        torch.manual_seed(0)
        # On a GPU, initialising a billion weights takes a moment, and on its host a quarter of a minute.
        with torch.device(self.device):
            return LlamaForCausalLM(config)

    def build_optimizer(self, model: torch.nn.Module, **kernel: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-4, **kernel)

    def window(self, update: int, rank: int, device: torch.device) -> list[dict[str, torch.Tensor]]:
        """Few distinct tokens, so that the loss falls fast and a contender that learns less stands out."""
        generator = torch.Generator().manual_seed(1000 * update + rank)
        ids = torch.randint(64, (self.accumulation, self.batch_size, self.length), generator=generator)
        return [{"input_ids": batch, "labels": batch} for batch in ids.to(device)]


PRESETS = {
    "gpu": Workload(
        device="cuda",
        ranks=1,
        vocabulary=32000,
        width=2048,
        mlp_width=5632,
        layers=22,
        heads=32,
        key_value_heads=4,
        batch_size=4,
        length=2048,
        bf16=True,
        timed_updates=6,
    ),
    "cpu": Workload(
        device="cpu",
        ranks=2,
        vocabulary=2048,
        width=256,
        mlp_width=704,
        layers=4,
        heads=8,
        key_value_heads=2,
        batch_size=2,
        length=128,
        bf16=False,
        timed_updates=12,
    ),
}
# The GPU preset's code paths at a size that a simulated device can run. Its figures mean nothing.
PRESETS["rehearsal"] = dataclasses.replace(
    PRESETS["gpu"], vocabulary=256, width=128, mlp_width=64, layers=2, heads=4, key_value_heads=2, length=16
)
