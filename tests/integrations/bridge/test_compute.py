"""fp8 and the lighter kinds of activation checkpointing under the bridges, against Lockstep's own loop."""

import functools

import pytest
import torch
from accelerate.utils import AORecipeKwargs
from lightning import fabric, pytorch
from torch.utils.data import default_collate
from transformers import Trainer, TrainingArguments

import lockstep
from lockstep.environment import changed_environment
from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.lightning import LockstepStrategy
from lockstep.integrations.transformers import with_lockstep
from tests.support import models
from tests.support.parity import Job, distance, train, train_plain
from tests.support.ranks import on_ranks

ROWS = models.token_rows(4)
BATCH = default_collate(ROWS)
FP8 = {"type": "fsdp", "mixed_precision": "fp8"}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


JOB = Job(build=models.tiny_llama, optimizer=sgd, rows=ROWS, batch_size=4, global_batch_size=4, epochs=1)


@pytest.fixture(autouse=True)
def _emulated(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_EMULATE_FP8", "1")


def with_accelerate(model, _, spec, **arguments):
    accelerator = Accelerator(strategy=spec, cpu=True, **arguments)
    model, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.backward(model(**BATCH).loss)
    optimizer.step()


def with_trainer(model, folder, spec, **arguments):
    usual = {"per_device_train_batch_size": 4, "max_steps": 1, "max_grad_norm": 0, "save_strategy": "no"}
    usual |= {"train_sampling_strategy": "sequential"}
    args = TrainingArguments(folder, use_cpu=True, lr_scheduler_type="constant", **usual, **arguments)
    with_lockstep(Trainer)(
        model, args, train_dataset=ROWS, optimizers=(sgd(model), None), strategy=spec
    ).train()


def with_fabric(model, _, spec, **arguments):
    runner = fabric.Fabric(accelerator="cpu", devices=1, strategy=LockstepStrategy(spec), **arguments)
    runner.launch()
    model, optimizer = runner.setup(model, sgd(model))
    runner.backward(model(**BATCH).loss)
    optimizer.step()


def with_lightning(model, folder, spec, **arguments):
    class Module(pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return sgd(self)

    usual = {
        "accelerator": "cpu",
        "devices": 1,
        "max_steps": 1,
        "barebones": True,
        "default_root_dir": folder,
    }
    trainer = pytorch.Trainer(strategy=LockstepStrategy(spec), **usual, **arguments)
    trainer.fit(Module(), torch.utils.data.DataLoader(ROWS, 4))


def transformer_engine(library):
    """Its constructor needs Transformer Engine."""
    plugin = object.__new__(library.plugins.TransformerEnginePrecision)
    plugin.weights_dtype = torch.bfloat16
    return [plugin]


def one_update(bridge, folder, spec, launcher=None, **arguments):
    """The new weights, and how often each block's last layer was called."""

    def run():
        model, calls = models.tiny_llama().train(), [0, 0]
        for index, block in enumerate(model.model.layers):
            block.mlp.register_forward_pre_hook(lambda *_, n=index: calls.__setitem__(n, calls[n] + 1))
        with changed_environment(launcher or {}):
            bridge(model, folder, spec, **arguments)
        return {key: value.clone() for key, value in model.state_dict().items()}, calls

    return lockstep.launch(run, 1)[0]


@functools.cache
def own_loop_in_fp8():
    return on_ranks("local", 1, train, JOB, mixed_precision="fp8", global_batch_size=4)[0].weights


LAUNCHER = {"ACCELERATE_MIXED_PRECISION": "fp8", "ACCELERATE_FP8_BACKEND": "AO"}
WAYS_TO_FP8 = {
    "accelerate-recipe": (
        with_accelerate,
        "ddp",
        {"mixed_precision": "fp8", "kwargs_handlers": [AORecipeKwargs()]},
    ),
    "accelerate-launcher": (with_accelerate, None, {"launcher": LAUNCHER}),
    "accelerate-bf16": (with_accelerate, FP8, {"mixed_precision": "bf16"}),
    "trainer-bf16": (with_trainer, FP8, {"bf16": True}),
    "trainer-launcher": (with_trainer, None, {"bf16": True, "launcher": LAUNCHER}),
    "fabric-bf16": (with_fabric, FP8, {"precision": "bf16-mixed"}),
    "fabric-engine": (with_fabric, "ddp", {"plugins": transformer_engine(fabric)}),
    "lightning-option": (with_lightning, FP8, {}),
    "lightning-engine": (with_lightning, "ddp", {"plugins": transformer_engine(pytorch)}),
}


@pytest.mark.default_cases("accelerate-recipe", "trainer-bf16", "fabric-engine")
@pytest.mark.parametrize("way", WAYS_TO_FP8)
def test_each_way_to_ask_for_fp8_makes_the_update_of_locksteps_own_loop(way, tmp_path):
    bridge, spec, arguments = WAYS_TO_FP8[way]
    assert distance(one_update(bridge, tmp_path, spec, **arguments)[0], own_loop_in_fp8()) < 1e-6


@pytest.mark.full
@pytest.mark.parametrize(("how", "calls"), [("selective", [2, 2]), (0.5, [2, 1])])
@pytest.mark.parametrize("bridge", [with_accelerate, with_trainer, with_fabric, with_lightning])
def test_lighter_checkpointing_matches_plain_pytorch(bridge, how, calls, tmp_path):
    weights, found = one_update(bridge, tmp_path, {"type": "fsdp", "activation_checkpointing": how})
    assert distance(weights, train_plain(JOB).weights) < 1e-5
    assert found == calls
