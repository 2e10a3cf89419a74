"""Models and optimizers that arrive in any order, and are then used as in plain PyTorch."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.checkpointing import trained_only
from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.errors import ConfigError
from lockstep.integrations.bridge import splitting
from lockstep.internals.torch import uncompiled
from lockstep.models.kinds import (
    adapter_configs,
)
from lockstep.parallel.tensor.plans import TensorPlanError
from lockstep.patches import Hook, Patches
from lockstep.ranks.requests import Endpoint, Handler, RequestKind
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.training.external_loop import ExternalLoop
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.step import StepResult

# A model may come to a second Trainer or Accelerator.
_bridges: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Group:
    """What the strategy knows as one model: one of the script's, or several that share an optimizer."""

    members: list[nn.Module]
    optimizers: list[Optimizer]
    # The one member, or a container of them.
    module: nn.Module


class Bridge:
    """A model waits, unprepared, for its optimizers: until it is first called, or until `prepare_pending` is."""

    def __init__(self, strategy: DistributedStrategy) -> None:
        self.loop = ExternalLoop(strategy.training)
        if strategy.config.sequence_parallel_size > 1 or self.loop.steps_in_its_own_way:
            raise ConfigError(
                "Sequence parallelism and ZenFlow need Lockstep's own loop, and can't run under another library's. "
                "Leave them out, or see docs/migrating.md."
            )
        if strategy.config.pipeline_parallel_size > 1:
            raise ConfigError(splitting.NO_PIPELINE)
        self.strategy = strategy
        self.groups: list[Group] = []
        self.requests = self.loop.requests
        self._waiting: dict[nn.Module, Patches] = {}
        self._optimizers: list[Optimizer] = []
        self.replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._gather = self.served(RequestKind.INFERENCE, self._gather_for_some)
        self.loop.on_shutdown(self._leave)

    def served(self, kind: RequestKind, handler: Handler) -> Endpoint:
        """A call that any ranks may make, and that runs `handler` on all."""
        return self.requests.register(kind, handler, Patches(), is_served=True)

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
        held = set(map(id, parameters_of(optimizer)))
        for group in list(self.groups):
            if not held.isdisjoint(map(id, group.module.parameters())):
                # The model was evaluated before it had an optimizer, or has begun to train with another.
                self.dissolve(group)
                for member in group.members:
                    self.add_model(member)
                for earlier in group.optimizers:
                    # A new optimizer for the same parameters begins a new phase of training.
                    is_replaced = not held.isdisjoint(map(id, parameters_of(earlier)))
                    self.replaced.add(earlier) if is_replaced else self._optimizers.append(earlier)
        self.replaced.discard(optimizer)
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
        module = (
            members[0] if len(members) == 1 else nn.ModuleDict({str(n): m for n, m in enumerate(members)})
        )
        modes = {part: part.training for part in module.modules()}
        # A third party's strategy may not know the keyword.
        plan: Any = {"tp_plan": splitting.own_plan(members)} if self.loop.mesh.tensor.size > 1 else {}
        try:
            with self.loop.preparing():
                if optimizers:
                    self.strategy.prepare(
                        module, optimizers if len(optimizers) > 1 else optimizers[0], **plan
                    )
                else:
                    self.strategy.prepare_eval(module, **plan)
        except TensorPlanError as error:
            raise ConfigError(f"{error} {splitting.PLAN_NOTE}") from None
        for part, mode in modes.items():
            part.training = mode
        self.groups.append(group := Group(members, optimizers, module))
        for member in members:
            _bridges[member] = weakref.ref(self)
        self.loop.extend(module, functools.partial(self._patch, group))
        if self.strategy.is_model_parallel():
            self.loop.follow_replaced_forward(module)
        if self.strategy.is_model_parallel() and self.strategy.size() > 1:
            self.loop.before_calls(module, functools.partial(self._before_call, group))

    def _patch(self, group: Group, patches: Patches) -> None:
        splitting.sync_metrics_over_data_ranks(self.loop.mesh, group.module, patches)
        # As in plain PyTorch, each of them drops only its own gradients.
        members = [member for member in group.members if group.optimizers and member is not group.module]
        owner: Any
        for owner in (*group.optimizers, *members):
            patches.replace(owner, "zero_grad", functools.partial(self.loop.zero_grad, owner))

    def group_of(self, model: nn.Module) -> Group | None:
        return next((group for group in self.groups if uncompiled(model) in group.members), None)

    def dissolve(self, group: Group) -> None:
        """Its models are plain again, with their whole weights. Collective."""
        self.requests.sync()
        self.loop.dissolve(group.module)
        self.groups.remove(group)

    def forget(self, group: Group) -> None:
        self.groups.remove(group)
        self.strategy.release(group.module)

    # Training

    def backward(self, loss: torch.Tensor, share: float = 1.0, *, retain_graph: bool = False) -> None:
        """Gradients are averaged over the ranks, as under DDP."""
        self.prepare_pending()
        if not self.loop.trains:
            raise ConfigError(
                "backward found no model with an optimizer. Prepare the optimizer with its model."
            )
        if not self.strategy.is_model_parallel() and not self.loop.is_mid_update():
            self.requests.sync()
        if self.loop.mesh.tensor.size > 1 and not self.loop.is_mid_update():
            # Reading the loss waits for the device, so it is done once in an update.
            splitting.require_same_loss(self.loop.mesh, loss)
        self.requests.go_on()
        self.strategy.backward(loss, share=share, retain_graph=retain_graph)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        self.prepare_pending()
        group = self.group_of(model)
        return self.strategy.no_sync(group.module) if group and group.optimizers else contextlib.nullcontext()

    def step(self, optimizer: Optimizer) -> StepResult:
        if optimizer in self.replaced:
            raise ConfigError(
                "An optimizer that was prepared later has taken over parameters of this one. Give each parameter to "
                "one optimizer at a time, or prepare this one again to go back to it."
            )
        self.prepare_pending()
        return self.loop.step(optimizer, self.strategy.config.max_grad_norm)

    def clip_by_norm(self, tensors: Any, limit: float, order: float = 2.0) -> torch.Tensor:
        self.prepare_pending()
        return self.loop.clip_by_norm(tensors, float(limit), float(order))

    def clip_by_value(self, tensors: Any, limit: float) -> None:
        self.prepare_pending()
        self.loop.clip_by_value(tensors, float(limit))

    # Calls on some ranks only

    def _before_call(self, group: Group, name: str) -> None:
        # In one model's pass, the ranks may call different others, just as they may skip blocks.
        if self.loop.is_in_collective_pass():
            return
        if torch.is_grad_enabled() and group.optimizers:
            self.requests.sync()
            self.requests.go_on()
        elif not self.loop.is_gathered(group.module):
            self._gather(f"a call of {name}", (self.groups.index(group), name), if_alone=True)

    def _gather_for_some(self, call: tuple[int, str], askers: list[int]) -> None:
        splitting.require_whole_groups(self.loop.mesh, askers)
        self.requests.until_synced.enter_context(self.strategy.gathered(self.groups[call[0]].module))

    # Checkpoints

    def parts(self, groups: Iterable[Group] | None = None) -> dict[str, Any]:
        """The models and optimizers, under the names that Accelerate gives their files."""
        self.prepare_pending()
        groups = self.groups if groups is None else list(groups)
        trained = [group for group in groups if group.optimizers]
        models = [as_part(group) for group in groups]
        return numbered("model", models) | numbered("optimizer", [group.optimizers for group in trained])

    def save(self, parts: Mapping[str, Any], path: Any, step: int = 0) -> None:
        with self.loop.ignoring_gradients():
            self.loop.handle(parts).save(path, step)

    def load(
        self, parts: Mapping[str, Any], path: Any, only: list[str] | None = None, optional: Any = ()
    ) -> int:
        """From Lockstep's checkpoint, or from the library's own."""
        self.requests.sync()
        handle = self.loop.handle(parts)
        if is_foreign(path):
            return handle.load_foreign(path, only=only, optional=optional)
        return handle.load(path, only=only)


def as_part(group: Group) -> Any:
    module = group.module
    return trained_only(module) if group.optimizers and adapter_configs(module) else module


def numbered(kind: str, things: Iterable[Any]) -> dict[str, Any]:
    return {f"{kind}_{number}" if number else kind: thing for number, thing in enumerate(things)}


def make_plain(model: nn.Module) -> None:
    """If a bridge has prepared it. Collective."""
    bridge = _bridges[model]() if model in _bridges else None
    if bridge and not bridge.loop.is_over and (group := bridge.group_of(model)):
        bridge.dissolve(group)


def prepared_relatives(model: nn.Module) -> list[nn.Module]:
    """Other prepared models that have modules of this one, as after peft has wrapped or unwrapped a model."""
    own = set(model.modules())
    return [other for other in list(_bridges) if other is not model and not own.isdisjoint(other.modules())]
