"""All that `prepare` changes in how a model computes, in order."""

from collections.abc import Callable
from typing import NamedTuple

from lockstep.models.blocks import repeated_blocks
from lockstep.models.parameters import COMPUTE_TYPES, HALF_TYPES
from lockstep.models.transform import ModelTransform
from lockstep.strategies.backends.base import Backend, ModelPlan
from lockstep.transforms.compile import CompileBlocks
from lockstep.transforms.float8 import Float8Layers
from lockstep.transforms.fused_loss import FusedLoss
from lockstep.transforms.language_calls import LanguageModelCalls
from lockstep.transforms.precision import HalfPrecisionLayers
from lockstep.transforms.recompute import ActivationCheckpointing
from lockstep.transforms.weight_layout import KeepQuantizedLayout, KeepRecurrentLayout


class Transforms(NamedTuple):
    """Each wraps what the ones before it left. The engine comes between the two lists, and the router after them."""

    inside_engine: list[ModelTransform]
    outside_engine: list[ModelTransform]


def transforms_for(plan: ModelPlan, backend: Backend, loss_factor: Callable[[], float]) -> Transforms:
    config, trains = plan.config, bool(plan.trained)
    is_half = COMPUTE_TYPES[config.mixed_precision] in HALF_TYPES
    fuses_loss = config.fused_loss and trains
    recomputes = trains and config.activation_checkpointing
    sharded_blocks = [unit.block for unit in plan.units if unit.block]
    inside = [
        # A transform that swaps layers goes here.
        Float8Layers(plan.comm.device, compiles=config.compile) if config.mixed_precision == "fp8" else None,
        KeepQuantizedLayout(),
        KeepRecurrentLayout() if backend.shards_optimizer else None,
        *(split for split in plan.splits if split.cuts_weights),
        HalfPrecisionLayers(plan.comm.device) if is_half else None,
        FusedLoss(sharded_blocks, loss_factor, plan.mesh.tensor, compiles=config.compile)
        if fuses_loss
        else None,
        *(split for split in plan.splits if not split.cuts_weights),
        LanguageModelCalls(config.compile, fuses_loss=fuses_loss, separates_documents=not plan.is_bridged),
        CompileBlocks(recomputes, has_collectives=plan.mesh.tensor.size > 1) if config.compile else None,
    ]
    # A recomputation must go through the engine's hooks too.
    blocks = repeated_blocks(plan.module) if recomputes else []
    outside = [
        ActivationCheckpointing(recomputes, compiles=config.compile, blocks=blocks) if recomputes else None
    ]
    return Transforms(list(filter(None, inside)), list(filter(None, outside)))
