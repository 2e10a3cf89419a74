"""A copy of a prepared model that has no weights, and whose forward pass can't change the model."""

import collections
import contextlib
import copy
import enum
import functools
import random
import re
import types
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from lockstep.internals.torch import is_hook_table, outside_subclasses, put_parameter, uncompiled
from lockstep.models.kinds import is_four_bit, is_transformers_model
from lockstep.models.parameters import ParamInfo
from lockstep.models.plain_copy import PlainModelBuilder
from lockstep.rng import CPU

CONSTANTS = (type(None), int, float, str, bytes, slice, range, enum.Enum, torch.dtype, np.generic)
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, re.Pattern)
RNGS = (random.Random, np.random.Generator, np.random.RandomState)
# An attribute that leads to more objects than this is no setting. It may be a trainer, or a dataset.
MOST_OBJECTS = 200


class Model(Protocol):
    """What counting needs of a prepared model."""

    module: nn.Module
    params: list[ParamInfo]
    trained: list[ParamInfo]
    plain_builder: PlainModelBuilder
    is_bridged: bool
    skips_padding: bool | None


def blank(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """On the CPU. Floating-point values are ones that take no memory, and others are zeros."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.ones((), dtype=dtype, device=CPU).expand(shape)
    return torch.zeros(shape, dtype=dtype, device=CPU)


def weightless_copies(model: Model) -> dict[nn.Module, nn.Module]:
    """Each module's copy: plain, whole, on the CPU and without hooks. An attribute that can't be copied is None."""
    classes = model.plain_builder.classes
    copies = {
        module: object.__new__(nn.Linear if is_four_bit(module) else classes[module]) for module in classes
    }
    copier = _Copier({id(module): copies[uncompiled(module)] for module in copies})
    for info in model.params:
        dtype = torch.float32 if info.master_dtype.is_floating_point else info.master_dtype
        weight = torch.ones((), dtype=dtype, device=CPU).expand(info.shape)
        copier.known[id(info.parameter)] = nn.Parameter(weight, info.is_trained)
    with outside_subclasses():
        for module, own in copies.items():
            for name, value in model.plain_builder.own_state(module).items():
                # A method that was replaced on the object is bound to the real one.
                if not (callable(value) and callable(getattr(classes[module], name, None))):
                    vars(own)[name] = (
                        collections.OrderedDict() if is_hook_table(name) else copier.attribute(value)
                    )
    for module, own in copies.items():
        _make_runnable(own, is_four_bit(module))
    return copies


def _make_runnable(module: Any, is_quantized: bool) -> None:
    if is_quantized:
        put_parameter(module, "weight", blank((module.out_features, module.in_features), torch.float32))
    if isinstance(module, nn.RNNBase):
        # This makes it list its weights anew.
        module.cpu()
    for switch in ("gradient_checkpointing", "activation_checkpointing"):
        if vars(module).get(switch) is True:
            vars(module)[switch] = False
    if is_transformers_model(module):
        # The other kernels need a GPU or other ranks, or are unknown to the counter.
        for choose in (module.set_attn_implementation, module.set_experts_implementation):
            with contextlib.suppress(ValueError):
                choose("eager")


class _Copier:
    """Unlike `deepcopy`, it calls no `__deepcopy__`, and gives up early on what is large or holds a resource."""

    def __init__(self, known: dict[int, Any]) -> None:
        self.known = known
        # Their ids must not be used again.
        self._originals: list[Any] = []
        self._room = 0

    def attribute(self, value: Any) -> Any:
        self._room = MOST_OBJECTS
        try:
            return self._copy(value)
        except (TypeError, RecursionError):
            return None

    def _copy(self, value: Any) -> Any:
        if isinstance(value, CONSTANTS + CODE):
            return value
        if id(value) not in self.known:
            self._room -= not isinstance(value, torch.Tensor)
            if self._room < 0:
                raise TypeError
            self.known[id(value)] = self._new(value)
            self._originals.append(value)
        return self.known[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if value.is_floating_point():
                return blank(value.shape, torch.float32).requires_grad_(value.requires_grad)
            return value.detach() if value.is_cpu else blank(value.shape, value.dtype)
        if kind.__module__.startswith("lockstep.") and "__reduce__" in vars(kind):
            # What Lockstep has put in place of an attribute is copied as that attribute.
            return self._copy(copy.copy(value))
        if isinstance(value, RNGS):
            return copy.deepcopy(value)
        if kind in (torch.device, torch.Generator):
            return CPU if kind is torch.device else torch.Generator()
        if kind is types.MethodType:
            return kind(value.__func__, self._copy(value.__self__))
        if kind is functools.partial:
            return kind(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
        if isinstance(value, dict):
            own = copy.copy(value)
            for key, member in value.items():
                if (new := self._copy(member)) is not member:
                    own[key] = new
            return own
        if isinstance(value, list | tuple | set | frozenset):
            members = list(map(self._copy, value))
            return kind(*members) if hasattr(value, "_fields") else kind(members)
        if hasattr(kind, "__del__"):
            raise TypeError
        record = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
        vars(record).update(self._copy(vars(value)))
        return record
