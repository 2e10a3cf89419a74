"""A model that is not from transformers, with a tensor-parallel plan."""

from torch import nn
from torch.nn import functional as F

from tests.support import models

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Block(nn.Module):
    """Its slope, and a gain that depends on the input, enter the split region. No plan mentions them."""

    def __init__(self, *, is_gated=False, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(6, 16 if is_gated else 8), nn.Linear(8, 6)
        self.slope, self.gain, self.dropout = nn.PReLU(), nn.Linear(6, 1), nn.Dropout(dropout)
        self.is_gated = is_gated

    def forward(self, x):
        gain, hidden = self.gain(x).sigmoid(), self.up(x)
        hidden = F.glu(hidden) if self.is_gated else hidden
        return x + self.dropout(self.down(self.dropout(self.slope(hidden) * gain)))


class Net(nn.Module):
    def __init__(self, block=Block, call=lambda block, x: block(x), count=2):
        super().__init__()
        with models.seeded(0):
            self.first = nn.Linear(5, 6)
            self.blocks = nn.ModuleList(block() for _ in range(count))
            self.last = nn.Linear(6, 3)
        self.call = call

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.last(x)
