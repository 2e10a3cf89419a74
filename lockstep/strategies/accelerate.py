"""The strategy behind "ddp", "fsdp" and the ZeRO stages."""

import importlib
from typing import Any

import torch.distributed as dist

from lockstep.config import StrategyConfig, load_config
from lockstep.errors import ConfigError, require_extra
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.base import DistributedStrategy

# Each backend's module and class, imported on use.
BACKENDS = {
    "ddp": ("backends.ddp", "DdpBackend"),
    "fsdp": ("backends.fsdp", "FsdpBackend"),
    "deepspeed": ("backends.zero", "ZeroBackend"),
    "zenflow": ("zenflow.backend", "ZenFlowBackend"),
}


class AccelerateStrategy(DistributedStrategy):
    """DDP, unless `fsdp_config`, `deepspeed_config`, `backend` or `accelerate launch` says otherwise. Collective.

    Args:
        mixed_precision: "no", "bf16", "fp16" or "fp8".
        gradient_accumulation_steps: The micro-batches on each rank in one update. 1 counts as not given.
        fsdp_config: FSDP's settings, as a dict or a path.
        deepspeed_config: DeepSpeed's JSON or `DeepSpeedPlugin`'s keywords, as a dict or a path.
        config: What `load_config` returned. The other arguments override it.
        **options: Any other field of `StrategyConfig`.

    Raises:
        ConfigError: An option is unknown or conflicting, or DeepSpeed is needed and not installed.
        RankMismatchError: The ranks were given different options, or one never arrived.

    Examples:
        >>> with AccelerateStrategy(mixed_precision="bf16", device="cpu") as strategy:
        ...     strategy.backend
        'ddp'
    """

    default_backend = "ddp"

    def __init__(
        self,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        fsdp_config: Any = None,
        deepspeed_config: Any = None,
        *,
        config: StrategyConfig | None = None,
        **options: Any,
    ) -> None:
        steps = None if gradient_accumulation_steps == 1 else gradient_accumulation_steps
        config = load_config(
            config or "accelerate",
            mixed_precision=mixed_precision,
            gradient_accumulation_steps=steps,
            fsdp_config=fsdp_config,
            deepspeed_config=deepspeed_config,
            **options,
        )
        if config.backend not in BACKENDS:
            raise ConfigError(
                f"AccelerateStrategy has no {config.backend!r} backend. Use LocalStrategy for it."
            )
        if config.backend == "deepspeed":
            require_extra("deepspeed", "deepspeed", f"The strategy 'zero{config.zero_stage}'")
        super().__init__(config)

    @classmethod
    def is_available(cls) -> bool:
        return dist.is_available()

    def connect(self) -> Communicator:
        config = self.config
        return ProcessGroupCommunicator.connect(
            device=config.device, transport=config.process_group_backend, timeout=config.timeout
        )

    def create_backend(self, comm: Communicator) -> Backend:
        return create_backend(comm, self.config)


def create_backend(comm: Communicator, config: StrategyConfig) -> Backend:
    is_zenflow = config.deepspeed and config.deepspeed.zenflow is not None
    module, name = BACKENDS["zenflow" if is_zenflow else config.backend]
    return getattr(importlib.import_module(f"lockstep.strategies.{module}"), name)(comm, config)
