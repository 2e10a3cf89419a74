"""What `prepare` returns where Accelerate's would return a `DistributedDataParallel`."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lockstep.errors import ConfigError
from lockstep.internals.torch import STATIC_GRAPH_METHOD, ModuleProxy
from lockstep.patches import do_nothing

NoSync = Callable[[nn.Module], contextlib.AbstractContextManager[Any]]

# The proxy's own attributes. The last only tells DDP when to all-reduce, and a step finishes any reduction.
OWN = frozenset(
    ["module", "no_sync", "load_state_dict", "__reduce_ex__", "_defer_sync", "require_backward_grad_sync"]
)
# They return the object that they were called on.
CHAINED = frozenset(["apply", "cpu", "cuda", "eval", "float", "requires_grad_", "to", "train"])
PREFIX = "module."


class NoSuchMember(ConfigError, AttributeError):
    """`hasattr` must still answer."""


def _forwarded(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.module, name)(*args, **kwargs)


class DdpProxy(ModuleProxy, DistributedDataParallel):
    """It has DDP's `module` and `no_sync`, and is the model in all else, down to the keys of its state dict.

    The model can't have those two itself: it may have a `module` of its own, and code that unwraps a model until it
    finds none would never end.
    """

    require_backward_grad_sync = True

    def __init__(self, module: nn.Module, defer_sync: NoSync = contextlib.nullcontext) -> None:
        self.module, self._defer_sync = module, defer_sync

    def no_sync(self) -> Any:
        return self._defer_sync(self.module)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """It also takes what was saved from a real wrapper."""
        tensors = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        if all(key.startswith(PREFIX) for key in state_dict) and state_dict.keys().isdisjoint(dict(tensors)):
            state_dict = {key.removeprefix(PREFIX): value for key, value in state_dict.items()}
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in OWN:
            return object.__getattribute__(self, name)
        found = getattr(self.module, name)
        if name not in CHAINED:
            return found

        def chained(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            return self if result is self.module else result

        return chained

    def __getattr__(self, name: str) -> Any:
        """What the model lacks."""
        if name == "device":
            return next(self.module.parameters()).device
        if name == "process_group":
            return dist.group.WORLD
        if name == STATIC_GRAPH_METHOD:
            return do_nothing
        if not name.startswith("_") and (hasattr(DistributedDataParallel, name) or name == "reducer"):
            raise NoSuchMember(
                f"A model from Lockstep's Accelerator has no {name}: the backend reduces the gradients. Leave it out."
            )
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name in OWN else setattr(self.module, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DdpProxy, (self.module,)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.module

    def __bool__(self) -> bool:
        return bool(self.module)

    # Python looks these up on the class.
    __call__, __delattr__, __dir__, __getitem__, __hash__, __iter__, __len__, __repr__, __setitem__ = map(
        _forwarded,
        [
            "__call__",
            "__delattr__",
            "__dir__",
            "__getitem__",
            "__hash__",
            "__iter__",
            "__len__",
            "__repr__",
            "__setitem__",
        ],
    )
