"""A stack of blocks in which each block's layers, its call and the way its values leave are chosen freely."""

import dataclasses
import types

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.support import models
from tests.support.parity import regression_job

WIDTH = 7


class Scaled(torch.autograd.Function):
    """It keeps the weight on `ctx`, where autograd doesn't see it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.weight, (gradient * ctx.x).sum(0)


class Odd(nn.Module):
    """A layer that is `function(weight, x)`."""

    def __init__(self, weight, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(weight), function

    def forward(self, x):
        return self.function(self.weight, x)


class AsImage(nn.Conv2d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 2)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        assert self.weight.is_contiguous(memory_format=torch.channels_last)
        return super().forward(x[..., None, None].expand(-1, -1, 2, 2)).flatten(1)


class Attention(nn.MultiheadAttention):
    """It reads the weights of `out_proj` and never calls it."""

    def forward(self, x):
        return super().forward(*[torch.stack([x, x.flip(1)])] * 3)[0][0]


def linear():
    return nn.Linear(WIDTH, WIDTH)


LAYERS = {
    "linear": linear,
    "frozen": lambda: linear().requires_grad_(False),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "weight_norm as a hook": lambda: nn.utils.weight_norm(linear()),
    "a parameter with no elements": lambda: Odd(torch.ones(0, WIDTH), lambda w, x: torch.cat([w, x])),
    "a parameter with one element": lambda: Odd(torch.ones(1), torch.mul),
    "a scalar": lambda: Odd(torch.tensor(0.9), torch.mul),
    "a transposed weight": lambda: Odd(
        torch.randn(WIDTH, WIDTH).t() / 3, lambda w, x: x @ w.t().view(-1).view(WIDTH, WIDTH)
    ),
    "channels_last": AsImage,
    "an autograd function": lambda: Odd(torch.rand(WIDTH), lambda w, x: Scaled.apply(x, w)),
    "attention": lambda: Attention(WIDTH, 1),
}

# A side value goes into the loss: how the block hands it out, and how the stack then finds it.
EXITS = {
    "none": (lambda block, y, side, bag: y, lambda block, out, bag: (out, 0.0)),
    "stored on the block": (
        lambda block, y, side, bag: (setattr(block, "aux_loss", side), y)[1],
        lambda block, out, bag: (out, block.aux_loss),
    ),
    "appended to a list": (
        lambda block, y, side, bag: (bag.append(side), y)[1],
        lambda block, out, bag: (out, bag.pop()),
    ),
    "in an opaque object": (
        lambda block, y, side, bag: types.SimpleNamespace(y=y, side=side),
        lambda block, out, bag: (out.y, out.side),
    ),
    "in a distribution": (
        lambda block, y, side, bag: torch.distributions.Normal(y, side.exp()),
        lambda block, out, bag: (out.mean, out.entropy().mean()),
    ),
    "as the bias itself": (
        lambda block, y, side, bag: (y, block.down.bias),
        lambda block, out, bag: (out[0] + out[1], 0.0),
    ),
    "as a stored view of a weight": (
        lambda block, y, side, bag: (setattr(block, "row", block.down.weight[0]), y)[1],
        lambda block, out, bag: (out, block.row.square().sum()),
    ),
    "in a closure": (
        lambda block, y, side, bag: (y, lambda: side * block.down.bias.sum()),
        lambda block, out, bag: (out[0], out[1]()),
    ),
    "returned and not used": (lambda block, y, side, bag: (y, side), lambda block, out, bag: (out[0], 0.0)),
    "as the only value used": (
        lambda block, y, side, bag: (bag.append(y), side)[1],
        lambda block, out, bag: (bag.pop(), 0.0),
    ),
}


class Block(nn.Module):
    def __init__(self, layer, exit):
        super().__init__()
        self.norm, self.layer, self.gate, self.down = nn.LayerNorm(WIDTH), LAYERS[layer](), linear(), linear()
        self.exit = exit

    def mix(self, x):
        return x + 0.5 * self.down(torch.tanh(self.layer(self.norm(x))))

    def forward(self, x, bag):
        y = self.mix(x)
        return EXITS[self.exit][0](self, y, 0.1 * self.gate(y).tanh().square().mean(), bag)


def called(block, x, how=None):
    bag = []
    y, side = EXITS[block.exit][1](block, (how or block)(x, bag), bag)
    return y + side


def hooked(block, x):
    seen = []
    with block.layer.register_forward_hook(lambda _, args, output: seen.append(output)):
        return called(block, x) + 0.1 * seen[0].tanh()


def with_other_weights(block, x):
    halved = {name: parameter / 2 for name, parameter in block.down.named_parameters()}
    return x + torch.func.functional_call(block.down, halved, x)


def without_gradients(block, x):
    with torch.no_grad():
        y = called(block, x)
    return x + 0.1 * y


CALLS = {
    "as usual": called,
    "through forward": lambda block, x: called(block, x, block.forward),
    "through another method": lambda block, x: block.mix(x),
    "a part of it": lambda block, x: x + torch.tanh(block.layer(x)),
    "a part and then all": lambda block, x: called(block, block.norm(x)),
    "its weights alone": lambda block, x: x + F.linear(x, block.down.weight.t(), block.gate.bias),
    "its weights afterwards": lambda block, x: called(block, x) @ block.gate.weight,
    "with a forward hook": hooked,
    "with functional_call": with_other_weights,
    "changed in place": lambda block, x: called(block, x).relu_(),
    "twice": lambda block, x: called(block, called(block, x)),
    "without gradients": without_gradients,
    "checkpointed": lambda block, x: checkpoint(called, block, x, use_reentrant=False),
    "checkpointed reentrantly": lambda block, x: checkpoint(called, block, x, use_reentrant=True),
    "a part, checkpointed reentrantly": lambda block, x: x + checkpoint(block.down, x, use_reentrant=True),
    "for a result that is dropped": lambda block, x: (called(block, x), x)[1],
    "never": lambda block, x: x,
}


@dataclasses.dataclass(frozen=True)
class Level:
    layer: str = "linear"
    exit: str = "none"
    call: str = "as usual"
    # The updates in which each batch may skip the block.
    skipped_in: tuple = ()


class Stack(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.levels = levels
        self.stem, self.head = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(Block(level.layer, level.exit) for level in levels)

    def forward(self, x, update=0, coins=None):
        x = self.stem(x)
        for index, (level, block) in enumerate(zip(self.levels, self.blocks, strict=True)):
            if update not in level.skipped_in or coins[index] < 0.5:
                x = CALLS[level.call](block, x)
        return self.head(x)


UPDATES = 4
GLOBAL_BATCH = 8


def once(model, batch):
    x, y, update, coins = batch
    return F.mse_loss(model(x, int(update[0]), coins[0].tolist()), y)


def on_two_views(model, batch):
    return once(model, batch) + once(model, (batch[0] * 0.5, *batch[1:3], batch[3].flip(0)))


def stack_job(levels, loss=once, seed=0):
    """Its last update is short, so that some rank has filler. Compare it with `resplit=False`."""

    def build():
        with models.seeded(seed):
            return Stack(levels)

    with models.seeded(seed):
        rows = [
            (x, y, index // GLOBAL_BATCH, torch.rand(len(levels)))
            for index, (x, y) in enumerate(models.regression_rows(UPDATES * GLOBAL_BATCH - 2))
        ]
    return regression_job(
        build=build, rows=rows, loss=loss, global_batch_size=GLOBAL_BATCH, epochs=1, max_grad_norm=1.0
    )


def in_the_middle(**choices):
    return [Level(), Level(**choices), Level()]
