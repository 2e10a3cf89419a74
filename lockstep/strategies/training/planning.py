"""The checks before `prepare` changes anything: on this rank, and that all ranks were given the same."""

import collections
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Container, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError, RankMismatchError, abridge
from lockstep.internals.torch import own_buffers
from lockstep.models.blocks import split_into_units
from lockstep.models.parameters import COMPUTE_TYPES, find_params
from lockstep.parallel.sequence.group import SequenceGroup
from lockstep.parallel.sequence.split import SequenceSplit
from lockstep.ranks.communicator import name_ranks
from lockstep.ranks.mesh import ParallelMesh
from lockstep.strategies.backends.base import Backend, ModelPlan, SplitOptions
from lockstep.strategies.training.optimizers.elementwise import require_no_closure
from lockstep.strategies.training.optimizers.prepared import NOT_SETTINGS, host_adam_for, parameters_of
from lockstep.strategies.training.optimizers.rebinding import keep_bitsandbytes_overrides
from lockstep.strategies.training.transforms import transforms_for


def require_plain_model(module: Any, prepared_ids: Container[int], right_call: str) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"The model must be a torch.nn.Module, not a {type(module).__name__}. Call {right_call}."
        )
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    if isinstance(module, wrappers) or type(module).__name__ in ("OptimizedModule", "DeepSpeedEngine"):
        raise ConfigError(
            f"The model is wrapped in {type(module).__name__}. Pass the plain model: the strategy "
            "distributes it, and compiles it with compile=True."
        )
    for name, parameter in module.named_parameters():
        if id(parameter) in prepared_ids:
            raise ConfigError(
                f"The parameter {name} also belongs to a model that is already prepared. Use a "
                "copy.deepcopy made before prepare, or put both models in one module and prepare that."
            )
        if hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh"):
            raise ConfigError(f"The parameter {name} is already sharded. Pass a newly built, plain model.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareOptions:
    offload: bool = False
    # None is the strategy's.
    mixed_precision: str | None = None
    splitting: SplitOptions = dataclasses.field(default_factory=SplitOptions)
    is_bridged: bool = False
    # For a model that is prepared again: the ids of parameters to train even while they require no gradient, and
    # of those that it has had, which its optimizer may still hold.
    also_trained: frozenset[int] = frozenset()
    former: frozenset[int] = frozenset()


def agree_on_plan(
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    backend: Backend,
    mesh: ParallelMesh,
    sequence_group: SequenceGroup | None,
    options: PrepareOptions,
) -> ModelPlan:
    """Collective, so that a refusal on one rank reaches all of them."""
    comm, call = mesh.comm, "prepare" if optimizers else "prepare_eval"
    config = copy.copy(backend.config)
    # Not `dataclasses.replace`, which would find that this contradicts a config file.
    object.__setattr__(config, "mixed_precision", options.mixed_precision or config.mixed_precision)
    try:
        plan = _plan_model(module, optimizers, backend, mesh, config, sequence_group, options)
        _require_disjoint(optimizers, plan)
        for optimizer in optimizers:
            _check_optimizer(optimizer, plan, backend, options.former)
    except ConfigError as error:
        comm.exchange(call, str(error))
        raise
    if refusals := {rank: refusal for rank, refusal in enumerate(comm.exchange(call, "")) if refusal}:
        raise RankMismatchError(f"{call} failed on {name_ranks(list(refusals))}: {refusals[min(refusals)]}")
    comm.require_equal(call, "models", _describe_model(plan) | {"splitting": repr(options.splitting)})
    if optimizers:
        facts = {
            f"{key} of optimizer {index}" if index else key: fact
            for index, optimizer in enumerate(optimizers)
            for key, fact in _describe_optimizer(optimizer).items()
        }
        comm.require_equal(call, "optimizers", facts)
    return plan


def _plan_model(
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    backend: Backend,
    mesh: ParallelMesh,
    config: StrategyConfig,
    sequence_group: SequenceGroup | None,
    options: PrepareOptions,
) -> ModelPlan:
    """Check a model, and change nothing in it."""
    optimized = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    params = find_params(module, optimized, COMPUTE_TYPES[config.mixed_precision], options.also_trained)
    for info in params:
        if info.is_sparse and not backend.reduces_sparse_gradients:
            raise ConfigError(
                f"{info.name} has sparse gradients, which this backend can't reduce. Use sparse=False, or ddp."
            )
    units = split_into_units(params, backend.blocks_to_shard(module))
    splits = backend.find_splits(module, options.splitting)
    if sequence_group:
        splits = [*splits, SequenceSplit(sequence_group)]
    plan = ModelPlan(
        module=module,
        params=params,
        units=units,
        optimizer=optimizers[0] if optimizers else None,
        further_optimizers=tuple(optimizers[1:]),
        offload=options.offload,
        is_bridged=options.is_bridged,
        comm=mesh.comm,
        mesh=mesh,
        config=config,
        splits=tuple(splits),
    )
    backend.check(plan)
    for transform in itertools.chain(*transforms_for(plan, backend, loss_factor=float)):
        transform.check(module)
    return plan


def _describe_model(plan: ModelPlan) -> dict[str, str]:
    """What must be equal on all ranks."""
    facts = {
        "/".join(p.names): f"{p.shape} {p.arrival_dtype} {'trained' if p.is_trained else 'frozen'}"
        for p in plan.params
    }
    for path, module in plan.module.named_modules():
        for name, buffer in own_buffers(module).items():
            facts[f"{path}.{name}".removeprefix(".")] = f"{tuple(buffer.shape)} {buffer.dtype}"
    layers = abridge(dict.fromkeys(type(module).__name__ for module in plan.module.modules()), 40)
    order = f"checksum {zlib.crc32(' '.join(facts).encode()):x}"
    options = {"offload": str(plan.offload), "mixed_precision": plan.config.mixed_precision}
    return facts | {"order of parameters": order, "layers": layers} | options


def _require_disjoint(optimizers: Sequence[Optimizer], plan: ModelPlan) -> None:
    counts = collections.Counter(key for each in optimizers for key in set(map(id, parameters_of(each))))
    if shared := [info.name for info in plan.params if counts[id(info.parameter)] > 1]:
        raise ConfigError(
            f"Several optimizers hold {abridge(shared)}, and each would step it. Give each parameter to one."
        )


def _check_optimizer(optimizer: Optimizer, plan: ModelPlan, backend: Backend, former: frozenset[int]) -> None:
    own = {id(info.parameter) for info in plan.params} | former
    if strangers := [tuple(p.shape) for p in parameters_of(optimizer) if id(p) not in own]:
        raise ConfigError(
            f"The optimizer holds tensors that are not parameters of this model (shapes {abridge(strangers)}). "
            "Give each model its own optimizer, or put everything that one optimizer trains into one module, "
            "such as an nn.ModuleDict, and prepare that."
        )
    if not plan.trained and not former:
        raise ConfigError("None of the optimizer's parameters requires a gradient. Use prepare_eval(model).")
    require_no_closure(optimizer)
    if backend.shards_optimizer:
        keep_bitsandbytes_overrides(optimizer)
    host_adam_for(optimizer, backend)


def _describe_optimizer(optimizer: Optimizer) -> dict[str, str]:
    """What must be equal on all ranks."""
    facts = {"optimizer": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        facts[f"size of optimizer group {index}"] = str(len(group["params"]))
        for key, value in group.items():
            if key not in NOT_SETTINGS and isinstance(value, int | float | str | tuple):
                facts[f"{key} of optimizer group {index}"] = repr(value)
    return facts
