"""Accelerate's `Accelerator` on Lockstep's backends and checkpoints: change the import, and keep the script.

Every other name of `accelerate` can be imported from here too, and is Accelerate's own.
"""

import inspect
from typing import Any

import accelerate

from lockstep.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
__all__ += [
    name
    for name, value in vars(accelerate).items()
    if not (name.startswith("_") or name in __all__ or inspect.ismodule(value))
]


def __getattr__(name: str) -> Any:
    return getattr(accelerate, name)
