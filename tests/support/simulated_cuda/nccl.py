"""Gloo under NCCL's name. Like NCCL, its groups take no CPU tensors, and wait for all ranks to shut down."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


class NcclOverGloo(distributed_c10d.ProcessGroupGloo):
    class Options(SimpleNamespace):
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)


def install_nccl():
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = distributed_c10d.default_pg_timeout
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = NcclOverGloo
    torch._C._nccl_version = lambda: (2 << 32) + (27 << 16)
    torch._C._nccl_version_suffix = lambda: b""
    shutdown = dist.ProcessGroup.shutdown

    def shutdown_together(group):
        if dist.get_backend(group) == "nccl":
            dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
        shutdown(group)

    dist.ProcessGroup.shutdown = shutdown_together
