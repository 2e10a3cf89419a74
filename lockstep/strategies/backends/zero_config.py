"""Starting a DeepSpeed engine that leaves precision, accumulation, clipping and stepping to Lockstep."""

from typing import Any

import torch

from lockstep.errors import ConfigError, LockstepError
from lockstep.host_memory import BlankBuffers
from lockstep.internals import deepspeed as internals
from lockstep.internals.accelerate import wrap_in_deepspeed
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.strategies.backends.base import ParameterHolder, Plan
from lockstep.strategies.models.blocks import model_width

# DeepSpeed's own default is ten times this, 2 GB, and it allocates that whatever the model's size.
LARGEST_BUCKET = 50_000_000


def engine_config(plan: Plan) -> dict[str, Any]:
    assert plan.config.deepspeed is not None
    config = plan.config.deepspeed.engine_config(width=model_width(plan.slots))
    zero = config["zero_optimization"]
    trained = sum(slot.numel for slot in plan.trained)
    zero["reduce_bucket_size"] = max(1, min(int(zero.get("reduce_bucket_size", LARGEST_BUCKET)), trained))
    # This would replace torch's `linear` for the whole process.
    zero["memory_efficient_linear"] = False
    if plan.offload:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    for key in ("offload_optimizer", "offload_param"):
        if key in zero and plan.team.device.type == "cpu":
            zero[key]["pin_memory"] = False
    config.setdefault("communication_data_type", "fp32")
    # The parameters bring their own type, so the engine is told of no precision and has no loss scale.
    return config | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def start_engine(plan: Plan, team: ProcessGroupTeam) -> Any:
    """An engine over the trained parameters. Its optimizer only names them: the user's own takes the steps."""
    parameters = [slot.parameter for slot in plan.trained]
    stand_in = torch.optim.SGD(parameters, lr=0.0)
    try:
        with internals.building(team), BlankBuffers():
            engine = wrap_in_deepspeed(ParameterHolder(parameters), stand_in, engine_config(plan), team)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"DeepSpeed refuses this config: {error}") from error
    stage = engine.zero_optimization_stage() if hasattr(engine, "zero_optimization_stage") else None
    if stage != plan.config.zero_stage:
        raise LockstepError(
            f"Accelerate built a {type(engine).__name__} (ZeRO stage {stage}) where ZeRO-"
            f"{plan.config.zero_stage} was asked for."
        )
    return engine
