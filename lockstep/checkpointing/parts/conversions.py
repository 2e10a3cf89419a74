"""How a library rearranges weights when it saves them, as plain data.

transformers fuses and renames weights as it loads, and undoes that in `save_pretrained`. Running its code on
tensors with no memory gives a list of steps, which an export replays on a few full tensors at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lockstep.errors import CheckpointError
from lockstep.internals.torch import TorchDispatchMode

# A state-dict key, or `{"step": n, "result": i}`.
Source = str | dict[str, int]
# A step is an operator's name and its arguments. These only move elements, so a file can't make them do more.
OPERATORS = frozenset(
    """alias.default cat.default clone.default detach.default permute.default select.int slice.Tensor split.Tensor
    split_with_sizes.default squeeze.default squeeze.dim stack.default t.default transpose.int unbind.int
    unsqueeze.default view.default _unsafe_view.default""".split()  # noqa: SIM905
)


class UnknownConversionError(Exception):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self, meta_tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[list[Any]] = []
        # Each tensor is kept, so that its id stays its own.
        self._sources: dict[int, tuple[Source, torch.Tensor]] = {
            id(t): (key, t) for key, t in meta_tensors.items()
        }

    def source_of(self, tensor: torch.Tensor) -> Source:
        if id(tensor) not in self._sources:
            raise UnknownConversionError("it makes tensors of its own")
        return self._sources[id(tensor)][0]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._encode(member) for member in value]
        return self.source_of(value) if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in OPERATORS:
            raise UnknownConversionError(f"it computes new values, with {function}")
        result = function(*args, **kwargs or {})
        # The only keyword among these operators is the memory format of a copy, which is to be contiguous.
        self.steps.append([function.__name__, *self._encode(args)])
        for index, tensor in enumerate(result if isinstance(result, list | tuple) else [result]):
            self._sources[id(tensor)] = {"step": len(self.steps) - 1, "result": index}, tensor
        return result


def record(
    convert: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]],
    meta_tensors: dict[str, torch.Tensor],
) -> tuple[dict[str, Source], list[list[Any]]]:
    """The source of each tensor that `convert` returns, and the steps."""
    with _Recorder(meta_tensors) as recorder:
        converted = convert(dict(meta_tensors))
    return {name: recorder.source_of(tensor) for name, tensor in converted.items()}, recorder.steps


class Conversion:
    """Replays `steps` on the tensors that `fetch` returns by key, and keeps each step's results."""

    def __init__(self, steps: list[list[Any]], fetch: Callable[[str], torch.Tensor]) -> None:
        self._steps = steps
        self._fetch = fetch
        self._results: dict[int, Any] = {}

    def compute(self, source: Any) -> Any:
        if isinstance(source, str):
            return self._fetch(source)
        if isinstance(source, list):
            return [self.compute(member) for member in source]
        if not isinstance(source, dict):
            return source
        if source["step"] not in self._results:
            name, *args = self._steps[source["step"]]
            if name not in OPERATORS:
                raise CheckpointError(
                    f"This export needs the step {name!r}, which this release of Lockstep lacks."
                )
            packet, overload = name.split(".")
            args = self.compute(args)
            options = {"memory_format": torch.contiguous_format} if packet == "clone" else {}
            result = getattr(getattr(torch.ops.aten, packet), overload)(*args, **options)
            self._results[source["step"]] = result if isinstance(result, list | tuple) else [result]
        return self._results[source["step"]][source["result"]]


def keys_behind(source: Any, steps: list[list[Any]]) -> Iterator[str]:
    if isinstance(source, str):
        yield source
    elif isinstance(source, list | dict):
        for member in source if isinstance(source, list) else steps[source["step"]][1:]:
            yield from keys_behind(member, steps)
