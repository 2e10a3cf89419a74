"""DeepSpeed's compiled Adam for the CPU."""

import contextlib
import functools
import io
import itertools
import logging
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import psutil
import torch
from torch.utils import cpp_extension

from lockstep.environment import changed_environment
from lockstep.errors import ConfigError

logger = logging.getLogger("lockstep")

# Far above the numbers that DeepSpeed's own optimizers take.
_identifiers = itertools.count(2**24)


def require_kernel(alternative: str) -> Any:
    """`alternative` is what the error offers to a user who has no compiler."""
    try:
        return load_kernel()
    except ConfigError as error:
        raise ConfigError(f"{error} Install one (g++), or {alternative}.") from error.__cause__


@functools.cache
def load_kernel() -> Any:
    import ninja
    from deepspeed.ops.op_builder import CPUAdamBuilder

    builder = CPUAdamBuilder()
    folder = Path(cpp_extension._get_build_directory(builder.name, verbose=False))
    compiler = os.environ.get("CXX", "c++")
    if not any(folder.glob("*.so")):
        if not shutil.which(compiler.split()[0]):
            raise ConfigError(f"Adam under offload needs a C++ compiler, and {compiler!r} was not found.")
        logger.warning(
            "Compiling DeepSpeed's CPU Adam kernel. This takes about a minute, and only happens once."
        )
    search_path = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
    try:
        with (
            _sole_builder(folder),
            changed_environment({"PATH": search_path}),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            return builder.load(verbose=False)
    except Exception as error:
        raise ConfigError(
            f"DeepSpeed's CPU Adam kernel did not compile with {compiler!r} ({str(error)[-300:]}). It needs a "
            "working C++ compiler."
        ) from error


@contextlib.contextmanager
def _sole_builder(folder: Path) -> Iterator[None]:
    """PyTorch's lock is a file that outlives a killed process. The kernel releases this one."""
    with filelock.FileLock(folder / "lockstep.lock"):
        lock = folder.resolve() / "lock"
        if lock.exists() and not _is_open_in_some_process(lock):
            lock.unlink(missing_ok=True)
        yield


def _is_open_in_some_process(path: Path) -> bool:
    """As while plain DeepSpeed is building."""
    processes = psutil.process_iter(["open_files"], ad_value=[])
    return any(file.path == str(path) for process in processes for file in process.info["open_files"])


class CpuAdam:
    def __init__(self, *, decoupled: bool) -> None:
        self._kernel = require_kernel("build the optimizer with fused=True to use PyTorch's kernel")
        self._identifier = next(_identifiers)
        self._kernel.create_adam(self._identifier, 1e-3, 0.9, 0.999, 1e-8, 0.0, decoupled, False)
        weakref.finalize(self, self._kernel.destroy_adam, self._identifier).atexit = False
        self._last_step = 0
        self._scrap = [torch.zeros(1, dtype=torch.float32, device="cpu") for _ in range(4)]

    def update(self, parameter: Any, group: dict[str, Any], state: dict[str, Any], factor: float) -> None:
        step = int(state["step"])
        settings = *map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])), True
        if step != self._last_step:
            # For the next step in a row it multiplies up its powers of the betas, where after a resume it
            # would compute them anew, with other last bits. A jump makes it always compute them.
            self._kernel.adam_update(self._identifier, step + 2, *settings, *self._scrap)
            self._last_step = step
        if factor != 1:
            parameter.grad.mul_(factor)
        tensors = parameter.data, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
        self._kernel.adam_update(self._identifier, step, *settings, *tensors)
