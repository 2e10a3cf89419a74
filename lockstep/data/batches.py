"""Moving a batch to the device."""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from lockstep.data.host_copies import STEERING_FIELDS, remember
from lockstep.pytree import children, rebuild

# The `ignore_index` of PyTorch's losses.
IGNORED_LABEL = -100
# They tell a kernel where a packed row's documents begin, as its `position_ids` do.
PACKING_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def to_device(node: Any, device: torch.device) -> Any:
    if isinstance(node, torch.Tensor):
        # Only a copy towards the GPU is safe to use without waiting for it.
        return node.to(device, non_blocking=device.type == "cuda")
    if callable(getattr(type(node), "to_device", None)) and not hasattr(node, "__array_namespace__"):
        moved = node.to_device(device)
        return node if moved is None else moved
    members = None if isinstance(node, PackedSequence) else children(node)
    if members is not None:
        moved = {key: to_device(member, device) for key, member in members.items()}
        for key in members.keys() & STEERING_FIELDS:
            remember(moved[key], members[key])
        return rebuild(node, moved)
    return node.to(device) if callable(getattr(type(node), "to", None)) else node
