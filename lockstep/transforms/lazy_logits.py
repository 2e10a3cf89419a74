"""Logits that are never computed whole. They record what the model does to them, up to its cross-entropy."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional as F

from lockstep.errors import ConfigError
from lockstep.internals.torch import assert_on_device
from lockstep.models.divisors import mark_divisor
from lockstep.ranks.mesh import MeshDim
from lockstep.transforms.output_layer import OutputLayer, Step

POSITION_WISE = ("contiguous", "flatten", "reshape", "view")


def _flat(values: list[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _with_number(operation: Callable[[Any, Any], Any]) -> Any:
    def method(self: "LazyLogits", number: Any) -> "LazyLogits":
        if not isinstance(number, int | float):
            self.refuse(f"{operation.__name__} with a {type(number).__name__}")
        return self.then(lambda logits: operation(logits, number))

    return method


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LazyLogits:
    """What picks or rearranges positions is done to `hidden` at once. What changes values waits in `steps`."""

    hidden: torch.Tensor
    layer: OutputLayer
    # One position's logits after the steps, for their count and type.
    sample: torch.Tensor
    # The error for any other use, with {} where that is named.
    complaint: str
    # About the gradient that a mean loss will get.
    loss_factor: Callable[[], float] = lambda: 1.0
    # The labels that the model was called with, where the host has them.
    labels: torch.Tensor | None = None
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(
        cls,
        module: nn.Module,
        forward: Any,
        hidden: torch.Tensor,
        dim: MeshDim,
        *,
        compiles: bool,
        **fields: Any,
    ) -> "LazyLogits":
        """In place of what the output layer `module` would compute with `forward`."""
        with torch.no_grad():
            sample = forward(hidden.new_zeros(1, hidden.shape[-1]))
        layer = OutputLayer(module=module, forward=forward, sample=sample, tensor_dim=dim, compiles=compiles)
        return cls(hidden=hidden, layer=layer, sample=sample, **fields)

    def refuse(self, use: str) -> NoReturn:
        raise ConfigError(self.complaint.format(use))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.sample.shape[-1]])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __repr__(self) -> str:
        return f"<logits of shape {tuple(self.shape)}, which fused_loss did not compute>"

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dtype"):
            return getattr(self.sample, name)
        if name in POSITION_WISE:
            return functools.partial(self._rearranged, name)
        if name == "float":
            return lambda: self.then(torch.Tensor.float)
        if name in ("tanh", "to", "type"):
            return lambda *args, **kwargs: self.then(operator.methodcaller(name, *args, **kwargs))
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        self.refuse(f"logits.{name}")

    def then(self, step: Step) -> "LazyLogits":
        sample = step(self.sample)
        steps = self.steps if sample is self.sample else (*self.steps, step)
        return dataclasses.replace(self, sample=sample, steps=steps)

    __mul__ = __rmul__ = _with_number(operator.mul)
    __truediv__ = _with_number(operator.truediv)
    __add__ = __radd__ = _with_number(operator.add)
    __sub__ = _with_number(operator.sub)

    def _rearranged(self, method: str, *args: Any, **kwargs: Any) -> "LazyLogits":
        shape = getattr(torch.empty(self.shape, device="meta"), method)(*args, **kwargs).shape
        if shape[-1] != self.shape[-1]:
            self.refuse(f"{method} across the vocabulary")
        return dataclasses.replace(self, hidden=self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    def __getitem__(self, index: Any) -> "LazyLogits":
        parts = index if isinstance(index, tuple) else (index,)
        masks = [part for part in parts if isinstance(part, torch.Tensor) and part.dtype == torch.bool]
        dims = len(parts) + sum(mask.ndim - 1 for mask in masks)
        reaches_the_end = dims >= self.hidden.ndim or any(part is ... for part in parts)
        keeps_all = parts[-1] is ... or (isinstance(parts[-1], slice) and parts[-1] == slice(None))
        if reaches_the_end and not keeps_all:
            self.refuse("an index into the vocabulary")
        return dataclasses.replace(self, hidden=self.hidden[index])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].then(torch.tanh)
        if func is F.cross_entropy and isinstance(args[0], cls):
            return args[0].cross_entropy(*args[1:], **kwargs or {})
        lazy = next(each for each in _flat([*args, *(kwargs or {}).values()]) if isinstance(each, cls))
        lazy.refuse(getattr(func, "__name__", str(func)))

    def cross_entropy(
        self,
        target: torch.Tensor,
        *,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        **others: Any,
    ) -> torch.Tensor:
        is_plain = all(value is None for value in others.values()) and not target.is_floating_point()
        if not is_plain or reduction == "none" or self.hidden.ndim != 2:
            self.refuse("a cross-entropy other than the sum or the mean over rows, with one label each")
        return torch.compiler.disable(self._cross_entropy)(target, ignore_index, reduction, label_smoothing)

    def _cross_entropy(
        self, target: torch.Tensor, ignored: int, reduction: str, smoothing: float
    ) -> torch.Tensor:
        is_labelled = target != ignored
        count: Any
        if target.is_cpu or self.labels is None or target.numel() > self.labels.numel():
            (rows,) = is_labelled.nonzero(as_tuple=True)
            count, targets, weight = len(rows), target[rows], torch.ones_like(rows, dtype=torch.float32)
        else:
            # `nonzero` would wait for the device. Shifting only drops labels, so the host knows how many are enough.
            count, most = is_labelled.sum(), min(int((self.labels != ignored).sum()), len(target))
            assert_on_device(
                count <= most, "The model's loss has more labels than it was given. Leave out fused_loss."
            )
            rows = is_labelled.nonzero_static(size=most, fill_value=0)[:, 0]
            is_real = torch.arange(most, device=rows.device) < count
            targets, weight = target[rows] * is_real, is_real.float()
        hidden, factor = self.hidden.index_select(0, rows), self.loss_factor() / max(len(rows), 1)
        total, _ = self.layer.summed_loss(
            hidden, targets, self.steps, weight=weight, factor=factor, smoothing=smoothing
        )
        if reduction == "sum":
            return total
        mean = total / (count.clamp(min=1) if torch.is_tensor(count) else max(count, 1))
        mark_divisor(mean, count)
        return mean
