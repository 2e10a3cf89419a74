"""diffusers' `EMAModel` on a sharded model.

It reads and writes parameters outside any call of the model, often on the main process alone. So its methods are
given the whole master weights in place of shards. Other tensors reach them as they are.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.integrations.bridge.requests import RankRequest, RequestServer
from lockstep.models.parameters import ParamInfo
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.state import TrainingState

# These come after the script's other favours, so that a rank which is sampling finishes with the weights that it has.
READ, WRITE = 4, 5
READERS, WRITERS = ("__init__", "step", "store"), ("copy_to", "restore")

_adapters: weakref.WeakSet["DiffusersEmaAdapter"] = weakref.WeakSet()


class DiffusersEmaAdapter:
    """All-gathers master weights for the ranks that ask, and makes their changed values the weights."""

    def __init__(self, state: TrainingState, requests: RequestServer) -> None:
        self._state, self._requests = state, requests
        self._models: weakref.WeakSet[PreparedModel] = weakref.WeakSet()
        # What this rank is waiting to write, by the number of the model and of the parameter.
        self._changed: dict[tuple[int, int], torch.Tensor] = {}

    def add(self, model: PreparedModel) -> None:
        self._models.add(model)
        _adapters.add(self)
        kind: Any = getattr(sys.modules.get("diffusers.training_utils"), "EMAModel", None)
        for name in (*READERS, *WRITERS) if kind else ():
            if not hasattr(method := getattr(kind, name), "takes_whole_weights"):
                setattr(kind, name, _with_whole_weights(method, writes=name in WRITERS))

    def find(self, tensors: list[Any]) -> dict[int, tuple[int, int]]:
        """For each position that holds a sharded parameter, the number of its model and its own."""
        places: dict[int, tuple[int, int]] = {}
        for number, model in enumerate(self._state.models):
            if model in self._models and not model.guard.editing:
                order = {info: index for index, info in enumerate(model.params)}
                places |= {key: (number, order[info]) for key, info in model.params_by_id.items()}
        return {at: places[id(tensor)] for at, tensor in enumerate(tensors) if id(tensor) in places}

    def read(self, places: list[tuple[int, int]]) -> list[torch.Tensor]:
        return self._requests.ask(RankRequest(READ, "", places))

    def write(self, places: list[tuple[int, int]], values: list[torch.Tensor]) -> None:
        self._changed = dict(zip(places, values, strict=True))
        try:
            self._requests.ask(RankRequest(WRITE, "", places))
        finally:
            self._changed = {}

    def serve(self, request: RankRequest) -> Any:
        """Collective."""
        models, comm = self._state.models, self._state.comm
        pairs = [(models[number], models[number].params[index]) for number, index in request.argument]
        if request.kind == READ:
            return [nn.Parameter(_full(model, info), info.is_trained) for model, info in pairs]
        has_asked = self._changed.keys() == set(request.argument)
        source = comm.allgather_object(has_asked).index(True)
        values: dict[PreparedModel, dict[ParamInfo, torch.Tensor]] = {}
        for place, (model, info) in zip(request.argument, pairs, strict=True):
            value = (
                self._changed[place].detach()
                if has_asked
                else torch.empty(info.shape, dtype=info.master_dtype, device=comm.device)
            )
            comm.broadcast_(value, source)
            values.setdefault(model, {})[info] = value
        for model, weights in values.items():
            model.require_writable()
            model.assign(weights)
        return None


def _full(model: PreparedModel, info: ParamInfo) -> torch.Tensor:
    with model.unguarded(), torch.no_grad():
        return model.mesh.comm.gather_full(model.engine.masters[info]).to(info.master_dtype)


def _with_whole_weights(method: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        is_module = isinstance(parameters, nn.Module)
        tensors = list(parameters.parameters() if is_module else parameters)
        for adapter in list(_adapters):
            if found := adapter.find(tensors):
                break
        else:
            return method(self, parameters if is_module else tensors, *args, **kwargs)
        full_tensors = adapter.read(places := list(found.values()))
        for at, full in zip(found, full_tensors, strict=True):
            tensors[at] = full
        # `EMAModel` has other defaults when it is given a module.
        result = method(self, nn.ParameterList(tensors) if is_module else tensors, *args, **kwargs)
        if writes:
            adapter.write(places, full_tensors)
        return result

    call.takes_whole_weights = True  # type: ignore[attr-defined]
    return call
