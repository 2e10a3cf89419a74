"""Each kind on each backend, and the kinds together."""

import functools
import itertools

import pytest

from tests.model_parallel.jobs import KINDS, cases, family, job, sizes, tied_mixtral
from tests.support import models
from tests.support.parity import assert_all_match
from tests.support.ranks import EVERY_WAY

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
