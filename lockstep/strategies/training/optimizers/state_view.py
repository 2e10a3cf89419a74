"""A sharded optimizer as the user sees it between steps: with the model's own parameters, and state of their shapes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim import Optimizer

from lockstep.models.parameters import ParamInfo
from lockstep.pytree import DictLike
from lockstep.shards import Shard
from lockstep.strategies.guards.access import lazy_alias, link_of
from lockstep.strategies.guards.sharded_tensor import ShardedTensor, TensorRequests


class Elementwise(NamedTuple):
    """Stands for state that has a value for each element of its parameter."""

    dtype: torch.dtype


class LocalState(Protocol):
    """How one optimizer lays its state out on this rank. A `prefix` names one of the optimizers of a wrapper."""

    optimizer: Optimizer
    state_owners: dict[str, Optimizer]
    # What it steps for each parameter.
    tensors: dict[ParamInfo, torch.Tensor]

    def outline(self, info: ParamInfo, prefix: str, local: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state, which is `local` here, with `Elementwise` for each sharded value."""

    def shard_of(self, info: ParamInfo, value: torch.Tensor | None, dtype: torch.dtype) -> Shard: ...

    def put_value(self, info: ParamInfo, prefix: str, local: dict[str, Any], key: str, value: Any) -> None:
        """Keep this rank's part of a full `value` in `local`."""

    def drop_value(self, info: ParamInfo, prefix: str, local: dict[str, Any], key: str) -> None: ...

    def may_have_state_elsewhere(self, info: ParamInfo) -> bool: ...


class ParamState(DictLike):
    """`optimizer.state[parameter]`. Its tensors read and write as full ones, as a sharded parameter does."""

    def __new__(cls, *args: Any) -> Any:
        """Libraries rebuild a mapping as `type(mapping)(items)`."""
        return dict(*args) if len(args) < 2 else super().__new__(cls)

    def __init__(self, view: "StateView", info: ParamInfo, prefix: str, local: dict[str, Any]) -> None:
        self.view, self.info, self.prefix, self.local = view, info, prefix, local

    def outline(self) -> dict[str, Any]:
        return self.view.layout.outline(self.info, self.prefix, self.local)

    def __getitem__(self, key: str) -> Any:
        value = self.outline()[key]
        return (
            lazy_alias(self.view.source_of(self, key), is_source=True)
            if isinstance(value, Elementwise)
            else value
        )

    def __setitem__(self, key: str, value: Any) -> None:
        link: Any = link_of(value)
        # Lightning moves each value to the device that it is on, and puts it back.
        if (
            link
            and isinstance(link.source, ShardedState)
            and not link.geometry
            and link.source.is_entry(self, key)
        ):
            return
        self.view.layout.put_value(self.info, self.prefix, self.local, key, value.clone() if link else value)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self.view.layout.drop_value(self.info, self.prefix, self.local, key)

    def __contains__(self, key: object) -> bool:
        return key in self.outline()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.outline()))

    def __len__(self) -> int:
        return len(self.outline())

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


class ShardedState(ShardedTensor):
    remedy = "a checkpoint handle"

    def __init__(self, ranks: TensorRequests, key: tuple[Any, ...], state: ParamState, entry: str) -> None:
        info = state.info
        super().__init__(ranks, key, f"the {entry} of {info.name}", info.shape, state.outline()[entry].dtype)
        self.state, self._entry, self._local = state, entry, state.local.get(entry)

    def is_entry(self, state: ParamState, entry: str) -> bool:
        return state is self.state and entry == self._entry and state.local.get(entry) is self._local

    def shard(self) -> Shard:
        return self.state.view.layout.shard_of(self.state.info, self._local, self.dtype)


class StateView:
    """In a step the optimizer has this rank's shards in `param_groups`, and as the keys and values of `state`."""

    def __init__(self, layout: LocalState, ranks: TensorRequests, index: int) -> None:
        self.layout = layout
        self.sources: dict[tuple[str, ParamInfo, str], ShardedState] = {}
        self._ranks, self._kind = ranks, f"state {index}"
        self._infos = list(layout.tensors)
        self._places = {info: place for place, info in enumerate(self._infos)}
        self._by_parameter = {id(info.parameter): info for info in self._infos}
        self._by_tensor = {id(tensor): info for info, tensor in layout.tensors.items()}
        self._states: dict[tuple[str, ParamInfo], ParamState] = {}
        self._groups: list[tuple[list[Any], list[Any]]] = []
        self._depth = 0
        ranks.finders[self._kind] = self._find

    def source_of(self, state: ParamState, entry: str) -> ShardedState:
        known = self.sources.get((state.prefix, state.info, entry))
        if known is None or not known.is_entry(state, entry):
            key = (self._kind, state.prefix, self._places[state.info], entry)
            known = self.sources[state.prefix, state.info, entry] = ShardedState(
                self._ranks, key, state, entry
            )
        return known

    def _find(self, prefix: str, place: int, entry: str) -> ShardedState:
        state, known = (
            self._states[prefix, self._infos[place]],
            self.sources.get((prefix, self._infos[place], entry)),
        )
        # The user may have popped the entry, and still hold it.
        return known if known and entry not in state else self.source_of(state, entry)

    def local_state(self, prefix: str, info: ParamInfo) -> Mapping[str, Any]:
        return state.local if (state := self._states.get((prefix, info))) is not None else {}

    @contextlib.contextmanager
    def on_shards(self) -> Iterator[None]:
        if not self._depth:
            self._put_shards()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._put_parameters()

    def _put_shards(self) -> None:
        infos, tensors = self._by_parameter, self.layout.tensors
        for prefix, owner in self.layout.state_owners.items():
            local = {}
            for key, value in owner.state.items():
                if (info := infos.get(id(key))) is None:
                    local[key] = value
                elif own := self._adopt(prefix, info, value):
                    local[tensors[info]] = own
            owner.state.clear()
            owner.state.update(local)
        self._groups = [(group["params"], group["params"][:]) for group in self.layout.optimizer.param_groups]
        for members, parameters in self._groups:
            # One that the model no longer has gets no gradient.
            members[:] = [tensors[infos[id(each)]] for each in parameters if id(each) in infos]

    def _adopt(self, prefix: str, info: ParamInfo, value: Any) -> dict[str, Any]:
        """This rank's part of what the user, or `load_state_dict`, has put into `state`."""
        if type(value) is not ParamState or value.info is not info:
            given, value = value, ParamState(self, info, prefix, {})
            value.update(given)
        self._states[prefix, info] = value
        return value.local

    def _put_parameters(self) -> None:
        for members, parameters in self._groups:
            members[:] = parameters
        earlier, self._states = self._states, {}
        for prefix, owner in self.layout.state_owners.items():
            plain = {key: value for key, value in owner.state.items() if id(key) not in self._by_tensor}
            found = {id(key): value for key, value in owner.state.items()}
            for info, tensor in self.layout.tensors.items():
                local = found.get(id(tensor))
                if local or self.layout.may_have_state_elsewhere(info):
                    state = earlier.get((prefix, info))
                    if state is None or state.local is not local:
                        state = ParamState(self, info, prefix, local or {})
                    plain[info.parameter] = self._states[prefix, info] = state
            owner.state.clear()
            owner.state.update(plain)
        self.sources = {key: source for key, source in self.sources.items() if source.aliases}
