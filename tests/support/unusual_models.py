"""Models that are not one plain stack of blocks."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support import models
from tests.support.parity import regression_job


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x, flagged):
        return x + torch.tanh(self.common(x)) + (flagged[:, None] * self.rare(x) if flagged.any() else 0)


class SometimesUnused(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Gated(), Gated()])
        self.head, self.rare_head = nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, x, flagged):
        for block in self.blocks:
            x = block(x, flagged)
        return self.head(x) + (flagged[:, None] * self.rare_head(x) if flagged.any() else 0)


def build(kind, *args):
    def builder():
        with models.seeded(0):
            return kind(*args)

    return builder


def unused_job(optimizer, build_model=None):
    # Sample 2 is rank 1's in the first update, none is flagged in the second, and 24 is rank 0's in the third.
    rows = [(x, y, torch.tensor(float(i in (2, 24)))) for i, (x, y) in enumerate(models.regression_rows(29))]
    return regression_job(
        build=build_model or build(SometimesUnused),
        rows=rows,
        loss=lambda model, batch: F.mse_loss(model(batch[0], batch[2]), batch[1]),
        optimizer=optimizer,
    )


def lora():
    import peft

    with models.seeded(0):
        settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(models.tiny_llama(), settings)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(4, 3)
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        # In place, on the view that the last block returns.
        return self.head(self.encoder(self.embed(x[..., None])).mul(1).relu_().mean(1))


def with_batch_norm():
    with models.seeded(0):
        blocks = [nn.Sequential(nn.Linear(5, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(2)]
        return nn.Sequential(*blocks, nn.Linear(5, 3))
