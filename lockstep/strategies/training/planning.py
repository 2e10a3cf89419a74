"""The checks before `prepare` changes anything: on this rank, and that all ranks were given the same."""

import zlib
from collections.abc import Container
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lockstep.errors import ConfigError, RankMismatchError, abridge
from lockstep.internals.torch import own_buffers
from lockstep.ranks.communicator import name_ranks
from lockstep.ranks.mesh import ParallelMesh
from lockstep.strategies.backends.base import Backend, ModelPlan
from lockstep.strategies.models.blocks import split_into_units
from lockstep.strategies.models.parameters import COMPUTE_TYPES, find_params
from lockstep.strategies.optimizers.elementwise import require_elementwise, require_no_closure
from lockstep.strategies.training.optimizer import NOT_SETTINGS, host_adam_for, parameters_of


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


def agree_on_plan(
    module: nn.Module, optimizer: Optimizer | None, backend: Backend, mesh: ParallelMesh, *, offload: bool
) -> ModelPlan:
    """Collective, so that a refusal on one rank reaches all of them."""
    comm, call = mesh.comm, "prepare_eval" if optimizer is None else "prepare"
    try:
        plan = _plan_model(module, optimizer, backend, mesh, offload=offload)
        if optimizer is not None:
            _check_optimizer(optimizer, plan, backend)
    except ConfigError as error:
        comm.exchange(call, str(error))
        raise
    if refusals := {rank: refusal for rank, refusal in enumerate(comm.exchange(call, "")) if refusal}:
        raise RankMismatchError(f"{call} failed on {name_ranks(list(refusals))}: {refusals[min(refusals)]}")
    comm.require_equal(call, "models", _describe_model(plan))
    if optimizer is not None:
        comm.require_equal(call, "optimizers", _describe_optimizer(optimizer))
    return plan


def _plan_model(
    module: nn.Module, optimizer: Optimizer | None, backend: Backend, mesh: ParallelMesh, *, offload: bool
) -> ModelPlan:
    """Check a model, and change nothing in it."""
    groups = optimizer.param_groups if optimizer else []
    optimized = {id(parameter) for group in groups for parameter in group["params"]}
    params = find_params(module, optimized, COMPUTE_TYPES[backend.config.mixed_precision])
    for info in params:
        owner = info.places[0][0]
        if info.is_trained and isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse:
            raise ConfigError(f"{info.name} has sparse gradients, which can't be reduced. Use sparse=False.")
    units = split_into_units(params, backend.blocks_to_shard(module))
    plan = ModelPlan(
        module=module,
        params=params,
        units=units,
        optimizer=optimizer,
        offload=offload,
        comm=mesh.comm,
        mesh=mesh,
        config=backend.config,
    )
    backend.check(plan)
    for adapter in backend.adapters:
        adapter.check(module)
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
    return facts | {"order of parameters": order, "layers": layers, "offload": str(plan.offload)}


def _check_optimizer(optimizer: Optimizer, plan: ModelPlan, backend: Backend) -> None:
    own = {id(info.parameter) for info in plan.params}
    if strangers := [tuple(p.shape) for p in parameters_of(optimizer) if id(p) not in own]:
        raise ConfigError(
            f"The optimizer holds tensors that are not parameters of this model (shapes {abridge(strangers)}). "
            "Give each model its own optimizer, or put everything that one optimizer trains into one module, "
            "such as an nn.ModuleDict, and prepare that."
        )
    if not plan.trained:
        raise ConfigError("None of the optimizer's parameters requires a gradient. Use prepare_eval(model).")
    require_no_closure(optimizer)
    if backend.shards_optimizer:
        require_elementwise(optimizer, plan.comm.device)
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
