"""Starting a DeepSpeed engine that leaves precision, accumulation, clipping and stepping to Lockstep."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.errors import ConfigError, LockstepError
from lockstep.host_memory import BlankBuffers
from lockstep.internals import deepspeed as internals
from lockstep.internals.accelerate import wrap_in_deepspeed
from lockstep.models.blocks import model_width
from lockstep.strategies.backends.base import ModelPlan, ParameterHolder
from lockstep.transfers import aligned

# DeepSpeed's own default is ten times this, 2 GB, and it allocates that whatever the model's size.
LARGEST_BUCKET = 50_000_000


def engine_config(plan: ModelPlan) -> dict[str, Any]:
    assert plan.config.deepspeed is not None
    config = plan.config.deepspeed.engine_config(width=model_width(plan.params))
    zero = config["zero_optimization"]
    trained = sum(info.numel for info in plan.trained)
    zero["reduce_bucket_size"] = max(1, min(int(zero.get("reduce_bucket_size", LARGEST_BUCKET)), trained))
    # This would replace torch's `linear` for the whole process.
    zero["memory_efficient_linear"] = False
    if plan.offload:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    for key in ("offload_optimizer", "offload_param"):
        if key in zero and plan.comm.device.type == "cpu":
            zero[key]["pin_memory"] = False
    if gradient_divisor(plan) == 1 and plan.mesh.gradient.size > 1:
        config["gradient_allreduce_op"] = "sum"
    # The parameters bring their own type, so the engine is told of no precision and has no loss scale.
    return config | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@contextlib.contextmanager
def building(plan: ModelPlan) -> Iterator[None]:
    try:
        with internals.building(plan.mesh.gradient.group, plan.comm.device, plan.comm.local_size):
            yield
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"DeepSpeed refuses this config: {error}") from error


def gradient_divisor(plan: ModelPlan) -> int:
    """DeepSpeed can only average under ZeRO-3 and ZenFlow, and where a config file tunes how it averages."""
    assert plan.config.deepspeed is not None
    keys = plan.config.deepspeed.engine
    is_tuned = keys.get("prescale_gradients") or keys.get("gradient_predivide_factor", 1) != 1
    averages = plan.config.zero_stage == 3 or plan.config.deepspeed.zenflow is not None or is_tuned
    return plan.mesh.gradient.size if averages else 1


def start_engine(plan: ModelPlan) -> Any:
    """An engine over the trained parameters. Its optimizer only names them: the user's own takes the steps."""
    config, parameters = engine_config(plan), []
    is_flat = plan.config.zero_stage in (1, 2)
    # DeepSpeed's own padding is only to 16 bytes, but outlasts `round_robin_gradients`.
    pads_itself = is_flat and config["zero_optimization"].setdefault("parameter_alignment", True)
    for info in plan.trained:
        parameters.append(info.parameter)
        taken = info.numel + (-info.numel % (16 // info.compute_dtype.itemsize) if pads_itself else 0)
        if is_flat and (
            padding := aligned(info.numel + info.padding, info.compute_dtype, plan.comm.device) - taken
        ):
            parameters.append(torch.nn.Parameter(info.parameter.new_zeros(padding)))
    placeholder = torch.optim.SGD(parameters, lr=0.0)
    group, device = plan.mesh.gradient.group, plan.comm.device
    with building(plan), BlankBuffers():
        engine = wrap_in_deepspeed(ParameterHolder(parameters), placeholder, config, group, device)
    stage = engine.zero_optimization_stage() if hasattr(engine, "zero_optimization_stage") else None
    if stage != plan.config.zero_stage:
        raise LockstepError(
            f"Accelerate built a {type(engine).__name__} (ZeRO stage {stage}) where ZeRO-"
            f"{plan.config.zero_stage} was asked for."
        )
    return engine
