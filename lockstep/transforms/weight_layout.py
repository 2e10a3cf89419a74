"""Keeping other libraries from moving weights out of the memory that an engine has given them."""

from torch import nn

from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches, do_nothing

REPACKS = "support_avx512bf16_for_cpu"


class KeepQuantizedLayout(ModelTransform):
    """In eval mode on some CPUs, bitsandbytes would repack weights in a layout that only its inference kernel reads."""

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for module in model.modules():
            if getattr(module, REPACKS, False):
                patches.set(module, REPACKS, False)


class KeepRecurrentLayout(ModelTransform):
    """cuDNN would move weights into a buffer of its own, which a sharding engine never updates."""

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                patches.replace(module, "flatten_parameters", do_nothing)
