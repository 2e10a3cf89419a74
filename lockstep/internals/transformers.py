"""transformers' private names, other than those of its attention functions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lockstep.environment import changed_environment


@contextlib.contextmanager
def opening_weights_with(opener: Callable[..., Any]) -> Iterator[None]:
    """Make `from_pretrained` open its safetensors files with `opener`."""
    from transformers import modeling_utils

    usual, modeling_utils.safe_open = modeling_utils.safe_open, opener
    try:
        # Under `accelerate launch` it would leave most ranks' buffers at zero, for Accelerate to fill in.
        with changed_environment({"FSDP_CPU_RAM_EFFICIENT_LOADING": None}):
            yield
    finally:
        modeling_utils.safe_open = usual
