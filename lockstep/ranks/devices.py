"""Choosing this rank's device, and the transport between devices."""

import os

import psutil
import torch

from lockstep.errors import ConfigError


def choose_device(wanted: str, local_rank: int) -> torch.device:
    # Ray Train and `accelerate launch --cpu` assign devices themselves: a CPU worker may well see GPUs.
    assigned = os.environ.get("ACCELERATE_TORCH_DEVICE")
    if wanted == "auto" and assigned:
        device = torch.device(assigned)
    elif wanted == "auto":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    else:
        device = torch.device(assigned if assigned and assigned.startswith(wanted) else wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(
            f"device={str(device)!r} was asked for, but PyTorch {torch.__version__} sees no CUDA device. "
            "Pass device='cpu', or install a CUDA build of PyTorch on a machine with a GPU."
        )
    if device.index is None:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def choose_transport(wanted: str, device: torch.device, local_size: int) -> str:
    transport = wanted if wanted != "auto" else "nccl" if device.type == "cuda" else "gloo"
    if transport == "nccl" and device.type != "cuda":
        raise ConfigError("process_group_backend='nccl' needs CUDA devices. On CPUs, use 'gloo'.")
    # With one visible device, the launcher may have given each rank its own.
    own_device = "CUDA_VISIBLE_DEVICES" in os.environ and torch.cuda.device_count() == 1
    if transport == "nccl" and local_size > torch.cuda.device_count() and not own_device:
        raise ConfigError(
            f"{local_size} ranks on this machine would share {torch.cuda.device_count()} GPUs, which NCCL "
            "refuses. Start fewer ranks, or pass process_group_backend='gloo' or device='cpu'."
        )
    return transport


def memory_for_each_rank(device: torch.device, local_size: int) -> int:
    """Capacity in bytes. Free memory would vary between runs, and with it the order of sums."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // local_size
