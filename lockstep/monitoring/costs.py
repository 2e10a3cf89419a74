"""The useful operations of one kind of call, counted once on a weightless copy of the model.

The model's own passes are never counted: a counter would keep them from being compiled, and would see recomputation,
padding and only this rank's part.
"""

import functools
import logging
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.monitoring.calls import Call, unsliced
from lockstep.monitoring.dry_run import OperationCounter, isolated
from lockstep.monitoring.replica import CONSTANTS, Model, blank, weightless_copies
from lockstep.pytree import map_tensors

logger = logging.getLogger("lockstep")

LONGEST_STEP = 256
# Batch normalization refuses one row.
ROWS = 2
MOST_KEPT_INTEGERS = 2**20


class Amounts(NamedTuple):
    """What calls have worked on, without padding, or the operations that each of these takes."""

    rows: float = 0
    tokens: float = 0
    squared_lengths: float = 0
    elements: float = 0


class CallCost:
    """It keeps an outline of its first call, and neither that call's tensors nor the model."""

    def __init__(self, model: Model, module: nn.Module, method: str, call: Call) -> None:
        self._model, self._module, self._method = weakref.ref(model), weakref.ref(module), method
        self._name = f"{type(module).__name__}.{method}"
        self._is_training = module.training
        self._elements, self._grid, self._is_by_rows = call.elements, call.grid, call.is_by_rows
        is_plain = sum(not isinstance(leaf, CONSTANTS) for _, leaf in call.leaves) == len(call.tensors)
        outline = functools.partial(_outline, keeps_integers=not call.is_by_rows)
        self._arguments = map_tensors(outline, (call.args, call.kwargs)) if is_plain else None
        self._estimate = _from_weights(model, module, call)
        self._counted: Amounts | None = None

    def per_amount(self, device: torch.device, *, warns: bool) -> Amounts:
        if self._counted is None:
            try:
                with isolated(device):
                    self._counted = self._count()
            # The model's own code may raise anything on blanks.
            except Exception as error:
                self._counted = self._estimate
                if warns:
                    logger.warning(
                        "The operations of %s are estimated from its number of weights, since it can't run on a "
                        "copy without them (%s: %s).",
                        *(self._name, type(error).__name__, str(error).partition("\n")[0]),
                    )
        return self._counted

    def _count(self) -> Amounts:
        model, module = self._model(), self._module()
        if model is None or module is None:
            return self._estimate
        if self._arguments is None:
            raise TypeError("an argument is neither a dense tensor nor a constant")
        if self._is_by_rows and (fitted := self._fit_lengths(model, module)):
            return fitted
        return Amounts(elements=self._run(model, module, None) / self._elements)

    def _fit_lengths(self, model: Model, module: nn.Module) -> Amounts | None:
        """A row costs a constant, an amount for each token, and in attention one for each pair of tokens."""
        assert self._grid is not None
        step = min(max(self._grid[1] // 3, 2), LONGEST_STEP)
        try:
            one, two, three = (self._run(model, module, step * n) / ROWS for n in (1, 2, 3))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            # The model takes one length only.
            return None
        pairs = (three - 2 * two + one) / 2
        fitted = Amounts(3 * one - 3 * two + three, (two - one - 3 * pairs) / step, pairs / step**2)
        return fitted if min(fitted.tokens, pairs) >= 0 else Amounts(tokens=three / (3 * step))

    def _run(self, model: Model, module: nn.Module, length: int | None) -> int:
        def example(outline: torch.Tensor) -> torch.Tensor:
            if not outline.is_meta:
                return outline
            shape = outline.shape if length is None else (*(ROWS, length)[: outline.ndim], *outline.shape[2:])
            if outline.is_floating_point():
                return blank(shape, torch.float32).requires_grad_(outline.requires_grad)
            return torch.ones(shape, dtype=outline.dtype, device="cpu")

        # A pass may leave something behind in its modules, so each gets new ones.
        copies = weightless_copies(model)
        for each in copies.values():
            each.training = self._is_training
        with OperationCounter() as counter:
            args, kwargs = map_tensors(example, self._arguments)
            getattr(copies[module], self._method)(*args, **kwargs)
        return counter.flops


def _outline(tensor: torch.Tensor, keeps_integers: bool) -> torch.Tensor:
    """Integers may say how the inputs fit together, as the tokens that stand for an image do."""
    full = unsliced(tensor)
    is_integer = not (full.is_floating_point() or full.is_complex())
    if keeps_integers and is_integer and full.numel() <= MOST_KEPT_INTEGERS:
        return full.to("cpu", copy=True, non_blocking=True)
    return torch.empty(full.shape, dtype=full.dtype, device="meta", requires_grad=tensor.requires_grad)


def _from_weights(model: Model, module: nn.Module, call: Call) -> Amounts:
    """Six operations for each trained weight of a matrix and each token or sample, and four for a frozen one."""
    multiplying: set[Any] = {each for each in module.modules() if not isinstance(each, nn.Embedding)}
    flops = sum(
        info.numel * (6 if info.is_trained else 4)
        for info in model.params
        for owner, _ in info.places
        if owner in multiplying and len(info.shape) >= 2
    )
    if call.grid:
        return Amounts(tokens=flops)
    samples = next((tensor.shape[0] for tensor in call.tensors if tensor.ndim), 1)
    return Amounts(elements=flops * samples / call.elements)
