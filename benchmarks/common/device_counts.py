"""What one update asks of a CUDA device and of the host, as counts, which the simulated device gives too."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common.peers import Contender
from benchmarks.common.processes import free_port, silence_libraries
from benchmarks.common.workloads import Workload
from lockstep.environment import changed_environment
from tests.support import gpus
from tests.support.gpu_activity import counting_waits

WITHOUT_KERNEL = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "record_stream",
    "resize_",
    "set_",
    "is_pinned",
    "detach",
)


class DeviceWork(TorchDispatchMode):
    """By name, the operators that launch a kernel, and the bytes of their arguments and results.

    One on a list of tensors counts once. Compiled code counts as if nothing were fused.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators: collections.Counter[str] = collections.Counter()
        self.bytes: collections.Counter[str] = collections.Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = function(*args, **kwargs or {})
        tensors = [
            each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each) and each.is_cuda
        ]
        name = function.__name__.partition(".")[0]
        if (
            tensors
            and not function.is_view
            and function.namespace != "prim"
            and not name.startswith(WITHOUT_KERNEL)
        ):
            self.operators[name] += 1
            self.bytes[name] += sum(each.nbytes for each in tensors)
        return result


def _flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    kernel = torch._scaled_dot_product_flash_attention_for_cpu
    # Autocast has no rule for this kernel.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def fused_attention() -> contextlib.AbstractContextManager[Any]:
    """Left alone, the simulated device computes attention as separate operators."""
    return mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", _flash_attention)


def python_calls(action: Callable[[], object]) -> int:
    """Of Python functions and of built-in ones from Python, which is most of the host's time."""
    events: collections.Counter[str] = collections.Counter()
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda _, event, __: events.update((event,)))
        try:
            action()
        finally:
            sys.setprofile(None)
    return events["call"] + events["c_call"]


@contextlib.contextmanager
def alone_as_a_rank() -> Iterator[None]:
    """This process serves one contender after another."""
    from accelerate.state import AcceleratorState, GradientState

    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with changed_environment(place | {"ACCELERATE_USE_FSDP": None}):
        yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    if dist.is_initialized():
        dist.destroy_process_group()
    torch._dynamo.reset_code_caches()
    counters.clear()


def count_update(build: Callable[[Any], Contender], workload: Workload) -> dict[str, Any]:
    """Each count has an update of its own, after a first one, since counting disturbs the others."""
    silence_libraries()
    with alone_as_a_rank(), contextlib.ExitStack() as stack:
        if gpus.IS_SIMULATED:
            stack.enter_context(fused_attention())
        contender = build(workload)
        if strategy := getattr(contender, "strategy", None):
            stack.enter_context(strategy)
        windows, losses = iter(contender.windows(4)), []

        def update() -> None:
            losses.append(contender.update(next(windows)))

        update()
        graphs = counters["stats"]["unique_graphs"]
        with counting_waits() as waits:
            update()
        with DeviceWork() as work:
            update()
        calls = python_calls(update)
        return {
            "waits": waits.count,
            "operators": work.operators.total(),
            "bytes": work.bytes.total(),
            "calls": calls,
            "graphs": graphs,
            "again": counters["stats"]["unique_graphs"] - graphs,
            "by operator": {name: [count, work.bytes[name]] for name, count in work.operators.most_common()},
            "losses": list(map(float, losses)),
        }
