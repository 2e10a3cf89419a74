"""A loop whose model, optimizer and schedule can change between a save and a load."""

import copy
import dataclasses

import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support import models

X = torch.linspace(-1, 1, 20).view(4, 5)


@dataclasses.dataclass
class Loop:
    """With no strategy, plain PyTorch."""

    strategy: object
    model: nn.Module
    schedule: object = None
    lr: float = 0.01
    weight_decay: float = 0.1

    def __post_init__(self):
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), self.lr, eps=1e-3, weight_decay=self.weight_decay
        )
        if self.strategy:
            self.model, self.optimizer = self.strategy.prepare(self.model, self.optimizer)
        self.scheduler = self.schedule and self.schedule(self.optimizer)
        self.handle = self.strategy and self.strategy.create_checkpoint_handle(
            self.model, optimizer=self.optimizer, scheduler=self.scheduler
        )

    def train(self, updates):
        for _ in range(updates):
            loss = self.model(X.to(self.strategy.device if self.strategy else "cpu")).square().mean()
            self.strategy.backward(loss, self.model) if self.strategy else loss.backward()
            self.strategy.step(self.optimizer) if self.strategy else self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step()
        return self.strategy.full_state_dict(self.model) if self.strategy else self.model.state_dict()

    def take_over(self, earlier, steps):
        """The weights and moments that fit, in plain PyTorch."""
        theirs = dict(earlier.model.named_parameters())
        for name, parameter in self.model.named_parameters():
            if name in theirs and theirs[name].shape == parameter.shape:
                parameter.data.copy_(theirs[name])
                self.optimizer.state[parameter] = copy.deepcopy(earlier.optimizer.state[theirs[name]])
        self.optimizer.step()
        for _ in range(steps if self.scheduler else 0):
            self.scheduler.step()
        return self


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 2, 0.5)


def layers(seed, **widths):
    with models.seeded(seed):
        model, width = nn.Sequential(), 5
        for name, outputs in widths.items():
            model.add_module(name, nn.Linear(width, width := outputs))
        return model


class Overriding(nn.Linear):
    seen = 0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}seen"] = torch.tensor(self.seen)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = int(state.pop(f"{prefix}seen"))
        super()._load_from_state_dict(state, prefix, *rest)


class Whole(nn.Linear):
    seen = 0

    def state_dict(self, *args, prefix="", **kwargs):
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state[f"{prefix}seen"] = self.seen
        return state

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = state.pop(f"{prefix}seen")
        super()._load_from_state_dict(state, prefix, *rest)


def hooked():
    """Its state has a key only once there is something to keep, and its hook also converts the weight."""

    def save(module, state, prefix, _):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].double()
        state.update({f"{prefix}seen": module.seen} if module.seen else {})

    layer = nn.Linear(5, 5)
    layer.seen = 0
    layer.register_state_dict_post_hook(save)
    layer.register_load_state_dict_pre_hook(
        lambda own, state, prefix, *_: setattr(own, "seen", state.pop(f"{prefix}seen"))
    )
    return layer


def keeping_state():
    with models.seeded(0):
        return nn.Sequential(Overriding(5, 5), hooked(), Whole(5, 2))
