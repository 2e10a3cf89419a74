"""PyTorch's fake tensors, which have a shape, a type and a device, but no memory."""

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

# What an operator raises when its result, or the result's shape, depends on a fake tensor's values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
