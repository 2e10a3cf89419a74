"""From the dict that Lightning and its hooks have put together to the parts of a checkpoint.

Its sharded tensors are aliases. Those that are still there afterwards are saved as shards, and only the others are
gathered. As in Lightning's own checkpoints, the coordinator's dict is the one that counts.
"""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lockstep.checkpointing import open_folder
from lockstep.checkpointing.format import values
from lockstep.checkpointing.parts.state_dict import StateDictOf
from lockstep.errors import CheckpointError
from lockstep.integrations.bridge import Bridge
from lockstep.integrations.lightning.files import on_host, replacing
from lockstep.integrations.lightning.stored import ENTRIES, HYPERPARAMETERS, PICKLES, STATE_DICTS
from lockstep.internals.torch import plain_name
from lockstep.pytree import map_tensors, tensors_in
from lockstep.ranks.agreement import on_coordinator
from lockstep.strategies.training.external_loop import ExternalLoop


class Original:
    """Tells whether a hook has changed a state dict. A write to one of its tensors has changed the live state too."""

    def __init__(self, state: Any) -> None:
        self._outline = map_tensors(ExternalLoop.identity_of, state)
        # No other tensor may come to have the identity of one of these.
        self._tensors = list(tensors_in(state))

    def matches(self, state: Any) -> bool:
        try:
            return map_tensors(ExternalLoop.identity_of, state) == self._outline
        except ValueError:
            # A NumPy array has been replaced.
            return False


def split(
    bridge: Bridge, module: nn.Module, checkpoint: Mapping[str, Any], originals: list[Original]
) -> tuple[dict[str, Any], bool]:
    """The parts, and whether the optimizers themselves are to be saved beside them. Collective."""
    entries, weights = dict(checkpoint), set(_parameter_names(module))
    # Weight averaging moves the model's state dict to another key.
    keys = [key for key, value in entries.items() if _is_state_dict(key, value, weights)]
    states = entries.get("optimizer_states")
    is_same = (
        bool(originals)
        and isinstance(states, list)
        and len(states) == len(originals)
        and all(map(Original.matches, originals, states))
    )
    keys, is_same = _of_coordinator(bridge, (keys, is_same))
    if is_same and bridge.strategy.is_coordinator():
        entries["optimizer_states"] = [{"param_groups": each["param_groups"]} for each in states]  # type: ignore[union-attr]
    names = {
        key: "model" if key == "state_dict" else f"model_{number + 1}" for number, key in enumerate(keys)
    }
    parts: dict[str, Any] = {
        name: as_part(bridge, module, entries.pop(key, {})) for key, name in names.items()
    }
    parts = dict(sorted(parts.items()))
    return parts | {ENTRIES: as_values(bridge, entries | {STATE_DICTS: names})}, is_same


def _is_state_dict(key: str, value: Any, weights: set[Any]) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return False
    tensors = (each for each in value.values() if isinstance(each, torch.Tensor))
    return key == "state_dict" or not weights.isdisjoint(map(ExternalLoop.identity_of, tensors))


def _parameter_names(module: nn.Module) -> dict[Any, str]:
    named = module.named_parameters()
    return {ExternalLoop.identity_of(each): plain_name(name) for name, each in named if each.numel()}


def _of_coordinator(bridge: Bridge, value: Any) -> Any:
    bridge.requests.sync()
    return bridge.strategy.broadcast_object(value)


def as_part(bridge: Bridge, module: nn.Module, state: Mapping[str, Any]) -> StateDictOf:
    """Collective."""
    if not bridge.strategy.is_coordinator():
        return StateDictOf(module, _of_coordinator(bridge, None))
    names = _parameter_names(module)
    parameters = {
        key: names.get(ExternalLoop.identity_of(value)) if isinstance(value, torch.Tensor) else None
        for key, value in state.items()
    }
    others = on_host({key: state[key] for key, name in parameters.items() if name is None})
    attributes = vars(state) if isinstance(state, dict) and hasattr(state, "__dict__") else {}
    return StateDictOf(module, _of_coordinator(bridge, parameters), others, attributes)


def as_values(bridge: Bridge, entries: dict[str, Any]) -> dict[str, Any]:
    """The coordinator's, on all ranks. Collective."""
    entries = on_host(entries) if bridge.strategy.is_coordinator() else {}
    bridge.requests.sync()
    return on_coordinator(bridge.loop.mesh.comm, "save", lambda: _storable(entries))


def _storable(entries: dict[str, Any]) -> dict[str, Any]:
    """Lightning lets a hook save any object. Such an entry is kept as bytes, which only its loaders unpickle."""
    kept = {key: value for key, value in entries.items() if _can_store(value)}
    pickles = {}
    for key in [key for key in entries if key not in kept]:
        torch.save(entries[key], stream := io.BytesIO())
        pickles[key] = stream.getvalue()
        if key in HYPERPARAMETERS and isinstance(entries[key], Mapping):
            kept[key] = {name: value for name, value in entries[key].items() if _can_store(value)}
    return kept | ({PICKLES: pickles} if pickles else {})


def _can_store(value: Any) -> bool:
    try:
        values.encode(value, "")
    except CheckpointError:
        return False
    return True


def write_folder(bridge: Bridge, parts: dict[str, Any], path: Any, step: int, storage_options: Any) -> None:
    """Collective."""
    with replacing(path, storage_options, is_coordinator=bridge.strategy.is_coordinator(), by_folder=True):
        bridge.requests.sync()
        bridge.save(parts, open_folder(path, storage_options), step)
