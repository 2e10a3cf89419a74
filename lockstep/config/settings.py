"""Each backend's own settings, after reading."""

import copy
import dataclasses
from typing import Any, Literal

from lockstep.config.values import is_auto


@dataclasses.dataclass(frozen=True, kw_only=True)
class FsdpSettings:
    # None leaves these two to Lockstep, which decides by memory.
    reshard_after_forward: bool | None = None
    sync_each_batch: bool | None = None
    # With neither classes nor a size, the model's repeated blocks are the units of sharding.
    wrap_classes: tuple[str, ...] = ()
    min_num_params: int | None = None
    wrap: bool = True
    # The ranks that share one copy of the model: None for all, "node" for those on one machine.
    shard_size: int | Literal["node"] | None = None
    forward_prefetch: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossScaling:
    initial: float = 2.0**16
    dynamic: bool = True
    growth_interval: int = 2000
    hysteresis: int = 1
    minimum: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComponentConfig:
    """A DeepSpeed file's `optimizer` or `scheduler`. Values in `params` may still be "auto"."""

    type: str
    params: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSpeedSettings:
    # The keys that go to the engine. Sizes that depend on the model are still "auto".
    engine: dict[str, Any] = dataclasses.field(hash=False)
    optimizer: ComponentConfig | None = None
    scheduler: ComponentConfig | None = None
    # The file's concrete values, to be checked once the loader and the number of ranks are known.
    micro_batch_size: int | None = None
    gradient_accumulation_steps: int | None = None

    @property
    def zenflow(self) -> dict[str, Any] | None:
        return copy.deepcopy(self.engine["zero_optimization"].get("zenflow"))

    def engine_config(self, *, width: int) -> dict[str, Any]:
        """A fresh DeepSpeed config for a model of this width, less what Lockstep carries out itself."""
        config = copy.deepcopy(self.engine)
        zero = config["zero_optimization"]
        # The rules by which transformers and Accelerate fill in the same keys.
        sizes = {
            "reduce_bucket_size": width * width,
            "stage3_prefetch_bucket_size": int(0.9 * width * width),
            "stage3_param_persistence_threshold": 10 * width,
        }
        zero.update({key: size for key, size in sizes.items() if is_auto(zero.get(key))})
        return config
