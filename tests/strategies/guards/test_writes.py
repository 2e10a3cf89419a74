"""Writing to weights outside an update: through `strategy.edit` it works, and otherwise it is right or refused."""

import copy

import pytest
import torch
from torch import nn

import lockstep
from tests.strategies.guards.outcomes import assert_right_or_refused, outcomes
from tests.support import models
from tests.support.edits import editing, normalize_tied_rows
from tests.support.parity import Job, assert_all_match, distance, named, regression_job
from tests.support.ranks import FREED, every_way, on_ranks

X = torch.ones(2, 5)


def clamp_the_scalar(model, _, strategy):
    with editing(strategy, model.temperature):
        model.temperature.clamp_(0.0, 0.6)


def shrink_everything(model, _, strategy):
    held_before = list(model.parameters())
    with editing(strategy, model):
        for parameter in held_before:
            parameter.data.mul_(0.9)


def assign_and_load(model, _, strategy):
    with editing(strategy, model.blocks[1], model.blocks[2].up, model.position):
        model.blocks[1].down.weight.data = model.blocks[1].down.weight.flip(0)
        model.blocks[2].up.load_state_dict(dict(model.blocks[1].up.named_parameters()))
        model.position[3:] = 0.1


EDITS = [clamp_the_scalar, normalize_tied_rows, shrink_everything, assign_and_load]


@every_way("zero2", *FREED)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_edits_match_plain_pytorch(backend, size):
    assert_all_match({edit.__name__: Job(after_step=edit, epochs=1) for edit in EDITS}, backend, size)


@every_way("ddp", "fsdp", "zero3")
def test_an_edit_sees_whole_master_weights_and_ends_with_the_coordinators(backend):
    def run(s):
        model, optimizer = s.prepare(models.mlp(), models.sgd)
        teacher = s.prepare_eval(models.mlp(1))
        with s.edit(model, teacher):
            assert not torch.is_grad_enabled()
            assert distance(dict(model.named_parameters()), models.mlp().state_dict()) == 0
            model[3].bias.fill_(1 / 3 + s.rank())
            teacher.load_state_dict(model.state_dict())
        assert torch.equal(teacher(X), model(X))

        with pytest.raises((KeyError, lockstep.RankMismatchError)), s.edit(model):  # noqa: PT012
            model[3].bias.zero_()
            if s.rank() == s.size() - 1:
                raise KeyError
        with pytest.raises(lockstep.LockstepError, match="can't change the shape"), s.edit(model):
            model[3].bias.data = torch.zeros(9)
        with pytest.raises(lockstep.LockstepError, match="can't be called inside"), s.edit(model):
            model(X)
        for targets in [(), (nn.Linear(1, 1),), (X,), (optimizer,)]:
            with pytest.raises(lockstep.ConfigError, match=r"strategy\.edit\(model\)"), s.edit(*targets):
                pass
        s.backward(model(X).sum(), model)
        with pytest.raises(lockstep.LockstepError, match="between backward and step"), s.edit(model):
            pass
        s.zero_grad(optimizer)
        return s.full_state_dict(model), model(X).detach()

    results = on_ranks(backend, 2, run, mixed_precision="bf16")
    assert distance(results[0][0], models.mlp().state_dict() | {"3.bias": torch.full((3,), 1 / 3)}) == 0
    assert torch.equal(results[0][1], results[-1][1])


def without_gradients(write):
    return torch.no_grad()(lambda model, *_: write(model[1].up))


WRITES = {
    "through data": lambda layer: layer.weight.data.mul_(0.5),
    "through detach": lambda layer: layer.weight.detach().mul_(0.5),
    "in place": lambda layer: layer.weight.mul_(0.5),
    "by foreach": lambda layer: torch._foreach_mul_([layer.weight], 0.5),
    "with out": lambda layer: torch.mul(layer.weight, 0.5, out=layer.weight),
    "by assigning data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 0.5),
    "to a row": lambda layer: layer.weight.data[-1].zero_(),
    "by index": lambda layer: layer.weight.__setitem__((slice(None), 0), 0.0),
    "to some rows": lambda layer: layer.weight.__setitem__(slice(4, 9), 0.0),
    "to a view of a view": lambda layer: layer.weight[2:].detach().t().mul_(0.5),
    "to the transpose": lambda layer: layer.weight.t().mul_(0.5),
    "by nn.init": lambda layer: nn.init.constant_(layer.weight, 0.1),
    "from its own norm": lambda layer: layer.weight.div_(layer.weight.norm()),
    "through the state dict": lambda layer: layer.state_dict()["weight"].mul_(0.5),
}


@every_way("fsdp", "zero3")
def test_a_write_between_updates_is_right_or_refused(backend):
    jobs = {
        name: regression_job(after_step=without_gradients(write), epochs=1) for name, write in WRITES.items()
    }
    refused = assert_right_or_refused(jobs, backend, "strategy.edit")
    assert not refused or backend not in ("local", "ddp")


@every_way("ddp")
def test_in_half_precision_a_write_does_what_an_edit_does_or_is_refused(backend):
    def edited(write):
        def after_step(model, _, strategy):
            with strategy.edit(model):
                write(model[1].up)

        return after_step

    jobs = {}
    for name, write in WRITES.items():
        jobs[name] = regression_job(after_step=without_gradients(write), epochs=1)
        jobs[name, "edited"] = regression_job(after_step=edited(write), epochs=1)
    found = outcomes(jobs, backend, mixed_precision="bf16")
    for name in WRITES:
        with named(name):
            if isinstance(found[name], str):
                assert "strategy.edit" in found[name]
            else:
                assert distance(found[name].weights, found[name, "edited"].weights) < 1e-6


@every_way("zero3")
def test_an_average_through_data_is_right_or_refused(backend):
    def average(target, model):
        for old, new in zip(target.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.75).add_(new.data, alpha=0.25)

    def run(s):
        target, (model, _) = s.prepare_eval(models.mlp(1)), s.prepare(models.mlp(), models.sgd)
        try:
            average(target, model)
            return target(X), s.full_state_dict(target)
        except lockstep.LockstepError as error:
            refusal = str(error)
        assert "strategy.edit" in refusal
        with s.edit(target, model):
            average(target, model)
        return target(X), s.full_state_dict(target)

    expected = models.mlp(1)
    average(expected, models.mlp())
    output, weights = on_ranks(backend, 2, run)[0]
    assert max(distance(weights, expected.state_dict()), distance(output, expected(X).detach())) < 1e-6


def with_max_norm():
    model = models.tiny_lm()
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    model.embed.max_norm = 1.0
    return model


def clamping_itself():
    model = models.tiny_lm()
    model.blocks[1].up.register_forward_pre_hook(
        lambda layer, _: (layer.weight.data.clamp_(-0.1, 0.1), None)[1]
    )
    return model


def clamping_itself_later():
    model = models.tiny_lm()
    model.blocks[1].up.register_forward_pre_hook(lambda layer, _: getattr(layer, "clamp", lambda: None)())
    return model


def start_clamping(model, *_):
    layer = model.blocks[1].up
    layer.clamp = lambda: (layer.weight.data.clamp_(-0.1, 0.1), None)[1]


@every_way("ddp", "zero3")
def test_a_layer_that_writes_to_its_weights_is_right_or_refused(backend):
    jobs = {
        build.__name__: Job(build=build, epochs=1, batch_size=6) for build in (with_max_norm, clamping_itself)
    }
    jobs["later"] = Job(build=clamping_itself_later, after_step=start_clamping, epochs=1, batch_size=6)
    refused = assert_right_or_refused(jobs, backend, "strategy.edit")
    assert ("with_max_norm" in refused) == (backend != "local")


@pytest.mark.parametrize("backend", ["zero2", "zero3", "zero3-tight"])
def test_a_lost_write_stops_a_save_and_an_export(backend, tmp_path):
    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        if s.rank() == 1:
            model[3].bias.data.zero_()
        handle = s.create_checkpoint_handle(model)
        for call in (lambda: handle.save(tmp_path), lambda: s.export(model, tmp_path)):
            with pytest.raises(lockstep.CheckpointError, match=r"3\.bias.*strategy\.edit"):
                call()
        with s.edit(model):
            model[3].bias.zero_()
        handle.save(tmp_path)

    on_ranks(backend, 2, run, mixed_precision="bf16")


@every_way("fsdp")
def test_averaged_model_works_or_says_what_to_do(backend):
    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        if not s.is_model_parallel():
            return torch.optim.swa_utils.AveragedModel(model)(X).detach()
        with pytest.raises(lockstep.LockstepError, match=r"AveragedModel\. Copy it before prepare"):
            torch.optim.swa_utils.AveragedModel(model)
        return copy.deepcopy(s.broadcast_object(s.extract_model_for_serialization(model)))(X).detach()

    assert distance(on_ranks(backend, 2, run)[0], models.mlp()(X).detach()) == 0
