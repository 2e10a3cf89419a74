"""Writing to weights outside an update: it takes effect as in plain PyTorch, or raises on all ranks."""

import pytest
import torch
from torch import nn

import lockstep
from tests.strategies.guards.outcomes import assert_right_or_refused, outcomes
from tests.support import models, plain_uses
from tests.support.edits import editing, normalize_tied_rows
from tests.support.parity import Job, assert_all_match, distance, named, regression_job
from tests.support.ranks import EVERY_WAY, FREED, every_way, on_ranks
from tests.support.scripts import Loop, assert_as_plain
from tests.support.traffic import Traffic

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
    "by assigning data": lambda layer: setattr(layer.weight, "data", layer.state_dict()["weight"] * 0.5),
    "to a row": lambda layer: layer.weight.data[-1].zero_(),
    "by index": lambda layer: layer.weight.__setitem__((slice(None), 0), 0.0),
    "to some rows": lambda layer: layer.weight.__setitem__(slice(4, 9), 0.0),
    "to a view of a view": lambda layer: layer.weight[2:].detach().t().mul_(0.5),
    "to the transpose": lambda layer: layer.weight.t().mul_(0.5),
    "by nn.init": lambda layer: nn.init.constant_(layer.weight, 0.1),
    "from its own norm": lambda layer: layer.weight.div_(layer.state_dict()["weight"].norm()),
    "through the state dict": lambda layer: layer.state_dict()["weight"].mul_(0.5),
}


@every_way("fsdp", "zero3")
def test_a_write_between_updates_matches_plain_pytorch(backend):
    jobs = {
        name: regression_job(after_step=without_gradients(write), epochs=1) for name, write in WRITES.items()
    }
    assert_all_match(jobs, backend)


@every_way("ddp", "zero2")
def test_in_half_precision_a_write_does_what_an_edit_does(backend):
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
            assert distance(found[name].weights, found[name, "edited"].weights) < 1e-6


@every_way("zero3")
def test_an_average_through_data_takes_no_all_gather(backend):
    def average(target, model):
        for old, new in zip(target.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.75).add_(new.data, alpha=0.25)

    def run(s):
        target, (model, _) = s.prepare_eval(models.mlp(1)), s.prepare(models.mlp(), models.sgd)
        with Traffic() as traffic:
            average(target, model)
        assert traffic.calls == []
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
def test_a_layer_that_writes_to_its_weights_is_right_unless_the_ranks_differ(backend):
    jobs = {
        build.__name__: Job(build=build, epochs=1, batch_size=6) for build in (with_max_norm, clamping_itself)
    }
    jobs["later"] = Job(build=clamping_itself_later, after_step=start_clamping, epochs=1, batch_size=6)
    refused = assert_right_or_refused(jobs, backend, "strategy.edit")
    assert refused == (set() if backend == "local" else {"with_max_norm"})


@every_way("ddp", "zero2", *FREED)
def test_a_write_in_the_forward_pass_of_a_late_update_takes_effect(backend):
    assert_as_plain(plain_uses.WRITING_LAYERS, backend)


@every_way("ddp", "fsdp-tight")
def test_in_half_precision_it_reaches_the_master_weights_and_leaves_the_other_elements_exact(backend):
    def run(s):
        for write in plain_uses.IN_THE_PASS.values():
            loop = Loop(s)
            model, optimizer = loop.prepare(models.mlp(), lambda m: torch.optim.SGD(m.parameters(), 0.0))
            loop.train(model, optimizer, 5)
            for layer in (model[1].up, model[3]):
                layer.register_forward_pre_hook(lambda layer, _, write=write: write(layer))
            loop.train(model, optimizer, 1)
            found, plain = model.state_dict(), models.mlp()
            for name in ("1.up", "3"):
                before = plain.get_submodule(name).weight.detach().clone()
                write(plain.get_submodule(name))
                expected = plain.get_submodule(name).weight.detach()
                assert distance(found[f"{name}.weight"], expected) < 1e-3
                is_kept = (expected == before) & (before.abs() < 0.099)
                assert torch.equal(found[f"{name}.weight"][is_kept], before[is_kept])

    on_ranks(backend, 2, run, mixed_precision="bf16")


def gemma3n():
    """Its forward pass clamps a weight through `data`."""
    import transformers

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "laurel_rank": 2,
    }
    config = transformers.Gemma3nTextConfig(
        vocab_size=models.VOCABULARY,
        vocab_size_per_layer_input=models.VOCABULARY,
        hidden_size_per_layer_input=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_kv_shared_layers=0,
        activation_sparsity_pattern=[0.0, 0.0],
        layer_types=["sliding_attention", "full_attention"],
        altup_coef_clip=0.01,
        pad_token_id=None,
        **sizes,
    )
    with models.seeded(0):
        return transformers.Gemma3nForCausalLM(config)


@every_way("fsdp-tight")
def test_gemma_3n_trains_as_in_plain_pytorch(backend):
    assert_all_match({"gemma 3n": Job(build=gemma3n, epochs=1, batch_size=6, max_grad_norm=1.0)}, backend)


@every_way("ddp", "zero3", among=EVERY_WAY[1:])
def test_ranks_that_write_differently_raise_at_any_update(backend):
    def run(s):
        loop = Loop(s)
        model, optimizer = loop.prepare(models.mlp())
        loop.train(model, optimizer, 5)
        with pytest.raises(lockstep.RankMismatchError, match=r"3\.bias.*strategy\.edit"):  # noqa: PT012
            model[3].bias.data.add_(torch.full((3,), s.rank() / 100))
            loop.train(model, optimizer, 1)

    on_ranks(backend, 2, run, mixed_precision="bf16")


@every_way("ddp", among=EVERY_WAY[1:])
def test_ranks_that_add_faint_noise_of_their_own_to_a_large_weight_raise(backend):
    def run(s):
        loop = Loop(s)
        model, optimizer = loop.prepare(
            nn.Sequential(nn.Linear(5, 500), nn.Linear(500, 500), nn.Linear(500, 3))
        )
        with models.seeded(s.rank()), pytest.raises(lockstep.RankMismatchError, match=r"1\.weight"):  # noqa: PT012
            model[1].weight.data.add_(torch.randn(500, 500) * 1e-4)
            loop.train(model, optimizer, 1)

    on_ranks(backend, 2, run)


@every_way("zero2")
def test_in_half_precision_assigning_a_weight_to_itself_rounds_nothing(backend):
    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        model[3].weight.data = model[3].weight.data * 1
        assert distance(model.state_dict(), models.mlp().state_dict()) == 0

    on_ranks(backend, 2, run, mixed_precision="bf16")


@every_way("ddp", "zero2", "fsdp", among=EVERY_WAY[1:])
def test_a_write_through_an_alias_from_before_prepare_stops_a_save_and_an_export(backend, tmp_path):
    def run(s):
        loop, model = Loop(s), models.mlp()
        alias = model[3].bias.data
        model, optimizer = loop.prepare(model)
        loop.train(model, optimizer, 5)
        if s.rank() == 1:
            alias.zero_()
        handle = s.create_checkpoint_handle(model)
        for call in (lambda: handle.save(tmp_path), lambda: s.export(model, tmp_path)):
            with pytest.raises(lockstep.CheckpointError, match=r"3\.bias.*strategy\.edit"):
                call()
        assert not list(tmp_path.iterdir())
        with s.edit(model):
            model[3].bias.zero_()
        handle.save(tmp_path)

    on_ranks(backend, 2, run, mixed_precision="bf16")


@every_way("ddp", "zero2", "zero3")
def test_an_alias_from_before_the_model_was_prepared_again_writes_to_it_or_raises(backend):
    def script(loop):
        model, optimizer = loop.prepare(plain_uses.with_frozen_backbone())
        alias, row = model[3].bias.data, model[3].weight.data[1]
        loop.train(model, optimizer, 1)
        loop.train(model.requires_grad_(True), optimizer, 1)
        alias.mul_(0.5)
        row.zero_()
        loop.train(model, optimizer, 1)
        return model.state_dict()

    if backend in ("zero1", "zero2"):
        # They are ordinary views of the flat buffer that the model had.
        with pytest.raises(lockstep.LockstepError, match=r"3\.bias, 3\.weight.*kept from earlier"):
            assert_as_plain([script], backend)
    else:
        assert_as_plain([script], backend)


@every_way("zero3", among=["fsdp", "zero3"])
def test_a_write_to_a_state_dict_from_an_earlier_update_stops_the_next(backend):
    def run(s):
        loop = Loop(s)
        model, optimizer = loop.prepare(models.mlp())
        state = model.state_dict()
        loop.train(model, optimizer, 1)
        state["3.bias"].zero_()
        with pytest.raises(lockstep.LockstepError, match=r"3\.bias.*kept from earlier"):
            loop.train(model, optimizer, 1)
        model.load_state_dict(state)
        loop.step(model, optimizer)

    on_ranks(backend, 2, run)


def test_one_rank_may_change_frozen_weights_and_another_models_if_it_puts_them_back():
    def script(loop):
        model = models.mlp()
        model[0].requires_grad_(False)
        (model, optimizer), (other, _) = loop.prepare(model), loop.prepare(models.mlp(1))
        if not loop.strategy or loop.strategy.rank() == 0:
            with torch.no_grad():
                for weight in (model[0].weight, other[0].weight):
                    weight.neg_().neg_()
        loop.train(model, optimizer)
        return model.state_dict(), other.state_dict()

    assert_as_plain([script], "ddp")
