"""What a loss was averaged over, read from the top of its autograd graph."""

import dataclasses
import functools
from typing import Any

import torch

from lockstep.internals.torch import is_compiled_scalar, mean_nll_of

# In a node's metadata: by the number of its output, the divisor of a loss whose own graph doesn't show it.
DIVISORS = "lockstep_divisors"

# The nodes through which a term still counts in proportion, and those that do with one differentiated operand.
SUMS = frozenset({"Add", "Mean", "Neg", "Rsub", "Sub", "Sum"})
COPIES = frozenset(
    {"Alias", "Cat", "Clone", "Expand", "Squeeze", "Stack", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
)
PRODUCTS = frozenset({"Div", "Mul"})
# What `label_smoothing` adds beside the negative log-likelihood, from the top down. It has the same divisor.
SMOOTHING = ["Div", "Sum", "MaskedFill", "Neg", "Sum"]

# A number, or one that lies on the device.
Count = Any


@dataclasses.dataclass
class LossTerms:
    """The mean `cross_entropy` and `nll_loss` terms of a loss, and those of marked losses, from left to right."""

    divisors: list[Count] = dataclasses.field(default_factory=list)
    # Whether it also holds anything else, and whether that is compiled code, which can't be looked into.
    has_others: bool = False
    is_opaque: bool = False
    # Whether a term has class weights or ignores a class, which the host can't see in a batch.
    is_irregular: bool = False
    is_marked: bool = False
    # How many of the terms have a single label.
    single_labels: int = 0

    @property
    def is_one_mean(self) -> bool:
        return len(self.divisors) == 1 and not self.has_others


def mark_divisor(loss: torch.Tensor, divisor: Count) -> None:
    """Declare `loss` a mean over `divisor` things, whatever it was computed from."""
    if loss.grad_fn is not None:
        node: Any = loss.grad_fn
        node.metadata.setdefault(DIVISORS, {})[loss.output_nr] = (
            divisor.double() if torch.is_tensor(divisor) else divisor
        )


def find_terms(loss: torch.Tensor) -> LossTerms:
    """It reads no value from the device."""
    terms, seen = LossTerms(), set()
    pending: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)] if loss.grad_fn else []
    while pending:
        node, output = edge = pending.pop()
        if edge in seen:
            continue
        seen.add(edge)
        kind, inputs = _kind(node), [each for each in node.next_functions if each[0] is not None]
        if output in node.metadata.get(DIVISORS, ()):
            terms.divisors.append(node.metadata[DIVISORS][output])
            terms.is_marked = True
        elif nll := mean_nll_of(node):
            # `lockstep plan` runs the model on fake tensors, which have no value.
            has_value = nll.divisor.is_cpu and type(nll.divisor) is torch.Tensor
            terms.divisors.append(float(nll.divisor) if has_value else nll.divisor.double())
            terms.is_irregular |= nll.has_class_weights or nll.ignore_index >= 0
            terms.single_labels += nll.labels == 1
            if nll.has_class_weights and not nll.divisor.is_cpu:
                node.register_hook(functools.partial(_without_nan, nll.divisor))
        elif _is_smoothing(node) and terms.divisors:
            continue
        elif kind in SUMS or kind in COPIES or kind in PRODUCTS:
            is_divided_by_it = kind == "Div" and node.next_functions[-1][0] and len(node.next_functions) > 1
            terms.has_others |= kind in PRODUCTS and (len(inputs) > 1 or bool(is_divided_by_it))
            pending += reversed(inputs)
        else:
            terms.has_others = True
            terms.is_opaque |= is_compiled_scalar(node, output)
    return terms


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _is_smoothing(node: Any) -> bool:
    for kind in SMOOTHING:
        if _kind(node) != kind:
            return False
        node = node.next_functions[0][0]
    return True


def _without_nan(divisor: torch.Tensor, gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    """Where all of a batch's classes weigh 0, its gradient is 0 / 0, and the host can't know to drop it."""
    return tuple(each if each is None else torch.where(divisor > 0, each, 0) for each in gradients)
