"""Each kind on each backend, and the kinds together."""

import dataclasses
import functools
import itertools

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.model_parallel import KINDS, cases, family, job, sizes, tied_mixtral
from tests.support.parity import assert_all_match, assert_matches, train
from tests.support.ranks import EVERY_WAY, on_ranks
from tests.support.traffic import Traffic

BY_DEFAULT = [("tensor", "zero3-tight"), ("expert", "zero2"), ("pipeline", "fsdp-tight")]
OTHERS = [pair for pair in itertools.product(KINDS, EVERY_WAY[1:]) if pair not in BY_DEFAULT]


@pytest.mark.parametrize(("kind", "backend"), cases(*BY_DEFAULT, *OTHERS, by_default=3))
def test_each_kind_matches_beside_data_parallelism(kind, backend):
    jobs = {"adamw": job(tied_mixtral, optimizer=models.adamw)}
    assert_all_match(jobs, backend, 4, **sizes(kind))


@pytest.mark.parametrize("backend", cases("ddp", "fsdp", "zero1", "zero3"))
@pytest.mark.parametrize("pair", list(itertools.combinations(["sequence", *KINDS], 2)), ids="-".join)
def test_every_pair_of_kinds_matches(pair, backend):
    build = functools.partial(tied_mixtral, num_key_value_heads=4)
    assert_all_match({"sgd": job(build, loss=models.lm_loss)}, backend, 4, **sizes(*pair))


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "kinds"),
    [("fsdp-tight", ["tensor", "pipeline"]), ("zero2", KINDS), ("ddp", ["sequence", "tensor", "pipeline"])],
)
def test_three_kinds_match_on_eight_ranks(backend, kinds):
    build = functools.partial(tied_mixtral, num_key_value_heads=4)
    assert_all_match(
        {"adamw": job(build, loss=models.lm_loss, optimizer=models.adamw)}, backend, 8, **sizes(*kinds)
    )


@pytest.mark.parametrize(
    ("kind", "backend"),
    cases(("pipeline", "ddp"), ("pipeline", "zero3"), ("tensor", "fsdp"), ("expert", "ddp")),
)
def test_a_size_of_three_matches(kind, backend):
    settings = {"num_hidden_layers": 6} if kind == "pipeline" else {"num_local_experts": 6}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    jobs = {"tied": job(functools.partial(tied_mixtral, **settings | heads))}
    if kind == "pipeline":
        uneven = functools.partial(family, "llama", num_hidden_layers=4)
        jobs["uneven"] = job(uneven, splitting={"blocks_per_stage": [1, 2, 1]})
    assert_all_match(jobs, backend, 3, **sizes(kind, size=3))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fsdp", {"fsdp_config": {"shard_size": 1}}),
        ("fsdp", {"offload_optimizer": True}),
        ("zero2", {"offload_optimizer": True}),
    ],
    ids=["hsdp", "fsdp-offload", "zero2-offload"],
)
def test_hsdp_and_offload_match(kind, backend, options):
    assert_all_match(
        {"adamw": job(tied_mixtral, optimizer=models.adamw)}, backend, 4, **sizes(kind), **options
    )


@pytest.mark.parametrize("backend", cases("zero2", "ddp", "fsdp-tight", "zero1", "zero3-tight"))
def test_whole_weights_stay_bit_equal_though_their_gradients_differ_between_tensor_ranks(backend, tmp_path):
    plain = job(functools.partial(family, "llama"), optimizer=models.adamw)

    def run(strategy):
        def build():
            model, shift = plain.build(), strategy.tensor_parallel_rank() * 0.01
            for norm in (model.model.norm, model.model.layers[0].input_layernorm):
                norm.weight.register_hook(lambda gradient: gradient + shift)
            return model

        def look(model, optimizer, _):
            # The vocabulary is odd, so the ranks' slices of the output layer differ in size.
            masters = strategy.training.model(model, "").engine.masters.values()
            seen[:] = [(master.start, master.data.clone()) for master in masters if not master.box]
            strategy.create_checkpoint_handle(model, optimizer=optimizer).save(tmp_path)

        seen = []
        return train(strategy, dataclasses.replace(plain, build=build, after_step=look)), seen

    (trained, first), (_, second), (_, third), (_, fourth) = on_ranks(
        backend, 4, run, global_batch_size=12, **sizes("tensor")
    )
    torch.testing.assert_close([first, third], [second, fourth], rtol=0, atol=0)
    assert_matches(trained, plain)
    torch.testing.assert_close(lockstep.read_state_dict(tmp_path), trained.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "expected"), [("tensor", ["broadcast"]), ("pipeline", [])])
def test_a_step_adds_only_the_collective_that_its_split_needs(kind, expected):
    def run(strategy):
        model, optimizer = strategy.prepare(family("llama"), models.sgd)
        ids = torch.ones(2, 5, dtype=torch.int64)
        for window in strategy.accumulate([{"input_ids": ids, "labels": ids}] * 3):
            strategy.forward_backward(window, lambda batch: model(**batch).loss)
            with Traffic() as traffic:
                strategy.step(optimizer)
            strategy.zero_grad(optimizer)
        return [name for name, _ in traffic.calls]

    assert on_ranks("fsdp", 2, run, **sizes(kind)) == [expected] * 2
