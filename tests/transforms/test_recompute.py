"""Selective activation checkpointing, and that of a share of the blocks."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from lockstep.config import load_config
from lockstep.patches import Patches
from lockstep.transforms.recompute import ActivationCheckpointing
from tests.support import models
from tests.support.model_parallel import family_job, job, with_lora
from tests.support.parity import Job, assert_all_match, assert_matches, distance, train
from tests.support.ranks import EVERY_WAY, on_ranks
from tests.support.unusual_models import lora

WIDTH, ROWS = 8, 6
BATCH = default_collate(models.token_rows(2))


@torch.library.custom_op(
    "lockstep_tests::noisy_attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def noisy_attention(x: torch.Tensor) -> torch.Tensor:
    """Like a GPU's attention with dropout, which a CPU runs as separate operators."""
    noisy_attention.calls += 1
    return x + torch.rand_like(x)


noisy_attention.register_autograd(lambda _, gradient: gradient)


class DoubledUnseen(torch.autograd.Function):
    """In place, and with no word to PyTorch, as a Triton kernel may."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[...] *= 2
        return x.detach()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_inner_gradient(block, x):
    hidden = block.first(x).tanh()
    (slope,) = torch.autograd.grad(hidden.sum(), x, create_graph=True)
    return block.second(hidden + slope).tanh()


BODIES = {
    "usual": lambda block, x: x + block.second(block.first(x).tanh()),
    "in place": lambda block, x: block.second(block.first(x).mul_(2).tanh()).tanh(),
    "hidden write": lambda block, x: block.second(DoubledUnseen.apply(block.first(x)).tanh()).tanh(),
    "dropout": lambda block, x: block.second(F.dropout(noisy_attention(block.first(x)), 0.5)).tanh(),
    "inner gradient": with_inner_gradient,
    "output is kept": lambda block, x: (hidden := block.first(x), block.second(hidden.tanh()).tanh()),
}


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.calls = body, 0
        self.first, self.second = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        self.calls += 1
        return self.body(self, x)


def stack(body, how, blocks=3):
    with models.seeded(0):
        model = nn.ModuleList(Block(BODIES[body]) for _ in range(blocks))
    if how:
        ActivationCheckpointing(how).apply(model, Patches())
    return model


def loss_of(model):
    with models.seeded(1):
        x = torch.randn(2, ROWS // 2, WIDTH, requires_grad=True)
        for block in model:
            x = block(x)
            x = x[0].mul_(3) + x[1] if isinstance(x, tuple) else x
        return x.square().sum()


def products_in_backward(loss):
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("body", BODIES)
def test_selective_gradients_are_exact_in_later_calls_and_in_a_second_backward_pass(body):
    noisy_attention.calls, found = 0, []
    for how in (False, "selective"):
        model = stack(body, how)
        loss_of(model).backward()
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        loss.backward()
        found.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert distance(*found) == 0


@pytest.mark.parametrize("body", ["usual", "in place", "hidden write", "dropout"])
def test_no_product_and_no_attention_runs_again(body):
    noisy_attention.calls = 0
    plain, selective, full = (
        products_in_backward(loss_of(stack(body, how))) for how in (0, "selective", True)
    )
    assert plain == selective < full
    assert noisy_attention.calls == (3 + 3 + 6) * (body == "dropout")


@pytest.mark.parametrize(
    ("share", "blocks", "recomputed"),
    [(0.5, 4, [0, 2]), (0.25, 8, [0, 4]), (0.01, 3, [0]), (0.7, 10, [0, 1, 2, 4, 5, 7, 8])],
)
def test_a_share_of_the_blocks_is_rounded_up_and_spread_evenly(share, blocks, recomputed):
    loss_of(model := stack("usual", share, blocks)).backward()
    assert [index for index, block in enumerate(model) if block.calls == 2] == recomputed


def test_it_overrules_a_transformers_models_own_checkpointing_until_it_is_undone():
    def enable(model):
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()

    def cost(model):
        return products_in_backward(model.train()(**BATCH).loss)

    model = models.tiny_llama()
    plain = cost(model)
    enable(model)
    full = cost(model)
    for how, expected in [("selective", plain), (0.5, (plain + full) / 2)]:
        with Patches() as patches:
            ActivationCheckpointing(how).apply(model, patches)
            assert cost(model) == expected
            enable(model)
            assert (cost(model), cost(copy.deepcopy(model))) == (expected, full)
        assert cost(model) == full > plain


def test_the_option_takes_words_and_shares_and_refines_a_files_switch():
    given = ["Selective", "0.5", 0.25, 1.0, 0.0, "true"]
    found = [load_config("ddp", activation_checkpointing=each).activation_checkpointing for each in given]
    assert list(map(repr, found)) == ["'selective'", "0.5", "0.25", "True", "False", "True"]
    config = load_config(fsdp_config={"activation_checkpointing": True}, activation_checkpointing="selective")
    assert config.activation_checkpointing == "selective"


@pytest.mark.default_cases("fsdp-tight-selective", "zero3-tight-0.5")
@pytest.mark.parametrize("how", ["selective", 0.5])
@pytest.mark.parametrize("backend", EVERY_WAY)
def test_each_backend_matches_plain_pytorch(backend, how):
    jobs = {build.__name__: Job(build=build, epochs=1) for build in (models.tiny_lm, models.tiny_llama, lora)}
    assert_all_match(jobs, backend, activation_checkpointing=how)


@pytest.mark.default_cases("tensor-selective")
@pytest.mark.parametrize("how", ["selective", 0.5])
@pytest.mark.parametrize("kind", ["tensor", "expert", "pipeline", "sequence"])
def test_split_models_match_plain_pytorch(kind, how):
    jobs = {"mixtral": family_job("mixtral")} if kind == "expert" else {"llama": family_job("llama")}
    jobs |= {"lora": job(with_lora)} if kind in ("tensor", "pipeline") else {}
    jobs = {"llama": Job(build=models.tiny_llama, epochs=1)} if kind == "sequence" else jobs
    assert_all_match(jobs, "fsdp", activation_checkpointing=how, **{f"{kind}_parallel_size": 2})


def saved_bytes(strategy, build):
    """What a forward pass leaves for the backward pass, and the operations of that."""
    model, _ = strategy.prepare(build().train(), models.sgd)
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = models.lm_loss(model, default_collate(models.token_rows(8)))
    with torch.profiler.profile() as profile:
        strategy.backward(loss, model)
    return sum(saved.values()), sum(event.name == "aten::mm" for event in profile.events())


@pytest.mark.full
def test_compiled_blocks_save_less_repeat_no_product_and_match_plain_pytorch():
    task = Job(
        build=models.tiny_llama, rows=models.token_rows(24), epochs=1, batch_size=8, global_batch_size=8
    )

    def run(strategy):
        return saved_bytes(strategy, models.tiny_llama), train(strategy, task)

    launch = functools.partial(on_ranks, "local", 1, run, compile=True)
    [((plain, products), _)], [((kept, again), trained)] = (
        launch(),
        launch(activation_checkpointing="selective"),
    )
    assert kept < 0.85 * plain
    assert again == products
    assert_matches(trained, task)
