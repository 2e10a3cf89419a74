"""Under a pipeline, whatever crosses from one stage to another beside the last block's output."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lockstep import LockstepError
from tests.support import models
from tests.support.model_parallel import cases, family, family_job, sizes
from tests.support.parity import assert_all_match, distance, regression_job
from tests.support.ranks import on_ranks

X = torch.linspace(-2, 2, 40).sin().view(8, 5)
PENALTIES = []


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layer, self.step = nn.Linear(6, 6), step

    def forward(self, x, *more):
        return self.step(self, x + self.layer(x).tanh(), *more)


class WithGlobal(Block):
    def forward(self, x):
        PENALTIES.append(self.layer(x).square().mean())
        return super().forward(x)


class Model(nn.Module):
    """`run` is its code between the first layer and the last, and `step` the end of each block's."""

    def __init__(self, run, step=lambda block, x: x, block=Block):
        super().__init__()
        with models.seeded(0):
            self.first, self.table = nn.Linear(5, 6), nn.Embedding(2, 6)
            self.blocks = nn.ModuleList(block(step) for _ in range(6))
            self.last = nn.Linear(6, 3)
        self.run, self.memory = run, []
        for each in self.blocks:
            each.memory = self.memory

    def forward(self, x):
        return self.last(self.run(self, self.first(x)))


def outputs_of(model, x, *more):
    outputs = [x]
    for block in model.blocks:
        outputs.append(block(outputs[-1], *more))
    return outputs


def plainly(model, x):
    return outputs_of(model, x)[-1]


def with_skip(join):
    return lambda model, x: join(*outputs_of(model, x))


def remember(block, x, memory=None):
    memory = block.memory if memory is None else memory
    memory.append(x.sin())
    return x + sum(memory) / 4


def cleared_first(model, x):
    model.memory.clear()
    return plainly(model, x)


def share_first(block, x, state):
    state.count += 1
    return x + state.table.setdefault("first", x.cos()) / state.count


def read_between_blocks(model, x):
    memory = []
    for block in model.blocks:
        x = block(x, memory) - memory[-1] / len(memory)
    return x


def add_up(block, x, total):
    total += x.square().mean()
    return x


def accumulated(model, x):
    total = x.new_zeros(())
    return outputs_of(model, x, total)[-1] * total.cos()


def stash(block, x):
    block.penalty = x.square().mean()
    return x


def with_global(model, x):
    PENALTIES.clear()
    return plainly(model, x) * sum(PENALTIES).cos()


def with_choices(model, x):
    choices = []
    for block in model.blocks:
        x, choice, number = block(x)
        choices.append(F.one_hot(choice, 6) * number)
    return x + sum(choices)


def embedded_late(model, x):
    looked_up = model.table((x[..., 0] > 0).long())
    return plainly(model, x) * looked_up


def written_into_a_buffer(model, x):
    buffer = torch.zeros(2, *x.shape, device=x.device)
    for number, block in enumerate(model.blocks):
        x = block(x)
        if number < 2:
            buffer[number] = x.detach()
    return x + buffer.sum(0)


MODELS = {
    "a list as an argument": (lambda model, x: outputs_of(model, x, [])[-1], remember),
    "a list as an attribute": (cleared_first, remember),
    "an object with a dict and a count": (
        lambda model, x: outputs_of(model, x, types.SimpleNamespace(count=0, table={}))[-1],
        share_first,
    ),
    "a list that is read between the blocks": (read_between_blocks, remember),
    "a tensor that is changed in place": (accumulated, add_up),
    "attributes": (lambda model, x: plainly(model, x) * sum(b.penalty for b in model.blocks).cos(), stash),
    "a global": (with_global, lambda block, x: x, WithGlobal),
    "a long skip": (with_skip(lambda *y: y[1] + y[3] * y[-1]),),
    "a skip into argmax": (with_skip(lambda *y: y[-1] + F.one_hot(y[1].argmax(-1), 6)),),
    "a skip into a comparison": (with_skip(lambda *y: y[-1] * (y[1] > 0)),),
    "a detached skip that loses its NaN": (with_skip(lambda *y: y[-1] + y[1].detach().nan_to_num()),),
    "a skip into a Python number": (with_skip(lambda *y: y[-1] * (1 + int(y[1].sum().item() > 0))),),
    "a skip through a buffer": (written_into_a_buffer,),
    "integers from each block": (with_choices, lambda block, x: (x, x.argmax(-1), int(x.sum() > 0))),
    "an embedding that is used at the end": (embedded_late,),
}
LAYOUTS = cases(("ddp", 3, 3), ("ddp", 2, 2), ("fsdp-tight", 2, 4), ("zero2", 2, 4), ("zero3-tight", 2, 4))


def slow_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.002)


@pytest.mark.parametrize(("backend", "stages", "size"), LAYOUTS)
def test_training_matches_plain_pytorch(backend, stages, size):
    jobs = {
        name: regression_job(build=functools.partial(Model, *parts), optimizer=slow_sgd, epochs=1)
        for name, parts in MODELS.items()
    }
    assert_all_match(jobs, backend, size, resplit=False, pipeline_parallel_size=stages)


@pytest.mark.parametrize(("backend", "stages", "size"), LAYOUTS)
def test_evaluation_matches_plain_pytorch(backend, stages, size):
    def on_rank(strategy):
        for name, parts in MODELS.items():
            model = strategy.prepare_eval(Model(*parts))
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    assert distance(model(X), Model(*parts)(X)) < 1e-5, name
            strategy.release(model)

    on_ranks(backend, size, on_rank, pipeline_parallel_size=stages)


def test_a_library_model_whose_blocks_take_an_embeddings_output_trains_and_generates():
    settings = {"is_decoder": True, "embedding_size": 16}
    assert_all_match({"roformer": family_job("roformer", settings)}, "ddp", **sizes("pipeline"))
    prompt, options = torch.tensor([[3, 4]]), {"max_new_tokens": 4, "do_sample": False}

    def on_rank(strategy):
        return strategy.prepare_eval(family("roformer", **settings)).generate(prompt, **options).tolist()

    expected = family("roformer", **settings).eval().generate(prompt, **options).tolist()
    assert on_ranks("ddp", 2, on_rank, **sizes("pipeline")) == [expected] * 2


@pytest.mark.full
@pytest.mark.parametrize("how", ["compile", "activation_checkpointing", "torch.compile"])
def test_skips_and_attributes_match_when_compiled_or_recomputed(how):
    def build(parts):
        model = Model(*parts)
        if how == "torch.compile":
            model.compile(backend="aot_eager")
        return model

    names = ["a long skip", "a skip into argmax", "integers from each block"]
    jobs = {
        name: regression_job(build=functools.partial(build, MODELS[name]), optimizer=slow_sgd, epochs=1)
        for name in [*names, "attributes"]
    }
    options = {} if how == "torch.compile" else {how: True}
    assert_all_match(jobs, "ddp", resplit=False, **sizes("pipeline"), **options)


@pytest.mark.parametrize("size", [2, 4])
def test_a_pass_that_runs_again_counts_once_in_running_statistics(size):
    def build():
        block = lambda _: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))  # noqa: E731
        return Model(with_skip(lambda *y: y[1] + y[-1]), block=block)

    task = regression_job(build=build, rows=models.regression_rows(12), batch_size=6, epochs=1)
    assert_all_match({"batch norm": task}, "ddp", size, resplit=False, **sizes("pipeline"))


def test_a_pass_that_runs_again_draws_the_same_numbers():
    def on_rank(strategy):
        model, _ = strategy.prepare(Model(*MODELS["a skip into argmax"]), models.sgd)
        draws = []
        strategy.forward_backward([X, X], lambda x: draws.append(torch.rand(()).item()) or model(x).sum())
        return draws

    first, last = on_ranks("ddp", 2, on_rank, **sizes("pipeline"))
    assert first == last
    assert first[0] == first[1] != first[2]


def test_outputs_that_are_kept_but_not_read_are_not_sent():
    def on_rank(strategy):
        model, _ = strategy.prepare(Model(with_skip(lambda *y: y[-1] + torch.zeros_like(y[1]))), models.sgd)
        comm, sent = strategy.training.mesh.pipeline.comm, []
        isend = comm.isend
        comm.isend = lambda tensor, stage: sent.append(tensor.nbytes) or isend(tensor, stage)
        strategy.forward_backward([X.repeat(100, 1)] * 2, lambda x: model(x).sum())
        return [size for size in sent if size > 10_000]

    assert on_ranks("ddp", 2, on_rank, **sizes("pipeline")) == [[800 * 6 * 4] * 2, []]


@pytest.mark.parametrize(
    ("run", "what"),
    [
        (lambda model, x: plainly(model, x + model.last(x).argmax(-1, keepdim=True)), "output of last"),
        (
            lambda model, x: plainly(model, x) + model.blocks[0].layer.bias.argmax(),
            "weight blocks.0.layer.bias",
        ),
    ],
    ids=["a later stage's layer", "another stage's weight"],
)
def test_what_no_stage_can_send_is_refused_on_all_ranks(run, what):
    def on_rank(strategy):
        model, _ = strategy.prepare(Model(run), models.sgd)
        for call in (lambda: model(X), lambda: strategy.forward_backward([X], lambda x: model(x).sum())):
            with pytest.raises(LockstepError, match=rf"{what}, which no earlier stage.*Register a layer"):
                call()

    on_ranks("ddp", 2, on_rank, **sizes("pipeline"))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            (plainly, lambda block, x: block.memory.append(1) or x * len(block.memory)),
            r"blocks.0 changes memory.*clear it at the start",
        ),
        (
            (with_skip(lambda *y: y[-1] * (y[1] > 0) if len(y[0]) < 8 else y[-1]),),
            r"now reads .* of blocks.0",
        ),
    ],
    ids=["state from an earlier pass", "a read that the first micro-batch lacks"],
)
def test_what_cannot_be_sent_in_time_raises(parts, message):
    def on_rank(strategy):
        model, _ = strategy.prepare(Model(*parts), models.sgd)
        strategy.forward_backward([X, X, X[:4]], lambda x: model(x).sum())

    with pytest.raises(LockstepError, match=message):
        on_ranks("ddp", 2, on_rank, **sizes("pipeline"))
