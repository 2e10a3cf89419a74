"""A prepared model and its optimizer behave like plain ones on CUDA too."""

import pytest
import torch
from torch import nn

from tests.support import plain_uses
from tests.support.gpu_activity import memory_in_use, peak_growth
from tests.support.gpu_ranks import on_gpus
from tests.support.ranks import every_way
from tests.support.scripts import assert_as_plain

SCRIPTS = plain_uses.STATE | plain_uses.CHANGES | plain_uses.WRITING_LAYERS
SOME = ["resume after prepare", "averaging state dicts", "resetting state", "unfreeze", "through data"]


@every_way("fsdp-tight")
@pytest.mark.parametrize("names", [SOME, pytest.param(list(SCRIPTS), marks=pytest.mark.full)], ids=len)
def test_state_changes_and_writes_match_plain_pytorch(backend, names):
    assert_as_plain({name: SCRIPTS[name] for name in names}, backend, launch=on_gpus)


@every_way(among=["fsdp", "zero2", "zero3"])
def test_so_they_do_with_an_offloaded_optimizer(backend):
    assert_as_plain({name: SCRIPTS[name] for name in SOME}, backend, launch=on_gpus, offload_optimizer=True)


@every_way("fsdp", among=["fsdp", "zero3"])
def test_a_state_dict_names_the_device_and_takes_its_memory_only_for_what_is_used(backend):
    def run(s):
        model = s.prepare_eval(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))))
        before = memory_in_use()
        state = model.state_dict()
        assert memory_in_use() - before < 256 * 256
        assert {value.device for value in state.values()} == {s.device}
        assert torch.equal(state["0.weight"] @ torch.eye(256, device=s.device), model[0].weight)

    on_gpus(backend, 2, run)


@every_way("zero2", among=["ddp", "fsdp", "zero2", "zero3"])
def test_preparing_a_model_again_frees_the_old_engine_first(backend):
    def run(s):
        def update():
            s.backward(model(torch.ones(2, 256, device=s.device)).sum(), model)
            s.step(optimizer)
            s.zero_grad(optimizer)

        start = memory_in_use()
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256)) for _ in range(16)))
        model[0][0].bias.requires_grad_(False)
        model, optimizer = s.prepare(model, plain_uses.adamw)
        handle = s.create_checkpoint_handle(model, optimizer=optimizer)
        update()
        held, usual = memory_in_use() - start, peak_growth(update)
        model.requires_grad_(True)
        # DDP's first pass holds the gradients beside its buckets, which is a quarter of what it keeps.
        assert peak_growth(update) < usual + 0.25 * held
        assert memory_in_use() - start < 1.1 * held
        assert handle.names

    on_gpus(backend, 2, run)
