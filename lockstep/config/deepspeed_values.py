"""Values as DeepSpeed's JSON writes them."""

from collections.abc import Mapping
from typing import Any

from lockstep.config import values
from lockstep.config.statements import Statements


def is_concrete(value: Any) -> bool:
    return value is not None and not values.is_auto(value)


def is_on(value: Any) -> bool:
    """Whether a key switches anything on. A block does by its `enabled`, else by anything inside it."""
    if not isinstance(value, Mapping):
        return is_concrete(value) and not values.is_off(value)
    block = values.as_block("", value)
    switches = _switches(block)
    return any(map(is_on, switches or block.values()))


def _switches(block: Mapping[str, Any]) -> list[Any]:
    if "enabled" in block:
        return [block["enabled"]]
    return [switch for item in block.values() if isinstance(item, Mapping) for switch in _switches(item)]


def report_fixed(name: str, value: Any, fixed: tuple[bool, str], said: Statements) -> None:
    position, reason = fixed
    if is_concrete(value) and values.as_bool(name, value) != position:
        said.no_effect(name, reason)


def engine_value(name: str, value: Any, kind: type) -> Any:
    """The value in the type that the engine expects."""
    if kind is bool:
        return values.as_bool(name, value)
    if kind is int:
        return values.as_int(name, value, minimum=0)
    if kind is float:
        return values.as_float(name, value)
    if kind is dict:
        return values.as_block(name, value)
    if not isinstance(value, str):
        raise values.invalid(name, value, "a string")
    return value
