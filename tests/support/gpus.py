"""Which CUDA devices the tests get: this machine's GPUs, or else simulated ones.

The pytest process itself never sees a device, so the other tests stay on the CPU and may fork.
"""

import functools
import os
import subprocess
import sys

from tests.support import ROOT, simulated_cuda

IS_SIMULATED = simulated_cuda.is_supported()
# Holds what CUDA_VISIBLE_DEVICES was, also for the workers of pytest-xdist.
HIDDEN = "LOCKSTEP_TEST_GPUS"


def hide():
    os.environ.setdefault(HIDDEN, os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def environment():
    """For a process that is to see the devices."""
    variables = dict(os.environ, OMP_NUM_THREADS="1", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # The tolerances are those of fp32, and cuDNN would otherwise round its inputs to TF32.
    variables["NVIDIA_TF32_OVERRIDE"] = "0"
    variables["CUDA_VISIBLE_DEVICES"] = variables[HIDDEN]
    if IS_SIMULATED or variables[HIDDEN] == "all":
        del variables["CUDA_VISIBLE_DEVICES"]
    folders = [ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    if IS_SIMULATED:
        variables[simulated_cuda.DEVICES_VARIABLE] = "2"
        folders.insert(0, simulated_cuda.STARTUP)
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@functools.cache
def count():
    if IS_SIMULATED:
        simulated_cuda.build()
        return 2
    script = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", script], env=environment()))


def usual_transport(size):
    """Ranks that share a GPU take turns on it, and NCCL's kernels spend their turns waiting for each other."""
    return "nccl" if size <= count() else "gloo"
