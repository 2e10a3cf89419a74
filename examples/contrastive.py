"""Train a small CLIP on all ranks' rows at once, and evaluate and export an average of its weights.

    python examples/contrastive.py --strategy fsdp --ranks 2

The pairs are made by rule: a coloured square in one corner of a noisy image, and a caption that says so.
"""

import argparse
import itertools
import math
from typing import Any

import torch
from finetune import positive
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import CLIPConfig, CLIPModel

import lockstep

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "white": (1, 1, 1)}
WORDS = [*COLOURS, "top", "bottom", "left", "right", "."]
SCENES = list(itertools.product(COLOURS, ["top", "bottom"], ["left", "right"]))
DECAY = 0.8


def build_pairs(rounds: int, seed: int) -> list[dict[str, torch.Tensor]]:
    noise, pairs = torch.Generator().manual_seed(seed), []
    for colour, row, column in SCENES * rounds:
        image = 0.2 * torch.randn(3, 16, 16, generator=noise)
        top, left = 8 * (row == "bottom"), 8 * (column == "right")
        image[:, top : top + 8, left : left + 8] += torch.tensor(COLOURS[colour]).view(3, 1, 1)
        caption = torch.tensor([WORDS.index(word) for word in (colour, row, column, ".")])
        pairs.append({"pixel_values": image, "input_ids": caption})
    return pairs


def build_model() -> CLIPModel:
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = tower | {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": len(WORDS) - 1}
    vision = tower | {"image_size": 16, "patch_size": 8}
    return CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=16))


def build_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)


def contrastive_loss(similarities: torch.Tensor) -> torch.Tensor:
    targets = torch.arange(len(similarities), device=similarities.device)
    return (F.cross_entropy(similarities, targets) + F.cross_entropy(similarities.T, targets)) / 2


class Towers(torch.nn.Module):
    """A sharded parameter is whole only inside a call, so the temperature is applied in this one."""

    def __init__(self) -> None:
        super().__init__()
        self.clip = build_model()

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.clip(**batch)
        return output.image_embeds * self.clip.logit_scale.exp(), output.text_embeds


def main(strategy_name: str, steps: int = 60, export: str | None = None) -> list[float]:
    with lockstep.create_strategy(strategy_name, seed=0) as strategy:
        model, optimizer = strategy.prepare(Towers(), build_optimizer)
        ema = strategy.create_ema(model, DECAY)
        # Each scene once in an update, so that no caption fits two images.
        updates = torch.arange(steps * len(SCENES)).view(steps, -1)
        batches = [part.tolist() for update in updates for part in update.tensor_split(strategy.size())]
        loader = strategy.prepare_loader(DataLoader(build_pairs(steps, seed=0), batch_sampler=batches))

        losses = []
        for window in strategy.progress(strategy.accumulate(loader)):
            for batch in window:
                images, texts = map(strategy.gather_for_loss, model(batch))
                strategy.backward(contrastive_loss(images @ texts.T), model)
            losses.append(strategy.step(optimizer, max_grad_norm=1.0).loss)
            strategy.zero_grad(optimizer)
            with strategy.edit(model.clip.logit_scale):
                model.clip.logit_scale.clamp_(max=math.log(100))
            ema.update()

        new_pairs = next(iter(DataLoader(build_pairs(1, seed=1), batch_size=len(SCENES))))
        with ema.applied(), torch.no_grad():
            images, texts = model(strategy.to_device(new_pairs))
            if export:
                strategy.export(model, export)
        right = (images @ texts.T).argmax(1).cpu() == torch.arange(len(SCENES))
        strategy.print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
        strategy.print(f"The average finds the caption of {int(right.sum())} of {len(right)} new images.")
        return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="accelerate")
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--export", help="a folder for the averaged weights")
    parser.add_argument("--ranks", type=positive, help="start this many ranks here, in place of a launcher")
    given = parser.parse_args()
    arguments = given.strategy, given.steps, given.export
    lockstep.launch(main, given.ranks, *arguments) if given.ranks else main(*arguments)
