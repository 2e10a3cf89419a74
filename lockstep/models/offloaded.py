"""Offloaded parameters name the GPU that computes with them, on every backend as under ZeRO-3.

`model.device` in transformers and diffusers, and the idiom `next(model.parameters()).device`, ask a
parameter where inputs belong. Only the `device` attribute changes: the data stays in host memory.
"""

import functools
from typing import Any

import torch

from lockstep.patches import Patches


@functools.cache
def _offloaded_class(kind: Any) -> Any:
    def device(parameter: Any) -> torch.device:
        # A deep copy has the class and not the attribute, and is an ordinary host tensor.
        return vars(parameter).get("compute_device") or kind.device.__get__(parameter)

    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "device": property(device)})


def label_device(parameter: torch.Tensor, device: torch.device, patches: Patches) -> None:
    patches.set(parameter, "compute_device", device)
    patches.set_class(parameter, _offloaded_class(type(parameter)))
