"""The `tensor_parallel`, `expert_parallel` and `pipeline` blocks of DeepSpeed's JSON."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from lockstep.config import values
from lockstep.config.deepspeed_keys import GROUP_SIZES, PARALLEL, ROUTING
from lockstep.config.deepspeed_values import is_concrete, is_on
from lockstep.config.statements import Statements, refuse


def read_parallelism(json: Mapping[str, Any], said: Statements) -> None:
    for name, (option, size_keys, reason) in PARALLEL.items():
        sizes = {}
        for path, value in _settings(name, json.get(name)):
            key = path.rpartition(".")[2]
            if path == name or key in size_keys:
                # To DeepSpeed, a size of 0 is off.
                sizes[path] = 1 if values.is_off(value) else values.as_int(path, value, minimum=0)
            elif difflib.get_close_matches(key[:80].lower(), GROUP_SIZES, cutoff=0.8):
                raise values.unknown(f"{name} key", key, size_keys)
            elif key == "expert_tensor_parallel_size":
                if values.as_int(path, value) > 1:
                    raise refuse(path, "experts whose matrices are split", f"Use a larger {option}.")
            elif name == "expert_parallel" and key in ROUTING:
                if key != "route_scale" or not values.same(value, 1):
                    raise refuse(path, "routing other than the model's own", "Set it in the model's config.")
            elif is_on(value):
                said.no_effect(path, reason)
        # A block that was written out with its defaults has a second size of 1.
        for path, size in ({path: size for path, size in sizes.items() if size > 1} or sizes).items():
            said.state(option, size, f"DeepSpeed's {path}")


def _settings(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The concrete values of a block that is not switched off, and of its `tp` block."""
    if isinstance(value, Mapping) and path.rpartition(".")[2] in (*PARALLEL, "tp"):
        block = values.as_block(path, value)
        enabled = block.pop("enabled", True)
        if values.is_auto(enabled) or values.as_bool(f"{path}.enabled", enabled):
            for key, item in block.items():
                yield from _settings(f"{path}.{key}", item)
    elif is_concrete(value):
        yield path, value
