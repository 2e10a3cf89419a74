"""`activation_checkpointing="selective"`: a recomputation takes matrix products and attention from the forward pass.

`create_selective_checkpoint_contexts` is not used. It raises or goes wrong where a kept result is changed in place,
where attention has dropout, in a second backward pass, and where a recomputation all-gathers weights.
"""

import collections
import dataclasses
import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lockstep.internals.fake_tensors import FakeTensor
from lockstep.internals.recompute import may_write, operator_name, options_recomputing
from lockstep.internals.torch import TorchDispatchMode, is_view_operation, storage_id
from lockstep.pytree import replace_tensors, tensors_in
from lockstep.rng import RngState, capture_torch_rng_state, restore_torch_rng_state

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
# By name, so that it covers each kernel of attention, and those of other libraries.
COSTLY = re.compile(rf"(^|_)({'|'.join(PRODUCTS)}|gemm|convolution|attention|attn)(_|$)")
# A product that widens its input more than this is cheap for its size, as LoRA's second and attention's scores are.
LARGEST_WIDENING = 8
# Autograd saves no tensor for these, so a recomputation stops before them if nothing else follows.
SAVING_NOTHING = re.compile(r"add_?|allreduce_|clone|.*unsafe_view|.*to_copy")


@functools.cache
def _is_costly(function: Any) -> bool:
    return bool(COSTLY.search(operator_name(function))) and not may_write(function)


def _is_kept(function: Any, args: Sequence[Any]) -> bool:
    if not _is_costly(function):
        return False
    if operator_name(function) not in PRODUCTS:
        return True
    inner, width = args[-1].shape[-2:]
    return statically_known_true(width <= LARGEST_WIDENING * inner)


def _draws(function: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())


def compile_options() -> dict[str, Any]:
    """A compiled block is not run again. Its backward graph holds the recomputation, fused with the rest."""
    return options_recomputing(_is_recomputed)


def _is_recomputed(node: fx.Node) -> bool:
    function: Any = node.target
    if function is operator.getitem:
        return _is_recomputed(node.all_input_nodes[0])
    if (
        getattr(function, "namespace", None) not in ("aten", "prims")
        or may_write(function)
        or _draws(function)
    ):
        return False
    # A buffer that the block updates has other values by then.
    if any(may_write(user.target) for source in node.all_input_nodes for user in source.users):
        return False
    return not _is_kept(function, fx.node.map_arg(node.args, lambda source: source.meta.get("val")))


@dataclasses.dataclass
class Trial:
    """What the first call of a class of blocks has shown."""

    # Whether a kernel changes a kept result without telling PyTorch, as Liger's rotary embedding does.
    has_hidden_writes: bool | None = None


@dataclasses.dataclass(kw_only=True)
class _Kept:
    signature: tuple[Any, ...]
    result: Any
    # After an operator that draws, since what follows it must draw as it did.
    rng_state: RngState | None

    def copy(self) -> None:
        self.result = replace_tensors(torch.clone, self.result)


def _signature(function: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    return function, *(each.shape for each in args if isinstance(each, torch.Tensor))


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise what a block compiles by itself, such as FlexAttention, would run in eager mode."""
        return True


class KeepResults(_Mode):
    """Around one forward pass of a block, which ends with `finish`. What it doesn't keep is simply computed again."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        super().__init__()
        self._trial, self._device = trial, device
        self._kept: collections.deque[_Kept] = collections.deque()
        # Those that share their memory with the model's own tensor, by its storage.
        self._shared: dict[int | None, _Kept] = {}
        # In a trial, each such tensor with its values at first.
        self._watched: dict[int | None, tuple[torch.Tensor, torch.Tensor]] = {}
        self._is_last_needed = True
        self._is_finished = self._is_spoiled = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._kept and may_write(function):
            self._before_write((args, kwargs))
        result = function(*args, **kwargs or {})
        if _is_kept(function, args):
            self._keep(function, args, result)
        elif not self._is_last_needed:
            name = operator_name(function)
            self._is_last_needed = not (
                name and (is_view_operation(function) or SAVING_NOTHING.fullmatch(name))
            )
        return result

    def _keep(self, function: Any, args: Any, result: Any) -> None:
        kept = _Kept(
            signature=_signature(function, args),
            result=replace_tensors(torch.detach, result),
            rng_state=capture_torch_rng_state(self._device) if _draws(function) else None,
        )
        self._kept.append(kept)
        # A plain product saves its operands before it runs. An autograd Function does so afterwards.
        self._is_last_needed = not (operator_name(function) in PRODUCTS and torch.is_grad_enabled())
        first = next(iter(tensors_in(kept.result)), None)
        if first is None:
            return
        if self._trial.has_hidden_writes is False or isinstance(first, FakeTensor):
            self._shared[storage_id(first)] = kept
            return
        kept.copy()
        if self._trial.has_hidden_writes is None:
            self._watched[storage_id(first)] = first, next(iter(tensors_in(kept.result)))

    def _before_write(self, tensors: Any) -> None:
        for storage in map(storage_id, tensors_in(tensors)):
            self._watched.pop(storage, None)
            if kept := self._shared.pop(storage, None):
                kept.copy()

    def finish(self, output: Any) -> None:
        with torch.no_grad():
            if self._watched:
                pairs = self._watched.values()
                are_same = all(torch.allclose(now, first, 0, 0, equal_nan=True) for now, first in pairs)
                self._trial.has_hidden_writes = not are_same
            if self._kept and not self._is_last_needed:
                self._kept.pop().result = None
            # The caller may change these in place.
            self._before_write(output)
        self._shared, self._watched, self._is_finished = {}, {}, True

    def take(self) -> collections.deque[_Kept]:
        """For the first recomputation only, which may change them."""
        # A block that takes gradients is recomputed within its own forward pass, which then has extra operators.
        self._is_spoiled |= not self._is_finished
        kept, self._kept = self._kept, collections.deque()
        return collections.deque() if self._is_spoiled else kept


class ReuseResults(_Mode):
    """Around a recomputation."""

    def __init__(self, forward: KeepResults, device: torch.device) -> None:
        super().__init__()
        self._kept, self._device = forward.take(), device

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._kept and _is_kept(function, args):
            kept = self._kept.popleft()
            if kept.signature == _signature(function, args):
                if kept.rng_state:
                    restore_torch_rng_state(kept.rng_state, self._device)
                return kept.result
            self._kept.clear()
        return function(*args, **kwargs or {})
