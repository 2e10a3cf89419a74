"""Lightning's callbacks and hooks do what they do under its own DDP, and its checkpoints hold what hooks put there."""

import pathlib
import shutil
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import Precision, TorchCheckpointIO

import lockstep
from lockstep.integrations.lightning import LockstepStrategy
from lockstep.ranks.communicator import Communicator
from tests.integrations.jobs import QUIET, WAYS
from tests.integrations.lightning import jobs
from tests.integrations.lightning.jobs import Net, difference, outcomes, rows, weights, with_hooks

SCRIPTS = jobs.CALLBACKS | jobs.HOOKS
BY_DEFAULT = {
    "fsdp-tight": [
        "BackboneFinetuning",
        "saved weights",
        "emptied optimizer",
        "strict_loading",
        "every hook",
        "fabric",
    ],
    "zero3-tight": ["EMAWeightAveraging", "ModelPruning", "loaded moment"],
    "ddp": ["late save"],
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    found = {}

    def of(names):
        if new := {name: SCRIPTS[name] for name in names if name not in found}:
            found.update(outcomes(None, tmp_path_factory.mktemp("peer"), new))
        return found

    return of


def assert_match(backend, folder, names, expected):
    found = outcomes(backend, folder, {name: SCRIPTS[name] for name in names})
    differences = {name: difference(found[name], expected(names)[name]) for name in names}
    assert {name: each for name, each in differences.items() if not each < 1e-5} == {}


@pytest.mark.parametrize("backend", BY_DEFAULT)
def test_some_of_each_kind_match_lightnings_ddp(backend, expected, tmp_path):
    expected([name for names in BY_DEFAULT.values() for name in names])
    assert_match(backend, tmp_path, BY_DEFAULT[backend], expected)


@pytest.mark.full
@pytest.mark.parametrize("backend", WAYS)
@pytest.mark.parametrize("names", [jobs.CALLBACKS, jobs.HOOKS], ids=["callbacks", "hooks"])
def test_all_match_lightnings_ddp(backend, names, expected, tmp_path):
    assert_match(backend, tmp_path, names, expected)


def test_only_the_values_that_a_hook_uses_are_gathered(tmp_path):
    def trim(self, checkpoint):
        state = checkpoint["state_dict"]
        del state["head.bias"]
        state["moved"] = state.pop("backbone.0.bias")
        state["head.weight"] = -state["head.weight"]

    def script(job):
        trainer, gathered, gather = job.fit(model := Net(), epochs=1), [], Communicator.gather_full
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Communicator,
                "gather_full",
                lambda *args, **kwargs: gathered.append(args[1].shape) or gather(*args, **kwargs),
            )
            trainer.save_checkpoint(tmp_path / "all")
            assert gathered == []
            patch.setattr(Net, "on_save_checkpoint", trim)
            trainer.save_checkpoint(tmp_path / "trimmed")
            assert gathered == [(3, 7)]
        return weights(model)

    trained = outcomes("fsdp-tight", tmp_path, {"": script})[""]
    assert difference(lockstep.read_state_dict(tmp_path / "all"), trained) == 0
    trained |= {"moved": trained.pop("backbone.0.bias"), "head.weight": -trained["head.weight"]}
    del trained["head.bias"]
    assert difference(lockstep.read_state_dict(tmp_path / "trimmed"), trained) == 0


def test_a_checkpoint_of_release_0_1_resumes(tmp_path):
    """That release saved it under FSDP on two ranks, after the first epoch of `Job.fit(Net())`."""
    path = shutil.copytree(pathlib.Path(__file__).parent / "fixtures/release-0.1.ckpt", tmp_path / "old.ckpt")

    def script(job):
        job.fit(straight := Net())
        job.fit(resumed := Net(), resume=path)
        return difference(weights(resumed), weights(straight))

    assert outcomes("zero2", tmp_path, {"": script})[""] < 1e-6
    assert difference(weights(Net.load_from_checkpoint(path)), lockstep.read_state_dict(path)) == 0


@pytest.mark.full
@pytest.mark.parametrize("kind", ["bf16", "4-bit", "compiled"])
def test_weights_that_a_plain_model_would_not_take_resume_exactly(kind, tmp_path):
    def build(seed):
        model = Net()
        if kind == "bf16":
            return model.bfloat16()
        if kind == "compiled":
            model.head = torch.compile(model.head, backend="eager")
            return model
        import bitsandbytes

        torch.manual_seed(seed)
        frozen = bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").requires_grad_(False)
        with jobs.models.seeded(0):
            model.backbone.extend([torch.nn.Linear(7, 64), frozen, torch.nn.Linear(64, 7)])
        return model

    def script(job):
        job.fit(straight := build(0))
        job.fit(resumed := build(1), resume=job.saved(build(0)))
        return difference(weights(resumed), weights(straight))

    assert outcomes("fsdp", tmp_path, {"": script})[""] == 0


LOADER = """
import sys, lightning, torch
class Layer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(7, 3)
def total(path):
    return Layer.load_from_checkpoint(path, strict=False).head.weight.sum().item()
print(total(sys.argv[1]), "lockstep" in sys.modules)
import lockstep.integrations.lightning
print(total(sys.argv[2]), torch.distributed.is_initialized())
"""


@pytest.mark.full
def test_load_from_checkpoint_needs_no_strategy_and_for_a_file_no_lockstep(tmp_path):
    def script(job):
        job.fit(Net(), plugins=TorchCheckpointIO()).save_checkpoint(tmp_path / "file")
        job.fit(model := Net()).save_checkpoint(tmp_path / "folder")
        return model.head.weight.sum().item()

    total = outcomes("zero3", tmp_path, {"": script})[""]
    command = [sys.executable, "-c", LOADER, tmp_path / "file", tmp_path / "folder"]
    assert subprocess.check_output(command, text=True).split() == [str(total), "False"] * 2


def test_the_cli_takes_options_and_the_registries_have_names():
    def strategy_of(value, *more):
        arguments = [
            f"--trainer.strategy={value}",
            "--trainer.accelerator=cpu",
            "--seed_everything=false",
            *more,
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["train.py"])
            return LightningCLI(Net, args=arguments, run=False).trainer.strategy

    path = "lockstep.integrations.lightning.LockstepStrategy"
    given = "{strategy: {type: fsdp, timeout: 7}, mixed_precision: bf16}"
    strategy = strategy_of(
        f"{{class_path: {path}, init_args: {given}}}", "--trainer.strategy.tensor_parallel_size=2"
    )
    config = strategy.connection.config
    assert (config.backend, config.timeout, config.mixed_precision, config.tensor_parallel_size) == (
        "fsdp",
        7,
        "bf16",
        2,
    )
    assert strategy_of("lockstep_zero3").connection.config.zero_stage == 3
    assert (
        lightning.Fabric(accelerator="cpu", strategy="lockstep_fsdp").strategy.connection.config.backend
        == "fsdp"
    )


def test_what_the_bridge_cannot_do_is_refused_by_name(tmp_path):
    class Custom(Precision):
        pass

    with pytest.raises(lockstep.ConfigError, match="Custom"):
        lightning.Trainer(strategy=LockstepStrategy("fsdp"), plugins=Custom(), **QUIET)
    refused = {
        "LightningModule.backward": {"backward": lambda self, loss: loss.backward()},
        "optimizer.step can't take": {"optimizer_step": lambda self, *args: args[2].step(args[3], rate=1)},
        r"optimizer.step\(\) alone": {"optimizer_step": lambda self, *args: args[2].optimizer.step(args[3])},
        "LBFGS": {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())},
        "create_graph": {
            "automatic_optimization": False,
            "training_step": lambda self, batch: self.manual_backward(
                self(batch[0]).sum(), create_graph=True
            ),
        },
    }

    def run():
        for words, hooks in refused.items():
            saving = ModelCheckpoint(tmp_path)
            trainer = lightning.Trainer(
                strategy=LockstepStrategy("fsdp"), max_steps=1, callbacks=saving, **QUIET
            )
            with pytest.raises(lockstep.LockstepError, match=words):
                trainer.fit(with_hooks(**hooks)(), rows(2))

    lockstep.launch(run, 1)
