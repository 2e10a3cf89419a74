"""PyTorch's fake tensors, which have a shape, a type and a device, but no memory."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

from lockstep.patches import patched

# What an operator raises when its result, or the result's shape, depends on a fake tensor's values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


@contextlib.contextmanager
def tracing_as_on_a_gpu() -> Iterator[None]:
    """With dropout, attention on a CPU keeps all its probabilities, which a GPU's fused kernels never do."""
    attention = nn.functional.scaled_dot_product_attention

    def fused(
        query: Any, key: Any, value: Any, attn_mask: Any = None, _: float = 0.0, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.pop("dropout_p", None)
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    # Fake tensors log a traceback for each error that they raise.
    silenced = patched(logging.getLogger(FakeTensor.__module__), "disabled", True)
    with patched(nn.functional, "scaled_dot_product_attention", fused), silenced:
        yield
