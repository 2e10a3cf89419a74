"""The backends, world sizes and options that the GPU tests go through."""

import pytest

from tests.support.ranks import DISTRIBUTED

TIGHT = ["fsdp-tight", "zero3-tight"]
LAYOUTS = [("local", 1), *((backend, size) for backend in [*DISTRIBUTED, *TIGHT] for size in (1, 2))]

OPTIMIZER = {"offload_optimizer": True}
PARAMETERS = {"offload_parameters": True}
OFFLOADS = {
    "zero1": ("zero1", OPTIMIZER),
    "zero2": ("zero2", OPTIMIZER),
    "zero3-optimizer": ("zero3", OPTIMIZER),
    "zero3-parameters": ("zero3", PARAMETERS),
    "zero3-both": ("zero3", OPTIMIZER | PARAMETERS),
    "fsdp": ("fsdp", OPTIMIZER | PARAMETERS),
}

every_layout = pytest.mark.parametrize(("backend", "size"), LAYOUTS)
every_offload = pytest.mark.parametrize(
    ("backend", "options", "size"),
    [pytest.param(*case, size, id=f"{name}-{size}") for name, case in OFFLOADS.items() for size in (1, 2)],
)
