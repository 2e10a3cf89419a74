"""A prepared model's weights as the plain model's state dict, and back."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from lockstep.checkpointing.parts.live import LiveModel
from lockstep.data.batches import to_device
from lockstep.errors import CheckpointError, abridge
from lockstep.internals.bitsandbytes import is_four_bit, scales_of
from lockstep.internals.torch import plain_name
from lockstep.ranks.agreement import together
from lockstep.ranks.communicator import Communicator
from lockstep.rng import CPU
from lockstep.shards import Shard


def state_dict_keys(model: LiveModel, keys: Collection[str]) -> list[str]:
    """`keys` in the order of `module.state_dict()`, which can't be called on a sharded model."""
    order = []
    for path, module in model.module.named_modules(remove_duplicate=False):
        order += [name for name, _ in module.named_parameters(path, recurse=False, remove_duplicate=False)]
        order += [name for name, _ in module.named_buffers(path, recurse=False, remove_duplicate=False)]
        order.append(f"{path}._extra_state")
        order += [f"{path}.{name}" for name in scales_of(module)] if is_four_bit(module) else []
    places = {plain_name(key): place for place, key in enumerate(order)}
    return sorted(keys, key=lambda key: places.get(key, len(places)))


def key_differences(
    live: Mapping[str, tuple[int, ...] | None], given: Mapping[str, tuple[int, ...] | None], limit: int = 20
) -> list[str]:
    """Compare shapes by key. Extra state has None for a shape."""
    kinds = {
        "Missing keys": [key for key in live if key not in given],
        "Unexpected keys": [key for key in given if key not in live],
        "Misshapen keys": [
            f"{key} ({given[key]} given, {shape} in the model)"
            for key, shape in live.items()
            if key in given and given[key] != shape
        ],
    }
    return [f"{kind}: {abridge(keys, limit)}." for kind, keys in kinds.items() if keys]


def live_shapes(
    shards: Mapping[str, Shard], aliases: Mapping[str, str], extra_state: Iterable[str]
) -> dict[str, tuple[int, ...] | None]:
    shapes: dict[str, tuple[int, ...] | None] = {key: tuple(shard.shape) for key, shard in shards.items()}
    shapes |= {alias: shapes[key] for alias, key in aliases.items()}
    return shapes | dict.fromkeys(extra_state)


def converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Floats convert to one another. Integers where floats belong are packed or quantized, not weights."""
    return (source.is_floating_point, source.is_complex) == (target.is_floating_point, target.is_complex)


def full_state_dict(comm: Communicator, model: LiveModel) -> dict[str, Any]:
    """The state dict of `model` as full CPU tensors on rank 0 of `comm`, and {} elsewhere. Collective."""
    model.require_agreed_weights("full_state_dict")
    state: dict[str, Any] = {key: comm.gather_full(shard, dst=0) for key, shard in model.shards().items()}
    if comm.rank:
        return {}
    state |= {alias: state[key] for alias, key in model.aliases.items()}
    state |= model.extra_state() | to_device(model.frozen_extra_state(), CPU)
    return {key: state[key] for key in state_dict_keys(model, state)}


def load_full_state_dict(comm: Communicator, model: LiveModel, state: Mapping[str, Any] | None) -> None:
    """Give `model` on every rank of `comm` its shard of rank 0's `state`. Collective.

    Raises:
        CheckpointError: The state doesn't fit. The model is unchanged.
    """
    comm.roll_call("load_full_state_dict")
    model.require_writable()
    shards = model.shards()
    given = together(
        comm, "load_full_state_dict", lambda: {} if comm.rank else _validated(model, shards, state)
    )
    extra = comm.broadcast_object({key: value for key, value in given.items() if key not in shards})
    for key, shard in shards.items():
        if comm.rank:
            full = torch.empty(shard.shape, dtype=shard.data.dtype, device=comm.bulk_device)
        else:
            full = given[key].detach().to(comm.bulk_device, shard.data.dtype).contiguous()
        comm.broadcast_(full)
        shard.fill_from(full)
    model.publish()
    together(comm, "load_full_state_dict", lambda: model.load_extra_state(extra))


def _validated(model: LiveModel, shards: Mapping[str, Shard], state: Any) -> dict[str, Any]:
    """`state` without its aliases, if it fits the model."""
    if not isinstance(state, Mapping):
        raise CheckpointError(
            "load_full_state_dict(model, state) needs a state dict on the coordinator, "
            f"not {type(state).__name__}."
        )
    state = {plain_name(str(key)): value for key, value in state.items()}
    # Any one of a group of tied keys will do, as exports keep only one.
    for alias, key in model.aliases.items():
        if alias in state:
            state.setdefault(key, state[alias])
    state = {alias: state[key] for alias, key in model.aliases.items() if key in state} | state
    live = live_shapes(shards, model.aliases, model.extra_state())
    given = {
        key: tuple(value.shape) if isinstance(value, torch.Tensor) and live.get(key) is not None else None
        for key, value in state.items()
    }
    problems = key_differences(live, given)
    if not problems:
        if wrong := [
            k for k in shards if state[k].is_meta or not converts(state[k].dtype, shards[k].data.dtype)
        ]:
            problems.append(f"Keys without values of the model's kind of number: {abridge(wrong)}.")
        elif split := [f"{a} and {k}" for a, k in model.aliases.items() if not _same(state[a], state[k])]:
            problems.append(f"Tied in the model, but given different values: {abridge(split)}.")
    if problems:
        raise CheckpointError(
            f"The state dict does not fit the model, which is unchanged. {' '.join(problems)}"
        )
    return {key: value for key, value in state.items() if key not in model.aliases}


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or torch.equal(one, other.to(one))
