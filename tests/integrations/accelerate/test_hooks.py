"""`save_state` and `load_state` run their hooks when and with what Accelerate's do, and resume as those do."""

import functools
import shutil

import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from lockstep.checkpointing import inspect_checkpoint
from tests.integrations.accelerate.jobs import (
    Counter,
    adam,
    assert_all_same,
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


def save_and_go_back(accelerator, model, optimizer, folder, *, alone=False, **options):
    """A folder that is there already is loaded as it is."""
    is_new = not (folder / "state").exists()
    accelerator.wait_for_everyone()
    train(accelerator, model, optimizer)
    if is_new and (accelerator.is_main_process or not alone):
        accelerator.save_state(folder / "state")
    train(accelerator, model, optimizer, updates=1)
    accelerator.load_state(folder / "state", **options)
    train(accelerator, model, optimizer)


def hooks_that_look_draw_and_write(build, folder):
    """The load comes after them, and replaces the weights and the RNG state."""
    accelerator, seen = build(), {}
    model, optimizer = prepared(accelerator)

    def on_save(given, weights, output):
        assert given[0] is accelerator.unwrap_model(model)
        assert isinstance(weights[0], dict)
        if accelerator.is_main_process:
            save_file({key: value.clone() for key, value in weights[0].items()}, f"{output}/own.safetensors")
            torch.save(weights[0], f"{output}/own.pt")

    def on_load(given, source):
        seen["before"] = weights_of(accelerator, given[0])
        seen["files"] = torch.load(f"{source}/own.pt") | load_file(f"{source}/own.safetensors")
        with torch.no_grad():
            given[0][0].weight.normal_()
            given[0][0].bias.add_(torch.randn(7))

    accelerator.register_save_state_pre_hook(on_save)
    accelerator.register_load_state_pre_hook(on_load)
    accelerator.register_load_state_pre_hook(lambda *_: pytest.fail("It was removed.")).remove()
    save_and_go_back(accelerator, model, optimizer, folder)
    return seen | {"after": weights_of(accelerator, model)}


def hooks_that_take_the_model_over(build, folder):
    """As in diffusers' scripts, where only the main process saves, and the hook builds a model at random."""
    accelerator = build()
    model, optimizer = prepared(accelerator)

    def on_save(given, weights, output):
        if accelerator.is_main_process:
            torch.save(given[0].state_dict(), f"{output}/own.pt")
            weights.pop()

    def on_load(given, source):
        torch.randn(3)
        given.pop().load_state_dict({key: value / 2 for key, value in torch.load(f"{source}/own.pt").items()})

    accelerator.register_save_state_pre_hook(on_save)
    accelerator.register_load_state_pre_hook(on_load)
    save_and_go_back(accelerator, model, optimizer, folder, alone=True)
    return weights_of(accelerator, model)


def hooks_that_pop_one_of_two(build, folder):
    """The two share an optimizer. The popped one keeps the weights that it has."""
    accelerator, first, second = build(), models.mlp(0, outputs=5), models.mlp(1)
    first, second, optimizer = accelerator.prepare(
        first, second, adam([*first.parameters(), *second.parameters()])
    )
    accelerator.register_save_state_pre_hook(lambda given, weights, output: weights.pop(0))
    accelerator.register_load_state_pre_hook(lambda given, source: given.pop(0))
    save_and_go_back(accelerator, lambda inputs: second(first(inputs)), optimizer, folder)
    return {"first": weights_of(accelerator, first), "second": weights_of(accelerator, second)}


def a_hook_that_edits_the_weights(build, folder):
    accelerator = build()
    model, optimizer = prepared(accelerator)

    def on_save(given, weights, output):
        weights[0]["0.weight"] = weights[0]["0.weight"] / 2
        del weights[0]["3.bias"]
        weights[0] = {key: value.clone() for key, value in weights[0].items()}

    accelerator.register_save_state_pre_hook(on_save)
    save_and_go_back(accelerator, model, optimizer, folder, strict=False)
    return weights_of(accelerator, model)


def hooks_for_an_adapter(build, folder):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
    with models.seeded(0):
        adapted = peft.inject_adapter_in_model(config, models.mlp())
    accelerator = build()
    model, optimizer = prepared(accelerator, adapted)

    def on_save(given, weights, output):
        if accelerator.is_main_process:
            save_file(peft.get_peft_model_state_dict(given[0]), f"{output}/lora.safetensors")
            weights.clear()

    def on_load(given, source):
        peft.set_peft_model_state_dict(given.pop(), load_file(f"{source}/lora.safetensors"))

    accelerator.register_save_state_pre_hook(on_save)
    accelerator.register_load_state_pre_hook(on_load)
    save_and_go_back(accelerator, model, optimizer, folder)
    return weights_of(accelerator, model)


def what_the_main_process_holds(build, folder):
    """The other rank has fetched its next batch by the time that it serves the save."""
    accelerator, counter = (
        build(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)),
        Counter(),
    )
    model, optimizer = prepared(accelerator)
    loader = accelerator.prepare(DataLoader(range(10)))
    accelerator.register_for_checkpointing(counter, optimizer)
    for index, _ in enumerate(loader):
        counter.steps += 1 + accelerator.process_index
        train(accelerator, model, optimizer, updates=1)
        if index == 1 and accelerator.is_main_process and not (folder / "state").exists():
            accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    return {"counter": counter.steps, "rest": torch.cat(list(loader))}


SCRIPTS = [
    hooks_that_look_draw_and_write,
    hooks_that_take_the_model_over,
    hooks_that_pop_one_of_two,
    a_hook_that_edits_the_weights,
    hooks_for_an_adapter,
    what_the_main_process_holds,
]


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    return folder, run_all(SCRIPTS, real, folder)


@every_way("fsdp-tight", among=WAYS)
def test_scripts_with_hooks_resume_as_under_accelerate(backend, peer, tmp_path):
    assert_all_same(run_all(SCRIPTS, on(backend), tmp_path), peer[1])
    held = inspect_checkpoint(tmp_path / "hooks_that_take_the_model_over" / "state")["parts"]
    assert "optimizer" in held
    assert "model" not in held


@every_way(among=WAYS)
def test_they_resume_from_accelerates_own_folders(backend, peer, tmp_path):
    shutil.copytree(peer[0], tmp_path, dirs_exist_ok=True)
    assert_all_same(run_all(SCRIPTS, on(backend), tmp_path), peer[1])


def test_hooks_that_dont_fit_raise_and_all_ranks_save_once(tmp_path):
    def run():
        accelerator = on("fsdp")()
        prepared(accelerator)
        load = functools.partial(accelerator.load_state, tmp_path / "state")

        def take_over(given, weights, output):
            if accelerator.is_main_process:
                weights.pop()["0.bias"]

        accelerator.register_save_state_pre_hook(take_over)
        accelerator.save_state(tmp_path / "state")
        accelerator.wait_for_everyone()
        assert accelerator.save_iteration == 1
        with pytest.raises(lockstep.CheckpointError, match="no part 'model'"):
            load()
        accelerator.register_load_state_pre_hook(lambda given, source: given.append(nn.Linear(1, 1)))
        with pytest.raises(lockstep.ConfigError, match="not prepared"):
            load()
        with pytest.raises(lockstep.CheckpointNotFoundError):
            accelerator.load_state(tmp_path / "absent")

    lockstep.launch(run, 2)
