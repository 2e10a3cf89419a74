"""Each differentiable collective has the value and the gradients of the same computation in one process."""

import pytest
import torch

import lockstep
from lockstep.ranks import functional
from lockstep.ranks.functional import Split
from lockstep.ranks.mesh import ParallelMesh
from lockstep.ranks.process_group import ProcessGroupCommunicator

RANKS = 3
SIZES, OTHER_SIZES = [2, 2, 3], [1, 3, 0]
# For each rank, the rows that it sends to each.
ROWS = [[1, 0, 2], [0, 0, 0], [3, 1, 1]]


def random(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, dtype=torch.float64, generator=generator, requires_grad=True)


def derivatives(outputs, seeds, inputs):
    """The gradients of a loss that is not linear, and those of a function of these gradients."""
    loss = sum((out.sin() * random(seed, *out.shape)).sum() for out, seed in zip(outputs, seeds, strict=True))
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


def check(rank, inputs, collective, plain):
    """`inputs`, and the result of `plain`, have one tensor for each rank, or just one where it is replicated."""
    outputs = plain(*inputs)
    own_input, own_output = rank % len(inputs), rank % len(outputs)
    expected = derivatives(outputs, range(len(outputs)), inputs)
    output = collective(inputs[own_input])
    torch.testing.assert_close(output, outputs[own_output])
    found = derivatives([output], [own_output], [inputs[own_input]])
    torch.testing.assert_close([each[0] for each in found], [each[own_input] for each in expected])


def check_all(dim):
    rank, ranks = dim.rank, range(RANKS)
    terms, slices = [random(10 + r, 4, 5) for r in ranks], [random(20 + r, 4, SIZES[r], 2) for r in ranks]
    check(rank, terms, lambda x: functional.all_reduce(x, dim), lambda *xs: [sum(xs)])
    check(
        rank, terms, lambda x: functional.all_reduce(x, dim, partial_grad=True), lambda *xs: [sum(xs)] * RANKS
    )
    check(rank, terms[:1], lambda x: functional.all_reduce_grad(x, dim), lambda x: [x] * RANKS)
    check(rank, slices, lambda x: functional.all_gather(x, dim, -2, SIZES), lambda *xs: [torch.cat(xs, 1)])
    check(
        rank,
        slices,
        lambda x: functional.all_gather(x, dim, 1, SIZES, partial_grad=True),
        lambda *xs: [torch.cat(xs, 1)] * RANKS,
    )
    check(rank, [random(30, 4, 7, 2)], lambda x: functional.scatter(x, dim, 1), lambda x: x.split(SIZES, 1))
    check(
        rank,
        slices,
        lambda x: functional.all_to_all(x, dim, scatter=Split(0, OTHER_SIZES), gather=Split(1, SIZES)),
        lambda *xs: torch.cat(xs, 1).split(OTHER_SIZES),
    )
    sent, received = Split(0, ROWS[rank]), Split(0, [counts[rank] for counts in ROWS])
    check(
        rank,
        [random(40 + r, sum(ROWS[r]), 2) for r in ranks],
        lambda x: functional.all_to_all(x, dim, scatter=sent, gather=received),
        lambda *xs: [torch.cat([xs[src].split(ROWS[src])[dst] for src in ranks]) for dst in ranks],
    )


def check_compiled(dim):
    def layer(x):
        own = functional.scatter(x, dim, -1).sin()
        total = functional.all_reduce(functional.all_reduce_grad(x, dim) * (dim.rank + 1), dim)
        rows = functional.all_gather(functional.scatter(x, dim, 0) * 2, dim, 0, [1, 1, 2])
        return functional.all_gather(own, dim, -1, SIZES) * total + rows

    x = random(0, 4, 7)
    output, expected = torch.compile(layer, backend="aot_eager", fullgraph=True)(x), x.sin() * 6 * x + 2 * x
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (output, expected)))


def along_a_dimension(function):
    def run():
        comm = ProcessGroupCommunicator.connect(device="cpu", timeout=120)
        try:
            function(ParallelMesh(comm, tensor_size=RANKS).tensor)
        finally:
            comm.close()

    lockstep.launch(run, RANKS)


def test_values_and_gradients_are_those_of_one_process():
    along_a_dimension(check_all)


@pytest.mark.full
def test_the_collectives_of_tensor_parallelism_compile_to_one_graph():
    along_a_dimension(check_compiled)
