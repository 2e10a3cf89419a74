"""The Ray Train objects that a strategy hands to a framework."""

import inspect
from typing import Any

from lockstep.errors import ConfigError, require_extra, suggest


def torch_config(**kwargs: Any) -> Any:
    require_extra("ray", "ray", "Ray Train")
    from ray.train.torch import TorchConfig

    known = inspect.signature(TorchConfig).parameters
    for name in kwargs.keys() - known:
        raise ConfigError(f"Ray's TorchConfig has no argument {name!r}. {suggest(name, known)}")
    return TorchConfig(**kwargs)


def require_torch_config(candidate: Any) -> Any:
    if not isinstance(candidate, type(torch_config()) | None):
        raise ConfigError(
            f"Expected Ray's TorchConfig, not a {type(candidate).__name__}. Call it as "
            "get_trainer_cls(get_ray_trainer_backend())."
        )
    return candidate


def trainer_class() -> type:
    require_extra("ray", "ray", "Ray Train")
    from ray.train.torch import TorchTrainer

    return TorchTrainer
