"""The names that choose a strategy."""

from collections.abc import Callable
from typing import Any

# Each built-in name, with the options that it stands for.
BUILT_IN: dict[str, dict[str, Any]] = {
    "accelerate": {},
    "local": {"backend": "local"},
    "ddp": {"backend": "ddp"},
    "fsdp": {"backend": "fsdp"},
    "deepspeed": {"backend": "deepspeed"},
    **{f"zero{stage}": {"backend": "deepspeed", "zero_stage": stage} for stage in range(4)},
}

# Filled by `register_strategy`.
registered: dict[str, Callable[..., Any]] = {}
