"""The most that a device can compute, and the most memory that this rank has used of it."""

import re
import sys

import psutil
import torch

from lockstep.config import StrategyConfig

PRECISIONS = ("fp32", "tf32", "half", "fp8")
# The makers' dense TFLOP/s, by words of a device's name. The first that fits counts. One that lacks a type has the
# figure of the type that stands in for it.
TERAFLOPS = {
    "GB200": (80, 1250, 2500, 5000),
    "B200": (75, 1125, 2250, 4500),
    "GH200": (67, 494, 989, 1979),
    "H200 NVL": (60, 417, 835, 1671),
    "H200": (67, 494, 989, 1979),
    "H100 NVL": (60, 417, 835, 1671),
    "H100 PCIe": (51, 378, 756, 1513),
    "H100": (67, 494, 989, 1979),
    "A100": (19.5, 156, 312, 312),
    "L40S": (91.6, 183, 362, 733),
    "L4": (30.3, 60, 121, 242),
    "RTX 4090": (82.6, 82.6, 165, 330),
    "V100": (15.7, 15.7, 125, 125),
    "T4": (8.1, 8.1, 65, 65),
    "MI300X": (163, 654, 1307, 2615),
}


def listed_peak(device_name: str, precision: str) -> float | None:
    words = set(re.split(r"[\s-]+", device_name))
    # A MIG slice, or a laptop's chip, has the name of a larger device.
    if words.isdisjoint({"MIG", "Laptop"}):
        for name, teraflops in TERAFLOPS.items():
            if words.issuperset(name.split()):
                return teraflops[PRECISIONS.index(precision)] * 1e12
    return None


def peak_flops(config: StrategyConfig, device: torch.device) -> float | None:
    if config.peak_flops or device.type != "cuda":
        return config.peak_flops
    unmixed = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
    precision = {"no": unmixed, "fp8": "fp8"}.get(config.mixed_precision, "half")
    return listed_peak(torch.cuda.get_device_name(device), precision)


def peak_memory(device: torch.device) -> int:
    """PyTorch's count is never reset here, since the script may rely on it."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
