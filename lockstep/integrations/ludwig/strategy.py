"""Ludwig's strategy interface, over a Lockstep strategy."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from ludwig.distributed.base import DistributedStrategy as LudwigStrategy
from ludwig.modules.optimization_modules import create_clipper, create_optimizer

from lockstep.config import StrategyConfig, load_config
from lockstep.config.load import Spec
from lockstep.config.options import OPTIONS
from lockstep.errors import ConfigError
from lockstep.integrations.ludwig.checkpoint import LockstepCheckpoint
from lockstep.ranks import live
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.registry import create_strategy
from lockstep.strategies.training.external_loop import ExternalLoop

# Options whose work Ludwig's loop does itself, and what to write in their place.
DONE_BY_LUDWIG = {
    "global_batch_size": "Set trainer.effective_batch_size",
    "gradient_accumulation_steps": "Set trainer.gradient_accumulation_steps",
    "max_grad_norm": "Set trainer.gradient_clipping.clipglobalnorm",
    "seed": "Pass train(random_seed=...)",
    "sequence_parallel_size": "Ludwig gives each rank whole samples. Use data parallelism",
    "tensor_parallel_size": "Ludwig gives each rank a batch of its own. Use 'fsdp' or 'zero3'",
    "expert_parallel_size": "Ludwig's ranks evaluate and predict on their own. Use 'fsdp' or 'zero3'",
    "pipeline_parallel_size": "Ludwig calls backward for each batch by itself. Use 'fsdp' or 'zero3'",
}

# Tells the strategies that Ludwig has started from the script's own.
_started: weakref.WeakSet[DistributedStrategy] = weakref.WeakSet()


def resolve(strategy: Spec = "accelerate", **options: Any) -> StrategyConfig:
    config = load_config(strategy, **options)
    for option, advice in DONE_BY_LUDWIG.items():
        if getattr(config, option) != OPTIONS[option].default:
            raise ConfigError(
                f"Under Ludwig the strategy can't have {option}={getattr(config, option)}. {advice} instead, "
                'and leave the option out ("auto" in a DeepSpeed file).'
            )
    return config


def _running(config: StrategyConfig) -> DistributedStrategy:
    """Ludwig starts a strategy for each model and never shuts one down, so they share one."""
    for strategy in [each for each in _started if each in live.strategies]:
        if strategy.config == config:
            return strategy
        strategy.shutdown()
    _started.add(strategy := create_strategy(config))
    return strategy


def _delegated(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.strategy, name)(*args, **kwargs)


class LockstepStrategy(LudwigStrategy):
    def __init__(self, strategy: Spec = "accelerate", **options: Any) -> None:
        self.strategy = _running(resolve(strategy, **options))
        self._max_grad_norm: float | None = None

    def prepare(self, model: Any, trainer_config: Any, base_learning_rate: float) -> tuple[Any, Any]:
        self._check(trainer_config)
        if not self.strategy.allow_clip_gradients():
            # Ludwig's first clip uses up its iterator of parameters, so there too only one applies.
            clipping = create_clipper(trainer_config.gradient_clipping)
            self._max_grad_norm = clipping.clipglobalnorm or clipping.clipnorm or None
        optimizer = create_optimizer(model, trainer_config.optimizer, base_learning_rate)
        with ExternalLoop(self.strategy.training).preparing():
            return self.strategy.prepare(model, optimizer)

    def _check(self, trainer: Any) -> None:
        if trainer.compile:
            raise ConfigError(
                "trainer.compile wraps the whole model. Give the strategy compile: true instead."
            )
        if trainer.use_mixed_precision and self.strategy.config.mixed_precision == "no":
            raise ConfigError(
                "trainer.use_mixed_precision would have no effect. Give the strategy mixed_precision: bf16."
            )
        if create_clipper(trainer.gradient_clipping).clipvalue and not self.strategy.allow_clip_gradients():
            raise ConfigError(
                "trainer.gradient_clipping.clipvalue needs full, unscaled gradients. Clip by "
                "clipglobalnorm, or use the strategy 'ddp' without fp16."
            )
        if (
            trainer.regularization_type
            and trainer.regularization_lambda
            and self.strategy.is_model_parallel()
        ):
            raise ConfigError(
                "trainer.regularization_lambda reads the weights outside the forward pass, where they are "
                "sharded. Use the optimizer's weight_decay, or the strategy 'ddp', 'zero1' or 'zero2'."
            )

    def backward(self, loss: torch.Tensor, model: Any) -> None:
        # Ludwig has divided the loss by its accumulation steps.
        self.strategy.backward(loss, model, share=1)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.strategy.step(optimizer, *args, max_grad_norm=self._max_grad_norm, **kwargs)

    def allreduce(self, t: torch.Tensor) -> torch.Tensor:
        # One caller uses the result, and another the argument.
        return t.copy_(self.strategy.allreduce(t))

    def create_checkpoint_handle(
        self, dist_model: Any, model: Any, optimizer: Any = None, scheduler: Any = None
    ) -> LockstepCheckpoint:
        return LockstepCheckpoint(self, dist_model, optimizer, scheduler)

    def prepare_before_load(self) -> bool:
        """To Ludwig this means a second `prepare` of the same model, which a load doesn't need."""
        return False

    allow_clip_gradients = _delegated("allow_clip_gradients")
    allow_mixed_precision = _delegated("allow_mixed_precision")
    barrier = _delegated("barrier")
    broadcast = _delegated("broadcast")
    broadcast_object = _delegated("broadcast_object")
    local_rank = _delegated("local_rank")
    local_size = _delegated("local_size")
    prepare_model_update = _delegated("prepare_model_update")
    prepare_optimizer_update = _delegated("prepare_optimizer_update")
    rank = _delegated("rank")
    set_batch_size = _delegated("set_batch_size")
    shutdown = _delegated("shutdown")
    size = _delegated("size")
    sync_model = _delegated("sync_model")
    sync_optimizer = _delegated("sync_optimizer")
    to_device = _delegated("to_device")
    wait_optimizer_synced = _delegated("wait_optimizer_synced")
    zero_grad = _delegated("zero_grad")

    # Ludwig calls these on the class too.
    extract_model_for_serialization = staticmethod(DistributedStrategy.extract_model_for_serialization)
    gather_all_tensors_fn = staticmethod(DistributedStrategy.gather_all_tensors_fn)
    get_ray_trainer_backend = staticmethod(DistributedStrategy.get_ray_trainer_backend)
    get_trainer_cls = staticmethod(DistributedStrategy.get_trainer_cls)
    is_available = staticmethod(DistributedStrategy.is_available)
    is_model_parallel = staticmethod(DistributedStrategy.is_model_parallel)
