"""torchao's fp8 casts and products, below its public interface, which only swaps whole layers.

Its own layer computes a frozen weight's gradient too, and leaves no room for a collective between its products.
"""

import torch
from torchao.float8 import GemmInputRole, LinearMMConfig, ScaledMMConfig, ScalingGranularity
from torchao.float8.config import e4m3_dtype
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic


@torch.compiler.allow_in_graph
def rowwise_product(left: torch.Tensor, right: torch.Tensor, is_forward: bool, emulate: bool) -> torch.Tensor:
    """As in torchao's "rowwise" recipe. The sides of `right` are multiples of 16."""
    config = LinearMMConfig(output=ScaledMMConfig(emulate=emulate, use_fast_accum=is_forward))

    def cast(matrix: torch.Tensor, role: GemmInputRole, dim: int) -> torch.Tensor:
        return hp_tensor_to_float8_dynamic(
            matrix,
            e4m3_dtype,
            config,
            gemm_input_role=role,
            scaling_granularity=ScalingGranularity.AXISWISE,
            axiswise_dim=dim,
            round_scales_to_power_of_2=True,
        )

    # Under autocast, the emulation would round its fp32 product's operands once more.
    with torch.autocast(left.device.type, enabled=False):
        return torch.mm(cast(left, GemmInputRole.INPUT, -1), cast(right, GemmInputRole.WEIGHT, 0))
