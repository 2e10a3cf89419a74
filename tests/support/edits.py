"""Writes to the weights that run alike in plain PyTorch and through a strategy."""

import torch


def editing(strategy, *targets):
    return strategy.edit(*targets) if strategy else torch.no_grad()


def normalize_tied_rows(model, _, strategy):
    with editing(strategy, model.embed):
        model.head.weight /= model.embed.weight.norm(dim=1, keepdim=True)
