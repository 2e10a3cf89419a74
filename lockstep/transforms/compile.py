"""`compile`: each repeated block goes through `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.errors import warn
from lockstep.models.blocks import repeated_blocks
from lockstep.models.language_models import holds_cache
from lockstep.models.transform import ModelTransform
from lockstep.patches import PatchedMethod, Patches
from lockstep.transforms import selective
from lockstep.transforms.eager_loss import compile_up_to_the_loss

# Each wait for a collective goes behind all that can run without its result, such as the weights' gradients.
OVERLAP_COLLECTIVES = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


class CompileBlocks(ModelTransform):
    """Blocks of one class share their compiled code. Engines' hooks stay outside it."""

    def __init__(self, activation_checkpointing: bool | float | str, *, has_collectives: bool) -> None:
        self._options = selective.compile_options() if activation_checkpointing == "selective" else {}
        if has_collectives:
            self._options = self._options | OVERLAP_COLLECTIVES

    def apply(self, model: nn.Module, patches: Patches) -> None:
        blocks = repeated_blocks(model)
        options: Any = {"options": self._options or None} if blocks else {"backend": compile_up_to_the_loss}
        for block in blocks or [model]:
            compiled = torch.compile(block.forward, **options)
            layers = [layer for layer in block.modules() if layer is not block]
            patches.wrap(block, "forward", _run_compiled, block, functools.partial(_alike, layers, compiled))


def _alike(layers: list[nn.Module], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo guards on the identity of a patched `forward`, which no two blocks share, unless it is a bound method."""
    if torch.compiler.is_compiling():
        return compiled(*args, **kwargs)
    tables = map(vars, layers)
    patched = [
        (table, table["forward"]) for table in tables if isinstance(table.get("forward"), PatchedMethod)
    ]
    for table, forward in patched:
        table["forward"] = forward.__call__
    try:
        return compiled(*args, **kwargs)
    finally:
        for table, forward in patched:
            table["forward"] = forward


def _run_compiled(
    block: nn.Module, compiled: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not holds_cache(args, kwargs):
        return compiled(*args, **kwargs)
    if block.training and torch.is_grad_enabled():
        warn(
            "compile=True has no effect on a training pass that fills a key-value cache. Call the model with "
            "use_cache=False."
        )
    return plain(*args, **kwargs)
