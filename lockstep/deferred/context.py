"""Where weights become deferred: as transformers reads a file, and as a module registers a parameter."""

import contextlib
import contextvars
import functools
import importlib.util
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lockstep.deferred.tensor import Deferred
from lockstep.errors import LockstepError
from lockstep.internals.transformers import before_quantizing, opening_weights_with
from lockstep.rng import CPU

_is_suspended = contextvars.ContextVar("is_suspended", default=False)


@contextlib.contextmanager
def deferring(*, new_parameters: bool) -> Iterator[None]:
    """Defer the matrices that `from_pretrained` reads, and with `new_parameters` those of new modules."""
    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("transformers"):
            stack.enter_context(opening_weights_with(DeferredFile))
            stack.enter_context(before_quantizing(_stop_deferring))
        if new_parameters:
            stack.enter_context(register_module_parameter_registration_hook(_defer_parameter))
        yield


@contextlib.contextmanager
def not_deferring() -> Iterator[None]:
    """For `prepare`, which may be called inside `init_context`."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def _defer_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Layers register `torch.empty`, which takes no memory until it is written to, and then initialise it."""
    if _is_suspended.get() or type(parameter) is not nn.Parameter or parameter.ndim < 2:
        return
    if parameter.device != CPU or not parameter.is_contiguous() or parameter.grad is not None:
        return
    deferred = nn.Parameter(Deferred.of(parameter.data.clone, parameter, CPU), parameter.requires_grad)
    vars(deferred).update(vars(parameter))
    # The object must stay the same, as the caller may hold it. One that is already in use stays as it is.
    with contextlib.suppress(RuntimeError):
        torch.utils.swap_tensors(parameter, deferred)


class DeferredFile:
    """In place of `safe_open`, whose pages would stay in memory for as long as any of its tensors lives."""

    def __init__(self, path: str, *args: Any, **kwargs: Any) -> None:
        self._file = safe_open(path, *args, **kwargs)
        self._path = os.path.abspath(path)
        self._stamp = _stamp(self._path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self._file.__exit__(*details)

    def get_slice(self, key: str) -> Any:
        piece = self._file.get_slice(key)
        if len(piece.get_shape()) < 2 or 0 in piece.get_shape():
            return _LazySlice(piece, piece[...].clone())
        like = torch.empty(piece.get_shape(), dtype=piece[:0].dtype, device="meta")
        return _LazySlice(
            piece, Deferred.of(functools.partial(_read, self._path, key, self._stamp), like, CPU)
        )


class _LazySlice:
    def __init__(self, piece: Any, tensor: torch.Tensor) -> None:
        self.get_shape, self.get_dtype = piece.get_shape, piece.get_dtype
        self._tensor = tensor
        self.defers = True

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self._tensor if index is ... else self._tensor[index]
        return tensor.compute() if isinstance(tensor, Deferred) and not self.defers else tensor


def _stop_deferring(slices: Iterable[Any]) -> None:
    """A quantizer needs values. It reads one tensor at a time, and keeps only the packed form."""
    for piece in slices:
        if isinstance(piece, _LazySlice):
            piece.defers = False


def _stamp(path: str) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.exists(path) else None


def _read(path: str, key: str, stamp: tuple[int, int] | None) -> torch.Tensor:
    if _stamp(path) != stamp:
        raise LockstepError(
            f"{path} was changed or removed after from_pretrained. Inside init_context its weights are only "
            "read by prepare, so keep it until then."
        )
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key)
