"""CUDA devices for the CPU-only build of PyTorch on Linux. docs/gpus.md says what they can't show.

Their tensors have the device `cuda:N` but live in host memory, and each operator runs its CPU kernel.
A process gets them by calling `install` before it imports torch, as `startup/sitecustomize.py` does.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
# On PYTHONPATH, this folder gives every Python process as many devices as `DEVICES_VARIABLE` says.
STARTUP = Path(__file__).with_name("startup")
DEVICES_VARIABLE = "SIMULATED_CUDA_DEVICES"
MAX_DEVICES = 16


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def is_supported():
    """A CUDA build already has kernels where the simulated ones would go."""
    return sys.platform == "linux" and not (_torch_folder() / "lib" / "libtorch_cuda.so").exists()


def build():
    """The compiled library. The first call takes about 20 s, and later ones find it in the cache."""
    home = _torch_folder()
    digest = hashlib.sha256(SOURCE.read_bytes() + bytes(home)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lockstep-simulated-cuda")
    library = cache / f"torch-{importlib.metadata.version('torch')}-{digest}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O0", "-w", "-shared", "-fPIC"]
            paths = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
            subprocess.run([*compiler, SOURCE, "-o", partial, *paths, "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(library)
    return library


def install(devices):
    if "torch" in sys.modules:
        raise RuntimeError("Install the simulated devices before importing torch, which looks only once.")
    if not is_supported() or not 1 <= devices <= MAX_DEVICES:
        raise RuntimeError(f"The CPU-only build of PyTorch on Linux can simulate 1 to {MAX_DEVICES} devices.")
    ctypes.CDLL(str(build())).simulated_cuda_install(devices)
    from . import bindings, nccl

    bindings.install_bindings(devices)
    bindings.install_storages()
    nccl.install_nccl()


def waits():
    """How often this process would have waited for a GPU: blocking copies, `item`, `synchronize` and so on.

    It misses waits inside kernels, such as indexing by a mask.
    """
    import torch

    return torch.ops.simulated_cuda.waits()
