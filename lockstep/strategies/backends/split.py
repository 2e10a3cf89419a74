"""Any backend on a model that tensor, expert or pipeline parallelism has split.

The backend's engine gets this rank's parts as if they were the model. To all else, each parameter keeps its
logical shape, and a part is a box of it or an empty shard.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.errors import ConfigError
from lockstep.internals.torch import outside_subclasses, tensor_hooks
from lockstep.models.blocks import ShardingUnit, repeated_blocks
from lockstep.models.hooks import JointHooks
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import Holding, ParamRecord
from lockstep.parallel.expert.split import ExpertSplit
from lockstep.parallel.pipeline.placeholders import refuse_gradient
from lockstep.parallel.pipeline.schedule import Pipeline
from lockstep.parallel.pipeline.split import PipelineSplit
from lockstep.parallel.splits import ModelSplit, placement_of
from lockstep.parallel.tensor.split import TensorSplit
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.mesh import ParallelMesh
from lockstep.rng import CPU
from lockstep.shards import Box, Shard, cut_box
from lockstep.strategies.backends.base import (
    Backend,
    BackwardMode,
    Engine,
    EntryPoint,
    ModelPlan,
    SplitOptions,
)
from lockstep.strategies.backends.replicas import broadcast_gradients
from lockstep.strategies.backends.subgroup import SubgroupEngine


class SplitBackend(Backend):
    """Around the backend that was asked for, which spans the mesh's `gradient` dimension."""

    shards_optimizer = True
    shards_weights = True

    def __init__(self, inner: Backend, mesh: ParallelMesh) -> None:
        super().__init__(mesh.comm, inner.config)
        self.inner, self.mesh = inner, mesh
        self.uses_host_adam = inner.uses_host_adam
        self.pipeline = Pipeline(mesh) if mesh.pipeline.size > 1 else None

    def find_splits(self, model: nn.Module, options: SplitOptions) -> list[ModelSplit]:
        mesh, blocks = self.mesh, repeated_blocks(model)
        splits: list[ModelSplit] = []
        if mesh.tensor.size > 1:
            splits.append(
                TensorSplit(model, mesh, plan=options.tp_plan, blocks=blocks, compiles=self.config.compile)
            )
        if mesh.expert.size > 1:
            splits.append(ExpertSplit(model, mesh))
        if self.pipeline:
            splits.append(
                PipelineSplit(model, self.pipeline, blocks=blocks, blocks_per_stage=options.blocks_per_stage)
            )
        return splits

    def check(self, plan: ModelPlan) -> None:
        self.inner.check(plan)

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        return self.inner.blocks_to_shard(model)

    def backward_pass(
        self, loss: torch.Tensor, retain_graph: bool
    ) -> contextlib.AbstractContextManager[None]:
        return self.inner.backward_pass(loss, retain_graph)

    def create_engine(self, plan: ModelPlan) -> Engine:
        return SplitEngine(plan, self.inner)

    def close(self) -> None:
        self.inner.close()


class SplitEngine(Engine):
    parameters_are_masters = False
    shards_weights = True

    def __init__(self, plan: ModelPlan, backend: Backend) -> None:
        super().__init__(plan)
        mesh = self.mesh
        self._placements = {info: placement_of(info.given, plan.splits) for info in plan.params}
        self._parts = {info: part for info in plan.params if (part := self._keep_part(info))}
        groups: dict[Any, list[ParamInfo]] = {None: []}
        for info, part in self._parts.items():
            where = self._placements[info]
            key = where.holders and (
                where.holders,
                where.serves_other_ranks,
                info.is_trained and info.master_dtype,
            )
            groups.setdefault(key, []).append(part)
        self._main = main = backend.create_engine(self._plan_for(groups.pop(None), mesh.gradient.comm))
        # A stage with nothing to train has no engine that could tell.
        self.gradient_divisor = max(self.comm.allgather_object(main.gradient_divisor if main.trained else 1))
        self._engines = [main] + [
            SubgroupEngine(
                self._plan_for(parts, holders),
                gradient_divisor=self.gradient_divisor,
                serves_other_ranks=serves,
            )
            for (holders, serves, _), parts in groups.items()
        ]
        self._engine_of = {part: engine for engine in self._engines for part in engine.plan.params}
        self.masters = {info: self._master_of(info) for info in plan.params}
        places = {info: place for place, info in enumerate(self.trained)}
        self._places = {engine: [places[part] for part in engine.trained] for engine in self._engines}
        self.grad_hooks = JointHooks(len(places), {e.grad_hooks: own for e, own in self._places.items()})
        self.native, self.compute_weights = main.native, main.compute_weights
        self.order = main.order
        # The places of the trained parameters that the other ranks of the tensor-parallel group hold too.
        self._replicated = [
            place
            for info, place in places.items()
            if mesh.tensor.size > 1
            and self._placements[info].is_held
            and not self._placements[info].is_tensor_parallel
        ]
        self._sliced = [
            info for info in places if self._placements[info].box and self._placements[info].is_held
        ]
        self._gradients: list[torch.Tensor | None] | None = None
        self.can_gather = main.can_gather and not any(split.joins_every_pass for split in plan.splits)

    def _keep_part(self, info: ParamInfo) -> ParamInfo | None:
        where = self._placements[info]
        # The engine takes its values from the first of the ranks that it spans.
        is_first = (where.holders or self.mesh.gradient.comm).rank == 0
        part = info.keep_part(self.comm, where.box, needs_values=where.is_held and is_first)
        if where.is_tensor_parallel:
            part.padding = _largest_slice(info.shape, part.shape, self.mesh.tensor.size) - part.numel
        if not where.is_held:
            filling = math.nan if info.compute_dtype.is_floating_point else 0
            blank = torch.full((), filling, dtype=info.compute_dtype, device=self.comm.device)
            info.parameter.data = blank.expand(part.shape)
            if info.is_trained:
                self.plan.patches.add_hook(
                    info.parameter.register_hook(functools.partial(refuse_gradient, info.name))
                )
        return part if where.is_held else None

    def _plan_for(self, parts: list[ParamInfo], comm: Communicator) -> ModelPlan:
        own = {part: part for part in parts}
        units = [
            ShardingUnit(block=unit.block, params=[own[info] for info in unit.params if info in own])
            for unit in self.plan.units
        ]
        units = [unit for unit in units if unit.params or unit.block is None]
        return dataclasses.replace(self.plan, params=parts, units=units, comm=comm, splits=())

    def _master_of(self, info: ParamInfo) -> Shard:
        where, tensor = self._placements[info], self.mesh.tensor
        if not where.is_held:
            device = CPU if self.plan.config.offload_optimizer else self.comm.device
            return Shard(
                shape=info.shape, data=torch.empty(0, dtype=info.master_dtype, device=device), box=where.box
            )
        own = self._engine_of[info].masters[self._parts[info]]
        copy, copies = (0, 1) if where.is_tensor_parallel else (tensor.rank, tensor.size)
        return dataclasses.replace(
            own,
            shape=info.shape,
            data=own.data.detach(),
            box=where.box,
            replica=own.replica * copies + copy,
            replicas=own.replicas * copies,
            rank_stride=own.rank_stride * tensor.size,
        )

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(function, EntryPoint)

        def enter(inner: Callable[[], Any]) -> Any:
            for engine in self._engines[1:]:
                inner = functools.partial(engine.call, inner)
            return self._main.call(dataclasses.replace(function, function=inner))

        outer: Any = enter
        for split in self.plan.splits:
            outer = functools.partial(split.call, function.module, enter=outer)
        return outer(functools.partial(function.function, *args, **kwargs))

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        self._gradients = None
        with contextlib.ExitStack() as passes:
            self._show_hooks_full_gradients(passes)
            for engine in self._engines:
                own = mode if engine.trained else dataclasses.replace(mode, is_target=False)
                passes.enter_context(engine.backward_pass(own))
            yield

    def _show_hooks_full_gradients(self, stack: contextlib.ExitStack) -> None:
        with outside_subclasses():
            tables = [(info, hooks) for info in self._sliced if (hooks := tensor_hooks(info.parameter))]
        for info, hooks in tables:
            where = self._placements[info]
            dim = self.mesh.tensor if where.is_tensor_parallel else self.mesh.expert
            for key, hook in hooks.items():
                stack.callback(_put_back, hooks, key, hook)
                hooks[key] = functools.partial(_on_full_gradient, hook, info.shape, where.box, dim.comm)

    def _trained_engines(self) -> list[Engine]:
        return [engine for engine in self._engines if engine.trained]

    def gradients(self) -> list[torch.Tensor | None]:
        if self._gradients is None:
            found: dict[int, Any] = {
                place: gradient
                for engine in self._trained_engines()
                for place, gradient in zip(self._places[engine], engine.gradients(), strict=True)
            }
            for place in self._replicated:
                if found[place] is None:
                    found[place] = torch.zeros_like(self.masters[self.trained[place]].data)
            if self.mesh.tensor.size > 1:
                broadcast_gradients([found[place] for place in self._replicated], self.mesh.tensor.comm)
            self._gradients = [found.get(place) for place in range(len(self.trained))]
        return list(self._gradients)

    def has_late_gradients(self) -> bool:
        return any(engine.has_late_gradients() for engine in self._engines)

    def expect_late_gradients(self) -> None:
        self._gradients = None
        for engine in self._trained_engines():
            engine.expect_late_gradients()

    def clear_gradients(self) -> None:
        self._gradients = None
        for engine in self._trained_engines():
            engine.clear_gradients()

    def publish(self, *, everything: bool) -> None:
        for engine in self._engines:
            engine.publish(everything=everything)
        for split in self.plan.splits:
            split.after_update()

    def records(self) -> dict[ParamInfo, ParamRecord]:
        own = {part: record for engine in self._engines for part, record in engine.records().items()}
        is_staged = self.mesh.pipeline.size > 1
        return {
            info: dataclasses.replace(
                own.get(info, ParamRecord(holding=Holding.COPY)),
                is_part=is_staged or bool(where.box),
                box=where.box,
                is_on_this_rank=where.is_held,
            )
            for info, where in self._placements.items()
        }

    def gathered(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        if any(split.joins_every_pass for split in self.plan.splits):
            raise ConfigError(
                "Under expert and pipeline parallelism no rank can hold the whole model, so all must join every pass. "
                "Call the model equally often on all ranks, without strategy.gathered."
            )
        return self._main.gathered()

    def state_tensors(self) -> list[torch.Tensor]:
        reduced = [gradient for gradient in self._gradients or () if gradient is not None]
        return reduced + [tensor for engine in self._engines for tensor in engine.state_tensors()]

    def scratch_tensors(self) -> list[torch.Tensor]:
        return self._main.scratch_tensors()

    def release(self) -> None:
        for engine in self._engines:
            engine.release()
            engine.masters.clear()
        self.native = self._gradients = None


def _on_full_gradient(
    hook: Callable[..., Any], shape: tuple[int, ...], box: Box, comm: Communicator, gradient: torch.Tensor
) -> torch.Tensor:
    """A hook that divides by the gradient's norm must not see a slice."""
    full = gradient.new_zeros(shape)
    cut_box(full, box).copy_(gradient)
    comm.allreduce_(full)
    result = hook(full)
    return cut_box(full if result is None else result, box).contiguous()


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    # It may have removed itself.
    if key in hooks:
        hooks[key] = hook


def _largest_slice(shape: tuple[int, ...], own: tuple[int, ...], ranks: int) -> int:
    """The elements of the rank that has the most, where this one's slice has the shape `own`."""
    return math.prod(
        length if mine == length else math.ceil(length / ranks)
        for length, mine in zip(shape, own, strict=True)
    )
