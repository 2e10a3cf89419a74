"""Offloaded parameters name the GPU that computes with them, on every backend as under ZeRO-3.

`model.device` in transformers and diffusers, and the idiom `next(model.parameters()).device`, ask a
parameter where inputs belong. Only the `device` attribute changes: the data stays in host memory.
"""

import functools
from typing import Any

import torch


@functools.cache
def _offloaded_class(kind: Any) -> Any:
    def device(parameter: Any) -> torch.device:
        # A deep copy has the class and not the attribute, and is an ordinary host tensor.
        return vars(parameter).get("compute_device") or kind.device.__get__(parameter)

    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "device": property(device)})


class ComputeDeviceLabel:
    def __init__(self, parameter: torch.Tensor, device: torch.device) -> None:
        self._parameter = parameter
        self._class = type(parameter)
        vars(parameter)["compute_device"] = device
        parameter.__class__ = _offloaded_class(self._class)

    def remove(self) -> None:
        self._parameter.__class__ = self._class
        vars(self._parameter).pop("compute_device", None)
