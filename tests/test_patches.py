"""The undo stack leaves an object as it found it."""

import copy

import pytest
import torch
from torch import nn

from lockstep import LockstepError
from lockstep.patches import Patches

X = torch.ones(2)


def doubling(forward, x):
    return 2 * forward(x)


def test_patches_nest_are_left_out_of_copies_and_are_undone():
    layer = nn.Identity()
    before = dict(vars(layer))
    with Patches() as patches:
        patches.wrap(layer, "forward", doubling)
        patches.wrap(layer, "forward", lambda forward, x: forward(x) + 1)
        assert layer(X).tolist() == [3, 3]
        assert copy.deepcopy(layer)(X).tolist() == [1, 1]
        patches.set(layer, "training", False)
        patches.set_class(layer, nn.ReLU)
    assert (type(layer), vars(layer)) == (nn.Identity, before)


def test_undoing_out_of_order_raises():
    layer, first, second = nn.Identity(), Patches(), Patches()
    first.wrap(layer, "forward", doubling)
    second.wrap(layer, "forward", doubling)
    with pytest.raises(LockstepError, match="out of order"):
        first.undo()


def test_a_wrapper_of_the_users_outlasts_the_patch_beneath_it():
    layer = nn.Identity()
    with Patches() as patches:
        inner = patches.wrap(layer, "forward", doubling)
        layer.forward = lambda x: inner(x) + 10
    assert layer(X).tolist() == [11, 11]
