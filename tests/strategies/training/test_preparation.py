"""A model whose parameters change in mid-run goes on as in plain PyTorch, and a released one can be prepared again."""

import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize, prune

import lockstep
from tests.support import models, plain_uses
from tests.support.parity import distance
from tests.support.plain_uses import adamw, everything
from tests.support.ranks import EVERY_WAY, FREED, every_way, on_ranks, running
from tests.support.scripts import Loop, assert_as_plain, assert_close, on_host
from tests.support.unusual_models import lora


@every_way("ddp", "zero2", "zero3-tight")
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_changes_between_updates_match_plain_pytorch(backend, size):
    assert_as_plain(plain_uses.CHANGES, backend, size)


def two_adapters():
    import peft

    model = lora()
    with models.seeded(2):
        model.add_adapter(
            "second", peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        )
    model.set_adapter("default")
    return model


def one_adapter_after_the_other(loop):
    loop.use_tokens()
    model, optimizer = loop.prepare(two_adapters())
    loop.train(model, optimizer)
    model.set_adapter("second")
    loop.train(model, optimizer)
    return model.state_dict(), [p.requires_grad for p in model.parameters()]


def a_frozen_adapter_as_the_reference(loop):
    def loss(model, batch):
        own = model(**batch).logits
        model.set_adapter("second")
        with torch.no_grad():
            reference = model(**batch).logits
        model.set_adapter("default")
        return (own - reference).square().mean()

    loop.use_tokens()
    loop.loss = loss
    model, optimizer = loop.prepare(two_adapters())
    loop.train(model, optimizer, 3)
    return model.state_dict()


def merging(loop):
    loop.use_tokens()
    model, optimizer = loop.prepare(lora())
    loop.train(model, optimizer)
    merged = model.merge_and_unload()
    if loop.folder:
        merged.save_pretrained(loop.folder)
        loop.strategy.barrier()
        saved = type(merged).from_pretrained(loop.folder).state_dict()
    with torch.no_grad():
        return saved if loop.folder else merged.state_dict(), merged(torch.arange(5)[None]).logits


def adding_tokens(loop):
    loop.use_tokens()
    model, optimizer = loop.prepare(models.tiny_gpt2(), lambda m: torch.optim.SGD(m.parameters(), 0.1))
    loop.train(model, optimizer, 1)
    with models.seeded(4):
        model.resize_token_embeddings(models.VOCABULARY + 2, mean_resizing=False)
    loop.train(model, optimizer, 1)
    return model.state_dict()


@every_way("fsdp", "zero3")
def test_adapters_are_switched_and_merged_and_tokens_added_as_in_plain_pytorch(backend, tmp_path):
    scripts = [one_adapter_after_the_other, a_frozen_adapter_as_the_reference, merging, adding_tokens]
    assert_as_plain(scripts, backend, folder=tmp_path)


def some_layer(model, draw):
    return draw.choice([model[0], model[1].up, model[1].down, model[2].up, model[3]])


def weight_of(layer):
    return next(p for p in layer.parameters() if p.ndim == 2)


def toggle(model, optimizer, draw):
    weight = weight_of(some_layer(model, draw))
    weight.requires_grad_(not weight.requires_grad)


def train_one_more(model, optimizer, draw):
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if others := [parameter for parameter in model.parameters() if parameter not in held]:
        optimizer.add_param_group({"params": draw.choice(others).requires_grad_(True), "lr": 0.02})


def prune_or_parametrize(model, optimizer, draw):
    layer = some_layer(model, draw)
    if parametrize.is_parametrized(layer):
        parametrize.remove_parametrizations(layer, "weight")
    elif prune.is_pruned(layer):
        prune.remove(layer, "weight")
    elif draw.random() < 0.5:
        prune.l1_unstructured(layer, "weight", 3)
    else:
        parametrize.register_parametrization(layer, "weight", plain_uses.Doubled())


def scale(model, optimizer, draw):
    weight_of(some_layer(model, draw)).data.mul_(0.9)


def normalize_a_row(model, optimizer, draw):
    row = weight_of(some_layer(model, draw)).data[draw.randrange(3)]
    row /= 2 * row.norm()


def forget_moments(model, optimizer, draw):
    optimizer.state.pop(weight_of(some_layer(model, draw)), None)


def halve_a_moment(model, optimizer, draw):
    if state := optimizer.state.get(weight_of(some_layer(model, draw))):
        state["exp_avg"][1:].mul_(0.5)


def reload(model, optimizer, draw):
    weights, state = plain_uses.through_a_file(everything(model, optimizer))
    model.load_state_dict({key: value * (1 if "mask" in key else 0.95) for key, value in weights.items()})
    optimizer.load_state_dict(state)


OPERATIONS = [
    toggle,
    train_one_more,
    prune_or_parametrize,
    scale,
    normalize_a_row,
    forget_moments,
    halve_a_moment,
    reload,
]


def drawn_operations(seed):
    def script(loop):
        draw = random.Random(seed)
        model, optimizer = loop.prepare(plain_uses.with_frozen_backbone(), lambda m: adamw(m[1:]))
        for _ in range(6):
            for operation in draw.choices(OPERATIONS, k=draw.randrange(4)):
                operation(model, optimizer, draw)
            loop.train(model, optimizer, 1)
        return everything(model, optimizer)

    return script


@every_way("ddp", "zero2", *FREED)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 23), marks=pytest.mark.full)], ids=len)
def test_any_sequence_of_operations_between_updates_matches_plain_pytorch(backend, seeds):
    assert_as_plain({f"seed {seed}": drawn_operations(seed) for seed in seeds}, backend)


@every_way("fsdp")
def test_a_checkpoint_of_what_was_trained_resumes_whichever_side_of_unfreezing_the_job_is_on(
    backend, tmp_path
):
    def job(s, start, is_unfrozen=False):
        loop, model = Loop(s), plain_uses.with_frozen_backbone()
        model[1].requires_grad_(is_unfrozen)
        model, optimizer = loop.prepare(model, adamw)
        handle = s.create_checkpoint_handle(lockstep.trained_only(model), optimizer=optimizer)
        loop.updates = handle.load(tmp_path / str(start)) if start else 0
        while loop.updates < 4:
            model[1].requires_grad_(loop.updates >= 2)
            loop.train(model, optimizer, 1)
            if not start:
                handle.save(tmp_path / str(loop.updates), loop.updates)
        return on_host(model.state_dict())

    def run(s):
        unbroken = job(s, 0)
        for case in [(1, True), (3, False)]:
            assert_close(job(s, *case), unbroken, str(case), tolerance=0)

    on_ranks(backend, 2, run)


@pytest.mark.default_cases("zero3-bfloat16", "zero2-float32")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("backend", EVERY_WAY)
def test_checkpoints_from_before_and_after_unfreezing_resume_with_their_average(backend, dtype, tmp_path):
    is_half = dtype == torch.bfloat16

    def job(s, start):
        loop, model = Loop(s), plain_uses.with_frozen_backbone().to(dtype)
        model, optimizer = loop.prepare(model, adamw if is_half else plain_uses.adafactor)
        average = s.create_ema(model, 0.5)
        handle = s.create_checkpoint_handle(model, optimizer=optimizer, average=average)
        loop.updates = handle.load(tmp_path / str(start)) if start else 0
        while loop.updates < 6:
            if loop.updates >= 2:
                model.requires_grad_(True)
            loop.train(model, optimizer, 1)
            average.update()
            if not start:
                handle.save(tmp_path / str(loop.updates), loop.updates)
        with average.applied():
            averaged = on_host(model.state_dict())
        s.export(model, tmp_path / "export")
        return on_host([everything(model, optimizer), averaged])

    def run(s):
        unbroken = job(s, 0)
        for start in (1, 4):
            assert_close(job(s, start), unbroken, f"from update {start}", tolerance=0)

    on_ranks(backend, 2, run, mixed_precision="bf16" if is_half else "no")
    assert {each.dtype for each in load_file(tmp_path / "export" / "model.safetensors").values()} == {dtype}


@every_way("fsdp")
def test_a_change_in_the_middle_of_an_update_raises_and_loses_nothing(backend):
    def run(s):
        loop = Loop(s)
        model, optimizer = loop.prepare(plain_uses.with_frozen_backbone(), adamw)
        loop.backward(model)
        model.requires_grad_(True)
        with pytest.raises(
            lockstep.LockstepError, match=r"0\.weight.*between step and the next forward pass"
        ):
            loop.backward(model)
        loop.step(model, optimizer)
        loop.train(model, optimizer)
        return on_host(model.state_dict())

    loop = Loop(None)
    model, optimizer = loop.prepare(plain_uses.with_frozen_backbone(), adamw)
    loop.train(model, optimizer, 1)
    loop.train(model.requires_grad_(True), optimizer)
    assert distance(on_ranks(backend, 2, run)[0], model.state_dict()) < 1e-5


@every_way("ddp", "fsdp", "zero3")
def test_a_released_model_is_plain_and_can_be_prepared_again(backend):
    def inventory(model):
        modules = [(type(module), sorted(vars(module))) for module in model.modules()]
        return modules, [(id(p), p.shape, p.dtype, p.requires_grad) for p in model.parameters()]

    def script(loop):
        model = models.mlp()
        before = inventory(model)
        model, optimizer = loop.prepare(model, lambda m: torch.optim.SGD(m.parameters(), 0.1))
        loop.train(model, optimizer)
        if s := loop.strategy:
            weights = model.state_dict()
            s.release(model)
            assert inventory(model) == before
            if s.is_model_parallel():
                with pytest.raises(lockstep.LockstepError, match="has released it"):
                    model(torch.ones(5))
            s.prepare(model, optimizer)
            if s.is_model_parallel():
                with pytest.raises(lockstep.LockstepError, match="Load a checkpoint or a state dict"):
                    model(torch.ones(5))
            model.load_state_dict(weights)
        loop.train(model, optimizer)
        return model.state_dict()

    assert_as_plain([script], backend, activation_checkpointing=True)


def test_a_released_model_is_an_ordinary_one_once_weights_are_loaded():
    with running("fsdp") as s:
        model, _ = s.prepare(models.mlp(), adamw)
    for use in (model.state_dict, model.double):
        with pytest.raises(lockstep.LockstepError, match="has no weights"):
            use()
    model.to("cpu").load_state_dict(models.mlp(1).state_dict())
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert torch.equal(model(torch.ones(5)), models.mlp(1)(torch.ones(5)))


def test_a_model_that_changes_to_one_that_cannot_be_prepared_is_left_plain_with_its_weights():
    with running("fsdp") as s:
        model, _ = s.prepare(models.mlp(), adamw)
        model.append(nn.LazyLinear(2))
        with pytest.raises(lockstep.ConfigError, match="has no shape yet") as caught:
            model(torch.ones(5))
        assert "is now a plain one" in caught.value.__notes__[0]
        assert distance(model[:4].state_dict(), models.mlp().state_dict()) == 0
