"""Lightning's private names."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import nn

from lockstep.patches import Patches


class PassesForFabrics:
    """What Fabric reads of a strategy before it attaches one, and a strategy of `Trainer` lacks."""

    _precision = None


def read_checkpoints_through(around: Callable[..., Any]) -> None:
    """Have `load_from_checkpoint` call `around(load, path, **options)`, where Lightning has no hook.

    It stays for good, since it serves processes that start no strategy.
    """
    from lightning.pytorch.core import saving

    saving.pl_load = functools.partial(around, saving.pl_load)


def run_closure(plugin: Any, model: Any, optimizer: Any, closure: Callable[[], Any]) -> Any:
    """A precision plugin's closure, followed by Lightning's hooks and its gradient clipping."""
    return plugin._wrap_closure(model, optimizer, closure)


def optimizer_wrappers(strategy: Any) -> list[Any]:
    return strategy._lightning_optimizers


def replace_sigterm_broadcast(trainer: Any, patches: Patches, function: Callable[[], None]) -> None:
    """Before each batch, the loop shares rank 0's `received_sigterm` by a broadcast that goes past the strategy."""
    patches.replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", function)


def apply_sync_batchnorm(strategy: Any, module: nn.Module) -> None:
    """If the `Trainer` was asked for it."""
    if strategy._layer_sync:
        strategy._layer_sync.apply(module)


def set_no_backward_sync(strategy: Any, no_sync: Callable[..., Any]) -> None:
    """Have `fabric.no_backward_sync` call `no_sync(module, enabled)`."""
    strategy._backward_sync_control = SimpleNamespace(no_backward_sync=no_sync)
