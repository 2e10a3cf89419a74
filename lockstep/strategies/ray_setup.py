"""The Ray Train objects that a strategy hands to a framework."""

from typing import Any

from lockstep.errors import require_extra


def torch_config(**kwargs: Any) -> Any:
    require_extra("ray", "ray", "Ray Train")
    from ray.train.torch import TorchConfig

    return TorchConfig(**kwargs)


def trainer_class() -> type:
    require_extra("ray", "ray", "Ray Train")
    from ray.train.torch import TorchTrainer

    return TorchTrainer
