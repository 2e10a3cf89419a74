"""From another library's model or optimizer to what a part of a checkpoint has: tensors by name, and a document."""

from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.foreign.contents import Source, as_values
from lockstep.checkpointing.format.manifest import dtype_name
from lockstep.checkpointing.streaming import StreamedPart
from lockstep.internals.torch import plain_name

# What DDP and Lightning's wrappers put before every name.
WRAPPERS = ("module.", "_forward_module.")
COUNTERS = ("step", "mu_product", "eta", "mu")
# bitsandbytes hides its state under this key.
NESTED_STATE = "__bnb_optimizer_quant_state__"


def plain_names(names: Any, known: Any = ()) -> dict[Any, Any]:
    """For each of `names`, the plain model's. A prefix stays where the `known` names have it too."""
    plain = {name: plain_name(name) for name in names}
    for prefix in WRAPPERS:
        if all(name.startswith(prefix) for name in plain.values()) and not set(plain.values()) & set(known):
            plain = {name: own.removeprefix(prefix) for name, own in plain.items()}
    return plain


def convert_model(
    weights: Mapping[str, Any], aliases: Mapping[str, str], extra_keys: Any = ()
) -> StreamedPart:
    is_weight = {
        key: isinstance(value, torch.Tensor | Source) and key not in extra_keys
        for key, value in weights.items()
    }
    tensors = {
        key: Source.of(value) for key, value in weights.items() if is_weight[key] and key not in aliases
    }
    document = {
        "keys": list(weights),
        "aliases": dict(aliases),
        "arrival_dtypes": {key: dtype_name(source.dtype) for key, source in tensors.items()},
        "extra_state": {key: as_values(value) for key, value in weights.items() if not is_weight[key]},
        "export": {"files": {}, "weights": {"model": {key: key for key in weights}}},
        "imported": True,
    }
    return StreamedPart("model", document, tensors)


def find_aliases(weights: Mapping[str, Any]) -> dict[str, str]:
    """Most formats store a tied matrix under each of its names."""
    firsts: dict[Any, tuple[str, Source]] = {}
    aliases = {}
    for key, value in weights.items():
        if isinstance(value, torch.Tensor | Source):
            source = Source.of(value)
            fingerprint = source.shape, repr(source.read(0, min(source.numel, 16)).tolist())
            first, theirs = firsts.setdefault(fingerprint, (key, source))
            if first != key and source.has_values_of(theirs):
                aliases[key] = first
    return aliases


def names_in(optimizer: Mapping[str, Any]) -> list[list[str]] | None:
    """Each group's parameters, where the file names them."""
    groups = [group.get("param_names", group["params"]) for group in optimizer["param_groups"]]
    return groups if all(isinstance(name, str) for group in groups for name in group) else None


def convert_optimizer(
    optimizer: Mapping[str, Any], names: list[list[str]], shapes: Mapping[str, tuple[int, ...]]
) -> StreamedPart:
    """`names` are those of each group's parameters."""
    groups, tensors = [], {}
    state: dict[str, dict[str, Any]] = {}
    saved = {str(key): entries for key, entries in optimizer.get("state", {}).items()}
    for group, members in zip(optimizer["param_groups"], names, strict=True):
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        groups.append(as_values(settings) | {"params": members})
        for index, name in zip(group["params"], members, strict=True):
            entries = dict(saved.get(str(index), {}))
            entries |= entries.pop(NESTED_STATE, {})
            for key, value in entries.items():
                is_tensor = isinstance(value, torch.Tensor | Source) and key not in COUNTERS
                if is_tensor and tuple(value.shape) == shapes.get(name):
                    tensors[f"{name}/{key}"] = Source.of(value)
                elif (
                    is_tensor
                    and key.startswith(("exp_avg", "momentum"))
                    and key.count("_") <= 2
                    and value.shape
                ):
                    # A moment of another shape belongs to another parameter, which the load then says.
                    tensors[f"{name}/{key}"] = Source.of(value)
                else:
                    state.setdefault(name, {})[key] = as_values(value)
    return StreamedPart(
        "optimizer", {"algorithm": "", "groups": groups, "state": state, "imported": True}, tensors
    )
