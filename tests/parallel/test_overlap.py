"""Tensor parallelism all-reduces in place, and the input's gradient while it computes the weight's."""

import functools
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.models.linear import LinearProducts
from lockstep.parallel.tensor.overlap import first_column
from tests.support import models
from tests.support.ranks import on_ranks

PLAN = {"*.gate": "colwise", "*.up": "colwise", "*.down": "rowwise"}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(6, 8),
            nn.Linear(6, 8, bias=False),
            nn.Linear(8, 6, bias=False),
        )

    def forward(self, x):
        return self.down(self.gate(x).relu_() * self.up(x)).add_(x)


def prepared(strategy, blocks):
    with models.seeded(0):
        model = nn.Sequential(*(Gated() for _ in range(blocks)))
        return *strategy.prepare(model, models.sgd, tp_plan=PLAN), torch.randn(2, 5, 6, requires_grad=True)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if re.fullmatch(r"(add)?mm|clone|allreduce_", name := function.__name__.partition(".")[0]):
            self.names.append(name)
        return function(*args, **kwargs or {})


def check_order(strategy):
    model, _, x = prepared(strategy, 1)
    dim = strategy.training.mesh.tensor
    start = dim.start_all_reduce

    def start_and_note_the_wait(tensor):
        wait = start(tensor)
        return lambda: (seen.names.append("wait"), wait())

    dim.start_all_reduce = start_and_note_the_wait
    model(x)
    with Operators() as seen:
        loss = model(x).square().sum()
    assert seen.names == ["addmm", "mm", "mm", "allreduce_"]
    with Operators() as seen:
        torch.autograd.grad(loss, [x, *model.parameters()])
    assert seen.names == [*["mm"] * 5, "allreduce_", "mm", "wait"]


def check_second_derivatives(strategy):
    dim = strategy.training.mesh.tensor
    with models.seeded(0):
        layers, x = [nn.Linear(6, 4).double() for _ in range(2)], torch.randn(5, 6).double().requires_grad_()

    def penalty(loss, parameters):
        of_input, *of_parameters = torch.autograd.grad(loss, [x, *parameters], create_graph=True)
        return of_input.square().sum() + sum(each.square().sum() for each in of_parameters)

    own = layers[dim.rank]
    whole = penalty(sum(layer(x).sin().sum() for layer in layers), nn.ModuleList(layers).parameters())
    split = penalty(first_column(LinearProducts(own), x, dim)[0].sin().sum(), own.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(each, [x, *own.parameters()]) for each in (split, whole))
    )


def test_no_activation_is_copied_and_a_weights_gradient_is_computed_before_the_wait():
    on_ranks("ddp", 2, lambda s: (check_order(s), check_second_derivatives(s)), tensor_parallel_size=2)


@pytest.mark.full
def test_blocks_share_one_compiled_graph_in_which_products_come_before_the_wait():
    def run(strategy):
        from torch._dynamo.utils import counters
        from torch._inductor.utils import run_and_get_code

        model, optimizer, x = prepared(strategy, 3)

        def update():
            strategy.backward(model(x).square().sum(), model)
            norm = strategy.step(optimizer).grad_norm
            strategy.zero_grad(optimizer)
            return norm

        update()
        return *run_and_get_code(update), counters["stats"]["unique_graphs"]

    launch = functools.partial(on_ranks, "ddp", 2, run, tensor_parallel_size=2)
    (expected, *_), (norm, (_, backward), graphs) = launch()[0], launch(compile=True)[0]
    assert (norm, graphs) == (pytest.approx(expected, rel=1e-5), 1)
    calls = re.findall(r"(all_reduce_|wait_tensor)\.default\(|extern_kernels\.(?:add)?(mm)\(", backward)
    assert list(map("".join, calls))[-5:] == ["all_reduce_", "mm", "mm", "mm", "wait_tensor"]
