"""Two ranks over NCCL, also where they share one GPU, with messages that are too large for its buffers.

A small send finishes without its receiver, and so hides a wrong order of communication.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.jobs import assert_jobs_match
from tests.support import models
from tests.support.gpu_ranks import launch_on_gpus
from tests.support.model_parallel import cases, job, sizes, tied_mixtral
from tests.support.parity import regression_job, train
from tests.support.ranks import running

# A micro-batch's activations take 8 MiB, twice NCCL's buffer, and a block's weights 4 MiB.
TOKENS, WIDTH, EXPERTS = 2048, 1024, 2
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Experts(nn.Module):
    num_experts = EXPERTS

    def __init__(self):
        super().__init__()
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, 8) / 32)
        self.up = nn.Parameter(torch.randn(EXPERTS, 8, WIDTH) / 8)

    def forward(self, hidden, chosen, weights):
        result = torch.zeros_like(hidden)
        for expert in range(self.num_experts):
            rows, slots = torch.where(chosen == expert)
            output = (hidden[rows] @ self.down[expert]).tanh() @ self.up[expert]
            result = result.index_add(0, rows, output * weights[rows, slots, None])
        return result


class Block(nn.Module):
    """It moves much and computes little, so that the CPU's plain run stays quick."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.experts = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH), Experts()
        self.positions = nn.Parameter(torch.randn(TOKENS // 2, WIDTH) / 8)

    def forward(self, x):
        x = x + self.down(self.up(x + self.positions).tanh())
        flat = x.flatten(0, 1)
        # By position, since rounding could tip a router's choice.
        chosen = torch.arange(len(flat), device=x.device)[:, None] % EXPERTS
        return x + self.experts(flat, chosen, flat[:, :1].sigmoid()).view_as(x)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        with models.seeded(0):
            self.first = nn.Linear(4, WIDTH)
            self.blocks = nn.ModuleList([Block(), Block()])
            self.last = nn.Linear(WIDTH, 1)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def wide_job(**changes):
    """Two updates, so that the second runs on the connections of the first."""
    with models.seeded(1):
        rows = list(torch.randn(12, TOKENS // 2, 4))
    return regression_job(
        build=Wide,
        rows=rows,
        loss=lambda model, x: (model(x) - x[..., :1]).square().mean(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1e-3),
        global_batch_size=8,
        epochs=1,
        **changes,
    )


@pytest.mark.parametrize(
    ("backend", "kind"),
    cases(
        ("ddp", "pipeline"),
        *((backend, "data") for backend in ("fsdp", "fsdp-tight", "zero3", "zero3-tight", "zero2", "ddp")),
        *(
            (backend, kind)
            for backend in ("ddp", "fsdp-tight", "zero3-tight")
            for kind in ("tensor", "expert")
        ),
        ("fsdp-tight", "pipeline"),
        ("zero3-tight", "pipeline"),
    ),
)
def test_large_activations_and_weights_match_plain_pytorch(backend, kind):
    task = wide_job(splitting={"tp_plan": PLAN} if kind == "tensor" else {})
    assert_jobs_match([task], backend, 2, process_group_backend="nccl", timeout=120, **sizes(kind))


class Connections(TorchDispatchMode):
    """`used` gets what NCCL would have to connect: a group, a group's pair of ranks, or all its pairs."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
            name = function.__name__.partition(".")[0]
            how = (name, args[2]) if name in ("send", "recv_") else name.startswith("alltoall")
            if dist.get_backend(group) == "nccl":
                self.used.add((group.group_name, how))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("backend", "size", "kind"),
    cases(("ddp", 2, "data"), ("fsdp", 4, "data"), ("zero3", 4, "expert"), ("zero2", 4, "tensor")),
)
def test_a_pipeline_makes_all_its_connections_before_its_first_send(backend, size, kind):
    task = job(tied_mixtral)

    def run():
        options = {"process_group_backend": "nccl", "global_batch_size": task.global_batch_size}
        with contextlib.ExitStack() as stack:
            with Connections() as at_set_up:
                strategy = stack.enter_context(
                    running(backend, device="cuda", **options, **sizes("pipeline", kind))
                )
            forward_backward, later = strategy.forward_backward, Connections()

            def watched(*args):
                with later:
                    return forward_backward(*args)

            strategy.forward_backward = watched
            train(strategy, task)
        assert {how[0] for _, how in later.used if isinstance(how, tuple)} == {"send", "recv_"}
        assert later.used <= at_set_up.used

    launch_on_gpus(run, size)
