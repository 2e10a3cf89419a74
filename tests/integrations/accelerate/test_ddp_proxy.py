"""A prepared model has what scripts use of DDP's wrapper, and is still the model."""

import copy
import pickle

import pytest
import torch
from accelerate.local_sgd import LocalSGD
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lockstep
from tests.integrations.accelerate.jobs import (
    assert_all_same,
    loss_of,
    on,
    prepared,
    real,
    run_all,
    train,
    weights_of,
)
from tests.integrations.jobs import WAYS
from tests.support import models
from tests.support.ranks import every_way


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = models.mlp()

    def forward(self, inputs):
        return self.module(inputs)


def members_of_the_wrapper(build, folder):
    accelerator, plain = build(), models.mlp()
    model, optimizer = prepared(accelerator, plain)
    assert isinstance(model, DistributedDataParallel)
    assert model.train().module is model.to(model.device).module is plain
    assert accelerator.unwrap_model(model) is extract_model_from_parallel(model, recursive=True) is plain
    assert not hasattr(plain, "module")
    assert model.process_group.size() == 2
    with model.no_sync():
        accelerator.backward(loss_of(accelerator, model))
        loss = loss_of(accelerator, model)
    with accelerator.trigger_sync_in_backward(model):
        accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    for is_last in (False, True):
        model.require_backward_grad_sync = is_last
        accelerator.backward(loss_of(accelerator, model))
    optimizer.step()
    model.zero_grad()
    model.load_state_dict({f"module.{key}": value / 2 for key, value in plain.state_dict().items()})
    train(
        accelerator,
        torch.compile(model, backend="eager") if hasattr(accelerator, "strategy") else model,
        optimizer,
    )
    return weights_of(accelerator, model)


def a_module_of_its_own(build, folder):
    accelerator, plain = build(), Nested()
    model, optimizer = prepared(accelerator, plain)
    assert model.module is plain
    train(accelerator, model, optimizer)
    model.load_state_dict(model.state_dict())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    train(accelerator, model, optimizer)
    return {"own": weights_of(accelerator, model)} | {
        n: each.module.state_dict() for n, each in enumerate(copies)
    }


def local_sgd(build, folder):
    accelerator, norms = build(gradient_accumulation_steps=2), []
    model, optimizer = prepared(accelerator)
    for epoch in range(3):
        with LocalSGD(accelerator, model, local_sgd_steps=4) as averaging:
            for _ in range(6):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(accelerator, model))
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
                    optimizer.step()
                    optimizer.zero_grad()
                    averaging.step()
        if epoch < 2:
            (accelerator.load_state if epoch else accelerator.save_state)(folder)
    return weights_of(accelerator, model) | {"norms": norms}


SCRIPTS = [members_of_the_wrapper, a_module_of_its_own]


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    return run_all([*SCRIPTS, local_sgd], real, tmp_path_factory.mktemp("peer"))


@every_way("zero3-tight", among=WAYS)
def test_scripts_that_use_the_wrapper_match(backend, peer, tmp_path):
    assert_all_same(run_all(SCRIPTS, on(backend), tmp_path), peer)


def test_local_sgd_matches_under_ddp(peer, tmp_path):
    assert_all_same(run_all([local_sgd], on("ddp"), tmp_path), peer)


@every_way("fsdp", among=["fsdp", "zero1", "zero2", "zero3"])
def test_local_sgd_is_refused_where_ranks_have_no_state_of_their_own(backend, tmp_path):
    with pytest.raises(lockstep.ConfigError, match=r"LocalSGD.*strategy='ddp'"):
        run_all([local_sgd], on(backend), tmp_path)


def test_it_is_still_the_model_to_the_script_and_to_the_strategy(tmp_path):
    def run():
        accelerator, plain = on("fsdp")(), models.mlp()
        model, optimizer = prepared(accelerator, plain)
        assert isinstance(model, nn.Sequential)
        assert (model[0], len(model), repr(model)) == (plain[0], 4, repr(plain))
        assert list(model.state_dict()) == list(models.mlp().state_dict())
        model.note = 1
        assert plain.note == 1
        model._set_static_graph()
        assert not hasattr(model, "reducer")
        with pytest.raises(lockstep.ConfigError, match="register_comm_hook"):
            model.register_comm_hook(None, print)
        assert accelerator.prepare(model).module is plain
        strategy = accelerator.strategy
        average = strategy.create_ema(model, 0.5)
        train(accelerator, model, optimizer)
        average.update()
        strategy.create_checkpoint_handle(model, ema=average).save(tmp_path / "state")
        strategy.export(model, tmp_path / "export")
        assert strategy.extract_model_for_serialization(model) is not model
        frozen = models.mlp().requires_grad_(False)
        assert accelerator.prepare(frozen) is frozen

    lockstep.launch(run, 2)
