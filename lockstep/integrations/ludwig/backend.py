"""The Ludwig backend that hands Lockstep to Ludwig's trainer. Ludwig's own backends pass no strategy on."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from ludwig.backend.base import BackendCapabilities, LocalBackend
from ludwig.constants import MODEL_LLM
from ludwig.distributed import init_dist_strategy
from ludwig.trainers.registry import get_llm_trainers_registry
from ludwig.trainers.trainer import Trainer
from ludwig.utils.torch_utils import get_torch_device

from lockstep.config.load import Spec
from lockstep.errors import ConfigError
from lockstep.integrations.ludwig import NAME
from lockstep.integrations.ludwig.checkpoint import WeightReader
from lockstep.integrations.ludwig.strategy import resolve
from lockstep.internals.ludwig import AgreeingTrainer


class LockstepTrainer(AgreeingTrainer):
    """Trains a copy. Ludwig later uses its model on the coordinator alone, so that one stays unsharded."""

    def __init__(self, *, model: Any, distributed: Any, **arguments: Any) -> None:
        self._full = model
        self._strategy = distributed.strategy
        device = self._strategy.device
        super().__init__(model=copy.deepcopy(model), distributed=distributed, device=device, **arguments)
        # It gets the adapters that the copy got, whose weights will be replaced.
        with torch.random.fork_rng():
            model.prepare_for_training()

    def train(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # The best weights, on the coordinator. With `skip_save_model` there are only the last.
        best, *statistics = super().train(*args, **kwargs | {"return_state_dict": not self.skip_save_model})
        model = self._with_weights(
            self._strategy.full_state_dict(self.model) if self.skip_save_model else best
        )
        self._strategy.release(self.model)
        if model.type() == MODEL_LLM and not self.skip_save_model:
            # Ludwig's `save` does this on the coordinator alone, whose answers would then differ from the others'.
            model.model.generation_config = model.generation
        return model, *statistics

    def train_online(self, dataset: Any) -> Any:
        super().train_online(dataset)
        return self._with_weights(self._strategy.full_state_dict(self.model))

    def _with_weights(self, weights: Any) -> Any:
        if self.is_coordinator():
            self._full.load_state_dict(weights)
        self._strategy.sync_model(self._full)
        return self._full


class LockstepBackend(LocalBackend):
    """Each rank preprocesses the whole dataset with pandas, and trains on its share."""

    BACKEND_TYPE = NAME
    capabilities = BackendCapabilities(distributed=True)

    def __init__(
        self,
        strategy: Spec = "accelerate",
        cache_dir: str | None = None,
        credentials: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(cache_dir=cache_dir, credentials=credentials)
        self._config = resolve(strategy, **options)

    def initialize(self) -> Any:
        """Make this backend's strategy Ludwig's current one, which another model's may have replaced."""
        return init_dist_strategy({"type": NAME, "strategy": self._config})

    def create_trainer(self, config: Any, model: Any, **kwargs: Any) -> Any:
        own = get_llm_trainers_registry()[config.type] if model.type() == MODEL_LLM else Trainer
        if not kwargs:
            return own(config=config, model=model, distributed=WeightReader())
        distributed = self.initialize()
        if not issubclass(own, Trainer):
            # It only evaluates.
            return own(config=config, model=model, distributed=distributed, **kwargs)
        if distributed.strategy.device.type != torch.device(get_torch_device()).type:
            raise ConfigError(
                f"The strategy runs on {distributed.strategy.device}, but Ludwig evaluates on "
                f"{get_torch_device()}. Leave out `device`. CUDA_VISIBLE_DEVICES hides GPUs from both."
            )
        kind = type(own.__name__, (LockstepTrainer, own), {})
        return kind(config=config, model=model, distributed=distributed, **kwargs)

    def sync_model(self, model: Any) -> None:
        self.initialize().sync_model(model)

    def broadcast_return(self, fn: Callable[[], Any]) -> Any:
        return self.initialize().broadcast_object(fn() if self.is_coordinator() else None)

    def is_coordinator(self) -> bool:
        return self.initialize().is_coordinator()

    @property
    def num_training_workers(self) -> int:
        return self.initialize().size()

    @property
    def num_nodes(self) -> int:
        distributed = self.initialize()
        return -(-distributed.size() // distributed.local_size())

    def supports_batch_size_tuning(self) -> bool:
        """Ludwig tunes by the clock, so ranks would stop at different sizes."""
        return False
