"""Callbacks that act on one rank alone at moments when the others would not meet it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerCallback

from lockstep.integrations.bridge import Bridge
from lockstep.patches import Patches

BEFORE_STEP = "on_pre_optimizer_step"


@contextlib.contextmanager
def keeping_ranks_together(handler: Any, bridge: Bridge) -> Iterator[None]:
    """Around `train`. Updates gain a collective only where such a callback is present. Collective."""

    def then_sync(event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = event(*args, **kwargs)
        bridge.requests.sync()
        return control

    bridge.requests.sync()
    with Patches() as patches:
        if bridge.strategy.size() > 1:
            # It may read gradients on the main process, while the other ranks would go on to the step.
            if any(bridge.strategy.allgather_object(any(map(_acts_before_step, handler.callbacks)))):
                patches.wrap(handler, BEFORE_STEP, then_sync)
            for callback in handler.callbacks:
                if getattr(callback, "jit_manager", None):
                    patches.set(callback, "jit_manager", _AgreedJitManager(callback.jit_manager, bridge))
        yield


def _acts_before_step(callback: Any) -> bool:
    return getattr(getattr(callback, BEFORE_STEP), "__func__", None) is not getattr(
        TrainerCallback, BEFORE_STEP
    )


class _AgreedJitManager:
    """SIGTERM reaches each rank at another moment, but `enable_jit_checkpoint` must save on all at the same event."""

    def __init__(self, manager: Any, bridge: Bridge) -> None:
        self._manager, self._bridge = manager, bridge

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    @property
    def is_checkpoint_requested(self) -> bool:
        self._bridge.requests.sync()
        return any(self._bridge.strategy.allgather_object(self._manager.is_checkpoint_requested))
