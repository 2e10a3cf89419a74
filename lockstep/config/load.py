from typing import Any
from lockstep.config import names, values
from lockstep.config.options import OPTIONS, parse_options
from lockstep.config.strategy_config import StrategyConfig


def load_config(spec: Any = "accelerate", **options: Any) -> StrategyConfig:
    given = parse_options(options)
    if isinstance(spec, StrategyConfig):
        return StrategyConfig(type=spec.type, **{name: getattr(spec, name) for name in OPTIONS} | given)
    if isinstance(spec, dict):
        rest = dict(spec)
        return load_config(rest.pop("type", "accelerate"), **rest | given)
    if spec in names.registered:
        return StrategyConfig(type=spec, **given)
    if spec not in names.BUILT_IN:
        raise values.unknown("strategy", spec, [*names.BUILT_IN, *names.registered])
    return StrategyConfig(**names.BUILT_IN[spec] | given)
