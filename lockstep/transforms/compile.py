"""`compile`: each repeated block goes through `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.errors import warn
from lockstep.models.blocks import repeated_blocks
from lockstep.models.language_models import holds_cache
from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches
from lockstep.transforms.eager_loss import compile_up_to_the_loss


class CompileBlocks(ModelTransform):
    """Blocks of one class share their compiled code. Engines' hooks stay outside it."""

    def apply(self, model: nn.Module, patches: Patches) -> None:
        blocks = repeated_blocks(model)
        options: Any = {} if blocks else {"backend": compile_up_to_the_loss}
        for block in blocks or [model]:
            patches.wrap(block, "forward", _run_compiled, block, torch.compile(block.forward, **options))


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
