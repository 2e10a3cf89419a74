"""Telling a collective's failure from a model's own error.

NCCL and the store raise `DistError`. Gloo raises plain `RuntimeError`s, so only where one was raised tells.
"""

import contextlib
import dis
import traceback
from collections.abc import Iterator

import torch.distributed as dist

# The module of the blocking collectives.
C10D = "torch.distributed.distributed_c10d"
# What starts a transfer on a process group, or waits for a collective. The last is for compiled graphs.
BLOCKING_METHODS = frozenset({"recv", "send", "wait", "wait_tensor"})
# Modules whose frames only pass such a call on.
WRAPPERS = frozenset({"deepspeed.utils.nvtx", "torch._library.autograd", "torch._ops"})


def is_transport_failure(error: BaseException) -> bool:
    if type(error) is not RuntimeError:
        return isinstance(error, dist.DistError)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if (module := frame.f_globals.get("__name__")) not in WRAPPERS:
            return module == C10D or any(
                each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in BLOCKING_METHODS
                for each in dis.get_instructions(frame.f_code)
                if each.positions and each.positions.lineno == line
            )
    return False


@contextlib.contextmanager
def waiting_in_reducer() -> Iterator[None]:
    """For a call of DDP's reducer, which waits for its collectives in C++ and so leaves no such frame."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise dist.DistBackendError(*error.args) from error
