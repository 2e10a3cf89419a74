"""A model after `prepare` or `prepare_eval`."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.deferred import not_deferring
from lockstep.errors import ConfigError, LockstepError, abridge
from lockstep.internals.torch import own_buffers, version
from lockstep.overrides import override
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, Plan, Role
from lockstep.strategies.models import guards
from lockstep.strategies.models.blocks import repeated_blocks, split_into_units
from lockstep.strategies.models.buffers import Buffers
from lockstep.strategies.models.entry import Entry
from lockstep.strategies.models.language_models import tune_language_models
from lockstep.strategies.models.offloaded import ComputeDeviceLabel
from lockstep.strategies.models.plain_copy import Blueprint
from lockstep.strategies.models.precision import adapt_layers
from lockstep.strategies.models.slots import COMPUTE_TYPES, HALF_TYPES, Slot, find_slots
from lockstep.strategies.models.transforms import checkpoint_activations, compile_blocks
from lockstep.transfers import wait_for_stream


def plan_model(module: nn.Module, optimizer: Optimizer | None, backend: Backend, *, offload: bool) -> Plan:
    """Check a model, and change nothing in it."""
    groups = optimizer.param_groups if optimizer else []
    optimized = {id(parameter) for group in groups for parameter in group["params"]}
    slots = find_slots(module, optimized, COMPUTE_TYPES[backend.config.mixed_precision])
    for slot in slots:
        owner = slot.places[0][0]
        if slot.is_trained and isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse:
            raise ConfigError(f"{slot.name} has sparse gradients, which can't be reduced. Use sparse=False.")
    units = split_into_units(slots, backend.blocks_to_shard(module))
    plan = Plan(
        module=module,
        slots=slots,
        units=units,
        optimizer=optimizer,
        offload=offload,
        team=backend.team,
        config=backend.config,
    )
    backend.check(plan)
    for adapter in backend.adapters:
        adapter.check(module)
    return plan


def describe_model(plan: Plan) -> dict[str, str]:
    """What must be equal on all ranks."""
    facts = {
        "/".join(
            slot.names
        ): f"{slot.shape} {slot.arrival_dtype} {'trained' if slot.is_trained else 'frozen'}"
        for slot in plan.slots
    }
    for path, module in plan.module.named_modules():
        for name, buffer in own_buffers(module).items():
            facts[f"{path}.{name}".removeprefix(".")] = f"{tuple(buffer.shape)} {buffer.dtype}"
    layers = abridge(dict.fromkeys(type(module).__name__ for module in plan.module.modules()), 40)
    order = f"checksum {zlib.crc32(' '.join(facts).encode()):x}"
    return facts | {"order of parameters": order, "layers": layers, "offload": str(plan.offload)}


class PreparedModel:
    """Joins the user's module, which stays the same object, to its engine."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.module = module = plan.module
        self.slots = plan.slots
        self.trained = plan.trained
        self._team = team = plan.team
        self._shards_weights = backend.shards_weights
        config = plan.config
        compute = COMPUTE_TYPES[config.mixed_precision]
        self.blueprint = Blueprint(module)
        self.buffers = Buffers(module, team)
        self.buffers.arrive()

        blocks = repeated_blocks(module)
        self._inner_changes = adapt_layers(module, team.device) if compute in HALF_TYPES else []
        if backend.shards_optimizer:
            self._inner_changes += guards.keep_recurrent_weights_in_place(module)
        for adapter in backend.adapters:
            self._inner_changes += adapter.apply(module)
        self._inner_changes += tune_language_models(module, compiles=config.compile)
        if config.compile:
            self._inner_changes += compile_blocks(module, blocks)
        if config.activation_checkpointing and self.trained:
            self._inner_changes += checkpoint_activations(module, blocks)
        try:
            with team.inside("prepare"), torch.inference_mode(False), not_deferring():
                self.engine = backend.create_engine(plan)
        except Exception:
            for slot in self.slots:
                slot.restore()
            for change in reversed(self._inner_changes):
                change.remove()
            raise
        self._entry = Entry(self.engine, compute, shards_weights=backend.shards_weights)
        sharded_blocks = [unit.block for unit in plan.units if unit.block and backend.shards_weights]
        self.call_order = self.engine.order
        self._outer_changes: list[Any] = [
            *self._entry.changes,
            *guards.note_calls(sharded_blocks, self.call_order),
        ]
        self._outer_changes.append(guards.guard_conversion(module, team.device))
        self._outer_changes += [
            ComputeDeviceLabel(slot.current(), team.device)
            for slot in self.slots
            if slot.current().device != team.device
        ]
        if not self.engine.parameters_are_masters:
            self._outer_changes += guards.guard_loading(module)
        if backend.shards_weights or any(slot.parameter.dtype != slot.master_dtype for slot in self.trained):
            self._outer_changes += guards.guard_partial_weights(module)
        # A change to these would not reach the masters.
        copies = (
            self.slots
            if backend.shards_weights
            else []
            if self.engine.parameters_are_masters
            else self.trained
        )
        self._watched = [s.parameter for s in copies if self.engine.masters[s].data is not s.parameter]
        self._versions = self._read_versions()
        self._list_buffers()

    def mark_forward_method(self, name: str) -> None:
        self._outer_changes.append(self._entry.add_method(self.module, name))

    def _list_buffers(self) -> None:
        """A module may have gained a buffer since the last time."""
        self.buffers.find_owners()
        self.aliases = {alias: slot.name for slot in self.slots for alias in slot.names[1:]}
        first_keys: dict[int, str] = {}
        buffers = self.buffers.persistent()
        for key, buffer in buffers.items():
            if first_keys.setdefault(id(buffer), key) != key:
                self.aliases[key] = first_keys[id(buffer)]
        self.buffer_names = frozenset(first_keys.values())
        self.arrival_dtypes = {slot.name: slot.arrival_dtype for slot in self.slots}
        self.arrival_dtypes |= {
            key: self.buffers.arrival_dtypes.get(key, buffers[key].dtype) for key in self.buffer_names
        }

    def find_slot(self, tensor: torch.Tensor) -> Slot | None:
        """By any of the objects that stand for a parameter."""
        leaves = dict(zip(self.trained, self.engine.taps.leaves, strict=True))
        for slot in self.slots:
            if any(
                tensor is known for known in (slot.given, slot.parameter, slot.current(), leaves.get(slot))
            ):
                return slot
        return None

    @contextlib.contextmanager
    def backward_pass(self, role: Role, factor: float) -> Iterator[None]:
        with self.engine.backward_pass(role), self.engine.taps.open(factor):
            if self.trained:
                with self._entry.inside():
                    yield
            else:
                yield

    def require_untouched(self) -> None:
        if self._read_versions() != self._versions:
            raise LockstepError(
                "A parameter was changed in place, but on this backend the model only holds a copy of the "
                "master weights, so the change would be lost. Use strategy.load_full_state_dict."
            )

    def publish_update(self, *, everything: bool = False) -> None:
        with self._team.inside("sharing new weights"):
            self.engine.publish(everything=everything)
        # As in plain PyTorch, a graph built on the old weights can no longer be differentiated.
        torch.autograd.graph.increment_version(self.engine.taps.leaves)
        self._versions = self._read_versions()

    def release(self) -> None:
        """Leave a whole model plain again. A sharded one is of no more use, and says so."""
        for change in reversed(self._outer_changes):
            change.remove()
        self.engine.release()
        for change in reversed(self._inner_changes):
            change.remove()
        if self._shards_weights:
            override(self.module, "forward", _refuse_released)

    def _read_versions(self) -> list[int]:
        return [version(parameter) for parameter in self._watched]

    # What a checkpoint needs: see `LiveModel`.

    def shards(self) -> dict[str, Shard]:
        team = self._team
        guards.require_same_parameters(self.module, self.slots)
        self._list_buffers()
        # The caller may write to offloaded weights, which an earlier pass may still be uploading.
        wait_for_stream(team.device)
        masters = self.engine.masters
        shards = {slot.name: masters[slot].like(masters[slot].data.data) for slot in self.slots}
        for key, buffer in self.buffers.persistent().items():
            if key not in self.aliases:
                shards[key] = Shard(
                    shape=tuple(buffer.shape), data=buffer.data, replica=team.rank, replicas=team.size
                )
        return shards

    def extra_state(self) -> dict[str, Any]:
        return {key: module.get_extra_state() for key, module in self._with_extra_state().items()}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for key, module in self._with_extra_state().items():
            module.set_extra_state(state[key])

    def publish(self) -> None:
        self.publish_update(everything=True)

    def _with_extra_state(self) -> dict[str, nn.Module]:
        return {
            f"{path}._extra_state".removeprefix("."): module
            for path, module in self.module.named_modules(remove_duplicate=False)
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }


def _refuse_released(*_: Any, **__: Any) -> NoReturn:
    raise LockstepError(
        "This model was sharded by a strategy that has released it or shut down. Take its weights before "
        "that, with strategy.full_state_dict, strategy.export or a checkpoint."
    )
