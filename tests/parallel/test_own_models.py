"""Models that are not from transformers, with plans of the user's own."""

import collections
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.models.transform import ModelTransform
from lockstep.parallel.tensor.split import TensorSplit
from lockstep.patches import Patches
from tests.parallel.own_model import PLAN, Block, Net
from tests.support import models
from tests.support.model_parallel import cases, family, ragged_rows, sizes
from tests.support.parity import Job, assert_all_match, assert_matches, regression_job, train
from tests.support.ranks import on_ranks


def in_place():
    """On three dimensions, a linear layer's output is a view."""
    layers = {"up": nn.Linear(6, 8), "relu": nn.ReLU(inplace=True), "down": nn.Linear(8, 6)}
    return nn.Sequential(collections.OrderedDict(layers))


def only_slopes():
    model = Net().requires_grad_(False)
    for block in model.blocks:
        block.slope.requires_grad_(True)
    return model


@pytest.mark.parametrize(
    ("backend", "size"), cases(("ddp", 2), ("fsdp-tight", 4), ("zero2", 4), ("zero3", 4))
)
def test_plans_of_the_users_own_match(backend, size):
    def with_plan(plan, build=Net):
        return regression_job(build=build, splitting={"tp_plan": plan})

    gated = functools.partial(Net, functools.partial(Block, is_gated=True))
    recomputed = functools.partial(Net, call=functools.partial(checkpoint, use_reentrant=False))
    mlps = {"transformer.h.*.mlp.c_fc": "colwise", "transformer.h.*.mlp.c_proj": "rowwise"}
    jobs = {
        "unplanned entries": with_plan(PLAN),
        "after a frozen layer": with_plan(PLAN, only_slopes),
        "recomputed": with_plan(PLAN, recomputed),
        "in place": with_plan(PLAN, lambda: Net(in_place, call=lambda block, x: block(x[None])[0])),
        "packed": with_plan(PLAN | {"blocks.*.up": "packed_colwise"}, gated),
        "uneven": with_plan({"first": "rowwise_split_input", "last": "colwise_gather_output"}),
        "whole": with_plan({}),
        "a tie that the plan leaves out": Job(splitting={"tp_plan": {"head": "colwise_gather_output"}}),
        "embedding by columns": Job(splitting={"tp_plan": {"embed": "embedding_colwise"}}),
        "GPT-2": Job(
            build=models.tiny_gpt2, splitting={"tp_plan": mlps | {"lm_head": "colwise_gather_output"}}
        ),
    }
    assert_all_match(jobs, backend, size, tensor_parallel_size=2)


class DoublingLinear(nn.Linear):
    """Like many kernels, it shapes its output by the layer's attributes."""

    def forward(self, x):
        flat = torch.addmm(self.bias, x.reshape(-1, self.in_features), self.weight.T, alpha=2)
        return flat.view(*x.shape[:-1], self.out_features)


class SwapLinearLayers(ModelTransform):
    def apply(self, model, patches):
        for module in model.modules():
            if type(module) is nn.Linear:
                patches.set_class(module, DoublingLinear)


def test_a_transform_that_swaps_linear_layers_takes_effect_in_their_slices(monkeypatch):
    def swap_then_split(split, model, patches):
        SwapLinearLayers().apply(model, patches)
        apply(split, model, patches)

    def swapped():
        SwapLinearLayers().apply(model := Net(), Patches())
        return model

    apply = TensorSplit.apply
    monkeypatch.setattr(TensorSplit, "apply", swap_then_split)
    plan = PLAN | {"first": "rowwise_split_input", "last": "colwise_gather_output"}
    job = regression_job(build=Net, splitting={"tp_plan": plan}, epochs=1)
    run = on_ranks("ddp", 2, train, job, tensor_parallel_size=2, global_batch_size=job.global_batch_size)[0]
    assert_matches(run, regression_job(build=swapped, epochs=1))


def stack():
    with models.seeded(0):
        return nn.Sequential(
            nn.Linear(5, 6), Block(), nn.ReLU(inplace=True), nn.LayerNorm(6), Block(), nn.Linear(6, 3)
        )


@pytest.mark.parametrize(
    ("backend", "size"), cases(("ddp", 2), ("fsdp-tight", 4), ("zero2", 4), ("zero3", 4))
)
@pytest.mark.parametrize("recomputes", cases(False, True))
def test_pipelines_of_the_users_own_match(backend, size, recomputes):
    jobs = {
        "a list": regression_job(build=Net),
        "layers between the blocks": regression_job(build=stack),
        "its own checkpointing": regression_job(
            build=functools.partial(Net, call=functools.partial(checkpoint, use_reentrant=False))
        ),
        "weights of the root, and a tie": Job(build=functools.partial(models.tiny_lm, layers=4)),
    }
    assert_all_match(jobs, backend, size, pipeline_parallel_size=2, activation_checkpointing=recomputes)


def test_each_stages_running_statistics_are_kept():
    def build():
        return Net(lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)))

    task = regression_job(build=build, rows=models.regression_rows(24), batch_size=6)
    assert_all_match({"batch norm": task}, "ddp", resplit=False, pipeline_parallel_size=2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts = 4
        self.weight = nn.Parameter(torch.randn(4, 6, 6) / 3)

    def forward(self, hidden, chosen, weights):
        return (torch.einsum("ti,tkoi->tko", hidden, self.weight[chosen]).tanh() * weights[..., None]).sum(1)


class OneSidedMixture(nn.Module):
    """The second rank's experts never get a token."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 2), Experts()

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(1)
        return x + self.experts(x, weights=weights, chosen=chosen)


@pytest.mark.parametrize(("backend", "size"), cases(("ddp", 2), ("fsdp", 4)))
def test_a_rank_whose_experts_get_no_tokens_matches(backend, size):
    def only_experts():
        model = Net(OneSidedMixture).requires_grad_(False)
        model.blocks[0].experts.requires_grad_(True)
        model.last.requires_grad_(True)
        return model

    jobs = {
        "all": regression_job(build=functools.partial(Net, OneSidedMixture)),
        "experts": regression_job(build=only_experts),
    }
    assert_all_match(jobs, backend, size, expert_parallel_size=2)


def test_a_gradient_of_a_gradient_through_experts_is_refused():
    def run(strategy):
        model, _ = strategy.prepare(Net(OneSidedMixture), models.sgd)
        x = torch.ones(2, 5, requires_grad=True)
        with pytest.raises(lockstep.LockstepError, match="Leave out create_graph=True"):
            torch.autograd.grad(model(x).sum(), x, create_graph=True)

    on_ranks("ddp", 2, run, expert_parallel_size=2)


@pytest.mark.parametrize("recomputes", cases(True, False))
def test_dropout_agrees_on_shared_activations_and_differs_on_slices(recomputes):
    def on_rank(strategy):
        model = Net(functools.partial(Block, dropout=0.5))
        model, _ = strategy.prepare(model, models.sgd, tp_plan=PLAN)
        masks = []
        model.blocks[0].down.register_forward_pre_hook(lambda _, args: masks.append(args[0] == 0))
        x = torch.ones(16, 5)
        # As when the coordinator alone draws a sample.
        torch.manual_seed(strategy.rank())
        outputs = [model(x) for _ in range(2)]
        strategy.backward(outputs[0].sum())
        attention, _ = strategy.prepare(family("llama", attention_dropout=0.5), models.sgd)
        logits = attention(ragged_rows(1)[0]["input_ids"][None]).logits
        return [output.detach() for output in [*outputs, logits]], masks

    (outputs, masks), (other_outputs, other_masks) = on_ranks(
        "ddp", 2, on_rank, activation_checkpointing=recomputes, **sizes("tensor")
    )
    assert all(map(torch.equal, outputs, other_outputs))
    assert not torch.equal(masks[0], other_masks[0])
    assert not torch.equal(masks[0], masks[1])
    assert not recomputes or torch.equal(masks[0], masks[2])


def test_stages_share_the_draws_before_the_model_and_not_those_inside():
    def on_rank(strategy):
        model, _ = strategy.prepare(Net(functools.partial(Block, dropout=0.5)), models.sgd)
        noises, masks, in_flight = [], [], []
        block = model.blocks[strategy.pipeline_parallel_rank()]
        block.down.register_forward_pre_hook(lambda _, args: masks.append(args[0] == 0))
        block.register_forward_pre_hook(lambda *_: in_flight.append(1))
        block.down.register_full_backward_hook(lambda *_: in_flight.append(-1))

        def loss(x):
            noises.append(torch.randn(16, 5))
            return model(x + noises[-1]).square().mean() + torch.rand(())

        torch.manual_seed(strategy.rank())
        strategy.forward_backward([torch.ones(16, 5)] * 6, loss)
        return torch.stack(noises), torch.stack(masks), int(torch.tensor(in_flight).cumsum(0).max())

    (noises, masks, held), (later_noises, later_masks, later_held) = on_ranks(
        "ddp", 2, on_rank, **sizes("pipeline")
    )
    assert torch.equal(noises, later_noises)
    assert not torch.equal(noises[0], noises[1])
    assert not torch.equal(masks, later_masks)
    assert (held, later_held) == (2, 1)


def test_stages_free_their_activations_without_the_garbage_collector():
    def on_rank(strategy):
        model, _ = strategy.prepare(Net(), models.sgd)
        seen = weakref.WeakSet()
        block = model.blocks[strategy.pipeline_parallel_rank()]
        block.register_forward_hook(lambda _, args, y: seen.update(t.untyped_storage() for t in (*args, y)))
        gc.disable()
        try:
            strategy.forward_backward([torch.ones(16, 5)] * 6, lambda x: model(x).square().mean())
            return len(seen)
        finally:
            gc.enable()

    assert on_ranks("ddp", 2, on_rank, **sizes("pipeline")) == [0, 0]
