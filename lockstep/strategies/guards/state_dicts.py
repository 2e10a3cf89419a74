"""`state_dict()` of a sharded model or optimizer: PyTorch builds it from aliases, which then get values all at once."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lockstep.internals.tensor_data import raw_data, set_raw_data
from lockstep.patches import Patches, patched
from lockstep.pytree import replace_tensors, tensors_in
from lockstep.strategies.guards.access import link_of, read
from lockstep.strategies.guards.interceptor import MEMORY, Use, intercepting_subclass
from lockstep.strategies.guards.sharded_tensor import ShardedTensor, TensorRequests

MODEL_CALL = "state_dict() of a sharded model, which all ranks must call (or use strategy.export)"


def with_values(
    state: dict[Any, Any], keys: Iterable[Any], ranks: TensorRequests, call: str, *, is_local: bool = False
) -> None:
    """Replace the aliases under these `keys` of `state` by full tensors. Collective, unless `is_local`."""
    entries = {key: state[key] for key in keys}
    links = [link for link in map(link_of, tensors_in(entries)) if link and not link.is_loose]
    sources = list(dict.fromkeys(link.source for link in links if link.source.ranks is ranks))
    if not sources or ranks.defers_state_dicts:
        return
    fulls = (
        [read(source, is_exact=False) for source in sources]
        if is_local
        else ranks.read_to_host(sources, call)
    )
    by_source: dict[ShardedTensor, torch.Tensor] = dict(zip(sources, fulls, strict=True))
    for source, full in by_source.items():
        source.hand_out(full)

    def filled(tensor: torch.Tensor) -> torch.Tensor:
        if (link := link_of(tensor)) is None or link.is_loose or link.source not in by_source:
            return tensor
        return _as_if_on(ranks.comm.device, link.view_of(by_source[link.source]).detach())

    state.update(replace_tensors(filled, entries))


class ModelStateDicts:
    """The outermost call, be it of the model or of a part, fetches the values for all that it added."""

    def __init__(
        self,
        model: nn.Module,
        ranks: TensorRequests,
        patches: Patches,
        before: Callable[[], None],
        is_local: Callable[[], bool],
    ):
        self._ranks, self._before, self._is_local = ranks, before, is_local
        self._is_inside = False
        for module in model.modules():
            if any(True for _ in module.parameters()):
                patches.wrap(module, "state_dict", self._state_dict)

    def _state_dict(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return method(*args, **kwargs)
        self._before()
        earlier = set((args[0] if args else kwargs.get("destination")) or ())
        with patched(self, "_is_inside", True):
            state = method(*args, **kwargs)
        keys = [key for key in state if key not in earlier]
        with_values(state, keys, self._ranks, MODEL_CALL, is_local=self._is_local())
        _part_storages(state[key] for key in keys)
        return state


def _part_storages(values: Iterable[Any]) -> None:
    """Under ZeRO, weights are views of one buffer, which writers refuse, take for tied, or write whole.

    Each gets a storage of its own over the same memory.
    """
    storages: dict[tuple[int, int], torch.UntypedStorage] = {}
    for value in values:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
            continue
        span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
        if span == value.numel() and value.untyped_storage().nbytes() > value.nbytes:
            start = value.storage_offset() * value.itemsize
            own: Any = value.untyped_storage()[start : start + value.nbytes]
            own = storages.setdefault((value.data_ptr(), value.nbytes), own)
            set_raw_data(value, value.new_empty(0).set_(own, 0, value.shape, value.stride()))


def _as_if_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor that names the GPU, and is uploaded for each use, so that a rank which reads none holds none."""
    if tensor.device.type != device.type:
        vars(tensor)["compute_device"] = device
        tensor.__class__ = _HostTensor
    return tensor


def host_values(value: Any) -> Any:
    """Such a tensor as the host tensor that it is. Anything else is returned as it is."""
    return raw_data(value) if type(value) is _HostTensor else value


def _use_on_device(use: Use, found: list[tuple[torch.Tensor, Any]]) -> Any:
    devices = {id(tensor): vars(tensor).get("compute_device", tensor.device) for tensor, _ in found}
    if use.name in ("device", "is_cuda", "is_cpu"):
        return getattr(torch.empty(0, device=devices[id(use.args[0])]), use.name)
    if use.name in ("data", "detach") and not use.is_setter:
        return _as_if_on(devices[id(use.args[0])], use.args[0].detach())
    is_new = use.name.startswith("new_") or use.name.endswith("_like")
    if use.concerns_object or use.name in MEMORY or (use.describes and not is_new):
        return use.function(*use.args, **use.kwargs)
    uploaded = {id(tensor): tensor.to(devices[id(tensor)]) for tensor, _ in found}
    args, kwargs = replace_tensors(lambda tensor: uploaded.get(id(tensor), tensor), (use.args, use.kwargs))
    result = use.function(*args, **kwargs)
    written = {id(uploaded[id(tensor)]): tensor for tensor, _ in found if id(tensor) in use.written}
    for tensor in written.values():
        tensor.copy_(uploaded[id(tensor)])
    return replace_tensors(lambda tensor: written.get(id(tensor), tensor), result)


_HostTensor: Any = intercepting_subclass(
    torch.Tensor,
    _use_on_device,
    __deepcopy__=lambda tensor, memo: _as_if_on(tensor.device, copy.deepcopy(raw_data(tensor), memo)),
    __reduce_ex__=lambda tensor, protocol: raw_data(tensor).__reduce_ex__(protocol),
)
