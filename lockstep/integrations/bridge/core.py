"""Models and optimizers that arrive in any order, and are then used as in plain PyTorch."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.checkpointing import CheckpointHandle, trained_only
from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.errors import ConfigError
from lockstep.integrations.bridge import clipping, diffusers_ema, splitting
from lockstep.integrations.bridge.requests import RankRequest, RequestServer
from lockstep.integrations.bridge.weights import FullStateDict
from lockstep.internals.torch import uncompiled
from lockstep.models.kinds import (
    adapter_configs,
)
from lockstep.parallel.tensor.plans import TensorPlanError
from lockstep.patches import Hook, Patches, patched
from lockstep.strategies.backends.base import EntryPoint
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.step import StepResult, StepState

SAVE, WEIGHTS, INFERENCE = 1, 2, 3

# A model may come to a second Trainer or Accelerator.
_bridges: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Group:
    """What the strategy knows as one model: one of the script's, or several that share an optimizer."""

    members: list[nn.Module]
    optimizers: list[Optimizer]
    prepared: PreparedModel

    def prefix_of(self, member: nn.Module) -> str:
        return f"{self.members.index(member)}." if len(self.members) > 1 else ""


class Bridge:
    """A model waits, unprepared, for its optimizers: until it is first called, or until `prepare_pending` is."""

    def __init__(self, strategy: DistributedStrategy) -> None:
        if strategy.config.sequence_parallel_size > 1 or strategy.training.backend.keeps_own_weights:
            raise ConfigError(
                "Sequence parallelism and ZenFlow need Lockstep's own loop, and can't run under another library's. "
                "Leave them out, or see docs/migrating.md."
            )
        if strategy.config.pipeline_parallel_size > 1:
            raise ConfigError(splitting.NO_PIPELINE)
        self.strategy = strategy
        self.groups: list[Group] = []
        # What `favour("save", ...)` runs on every rank.
        self.save_together: Callable[[Any], Any] = bool
        self._state = strategy.training
        self._waiting: dict[nn.Module, Patches] = {}
        self._optimizers: list[Optimizer] = []
        self._waits_to_call_model = False
        # An optimizer may have been built on what FSDP held in place of a parameter.
        self._former_shards = WeakIdKeyDictionary()
        self.requests = RequestServer(self._state.comm, self._serve)
        self._ema_adapter = diffusers_ema.DiffusersEmaAdapter(self._state, self.requests)
        self._state.on_shutdown(self._leave)

    def _leave(self) -> None:
        if sys.exception() is None and not hasattr(sys, "last_value"):
            self.requests.sync()

    # Set-up

    def add_model(self, model: nn.Module) -> None:
        model = uncompiled(model)
        if model in self._waiting or self.group_of(model):
            return
        make_plain(model)
        if not self.strategy.is_model_parallel():
            model.to(self.strategy.device)
        parts = [
            part for part in model.modules() if part is model or any(True for _ in part.parameters(False))
        ]
        hook = Hook(lambda module, args, kwargs: self.prepare_pending())
        patches = self._waiting[model] = Patches()
        for part in parts[1:]:
            patches.add_hook(part.register_forward_pre_hook(hook, with_kwargs=True))
        # Not a hook, since `forward` has been looked up by the time that one runs.
        patches.replace(model, "forward", functools.partial(self._first_call, model))

    def _first_call(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.prepare_pending()
        return model.forward(*args, **kwargs)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers or any(optimizer in group.optimizers for group in self.groups):
            return
        for group in list(self.groups):
            params = [group.prepared.find_param(tensor) for tensor in parameters_of(optimizer)]
            if any(params) and group.optimizers:
                raise ConfigError(
                    "This optimizer came after its model had begun to train with another. Prepare all of a model's "
                    "optimizers before its first call."
                )
            if any(params):
                # The model was evaluated before it had an optimizer.
                for info in group.prepared.params:
                    if (shard := group.prepared.engine.parameter_at_rest(info)) is not info.parameter:
                        self._former_shards[shard] = info.parameter
                self.dissolve(group)
                self.add_model(group.members[0])
        for each in optimizer.param_groups:
            each["params"] = [self._former_shards.get(p, p) for p in each["params"]]
        self._optimizers.append(optimizer)

    def prepare_pending(self, *, only_complete: bool = False) -> None:
        """Prepare what waits. With `only_complete`, just models whose trainable parameters all have an optimizer."""
        for members, optimizers in self._clusters():
            held = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
            own = {id(p): p.requires_grad for member in members for p in member.parameters()}
            is_complete = (
                held and held <= own.keys() and all(key in held for key, trains in own.items() if trains)
            )
            if members and (is_complete or not only_complete):
                self._prepare(members, optimizers)

    def _clusters(self) -> list[tuple[list[nn.Module], list[Optimizer]]]:
        """Models and optimizers that have parameters in common."""
        things: list[Any] = [*self._waiting, *self._optimizers]
        clusters: list[tuple[set[int], list[Any]]] = []
        for thing in things:
            ids = set(map(id, thing.parameters() if isinstance(thing, nn.Module) else parameters_of(thing)))
            joined = [cluster for cluster in clusters if cluster[0] & ids]
            clusters = [cluster for cluster in clusters if not cluster[0] & ids]
            clusters.append((ids.union(*(c[0] for c in joined)), [thing, *(t for c in joined for t in c[1])]))
        ordered = sorted(
            (sorted(members, key=things.index) for _, members in clusters), key=lambda c: things.index(c[0])
        )
        return [
            ([t for t in c if isinstance(t, nn.Module)], [t for t in c if isinstance(t, Optimizer)])
            for c in ordered
        ]

    def freeze(self, model: nn.Module) -> None:
        """Prepare a model that will have no optimizer, now. Collective."""
        self.add_model(model)
        if uncompiled(model) in self._waiting:
            self._prepare([uncompiled(model)], [])

    def _prepare(self, members: list[nn.Module], optimizers: list[Optimizer]) -> None:
        for member in members:
            self._waiting.pop(member).undo()
        self._optimizers = [each for each in self._optimizers if each not in optimizers]
        full = members[0] if len(members) == 1 else nn.ModuleDict({str(n): m for n, m in enumerate(members)})
        modes = {module: module.training for module in full.modules()}
        # A third party's strategy may not know the keyword.
        plan: Any = {"tp_plan": splitting.own_plan(members)} if self._state.mesh.tensor.size > 1 else {}
        try:
            with self._state.bridged():
                if optimizers:
                    self.strategy.prepare(full, optimizers if len(optimizers) > 1 else optimizers[0], **plan)
                else:
                    self.strategy.prepare_eval(full, **plan)
        except TensorPlanError as error:
            raise ConfigError(f"{error} {splitting.PLAN_NOTE}") from None
        for module, mode in modes.items():
            module.training = mode
        group = Group(members, optimizers, self._state.model(full, "prepare(model)"))
        self.groups.append(group)
        patches = group.prepared.patches
        splitting.sync_metrics_over_data_ranks(self._state.mesh, full, patches)
        if self.strategy.is_model_parallel() and self.strategy.size() > 1:
            group.prepared.router.before_call = functools.partial(self._before_call, group)
        if self.strategy.is_model_parallel():
            self._ema_adapter.add(group.prepared)
        update: Any = self._state.find_update(full)
        for optimizer in optimizers:
            patches.replace(optimizer, "zero_grad", functools.partial(self._zero, update, optimizer))
        for member in members:
            _bridges[member] = weakref.ref(self)
            if update and member is not full:
                patches.replace(member, "zero_grad", functools.partial(self._zero, update, member))
            if not group.prepared.engine.parameters_are_masters:
                fetch, store = (
                    functools.partial(self.state_dict, member),
                    functools.partial(self._load, member),
                )
                FullStateDict(member, patches, fetch, store)

    def group_of(self, model: nn.Module) -> Group | None:
        return next((group for group in self.groups if uncompiled(model) in group.members), None)

    def dissolve(self, group: Group) -> None:
        """Its models are plain again, with their whole weights. Collective."""
        self.requests.sync()
        self.forget(group, self._state.dissolve)

    def forget(self, group: Group, release: Callable[[PreparedModel], None] | None = None) -> None:
        self.groups.remove(group)
        (release or self._state.release)(group.prepared)

    # Training

    def backward(self, loss: torch.Tensor, share: float = 1.0, *, retain_graph: bool = False) -> None:
        """Gradients are averaged over the ranks, as under DDP."""
        self.prepare_pending()
        if not self._state.updates:
            raise ConfigError(
                "backward found no model with an optimizer. Prepare the optimizer with its model."
            )
        if not self.strategy.is_model_parallel() and not self._state.is_mid_update():
            self.requests.sync()
        if self._state.mesh.tensor.size > 1 and not self._state.is_mid_update():
            # Reading the loss waits for the device, so it is done once in an update.
            splitting.require_same_loss(self._state.mesh, loss)
        self.strategy.backward(loss, share=share, retain_graph=retain_graph)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        self.prepare_pending()
        group = self.group_of(model)
        return (
            self.strategy.no_sync(group.prepared.module)
            if group and group.optimizers
            else contextlib.nullcontext()
        )

    def step(self, optimizer: Optimizer) -> StepResult:
        self.prepare_pending()
        update = self._state.update_of(optimizer, "prepare(model, optimizer), and then step()")
        only = self._state.live_optimizer(optimizer) if len(update.given) > 1 else None
        return self._state.step(update, self.strategy.config.max_grad_norm, only)

    def _zero(self, update: StepState, owner: Any, set_to_none: bool = True) -> None:
        tensors = owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner)
        is_all = owner is update.given[0] and len(update.given) == 1
        update.zero_grad() if is_all else update.zero_some(self._choose(tensors).get(update, set()))

    def clip_by_norm(self, tensors: Any, limit: float, order: float = 2.0) -> torch.Tensor:
        return clipping.clip_by_norm(self._state.comm, self._choose(tensors), float(limit), float(order))

    def clip_by_value(self, tensors: Any, limit: float) -> None:
        clipping.clip_by_value(self._choose(tensors), float(limit))

    def _choose(self, tensors: Any) -> clipping.Chosen:
        """Of parameters, or of what optimizers hold for them. Frozen and foreign ones have no gradient here."""
        self.prepare_pending()
        given = set(map(id, [tensors] if isinstance(tensors, torch.Tensor) else tensors))
        chosen = {}
        for update in self._state.updates:
            stepped = [pair for member in update.optimizer.members for pair in member.tensors.items()]
            params = {info for info, tensor in stepped if id(tensor) in given}
            if params := params | {info for key, info in update.model.params_by_id.items() if key in given}:
                chosen[update] = params
        return chosen

    # Calls on some ranks only

    def _before_call(self, group: Group, entry: EntryPoint) -> None:
        if torch.is_grad_enabled() and group.optimizers:
            self.requests.sync()
        elif not group.prepared.engine.is_gathered:
            with patched(self, "_waits_to_call_model", True):
                self.requests.ask(RankRequest(INFERENCE, entry.name, self.groups.index(group)), if_alone=True)

    def _serve(self, request: RankRequest, gathered: contextlib.ExitStack) -> Any:
        if request.kind == SAVE:
            return self.save_together(request.argument)
        if request.kind == diffusers_ema.WRITE:
            # Weights that were all-gathered for sampling would be stale.
            gathered.close()
        if request.kind in (diffusers_ema.READ, diffusers_ema.WRITE):
            return self._ema_adapter.serve(request)
        module = self.groups[request.argument].prepared.module
        if request.kind == WEIGHTS:
            return self.strategy.full_state_dict(module)
        splitting.require_whole_groups(self._state.mesh, self._waits_to_call_model)
        return gathered.enter_context(self.strategy.gathered(module))

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """With whole weights on the coordinator, which may ask alone. Where they are sharded, other ranks get none."""
        group = self.group_of(model)
        if group is None or group.prepared.engine.parameters_are_masters:
            return model.state_dict()
        state = self.requests.ask(RankRequest(WEIGHTS, "", self.groups.index(group)))
        prefix = group.prefix_of(uncompiled(model))
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    def _load(self, model: nn.Module, given: Mapping[str, Any], strict: bool) -> list[str]:
        """Returns the model's keys."""
        group: Any = self.group_of(model)
        prefix, prepared = group.prefix_of(model), group.prepared
        if prepared.guard.editing:
            type(model).load_state_dict(model, given, strict)
            return list(type(model).state_dict(model))
        self.requests.sync()
        state = {prefix + key: value for key, value in given.items()}
        keys = [*prepared.shards(), *prepared.aliases, *prepared.extra_state()]
        if prefix or not strict:
            full = self.strategy.full_state_dict(prepared.module)
            kept = {key: value for key, value in full.items() if not (strict and key.startswith(prefix))}
            state = kept | {key: value for key, value in state.items() if strict or key in full}
        self.strategy.load_full_state_dict(prepared.module, state)
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    # Checkpoints

    def parts(self, groups: Iterable[Group] | None = None) -> dict[str, Any]:
        """The models and optimizers, under the names that Accelerate gives their files."""
        self.prepare_pending()
        groups = self.groups if groups is None else list(groups)
        trained = [group for group in groups if group.optimizers]
        models = [as_part(group) for group in groups]
        return numbered("model", models) | numbered("optimizer", [group.optimizers for group in trained])

    def handle(self, parts: Mapping[str, Any]) -> CheckpointHandle:
        return CheckpointHandle(self._state, dict(parts))

    def save(self, parts: Mapping[str, Any], path: Any, step: int = 0) -> None:
        with self._ignoring_gradients():
            self.handle(parts).save(path, step)

    def load(
        self, parts: Mapping[str, Any], path: Any, only: list[str] | None = None, optional: Any = ()
    ) -> int:
        """From Lockstep's checkpoint, or from the library's own."""
        self.requests.sync()
        handle = self.handle(parts)
        if is_foreign(path):
            return handle.load_foreign(path, only=only, optional=optional)
        return handle.load(path, only=only)

    @contextlib.contextmanager
    def _ignoring_gradients(self) -> Iterator[None]:
        """These libraries save at any moment, and no gradients."""
        pending = [update for update in self._state.updates if update.is_pending]
        for update in pending:
            update.is_pending = False
        try:
            yield
        finally:
            for update in pending:
                update.is_pending = True


def as_part(group: Group) -> Any:
    module = group.prepared.module
    return trained_only(module) if group.optimizers and adapter_configs(module) else module


def numbered(kind: str, things: Iterable[Any]) -> dict[str, Any]:
    return {f"{kind}_{number}" if number else kind: thing for number, thing in enumerate(things)}


def make_plain(model: nn.Module) -> None:
    """If a script has prepared it. Collective."""
    bridge = _bridges[model]() if model in _bridges else None
    if bridge and not bridge.strategy.training.is_over and (group := bridge.group_of(model)):
        bridge.dissolve(group)
