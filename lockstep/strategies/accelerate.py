"""The strategy behind "ddp", "fsdp" and the ZeRO stages."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep.config import StrategyConfig, load_config
from lockstep.data.context import DataContext
from lockstep.errors import ConfigError, require_extra
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.ranks.team import Team
from lockstep.sequence import group as sequence
from lockstep.sequence.adapter import SequenceAdapter
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.training import Models

# Each backend's module and constructor, imported on use, and the extra that it needs.
BACKENDS = {
    "ddp": ("ddp", "DdpBackend", None),
    "fsdp": ("fsdp", "FsdpBackend", None),
    "deepspeed": ("zero", "create_backend", "deepspeed"),
}


class AccelerateStrategy(DistributedStrategy):
    """DDP, unless `fsdp_config`, `deepspeed_config`, `backend` or `accelerate launch` says otherwise.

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
        config = load_config(
            config or "accelerate",
            mixed_precision=mixed_precision,
            gradient_accumulation_steps=None
            if gradient_accumulation_steps == 1
            else gradient_accumulation_steps,
            fsdp_config=fsdp_config,
            deepspeed_config=deepspeed_config,
            **options,
        )
        if config.backend not in BACKENDS:
            raise ConfigError(
                f"AccelerateStrategy has no {config.backend!r} backend. Use LocalStrategy for it."
            )
        if extra := BACKENDS[config.backend][2]:
            require_extra(extra, extra, f"The strategy 'zero{config.zero_stage}'")
        self._sequence: sequence.SequenceGroup | None = None
        super().__init__(config)
        sequence.live.append(self._sequence)
        self._cleanup.callback(sequence.forget, self._sequence)

    @classmethod
    def is_available(cls) -> bool:
        return dist.is_available()

    def connect(self) -> Team:
        config = self.config
        return ProcessGroupTeam.connect(
            device=config.device, transport=config.process_group_backend, timeout=config.timeout
        )

    def create_groups(self, team: Team) -> tuple[Any, Any]:
        assert isinstance(team, ProcessGroupTeam)
        if self.config.sequence_parallel_size == 1:
            return team.group, None
        self._sequence = sequence.SequenceGroup(team, self.config.sequence_parallel_size)
        return self._sequence.data_parallel_group, self._sequence.tensor_group

    def create_data_context(self, team: Team) -> DataContext:
        sharing = self.config.sequence_parallel_size
        return DataContext(team=team, rank=team.rank // sharing, size=team.size // sharing)

    def create_backend(self, team: Team) -> Backend:
        module, name, _ = BACKENDS[self.config.backend]
        create = getattr(importlib.import_module(f"lockstep.strategies.backends.{module}"), name)
        backend = create(team, self.config)
        if self._sequence:
            backend.adapters.append(SequenceAdapter(self._sequence))
        return backend

    def backward(
        self,
        loss: torch.Tensor,
        model: Models = None,
        *,
        share: float | None = None,
        retain_graph: bool = False,
    ) -> None:
        self.team  # noqa: B018  (raises after shutdown)
        if self._sequence and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._sequence.require_same_loss(loss)
        super().backward(loss, model, share=share, retain_graph=retain_graph)

    @contextlib.contextmanager
    def gathered(self, model: nn.Module) -> Iterator[None]:
        with super().gathered(model), sequence.unsplit():
            yield
