"""Running a forward pass without its arithmetic, to count it with the formulas of PyTorch's `FlopCounterMode`.

Floating-point results are blanks of the right shape. Integers and masks are really computed, so that code which
branches on them or routes tokens to experts still runs, as it would not on the meta device.
"""

import contextlib
import logging
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from lockstep import spans
from lockstep.errors import LockstepError
from lockstep.internals.operators import CPU_ATTENTION, FLASH_ATTENTION
from lockstep.internals.torch import (
    TorchDispatchMode,
    first_argument_is_written,
    is_view_operation,
    will_be_differentiated,
)
from lockstep.monitoring.replica import blank
from lockstep.parallel.sequence.group import unsplit
from lockstep.pytree import map_tensors, tensors_in
from lockstep.rng import CPU, restoring_rng_state

NOT_ALONE = "it calls other ranks, or another prepared model"


class OperationCounter(TorchDispatchMode):
    """`flops` adds up the forward pass and what its backward pass would take. It writes to no tensor from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._formulas = FlopCounterMode(display=False).flop_registry
        self._formulas.setdefault(CPU_ATTENTION, self._formulas[FLASH_ATTENTION])
        self._formulas.setdefault(torch.ops.aten.mkldnn_rnn_layer, _recurrent_flops)
        self._made_here: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operation.namespace:
            raise LockstepError(NOT_ALONE)
        kwargs = {name: CPU if name == "device" else value for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        formula = self._formulas.get(operation.overloadpacket)
        if not formula:
            return self._run(operation, args, kwargs)
        result = _blank_result(operation, args, kwargs)
        self.flops += formula(*args, **kwargs, out_val=result) * _passes(args)
        return result

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_view_operation(operation) or torch.Tag.inplace_view in operation.tags:
            # A view as another type needs real strides.
            with contextlib.suppress(RuntimeError):
                return operation(*args, **kwargs)
        if inputs and first_argument_is_written(operation):
            if is_random or _is_blank(inputs[0]) or inputs[0].untyped_storage() not in self._made_here:
                return args[0]
        elif is_random:
            return _blank_result(operation, args, kwargs)
        elif any(map(_is_blank, inputs)):
            # The meta device refuses what needs values, such as `item`.
            with contextlib.suppress(RuntimeError):
                result = _blank_result(operation, args, kwargs)
                if all(map(_is_blank, tensors_in(result))):
                    return result
        args, kwargs = map_tensors(lambda t: blank(t.shape, t.dtype) if _is_blank(t) else t, (args, kwargs))
        result = operation(*args, **kwargs)
        self._made_here.update(tensor.untyped_storage() for tensor in tensors_in(result))
        return result


def _is_blank(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex() or not tensor.is_cpu


def _blank_result(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device="meta")

    replaced = {"device": torch.device("meta"), "generator": None}
    kwargs = {name: replaced.get(name, value) for name, value in kwargs.items()}
    result = operation(*map_tensors(on_meta, args), **map_tensors(on_meta, kwargs))
    return map_tensors(lambda tensor: blank(tensor.shape, tensor.dtype), result)


def _passes(args: Any) -> int:
    """The gradient of each of a product's two factors costs as much as the product."""
    if not torch.is_grad_enabled():
        # Reentrant checkpointing builds its graph later.
        return 3 if will_be_differentiated() else 1
    factors = [each for each in args if isinstance(each, torch.Tensor) and each.ndim >= 2]
    return 1 + min(2, sum(each.requires_grad for each in factors))


def _recurrent_flops(inputs: Any, input_weight: Any, hidden_weight: Any, *_: Any, **__: Any) -> int:
    return 2 * inputs.shape[:-1].numel() * (input_weight.numel() + hidden_weight.numel())


class _RefusingSpans:
    """Each collective and each call of a prepared model begins with a span."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def enter(self, span: spans.Span) -> None:
        if threading.get_ident() == self._thread:
            raise LockstepError(NOT_ALONE)

    def exit(self, span: spans.Span) -> None:
        pass


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """What runs inside reaches no other rank, compiles nothing, warns of nothing and leaves the RNG state as it was."""
    spans.recorders.insert(0, refusing := _RefusingSpans())
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with (
            restoring_rng_state(device),
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            unsplit(),
        ):
            yield
    finally:
        logging.disable(disabled)
        spans.recorders.remove(refusing)
