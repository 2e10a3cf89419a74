"""Writes to weights that no interceptor sees: in a forward pass, or to parameters that are the master weights.

They take effect, and the next step or save checks that all ranks made the same.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from lockstep.errors import LockstepError, RankMismatchError, abridge
from lockstep.internals import tensor_data
from lockstep.internals.tensor_data import Intercepted, raw_data, set_raw_data, version_counter
from lockstep.internals.torch import outside_torch_functions, storage_id, version, versions
from lockstep.models.parameters import ParamInfo
from lockstep.ranks.agreement import ROUNDING
from lockstep.ranks.communicator import Communicator


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A number that tensors share which differ only by rounding. The sum shows shifts that the norm would miss."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.is_floating_point() else values.float()
    wide = torch.promote_types(values.dtype, torch.float32)
    norm = torch.linalg.vector_norm(values, dtype=wide)
    return norm + values.sum(dtype=wide) / (2 * math.sqrt(max(values.numel(), 1)))


def adopt_values(comm: Communicator, tensor: torch.Tensor, src: int, *, compares: bool = True) -> bool:
    """Overwrite `tensor` with that of `src`, unless that changes it by more than rounding on a rank. Collective."""
    theirs = tensor.to(comm.device, copy=True)
    comm.broadcast_(theirs, src)
    theirs = theirs.to(tensor.device)
    is_off = compares and bool((theirs - tensor).abs().max() > ROUNDING * theirs.abs().max())
    if any(flag for (flag,) in comm.roll_call("comparing a weight", [is_off])):
        return False
    tensor.copy_(theirs)
    return True


def different_writes_error(names: Iterable[str]) -> RankMismatchError:
    return RankMismatchError(
        f"The ranks have changed weights in different ways ({abridge(names)}): in the loop, in the optimizer, "
        "or in a layer that writes to its weights, as Embedding(max_norm=...) does. Nothing was updated or saved. "
        "Change weights inside `with strategy.edit(model):`, which gives all ranks the coordinator's values."
    )


def lost_write_error(names: Iterable[str]) -> LockstepError:
    return LockstepError(
        f"A weight was changed in a way that can't reach its master weights on this backend ({abridge(names)}): "
        "through an alias or a state dict that was kept from earlier, or by a layer that tensor or expert parallelism "
        "has split. Make the change after step, on the parameter itself or inside `with strategy.edit(model):`."
    )


class WriteCounter:
    """Counts the writes to a tensor and its views, and keeps no memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._counter = version_counter(tensor)
        self._seen = version(self._counter)

    def was_written(self) -> bool:
        """Since the last call."""
        before, self._seen = self._seen, version(self._counter)
        return self._seen != before


class DataAlias(WriteCounter):
    """One result of `data`, which has a version counter of its own."""

    def __init__(self, info: ParamInfo, alias: torch.Tensor) -> None:
        super().__init__(alias)
        self.info, self.alias = info, weakref.ref(alias)


class WriteWatch:
    """Tells which of some tensors have been written to, also through `data`."""

    def __init__(
        self, params: list[ParamInfo], tensors: list[torch.Tensor], *, may_move: bool = False
    ) -> None:
        """With `may_move`, assigning to `data` gives a tensor other memory. Otherwise the values are copied."""
        self.params, self.tensors = params, tensors
        self.aliases: list[DataAlias] = []
        # Those that were given another shape or type.
        self.reshaped: set[ParamInfo] = set()
        self._may_move = may_move
        self._assigned: list[ParamInfo] = []
        self._versions = versions(tensors)
        self._by_storage: dict[int | None, list[int]] | None = None
        self._by_id: dict[int, ParamInfo] | None = None
        tensor_data.listeners.append(self)

    def close(self) -> None:
        tensor_data.listeners.remove(self)

    def take(self) -> list[ParamInfo]:
        """Those that were written to since the last call."""
        before, self._versions = self._versions, versions(self.tensors)
        written = self.take_through_data()
        if before != self._versions:
            written += [
                info for info, old, new in zip(self.params, before, self._versions, strict=True) if old != new
            ]
        return list(dict.fromkeys(written))

    def take_through_data(self) -> list[ParamInfo]:
        written, self._assigned = self._assigned, []
        if self.aliases:
            written += [each.info for each in self.aliases if each.was_written()]
            self.aliases = [each for each in self.aliases if each.alias() is not None]
        return written

    def forget(self, info: ParamInfo) -> None:
        """Its write has been dealt with."""
        index = self.params.index(info)
        self._versions[index] = versions([self.tensors[index]])[0]

    def on_alias(self, alias: torch.Tensor) -> None:
        if self._by_storage is None:
            self._by_storage = {}
            for index, tensor in enumerate(self.tensors):
                self._by_storage.setdefault(storage_id(tensor), []).append(index)
        sharing = self._by_storage.get(key, ()) if (key := storage_id(alias)) else ()
        for index in sharing:
            # Under ZeRO, the parameters lie side by side in one buffer.
            tensor = self.tensors[index]
            is_within = len(sharing) == 1 or 0 <= alias.data_ptr() - tensor.data_ptr() < tensor.nbytes
            # An engine may have freed that memory since.
            if is_within and storage_id(tensor) == key:
                if len(self.aliases) > 4 * len(self.tensors):
                    self._assigned = list(dict.fromkeys(self.take_through_data()))
                self.aliases.append(DataAlias(self.params[index], alias))

    def on_assignment(self, tensor: torch.Tensor, value: torch.Tensor) -> bool:
        self._by_id = self._by_id or dict(zip(map(id, self.tensors), self.params, strict=True))
        if (info := self._by_id.get(id(tensor))) is None or isinstance(tensor, Intercepted):
            return False
        value = value.detach().clone() if isinstance(value, Intercepted) else value
        with outside_torch_functions():
            if (storage_id(value), value.data_ptr(), value.stride(), value.shape) == (
                storage_id(tensor),
                tensor.data_ptr(),
                tensor.stride(),
                tensor.shape,
            ):
                return True
            self._assigned.append(info)
            if value.shape != tensor.shape or (self._may_move and value.dtype != tensor.dtype):
                self.reshaped.add(info)
            if self._may_move or info in self.reshaped:
                self._by_storage = None
                set_raw_data(tensor, value)
                return True
            # In plain PyTorch they would keep the old values, which a swap for an average puts back.
            for each in self.aliases:
                if each.info is info and (alias := each.alias()) is not None and alias is not value:
                    set_raw_data(alias, alias.clone())
            raw_data(tensor).copy_(value.clone())
        return True


class FormerMemory:
    """The memory that weights had before `prepare`, as far as the user's aliases keep it alive."""

    def __init__(self, params: Iterable[ParamInfo], device: torch.device) -> None:
        # In plain PyTorch too, a move or a cast would leave an alias behind.
        staying = [
            info for info in params if type(info.given) is torch.nn.Parameter and info.given.device == device
        ]
        self._storages: dict[str, tuple[Callable[[], Any], torch.dtype]] = {
            info.name: (weakref.ref(info.given.untyped_storage()), info.given.dtype)
            for info in staying
            if info.given.layout == torch.strided and info.numel
        }
        self._fingerprints: dict[str, torch.Tensor] = {}

    def note_values(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Once the engine has placed the `parameters`."""
        with outside_torch_functions():
            for name, (storage, _) in list(self._storages.items()):
                if storage() is None or storage() is parameters[name].untyped_storage():
                    del self._storages[name]
        self._fingerprints = self._measure()

    def add(self, earlier: "FormerMemory") -> None:
        self._storages |= earlier._storages
        self._fingerprints |= earlier._fingerprints

    def _measure(self) -> dict[str, torch.Tensor]:
        alive = {
            name: (storage, dtype)
            for name, (ref, dtype) in self._storages.items()
            if (storage := ref()) is not None
        }
        return {
            name: fingerprint(torch.empty(0, dtype=dtype, device=storage.device).set_(storage)).nan_to_num()
            for name, (storage, dtype) in alive.items()
        }

    def written(self) -> list[str]:
        return [
            name for name, now in self._measure().items() if not torch.allclose(now, self._fingerprints[name])
        ]

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._storages.pop(name, None)
