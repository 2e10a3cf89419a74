"""Single values, in the spellings that files and environment variables give them."""

import contextlib
import datetime
import math
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from lockstep.errors import ConfigError, suggest

PRECISIONS = {
    **dict.fromkeys(["no", "none", "false", "fp32", "float32"], "no"),
    **dict.fromkeys(["bf16", "bfloat16"], "bf16"),
    **dict.fromkeys(["fp16", "float16"], "fp16"),
    **dict.fromkeys(["fp8", "float8"], "fp8"),
}


def invalid(name: str, value: Any, wanted: str) -> ConfigError:
    return ConfigError(f"{name} must be {wanted}, but it is {reprlib.repr(value)}.")


def unknown(kind: str, name: object, choices: Collection[str]) -> ConfigError:
    return ConfigError(f"Unknown {kind} {name!r}. {suggest(name, choices)}")


def word(value: Any) -> str:
    """The value as a lower-case word. Enums give their name, and YAML's bare `no` arrives as 'false'."""
    return str(value if type(value) is str else getattr(value, "name", value)).strip().lower()


def same(one: Any, other: Any) -> bool:
    """Whether two spellings are of one value, as 1.0 in a file and '1' in a variable are."""
    with contextlib.suppress(ConfigError):
        return as_float("", one) == as_float("", other)
    return bool(one == other) or word(one) == word(other)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and word(value) == "auto"


def is_off(value: Any) -> bool:
    """Whether the value is one of the ways to say 'not this'."""
    if isinstance(value, Mapping | list | tuple):
        return not value
    return word(value) in ("", "no", "none", "null", "false", "off", "0", "0.0")


def is_comment(key: object) -> bool:
    """JSON has no comments, so people write keys for them."""
    return bool(
        re.match(r"(_|#|//|\$schema|(.*[_$])?(comment|note|description)s?([_\d].*)?$)", word(key)[:200])
    )


def as_bool(name: str, value: Any) -> bool:
    if word(value) in ("true", "yes", "on", "1"):
        return True
    if word(value) in ("false", "no", "none", "off", "0"):
        return False
    raise invalid(name, value, "true or false")


def as_float(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if not math.isnan(float(value)):
                return float(value)
    raise invalid(name, value, "a number")


def as_int(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """A whole number, also when it is written as `5e8`."""
    with contextlib.suppress(ConfigError):
        exact = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        number = int(value) if exact else as_float(name, value)
        if minimum <= number <= maximum and (exact or float(number).is_integer()):
            return int(number)
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    raise invalid(name, value, f"a whole number {bounds}")


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if word(value) not in choices:
        raise ConfigError(f"{name} can't be {reprlib.repr(value)}. {suggest(word(value), choices)}")
    return word(value)


def as_precision(name: str, value: Any) -> str:
    text = word(value).removeprefix("torch.")
    return PRECISIONS.get(text) or as_choice(name, value, ["no", "bf16", "fp16", "fp8"])


def as_seconds(name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else as_float(name, value)
    # Above this, the deadline overflows the clock of torch.distributed.
    if not 0 < seconds <= 1e9:
        raise invalid(name, value, "a positive number of seconds (at most 1e9) or a timedelta")
    return seconds


def as_names(name: str, value: Any) -> tuple[str, ...]:
    """Class names, from a comma-separated string or a collection of names or classes."""
    if is_off(value):
        return ()
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    words = [item.__name__ if isinstance(item, type) else item for item in items]
    if not all(isinstance(item, str) for item in words):
        raise invalid(name, value, "class names, in a list or separated by commas")
    parts = [part.strip() for item in words for part in item.split(",") if part.strip()]
    return tuple(sorted(parts) if isinstance(value, set | frozenset) else parts)


def as_block(name: str, value: Any) -> dict[str, Any]:
    """A block of settings, without its comment keys. An absent block is an empty one."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise invalid(name, value, "a block of keys and values")
    return {str(key).strip(): item for key, item in value.items() if not is_comment(key)}
