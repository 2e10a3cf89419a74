"""A model's distinct parameters, and the types in which each is kept and used."""

import dataclasses
from collections.abc import Collection

import torch
from torch import nn

from lockstep.deferred import Deferred
from lockstep.errors import ConfigError
from lockstep.host_memory import LARGE, blank, give_back_free_pages
from lockstep.internals.torch import copy_gradient_hooks, own_parameters, put_parameter
from lockstep.ranks.team import Team
from lockstep.shards import Shard
from lockstep.transfers import pin_together

HALF_TYPES = (torch.bfloat16, torch.float16)
COMPUTE_TYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(kw_only=True, eq=False)
class Slot:
    """One parameter, with every place where the model holds it. Tied weights share a slot."""

    names: list[str]
    places: list[tuple[nn.Module, str]]
    # The object that the user's model came with, which an optimizer may hold.
    given: nn.Parameter
    # The same, unless that was deferred. FSDP puts yet another in its places.
    parameter: nn.Parameter
    shape: tuple[int, ...]
    is_trained: bool
    arrival_dtype: torch.dtype
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    # Whether it rests in a pinned buffer beside the other parameters of its block.
    is_pinned: bool = False
    _set_aside: torch.Tensor | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    def current(self) -> torch.Tensor:
        module, attribute = self.places[0]
        return own_parameters(module)[attribute]

    def put(self, tensor: torch.Tensor) -> None:
        for module, attribute in self.places:
            put_parameter(module, attribute, tensor)

    def arrive(self, team: Team, device: torch.device) -> None:
        """Give the parameter the coordinator's value, on `device` and in its master type. Collective."""
        self._hold(_from_coordinator(self.parameter, team).to(device, self.master_dtype))

    def vacate(self, device: torch.device, dtype: torch.dtype) -> None:
        """Put the value aside for `deliver`. The blank that an engine then shards is never written to."""
        self._set_aside = self.parameter.data
        self._hold(blank(self.shape, dtype, device))

    def deliver(self, team: Team, master: Shard) -> None:
        """Fill this rank's part with the coordinator's value. Collective."""
        value, self._set_aside = self._set_aside, None
        assert value is not None
        master.fill_from(_from_coordinator(value, team))
        if self.numel >= LARGE:
            give_back_free_pages()

    def restore(self) -> None:
        """Undo `vacate`, after an engine failed to start."""
        if self._set_aside is not None:
            if self.parameter is self.given:
                self.given.data = self._set_aside
                vars(self.given).clear()
            self.put(self.given)

    def _hold(self, data: torch.Tensor) -> None:
        if isinstance(self.parameter, Deferred):
            self.parameter = nn.Parameter(data, self.is_trained)
            copy_gradient_hooks(self.given, self.parameter)
            self.put(self.parameter)
        self.parameter.grad = None
        self.parameter.data = data
        self.parameter.requires_grad_(self.is_trained)


def pin_block(slots: list[Slot]) -> None:
    """Move offloaded parameters into pinned memory. Subclasses, as quantized weights are, move themselves."""
    plain = [slot for slot in slots if type(slot.parameter) is nn.Parameter]
    for slot, pinned in zip(plain, pin_together([slot.parameter.data for slot in plain]), strict=True):
        slot.parameter.data, slot.is_pinned = pinned, True


def _from_coordinator(tensor: torch.Tensor, team: Team) -> torch.Tensor:
    if not isinstance(tensor, Deferred):
        value = tensor.data.to(team.device)
    elif team.rank == 0:
        value = tensor.compute().to(team.device)
    else:
        value = blank(tensor.shape, tensor.dtype, team.device)
    team.broadcast_(value)
    return value


def find_slots(model: nn.Module, optimized: Collection[int], compute: torch.dtype) -> list[Slot]:
    """`optimized` holds the ids of the optimizer's parameters. All others count as frozen."""
    slots: dict[int, Slot] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if id(parameter) not in slots:
                is_trained = parameter.requires_grad and id(parameter) in optimized
                slots[id(parameter)] = _new_slot(name, parameter, is_trained, compute)
            slots[id(parameter)].names.append(name)
            slots[id(parameter)].places.append((module, name.rpartition(".")[2]))
    return list(slots.values())


def _new_slot(name: str, parameter: nn.Parameter, is_trained: bool, compute: torch.dtype) -> Slot:
    if nn.parameter.is_lazy(parameter):
        raise ConfigError(f"The parameter {name} has no shape yet. Run one batch through the model first.")
    if parameter.is_meta:
        raise ConfigError(
            f"The parameter {name} is on the meta device and has no values. Build the model inside "
            "`with strategy.init_context(lazy=True):` in place of the meta device."
        )
    arrival = parameter.dtype
    # As under autocast, doubles and integers are left alone.
    follows_precision = arrival in (*HALF_TYPES, torch.float32)
    return Slot(
        names=[],
        places=[],
        given=parameter,
        parameter=parameter,
        shape=tuple(parameter.shape),
        is_trained=is_trained,
        arrival_dtype=arrival,
        master_dtype=torch.float32 if is_trained and follows_precision else arrival,
        compute_dtype=compute if follows_precision else arrival,
    )
