"""ATen's own names of the kernels behind `scaled_dot_product_attention`."""

import torch

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention
