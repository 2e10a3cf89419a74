"""Choosing this rank's device, and the transport between devices."""

import os
import socket

import psutil
import torch

from lockstep.errors import ConfigError
from lockstep.ranks.communicator import Communicator, name_ranks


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
    if device.index >= torch.cuda.device_count():
        raise ConfigError(
            f"device={str(device)!r} was asked for, but this process sees {torch.cuda.device_count()} CUDA "
            "devices, numbered from 0. Pass device='cuda', or check CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(device)
    return device


def choose_transport(wanted: str, device: torch.device) -> str:
    transport = wanted if wanted != "auto" else "nccl" if device.type == "cuda" else "gloo"
    if transport == "nccl" and device.type != "cuda":
        raise ConfigError("process_group_backend='nccl' needs CUDA devices. On CPUs, use 'gloo'.")
    return transport


def require_own_gpu(comm: Communicator) -> None:
    """Refuse local ranks on one GPU, over the host's connections and so before NCCL starts. Collective."""
    users: dict[tuple[str, ...], dict[int, int]] = {}
    for rank, (gpu, local_rank) in enumerate(
        comm.allgather_object((_identify(comm.device), comm.local_rank))
    ):
        users.setdefault(gpu, {})[local_rank] = rank
    for (host, number, _), ranks in users.items():
        if len(ranks) > 1:
            raise ConfigError(
                f"The {name_ranks(list(ranks.values()))} would share GPU {number} of {host}, which NCCL "
                "refuses. Start at most one rank for each GPU, with device='cuda' or no device option. To "
                "share a GPU, pass process_group_backend='gloo'."
            )


def _identify(device: torch.device) -> tuple[str, str, str]:
    """Slurm numbers each rank's own GPU 0, and MIG slices may share a UUID, so neither is enough alone."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    number = visible[device.index].strip() if any(visible) and device.index < len(visible) else device.index
    # NCCL's own override of a machine's identity.
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return host, str(number), str(torch.cuda.get_device_properties(device).uuid)


def memory_for_each_rank(device: torch.device, local_size: int) -> int:
    """Capacity in bytes. Free memory would vary between runs, and with it the order of sums."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // local_size
