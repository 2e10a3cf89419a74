"""Gradients and activations are sent once, and as early as they can be."""

import dataclasses
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import models
from tests.support.model_parallel import family, job, sizes, tied_mixtral
from tests.support.parity import Job, assert_all_match, regression_job
from tests.support.ranks import on_ranks
from tests.support.traffic import Traffic
from tests.support.unusual_models import unused_job

IDS = torch.arange(1, 11).view(2, 5)
BATCH = {"input_ids": IDS, "labels": IDS}


class Repeated(nn.Module):
    """Its last layer gets a second gradient in each pass, after its bucket has gone."""

    def __init__(self):
        super().__init__()
        self.layers, self.last = models.mlp(outputs=3), models.mlp(inputs=3)

    def forward(self, x):
        x = checkpoint(self.last, self.layers(x), use_reentrant=True)
        return checkpoint(self.last, x, use_reentrant=True)


@pytest.mark.default_cases("2-3-*overlap_comm*")
@pytest.mark.parametrize("keys", [{}, {"overlap_comm": True}, {"round_robin_gradients": True}], ids=str)
@pytest.mark.parametrize(("stage", "size"), [(2, 3), (2, 2), (1, 3)])
def test_buckets_that_end_within_partitions_match(stage, size, keys):
    jobs = {"tied": Job(epochs=1), "repeated": regression_job(build=Repeated, epochs=1, max_grad_norm=0.1)}
    jobs["unused"] = dataclasses.replace(unused_job(models.sgd), epochs=1)
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 100} | keys}
    assert_all_match(jobs, f"zero{stage}", size, deepspeed_config=config)


class Operations(Traffic):
    """`names` gets every operation."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0].strip("_"))
        return super().__torch_dispatch__(function, types, args, kwargs)


def test_experts_multiply_in_groups_and_reduce_while_the_last_backward_pass_goes_on():
    def run(strategy):
        model, optimizer = strategy.prepare(tied_mixtral(), models.sgd)
        passes = []
        for batch in next(strategy.accumulate([BATCH] * 2)):
            with Operations() as seen:
                strategy.backward(model(**batch).loss, model)
            passes.append(seen.names)
        with Operations() as step:
            strategy.step(optimizer)
        return *passes, step.names

    for first, last, step in on_ranks("ddp", 4, run, gradient_accumulation_steps=2, **sizes("expert")):
        # Two layers of two products, each with two more for its gradients.
        assert first.count("grouped_mm") == 12
        assert "reduce" not in first + step
        assert "grouped_mm" in last[last.index("reduce") :]
        assert last.count("reduce") == 8


@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "zero3-tight"])
def test_experts_match_where_their_holders_do_not_divide_them(backend):
    build = functools.partial(family, "gpt_oss", hidden_size=20, intermediate_size=28)
    assert_all_match({"biased": job(build, optimizer=models.adamw)}, backend, 6, **sizes("expert"))


def test_a_stage_computes_between_posting_a_receive_and_needing_it():
    def run(strategy):
        model, optimizer = strategy.prepare(family("llama"), models.sgd)
        for window in strategy.accumulate([BATCH] * 8):
            with Operations() as seen:
                strategy.forward_backward(window, lambda batch: model(**batch).loss)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
        # Only a forward pass has the first, and only a backward pass the second.
        letters = {"silu": "f", "silu_backward": "b", "recv": "r"}
        return "".join(letter for letter, _ in itertools.groupby(filter(None, map(letters.get, seen.names))))

    first, last = on_ranks("ddp", 2, run, gradient_accumulation_steps=4, **sizes("pipeline"))
    assert first == "frfrbfrbfrb"
    # After a backward pass it receives only the end of a long header.
    assert last.replace("br", "b") == "rfrbfrbfrbfb"
