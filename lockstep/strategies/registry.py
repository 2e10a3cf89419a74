"""From a name, a dict or a file to a running strategy."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from lockstep.config import load_config, names
from lockstep.config.load import Spec
from lockstep.config.options import OPTIONS
from lockstep.errors import ConfigError, LockstepError
from lockstep.ranks import live
from lockstep.strategies.accelerate import AccelerateStrategy
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.local import LocalStrategy


def create_strategy(spec: Spec = "accelerate", **options: Any) -> DistributedStrategy:
    """Start a strategy on this rank. Collective.

    Args:
        spec: "local", "ddp", "fsdp", "zero1", "zero2", "zero3", "deepspeed", "accelerate" or a registered name; a
            dict with a "type"; the path of a DeepSpeed, `accelerate` or Lockstep file; or a `StrategyConfig`.
        **options: Any field of `StrategyConfig`, and a registered strategy's own options.

    Raises:
        ConfigError: An option is unknown or conflicting, or can't be honoured on these ranks.
        RankMismatchError: The ranks were given different options, or one never arrived.

    Examples:
        >>> with create_strategy("fsdp", mixed_precision="bf16", device="cpu") as strategy:
        ...     strategy
        AccelerateStrategy(backend='fsdp', rank=0, size=1)
    """
    spec, own_options = set_aside_own_options(spec, options)
    config = load_config(spec, **options)
    if config.type is None:
        return LocalStrategy(config) if config.backend == "local" else AccelerateStrategy(config=config)
    if config.type not in names.registered:
        raise ConfigError(
            f"No strategy is registered as {config.type!r} here. Call register_strategy on every rank."
        )
    factory = names.registered[config.type]
    if config.backend == "local":
        config = load_config(config, backend=getattr(factory, "default_backend", "local"))
    return factory(config=config, **own_options)


def current_strategy() -> DistributedStrategy:
    """The newest strategy of this process that has not been shut down. Not collective.

    Raises:
        LockstepError: There is none.
    """
    if not live.strategies:
        raise LockstepError("No strategy is running in this process. Call lockstep.create_strategy first.")
    return live.newest()


def register_strategy(name: str, factory: Callable[..., DistributedStrategy] | None = None) -> Any:
    """Let `create_strategy` start a strategy of your own by name. Not collective, but every rank must call it.

    Args:
        name: What users pass as the spec.
        factory: A class or function that takes the keyword `config`. It also gets each option that is not
            Lockstep's and that its signature names. Without it, this call returns a decorator.

    Raises:
        ConfigError: The name is a built-in one, or the factory doesn't take `config`.

    Examples:
        >>> @register_strategy("mine")
        ... class Mine(LocalStrategy):
        ...     pass
        >>> with create_strategy("mine", device="cpu") as strategy:
        ...     strategy
        Mine(backend='local', rank=0, size=1)
    """
    if not isinstance(name, str) or not name or not (factory is None or callable(factory)):
        raise ConfigError(
            'Call it as register_strategy("name", MyStrategy), or use @register_strategy("name").'
        )
    if name.lower() in names.BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in strategy. Register yours under another name.")
    if factory is None:
        return lambda decorated: register_strategy(name, decorated)
    try:
        inspect.signature(factory).bind_partial(config=None)
    except TypeError:
        raise ConfigError(
            f"The strategy {name!r} must take the keyword `config`. Give it `def __init__(self, **options)`, "
            "and pass these on to DistributedStrategy."
        ) from None
    names.registered[name] = factory
    return factory


def set_aside_own_options(spec: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Take a registered strategy's own options out of `options` and a dict `spec`."""
    name = spec.get("type") if isinstance(spec, Mapping) else spec
    if not isinstance(name, str) or name not in names.registered:
        return spec, {}
    known = inspect.signature(names.registered[name]).parameters.keys() - {"config", "type", *OPTIONS}
    own = {}
    if isinstance(spec, Mapping):
        own = {key: value for key, value in spec.items() if key in known}
        spec = {key: value for key, value in spec.items() if key not in known}
    return spec, own | {key: options.pop(key) for key in known & options.keys()}
