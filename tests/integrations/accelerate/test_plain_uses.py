"""What scripts do to a prepared model and its optimizer, on all ranks or on one, gives what it does under DDP."""

import copy
import time

import accelerate.utils
import pytest
import torch
from safetensors.torch import load_file, load_model, save_model
from torch.nn.utils import prune

import lockstep
from tests.integrations.accelerate.jobs import (
    adam,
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


def state_dicts_from_the_main_process(build, folder):
    accelerator, found = build(), {}
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer)
    if accelerator.is_main_process:
        torch.save([model.module.state_dict(), optimizer.state_dict()], folder / "state.pt")
    # A barrier of Accelerate's own must serve the main process too.
    accelerate.utils.wait_for_everyone()
    for moment in ("before", "after"):
        accelerator.free_memory()
        plain = models.mlp(seed=1)
        model, optimizer = plain, adam(plain.parameters())
        if moment == "after":
            model, optimizer = accelerator.prepare(model, optimizer)
        for owner, state in zip((plain, optimizer), torch.load(folder / "state.pt"), strict=True):
            owner.load_state_dict(state)
        if moment == "before":
            model, optimizer = accelerator.prepare(model, optimizer)
        train(accelerator, model, optimizer)
        found[moment] = weights_of(accelerator, model)
    return found


def files_of_other_libraries(build, folder):
    accelerator = build()
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer)
    if accelerator.is_main_process:
        save_model(model.module, folder / "own.safetensors")
    accelerator.save_model(model, folder / "model")
    accelerator.wait_for_everyone()
    for load in (
        lambda: load_model(model.module, folder / "own.safetensors"),
        lambda: accelerate.load_checkpoint_in_model(model.module, str(folder / "model")),
    ):
        load()
        train(accelerator, model, optimizer)
    return weights_of(accelerator, model)


def an_average_from_state_dicts(build, folder):
    """As timm's, on each rank."""
    accelerator = build()
    model, optimizer = prepared(accelerator)
    average = copy.deepcopy(accelerator.unwrap_model(model))
    for _ in range(3):
        train(accelerator, model, optimizer, updates=1)
        with torch.no_grad():
            for kept, live in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
                kept.lerp_(live, 0.5)
    return average.state_dict()


def diffusers_average_on_the_main_process(build, folder):
    from diffusers.training_utils import EMAModel

    accelerator, samples = build(), []
    model, optimizer = prepared(accelerator)
    average = EMAModel(model.parameters(), min_decay=0.5) if accelerator.is_main_process else None
    for _ in range(2):
        train(accelerator, model, optimizer, updates=1)
        if average:
            average.step(model.parameters())
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                samples += model.module(torch.ones(5)).tolist()
            average.restore(model.parameters())
    return weights_of(accelerator, model) | {"samples": samples}


def unfreezing(build, folder):
    """DDP leaves out what was frozen when it was built, so the ranks get the same batches."""
    accelerator, plain = build(), models.mlp()
    torch.manual_seed(0)
    plain[:2].requires_grad_(False)
    model, optimizer = accelerator.prepare(plain, adam(plain[1:].parameters()))
    train(accelerator, model, optimizer)
    plain[1].requires_grad_(True)
    train(accelerator, model, optimizer)
    optimizer.add_param_group({"params": plain[0].requires_grad_(True).parameters(), "lr": 0.02})
    train(accelerator, model, optimizer)
    return weights_of(accelerator, model)


def pruning(build, folder):
    accelerator = build()
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer)
    prune.l1_unstructured(model.module[1].up, "weight", 0.5)
    train(accelerator, model, optimizer)
    prune.remove(model.module[1].up, "weight")
    train(accelerator, model, optimizer)
    return weights_of(accelerator, model)


def forgetting_moments(build, folder):
    accelerator = build()
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer)
    optimizer.state.pop(model.module[0].weight)
    optimizer.state[model.module[3].weight]["exp_avg"].zero_()
    train(accelerator, model, optimizer)
    return weights_of(accelerator, model)


def a_second_optimizer(build, folder):
    """One for the parameters that had none, and then one that replaces both."""
    accelerator, plain = build(), models.mlp()
    model, first = accelerator.prepare(plain, adam(plain[:2].parameters()))
    train(accelerator, model, first)
    model.zero_grad()
    second = accelerator.prepare(adam(plain[2:].parameters()))
    train(accelerator, model, first, second)
    train(accelerator, model, accelerator.prepare(models.sgd(plain)))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    return weights_of(accelerator, model)


def clipping_with_pytorch(build, folder):
    accelerator, norms = build(), []
    model, optimizer = accelerator.prepare(plain := models.mlp(), models.sgd(plain))
    for _ in range(2):
        accelerator.backward(loss_of(accelerator, model))
        accelerator.unscale_gradients()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(accelerator, model) | {"norms": norms}


def merging_an_adapter(build, folder, *, alone=False):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    with models.seeded(0):
        adapted = peft.get_peft_model(models.tiny_llama(), config)
    accelerator = build()
    model, optimizer = prepared(accelerator, adapted)
    tokens = torch.randint(models.VOCABULARY, (2, 5))
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    optimizer.zero_grad()
    if accelerator.is_main_process or not alone:
        merged = accelerator.unwrap_model(model).merge_and_unload()
    if accelerator.is_main_process:
        merged.save_pretrained(folder)
    accelerator.wait_for_everyone()
    return load_file(folder / "model.safetensors")


def merging_an_adapter_on_the_main_process(build, folder):
    return merging_an_adapter(build, folder, alone=True)


# These meet the bridge's own code. The others meet what the guard's tests cover in Lockstep's loop.
FIRST = [state_dicts_from_the_main_process, a_second_optimizer, merging_an_adapter_on_the_main_process]
SCRIPTS = [
    *FIRST,
    files_of_other_libraries,
    an_average_from_state_dicts,
    diffusers_average_on_the_main_process,
    unfreezing,
    pruning,
    forgetting_moments,
    clipping_with_pytorch,
    merging_an_adapter,
]


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    pytest.importorskip("diffusers.training_utils")
    return run_all(SCRIPTS, real, tmp_path_factory.mktemp("peer"))


@pytest.mark.full
@pytest.mark.parametrize("backend", WAYS)
def test_each_use_gives_what_it_does_under_ddp(backend, peer, tmp_path):
    assert_all_same(run_all(SCRIPTS, on(backend), tmp_path), peer)


@pytest.mark.parametrize(
    ("backend", "scripts"), [("fsdp-tight", FIRST), ("zero2", [files_of_other_libraries])]
)
def test_some_uses_on_one_backend_each(backend, scripts, tmp_path):
    # The ranks would each import it.
    models.tiny_llama()
    assert_all_same(run_all(scripts, on(backend), tmp_path / "a"), run_all(scripts, real, tmp_path / "b"))


@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3"])
def test_in_bf16_sampling_from_an_average_leaves_the_master_weights_exact(backend):
    from diffusers.training_utils import EMAModel

    def run():
        accelerator = on(backend)(mixed_precision="bf16")
        model, optimizer = prepared(accelerator)
        expected = weights_of(accelerator, model)
        average = (
            EMAModel(model.parameters(), min_decay=0.5, decay=0.5) if accelerator.is_main_process else None
        )
        for _ in range(3):
            train(accelerator, model, optimizer, updates=1)
            before = weights_of(accelerator, model)
            if average:
                average.step(model.parameters())
                share = 1 - average.cur_decay_value
                expected = {key: value.lerp(before[key], share) for key, value in expected.items()}
                average.store(model.parameters())
                average.copy_to(model.parameters())
                torch.testing.assert_close(weights_of(accelerator, model), expected, atol=1e-6, rtol=0)
                average.restore(model.parameters())
            accelerator.wait_for_everyone()
            torch.testing.assert_close(weights_of(accelerator, model), before, atol=0, rtol=0)

    lockstep.launch(run, 2)


TIMEOUT = 25


@pytest.mark.default_cases("fsdp-tight-forward")
@pytest.mark.parametrize("moment", ["forward", "first backward", "backward", "clip"])
@pytest.mark.parametrize("backend", ["ddp", "zero2", "fsdp-tight", "zero3"])
def test_a_rank_that_asks_alone_amid_an_update_is_served_or_told_at_once(backend, moment):
    def run():
        accelerator = on(backend, timeout=TIMEOUT)()
        model, optimizer = prepared(accelerator)
        train(accelerator, model, optimizer)
        expected = weights_of(accelerator, model)

        def ask(now):
            if now == moment and accelerator.is_main_process:
                torch.testing.assert_close(model.state_dict(), expected)
                assert optimizer.state_dict()["state"][0]["exp_avg"].shape == (7, 5)

        for name in ("first backward", "backward"):
            loss = loss_of(accelerator, model)
            ask("forward")
            accelerator.backward(loss)
            ask(name)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        ask("clip")
        optimizer.step()

    started = time.monotonic()
    try:
        lockstep.launch(run, 2)
    except lockstep.RankMismatchError as error:
        message = "\n".join([str(error), *error.__notes__])
        assert backend != "ddp"
        assert "sharded" in message
    assert time.monotonic() - started < TIMEOUT
