"""One load of a `Trainer`, in the order of Lightning's DDP: the weights before `setup`, the optimizers after it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.checkpointing.foreign.layouts import is_foreign, read_values
from lockstep.checkpointing.parts.state_dict import StateDictOf
from lockstep.integrations.lightning.shared import Connection
from lockstep.integrations.lightning.stored import HYPERPARAMETERS, StoredCheckpoint, read_now
from lockstep.internals.torch import plain_name, plain_prefix
from lockstep.models.kinds import is_four_bit


class Resume:
    def __init__(self, connection: Connection, module: Any, path: Any) -> None:
        self._connection, self._module, self._path = connection, module, path
        # That of Lightning's FSDP or DeepSpeed strategy, whose hooks see no weights either.
        self.is_foreign_folder = False
        self._stored: StoredCheckpoint | None = None
        # Each optimizer's unread state, and its groups before any hook.
        self._originals: list[tuple[Any, list[dict[str, Any]]]] = []
        # The weights that only the prepared model can hold, with the types to which the plain one has rounded them.
        self._exact: dict[str, tuple[Any, torch.dtype | None]] = {}

    @property
    def _is_fitting(self) -> bool:
        return self._module.trainer.state.fn == "fit"

    def read_folder(self, weights_only: bool | None) -> dict[str, Any]:
        if is_foreign(self._path):
            self.is_foreign_folder = True
            return read_values(self._path)
        comm = self._connection.bridge.loop.mesh.comm if self._connection.is_running else None
        self._stored = StoredCheckpoint(self._path, comm)
        checkpoint = self._stored.read_for_trainer(weights_only, optional=HYPERPARAMETERS)
        if "optimizer" in self._stored.part_names:
            states = checkpoint["optimizer_states"]
            self._originals = [(each["state"], copy.deepcopy(each["param_groups"])) for each in states]
        return checkpoint

    # Weights

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        if self.is_foreign_folder:
            return
        module, state = self._module, copy.copy(checkpoint["state_dict"])
        for name, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
            if name not in state and plain_name(name) in state:
                # Lockstep's own names have no mark of `torch.compile`.
                state[name] = state.pop(plain_name(name))
        for name, parameter in module.named_parameters():
            saved = state.get(name)
            if (
                torch.is_tensor(saved)
                and saved.itemsize > parameter.itemsize
                and saved.shape == parameter.shape
            ):
                self._exact[plain_name(name)] = saved, parameter.dtype
        packed = tuple(
            f"{plain_prefix(path)}weight" for path, layer in module.named_modules() if is_four_bit(layer)
        )
        # A 4-bit layer can't load what it saves.
        self._exact |= {
            plain_name(key): (state.pop(key), None)
            for key in list(state)
            if plain_name(key).startswith(packed)
        }
        if packed:
            problems = module.load_state_dict(state, strict=False)
            missing = [key for key in problems.missing_keys if plain_name(key) not in self._exact]
            if strict and (missing or problems.unexpected_keys):
                raise RuntimeError(f"Missing keys: {missing}. Unexpected keys: {problems.unexpected_keys}.")
        else:
            module.load_state_dict(state, strict=strict)

    def after_setup(self) -> None:
        if self.is_foreign_folder:
            bridge = self._connection.bridge
            parts = bridge.parts([bridge.group_of(self._module)])  # type: ignore[list-item]
            bridge.load(parts, self._path, list(parts) if self._is_fitting else ["model"])
        elif not self._is_fitting:
            self._load_exact_weights()

    def _load_exact_weights(self) -> None:
        """Master weights are wider than a model that is built in half precision. A hook's own values stay."""
        exact, self._exact = self._exact, {}
        if exact:
            strategy = self._connection.bridge.strategy
            self._connection.sync()
            state = strategy.full_state_dict(self._module)
            for key, (saved, dtype) in exact.items():
                if key in state and (
                    dtype is None or torch.equal(state[key].to(dtype), saved.cpu().to(dtype))
                ):
                    state[key] = saved
            strategy.load_full_state_dict(self._module, state)

    # Optimizers

    def load_optimizers(self, optimizers: list[Optimizer], states: Any) -> None:
        bridge, states = self._connection.bridge, list(states)
        bridge.requests.sync()
        is_sharded = all(bridge.strategy.allgather_object(self._can_load_shards(optimizers, states)))
        if self._stored:
            # This also restores the RNG state and the loss scale.
            parts = {"model": StateDictOf(self._module)} | ({"optimizer": optimizers} if is_sharded else {})
            bridge.load(parts, self._path)
            self._stored.require_unchanged()
        if is_sharded:
            live = [group for optimizer in optimizers for group in optimizer.param_groups]
            given = [group for state in states for group in state["param_groups"]]
            saved = [group for _, groups in self._originals for group in groups]
            for ours, edited, original in zip(live, given, saved, strict=True):
                ours.update(
                    {key: value for key, value in edited.items() if repr(value) != repr(original.get(key))}
                )
        else:
            bridge.loop.refresh(self._module)
            for optimizer, state in zip(optimizers, states, strict=False):
                optimizer.load_state_dict(read_now(state))
        self._load_exact_weights()

    def _can_load_shards(self, optimizers: list[Optimizer], states: list[Any]) -> bool:
        """Whether no hook has used the state, and its names are the live ones, which pruning may have changed."""
        if not (self._stored and self._originals and len(optimizers) == len(states) == len(self._originals)):
            return False
        for state, (original, groups) in zip(states, self._originals, strict=True):
            members = [
                [group["params"] for group in each] for each in (state.get("param_groups", []), groups)
            ]
            if state.get("state") is not original or original.was_used or members[0] != members[1]:
                return False
        names = {id(parameter): plain_name(name) for name, parameter in self._module.named_parameters()}
        live = [
            {names.get(id(p)) for p in group["params"]} for each in optimizers for group in each.param_groups
        ]
        return live == [set(group["params"]) for group in self._stored.document("optimizer")["groups"]]
