"""Python values as JSON plus named tensors, with no pickle.

A JSON object always stands for a tagged value, `{"tuple": [1, 2]}`, so nothing a user stores can be
mistaken for a tag.
"""

import collections
import dataclasses
import io
import json
import math
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from lockstep.checkpointing.format.manifest import DTYPES, dtype_name, from_bytes, host_memory, nesting
from lockstep.errors import CheckpointError

MAX_VALUE_NESTING = 64
# A level of a value takes up to four of JSON.
MAX_DOCUMENT_NESTING = 4 * MAX_VALUE_NESTING + 8

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_COLLECTION_TAGS = {kind: tag for tag, kind in _COLLECTIONS.items()}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}


@dataclasses.dataclass
class EncodedState:
    """An encoded value. `tensors` may be the live ones, by their place within the value."""

    tree: Any
    tensors: dict[str, torch.Tensor]

    def text(self) -> bytes:
        return json.dumps(self.tree, separators=(",", ":"), allow_nan=False).encode()

    def fingerprint(self) -> str:
        """The same for equal values, whatever the order of their dictionaries."""
        digest = xxhash.xxh3_128(_canonical(self.tree).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
            digest.update(host_memory(tensor))
        return digest.hexdigest()


def _canonical(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(map(_canonical, node))}]"
    if isinstance(node, dict):
        [(tag, body)] = node.items()
        unordered = tag in ("dict", "counter")
        return f"{tag}({sorted(map(_canonical, body)) if unordered else _canonical(body)})"
    return repr(node)


def encode(value: Any, label: str) -> EncodedState:
    """`label` names the value in the error for what can't be stored."""
    encoder = _Encoder(label)
    return EncodedState(encoder.encode(value, "", 0), encoder.tensors)


def check_storable(tensor: torch.Tensor, label: str) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        reason = f"a {type(tensor).__name__}"
    elif tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        reason = "a meta, nested or sparse tensor"
    elif dtype_name(tensor.dtype) not in DTYPES:
        reason = f"a tensor of type {tensor.dtype}"
    else:
        return
    raise CheckpointError(f"Can't store {label}: it is {reason}. Convert it to a plain dense tensor.")


class _Encoder:
    def __init__(self, label: str) -> None:
        self._label = label
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, place: str, depth: int) -> Any:
        # Exact types only: a subclass would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if depth >= MAX_VALUE_NESTING:
            raise CheckpointError(
                f"Can't store {self._label}{place[:60]}...: it contains itself, or is nested deeper than the "
                f"limit of {MAX_VALUE_NESTING} levels."
            )
        if kind is list:
            return self._items(value, place, depth)
        if kind in _COLLECTION_TAGS:
            items = sorted(value, key=repr) if kind in (set, frozenset) else value
            return {_COLLECTION_TAGS[kind]: self._items(items, place, depth)}
        if kind in (dict, collections.Counter):
            return {kind.__name__.lower(): self._pairs(value, place, depth)}
        if kind is collections.OrderedDict:
            # A module's state dict carries its layers' versions as an attribute.
            return {
                "ordereddict": [
                    self._pairs(value, place, depth),
                    self._pairs(vars(value), f"{place}.", depth),
                ]
            }
        if kind is collections.defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            factory = value.default_factory and value.default_factory.__name__
            return {"defaultdict": [self._pairs(value, place, depth), factory]}
        if kind is collections.deque:
            return {"deque": [self._items(value, place, depth), value.maxlen]}
        if kind is complex:
            return {"complex": self._items([value.real, value.imag], place, depth)}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is torch.dtype and dtype_name(value) in DTYPES:
            return {"dtype": dtype_name(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if isinstance(value, pathlib.Path):
            return {"path": str(value)}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._keep(from_bytes(value), place)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            stream = io.BytesIO()
            np.save(stream, value, allow_pickle=False)
            tag = "ndarray" if kind is np.ndarray else "npscalar"
            return {tag: self._keep(from_bytes(stream.getvalue()), place)}
        if isinstance(value, torch.Tensor):
            check_storable(value, self._label + place)
            return {
                "tensor" if value.device.type == "cpu" else "devicetensor": self._keep(value.detach(), place)
            }
        raise CheckpointError(
            f"Can't store {self._label}{place}: it is a {kind.__module__}.{kind.__qualname__}, and "
            "checkpoints hold no pickles. Have state_dict() return numbers, strings, bytes, tensors, NumPy "
            "arrays without objects, and lists, tuples, sets and dicts of those."
        )

    def _items(self, items: Any, place: str, depth: int) -> list[Any]:
        return [self.encode(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], place: str, depth: int) -> list[Any]:
        return [
            [
                key if type(key) is str else self.encode(key, f"{place}<{key!r}>", depth + 1),
                self.encode(item, f"{place}[{key!r}]", depth + 1),
            ]
            for key, item in mapping.items()
        ]

    def _keep(self, tensor: torch.Tensor, place: str) -> str:
        while place in self.tensors:
            place += "'"
        self.tensors[place] = tensor
        return place


def decode(text: bytes, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """The inverse of `encode`. Tensors that lay on an accelerator go to `device`."""
    if nesting(text) > MAX_DOCUMENT_NESTING:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DOCUMENT_NESTING} levels")

    def build(tagged: dict[str, Any]) -> Any:
        [(tag, body)] = tagged.items()
        match tag:
            case "float":
                return float(body)
            case "dict":
                return dict(body)
            case "counter":
                return collections.Counter(dict(body))
            case "ordereddict":
                ordered = collections.OrderedDict(body[0])
                vars(ordered).update(body[1])
                return ordered
            case "defaultdict":
                return collections.defaultdict(body[1] and _FACTORIES[body[1]], body[0])
            case "deque":
                return collections.deque(*body)
            case "complex":
                return complex(*body)
            case "range":
                return range(*body)
            case "dtype":
                return DTYPES[body]
            case "device":
                return torch.device(body)
            case "path":
                return pathlib.Path(body)
            case "bytes":
                return bytes(host_memory(tensors[body]))
            case "bytearray":
                return bytearray(host_memory(tensors[body]))
            case "ndarray" | "npscalar":
                array = np.lib.format.read_array(io.BytesIO(host_memory(tensors[body])), allow_pickle=False)
                return array if tag == "ndarray" else array[()]
            case "tensor":
                return tensors[body]
            case "devicetensor":
                return tensors[body].to(device)
        return _COLLECTIONS[tag](body)

    return json.loads(text, object_hook=build)
