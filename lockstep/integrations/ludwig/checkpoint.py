"""Ludwig's checkpoint interface, over Lockstep's format."""

import os
from typing import Any

import safetensors.torch
from ludwig.distributed.base import LocalStrategy
from ludwig.utils.checkpoint_utils import Checkpoint, MultiNodeCheckpoint

from lockstep.checkpointing import read_state_dict
from lockstep.errors import CheckpointNotFoundError
from lockstep.ranks.agreement import on_coordinator


class LockstepCheckpoint(Checkpoint):
    def __init__(self, distributed: Any, model: Any, optimizer: Any, scheduler: Any) -> None:
        super().__init__(distributed, model, optimizer, scheduler)
        self._strategy = distributed.strategy
        self._handle = self._strategy.create_checkpoint_handle(
            model, optimizer=optimizer, scheduler=scheduler
        )

    def save(self, save_path: str, global_step: int) -> None:
        if _is_for_soup(save_path):
            weights = {key: t.clone() for key, t in self._strategy.full_state_dict(self.model).items()}
            on_coordinator(
                self._strategy.training.comm, "save", lambda: safetensors.torch.save_file(weights, save_path)
            )
            return
        # Gradients are pending only when an epoch ends inside a window, and Ludwig then drops them too.
        if self.optimizer is not None:
            self._strategy.zero_grad(self.optimizer)
        self._handle.save(save_path, global_step)

    def load(self, save_path: str, device: Any = None) -> bool:
        # Ludwig takes False, or an error of its own kinds, as a reason to go on with fresh weights.
        self.global_step = self._handle.load(save_path)
        return True

    def get_state_for_inference(self, save_path: str, device: Any = None) -> dict[str, Any]:
        """The coordinator calls this alone."""
        if _is_for_soup(save_path):
            return safetensors.torch.load_file(save_path)
        try:
            return read_state_dict(save_path)
        except CheckpointNotFoundError as error:
            raise FileNotFoundError(str(error)) from error


def _is_for_soup(path: str) -> bool:
    """Only the weights of these are read, and Ludwig prunes them with `os.remove`, so each is one file."""
    return os.path.basename(path).startswith("topk_")


class _WeightsOnly(MultiNodeCheckpoint):
    def load(self, save_path: str, device: Any = None) -> bool:
        self.model.load_state_dict(read_state_dict(save_path))
        return True


class WeightReader(LocalStrategy):
    """For `LudwigModel.load(from_checkpoint=True)`, which builds a trainer on the coordinator alone."""

    def create_checkpoint_handle(self, dist_model: Any, model: Any, optimizer: Any, scheduler: Any) -> Any:
        return _WeightsOnly(self, model)
