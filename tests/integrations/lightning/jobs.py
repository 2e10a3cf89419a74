"""Scripts that run under Lightning's DDP and under the bridge. Each takes a `Job`, and returns what must be equal."""

import copy
import dataclasses
import functools
import pathlib
import pickle
import warnings
import zlib

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lockstep
from lockstep.integrations.lightning import LockstepStrategy
from lockstep.pytree import map_tensors
from tests.integrations.jobs import QUIET
from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import TIGHT, backend_of


def strategy_for(backend, real):
    name, _, is_tight = (backend or "").partition("-")
    return LockstepStrategy(name, timeout=20, **TIGHT[name] if is_tight else {}) if backend else real


def rows(count, seed=1, batch_size=2):
    return DataLoader(models.regression_rows(count, seed), batch_size=batch_size)


def weights(model):
    return map_tensors(torch.clone, dict(sorted(model.state_dict().items())))


class Net(lightning.LightningModule):
    def __init__(self, lr=0.1, normalizes=False):
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.seen = lr, []
        with models.seeded(0):
            norm = [nn.BatchNorm1d(7)] if normalizes else []
            self.backbone = nn.Sequential(nn.Linear(5, 7), *norm, nn.Tanh(), models.Block(7, 0.0))
            self.head = nn.Linear(7, 3)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("held_out", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trained, lr=self.lr, momentum=0.9)


class Recorder(Logger):
    name = version = ""

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def values(self, word):
        return [float(value) for row in self.rows for key, value in sorted(row.items()) if word in key]


@dataclasses.dataclass
class Job:
    backend: str | None
    folder: pathlib.Path

    def strategy(self):
        return strategy_for(self.backend, DDPStrategy(find_unused_parameters=True))

    def trainer(self, *callbacks, epochs=2, **settings):
        saves = any(isinstance(each, builtin.Checkpoint) for each in callbacks)
        fixed = {"num_sanity_val_steps": 0, "enable_checkpointing": saves, "log_every_n_steps": 1}
        return lightning.Trainer(
            strategy=self.strategy(),
            devices=2,
            max_epochs=epochs,
            callbacks=[*callbacks, builtin.LambdaCallback(on_train_start=self._check_backend)],
            default_root_dir=self.folder,
            **QUIET | fixed | settings,
        )

    def _check_backend(self, trainer, model):
        if self.backend:
            found = backend_of(trainer.strategy.connection.bridge.strategy, model)
            assert found == self.backend.partition("-")[0]

    def fit(self, model, *callbacks, resume=None, weights_only=None, **settings):
        trainer = self.trainer(*callbacks, **settings)
        trainer.fit(model, rows(8), rows(4, 2), ckpt_path=resume, weights_only=weights_only)
        return trainer

    def saved(self, model, **settings):
        """The path of a checkpoint from after `fit` has returned."""
        self.fit(model, epochs=1, **settings).save_checkpoint(self.folder / "saved.ckpt")
        return self.folder / "saved.ckpt"

    def fabric(self, **settings):
        fabric = lightning.Fabric(
            accelerator="cpu", devices=2, strategy=strategy_for(self.backend, "ddp"), **settings
        )
        fabric.launch()
        return fabric


def difference(one, other):
    """The largest between two nests of numbers and tensors."""
    if isinstance(one, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if not isinstance(one, dict):
        return distance(one, other)
    assert one.keys() == other.keys()
    return max(difference(one[key], other[key]) for key in one)


def outcomes(backend, folder, scripts):
    """By name, what rank 0 returns. One launch runs them all."""

    def run():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", lockstep.LockstepWarning)
        found = {}
        for name, script in scripts.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            found[name] = script(Job(backend, folder / name))
        return found

    return lockstep.launch(run, 2)[0]


# Callbacks


def trains_and_resumes(make, observe=lambda callback, trainer: 0, build=Net, epochs=3, after=1, **settings):
    def script(job):
        found = {}
        for run, resume in (("first", None), ("resumed", job.folder / f"first/epoch={after}.ckpt")):
            model, callback = build(), make(job)
            saving = builtin.ModelCheckpoint(job.folder / run, "{epoch}", save_top_k=-1)
            trainer = job.fit(
                model, callback, saving, resume=resume, epochs=epochs, logger=Recorder(), **settings
            )
            found[run] = {
                "weights": weights(model),
                "saved": weights(Net.load_from_checkpoint(saving.best_model_path)),
                "steps": trainer.global_step,
                "held_out": trainer.logger.values("held_out") or 0,
                "observed": observe(callback, trainer) or 0,
            }
        return found

    return script


class Gradual(builtin.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone)

    def finetune_function(self, model, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group(model.backbone[-1 if epoch == 1 else 0], optimizer)


class Writer(builtin.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, model, predictions, indices):
        self.written = torch.cat(predictions)


def writes_predictions(job):
    writer = Writer("epoch")
    job.trainer(writer).predict(Net(), rows(6), ckpt_path=job.saved(Net()))
    return writer.written


def keeps_the_best(job):
    options = {"monitor": "held_out", "save_top_k": 2, "save_last": "link", "filename": "{epoch}"}
    saving, model = builtin.ModelCheckpoint(job.folder, **options), Net()
    best = job.fit(model, saving, epochs=3).validate(model, rows(4, 2), ckpt_path="best", verbose=False)
    saving, model = builtin.ModelCheckpoint(job.folder, **options), Net()
    job.fit(model, saving, epochs=4, resume="last")
    files = [ord(letter) for path in sorted(job.folder.iterdir()) for letter in path.name]
    return {"best": best[0]["held_out"], "weights": weights(model), "files": files}


def saves_on_an_exception(job):
    def fail(trainer, *_):
        if trainer.global_step == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        job.fit(
            Net(), builtin.OnExceptionCheckpoint(job.folder), builtin.LambdaCallback(on_after_backward=fail)
        )
    job.fit(model := Net(), resume=job.folder / "on_exception.ckpt", epochs=3)
    return weights(model)


def looks_for_spikes(job):
    """Lightning itself can't restore this callback, so the run resumes without it."""
    spikes = builtin.SpikeDetection(rtol=99, exclude_batches_path=job.folder)
    job.fit(Net(), spikes, epochs=1).save_checkpoint(job.folder / "saved.ckpt")
    job.fit(model := Net(), resume=job.folder / "saved.ckpt")
    return [weights(model), spikes.last_val]


def tunes(job):
    model, trainer = Net(), job.trainer()
    finder = Tuner(trainer).lr_find(
        model, rows(8), min_lr=1e-3, max_lr=0.3, num_training=14, early_stop_threshold=None
    )
    trainer.fit(model, rows(8))
    return {"losses": finder.results["loss"], "lr": model.lr, "weights": weights(model)}


def refuses_to_scale_the_batch(job):
    with pytest.raises(MisconfigurationException, match="not supported with distributed"):
        job.fit(Net(), builtin.BatchSizeFinder())
    return 0


class WithExample(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.example_input_array = torch.ones(2, 5)


def summary(callback, trainer):
    found = summarize(trainer.lightning_module, max_depth=-1)
    sizes = [size for each in found.out_sizes if isinstance(each, list) for size in each]
    return [*found.param_nums, found.trainable_parameters, found.total_flops, *sizes]


def logged(word):
    return lambda callback, trainer: trainer.logger.values(word)


def counted(word):
    return lambda callback, trainer: len(trainer.logger.values(word))


def pruning(**settings):
    return lambda job: builtin.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.2, **settings
    )


# Lightning's DDP doesn't reduce the gradients of what was frozen at the start, so there the ranks get the same batches.
SAME_BATCHES = {"use_distributed_sampler": False}
# On a CPU, Lightning's reset would alias the first weights, so each epoch draws new ones from one seed.
LOTTERY = {
    "use_lottery_ticket_hypothesis": torch.manual_seed,
    "resample_parameters": True,
    "use_global_unstructured": False,
    "prune_on_train_epoch_end": False,
}
BATCH_NORM = functools.partial(Net, normalizes=True)
# By the name of the callback, and after a dash that of a variant.
CALLBACKS = {
    "BackboneFinetuning": trains_and_resumes(lambda job: builtin.BackboneFinetuning(1), **SAME_BATCHES),
    "BaseFinetuning": trains_and_resumes(lambda job: Gradual(), **SAME_BATCHES),
    "BasePredictionWriter": writes_predictions,
    "BatchSizeFinder": refuses_to_scale_the_batch,
    "DeviceStatsMonitor": trains_and_resumes(lambda job: builtin.DeviceStatsMonitor(True), counted("cpu")),
    "EMAWeightAveraging": trains_and_resumes(lambda job: builtin.EMAWeightAveraging(decay=0.7)),
    "EarlyStopping": trains_and_resumes(
        lambda job: builtin.EarlyStopping("held_out", min_delta=9, patience=2), epochs=5
    ),
    "GradientAccumulationScheduler": trains_and_resumes(
        lambda job: builtin.GradientAccumulationScheduler({0: 2, 2: 1})
    ),
    "LambdaCallback": trains_and_resumes(
        lambda job: builtin.LambdaCallback(
            on_before_optimizer_step=lambda trainer, model, _: model.log_dict(grad_norm(model, 2))
        ),
        logged("grad_"),
        accumulate_grad_batches=2,
    ),
    "LearningRateFinder": trains_and_resumes(
        lambda job: builtin.LearningRateFinder(1e-3, 0.3, 14, early_stop_threshold=None)
    ),
    "LearningRateFinder-Tuner": tunes,
    "LearningRateMonitor": trains_and_resumes(
        lambda job: builtin.LearningRateMonitor("step", True, True), logged("lr")
    ),
    "ModelCheckpoint": keeps_the_best,
    "ModelPruning": trains_and_resumes(pruning(use_lottery_ticket_hypothesis=False)),
    "ModelPruning-lottery": trains_and_resumes(pruning(**LOTTERY)),
    "ModelSummary": trains_and_resumes(
        lambda job: builtin.ModelSummary(-1), summary, WithExample, enable_model_summary=True
    ),
    "OnExceptionCheckpoint": saves_on_an_exception,
    "RichModelSummary": trains_and_resumes(
        lambda job: builtin.RichModelSummary(), summary, enable_model_summary=True
    ),
    "RichProgressBar": trains_and_resumes(lambda job: builtin.RichProgressBar(), enable_progress_bar=True),
    "SpikeDetection": looks_for_spikes,
    "StochasticWeightAveraging": trains_and_resumes(
        lambda job: builtin.StochasticWeightAveraging(0.05, 2, 2), epochs=4, after=2
    ),
    "StochasticWeightAveraging-norm": trains_and_resumes(
        lambda job: builtin.StochasticWeightAveraging(0.05, 2, 2), build=BATCH_NORM
    ),
    "TQDMProgressBar": trains_and_resumes(lambda job: builtin.TQDMProgressBar(), enable_progress_bar=True),
    "ThroughputMonitor": trains_and_resumes(
        lambda job: builtin.ThroughputMonitor(lambda batch: len(batch[0])), logged("train/samples")
    ),
    "Timer": trains_and_resumes(lambda job: builtin.Timer("00:01:00:00")),
    "WeightAveraging": trains_and_resumes(
        lambda job: builtin.WeightAveraging(use_buffers=False), build=BATCH_NORM
    ),
}


# Hooks


def with_hooks(**hooks):
    return type("Net", (Net,), hooks)


def edits_the_saved_weights(job):
    def edit(self, checkpoint):
        state = checkpoint["state_dict"]
        checkpoint["norm"] = state["backbone.0.weight"].norm()
        state["head.weight"] = state["head.weight"] * 2
        state["renamed"] = state.pop("head.bias")
        if self.global_rank == 0:
            state["backbone.0.bias"] = state["backbone.0.bias"].half()

    def undo(self, checkpoint):
        self.seen = checkpoint["norm"]
        checkpoint["state_dict"]["head.bias"] = checkpoint["state_dict"].pop("renamed") + 1

    kind = with_hooks(on_save_checkpoint=edit, on_load_checkpoint=undo)
    path = job.saved(kind())
    job.fit(model := kind(), resume=path)
    return [weights(model), model.seen, weights(kind.load_from_checkpoint(path))]


def edits_the_optimizer(hook, edit):
    def script(job):
        kind = with_hooks(**{hook: lambda self, checkpoint: edit(checkpoint["optimizer_states"])})
        job.fit(model := kind(), resume=job.saved(kind()))
        return weights(model)

    return script


def halve_a_moment(states):
    states[0]["state"][2]["momentum_buffer"] = states[0]["state"][2]["momentum_buffer"] / 2


def saves_after_fit_and_validate(job):
    trainer = job.fit(model := Net(), epochs=1)
    trainer.validate(model, rows(4, 2), verbose=False)
    trainer.save_checkpoint(job.folder / "late.ckpt")
    trainer.save_checkpoint(job.folder / "weights.ckpt", weights_only=True)
    assert (
        not job.backend
        or "optimizer" in lockstep.checkpointing.inspect_checkpoint(job.folder / "late.ckpt")["parts"]
    )
    job.fit(model := Net(), resume=job.folder / "late.ckpt")
    with pytest.raises(KeyError, match="only the model"):
        job.fit(Net(), resume=job.folder / "weights.ckpt")
    return [weights(model), weights(Net.load_from_checkpoint(job.folder / "weights.ckpt"))]


def loads_loosely(job):
    path, model = job.saved(Net()), Net()
    with models.seeded(1):
        model.more = nn.Linear(2, 2).requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"more\.weight"):
        job.fit(model, resume=path)
    model.strict_loading = False
    job.fit(model, resume=path)
    return weights(model)


def overrides_state_dict(job):
    class Partial(Net):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.backbone.requires_grad_(False)
            self.strict_loading = False

        def state_dict(self, *args, **kwargs):
            return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "head" in key}

        def on_load_checkpoint(self, checkpoint):
            self.seen = len(checkpoint["state_dict"])

    job.fit(model := Partial(), resume=job.saved(Partial()))
    return [weights(model), model.seen]


def builds_layers_late(job):
    class Late(Net):
        def configure_model(self):
            if len(self.backbone) == 3:
                with models.seeded(2):
                    self.backbone.append(nn.Linear(7, 7))

        def on_load_checkpoint(self, checkpoint):
            self.head = nn.Linear(*reversed(checkpoint["state_dict"]["head.weight"].shape))

        def on_fit_start(self):
            self.seen = self.head.weight.detach().clone()

    job.fit(model := Late(), resume=job.saved(Late()))
    return [weights(model), model.seen]


@dataclasses.dataclass
class Note:
    number: int


def saves_any_object(job):
    kind = with_hooks(
        on_save_checkpoint=lambda self, checkpoint: checkpoint.update(note=Note(7)),
        on_load_checkpoint=lambda self, checkpoint: self.seen.append(checkpoint["note"].number),
    )
    path = job.saved(kind())
    with pytest.raises(pickle.UnpicklingError):
        kind.load_from_checkpoint(path)
    job.fit(model := kind(), resume=path, weights_only=False)
    return model.seen + kind.load_from_checkpoint(path, weights_only=False).seen


class Data(lightning.LightningDataModule):
    def __init__(self, count=8):
        super().__init__()
        self.save_hyperparameters()
        self.loads = 0

    def train_dataloader(self):
        return rows(self.hparams.count)

    def state_dict(self):
        return {"loads": self.loads + 1}

    def load_state_dict(self, state):
        self.loads = state["loads"]


def keeps_a_datamodule(job):
    (trainer := job.trainer(epochs=1, limit_val_batches=0)).fit(Net(), Data(12))
    trainer.save_checkpoint(path := job.folder / "data.ckpt")
    job.trainer(limit_val_batches=0).fit(Net(), data := Data(), ckpt_path=path)
    return [data.loads, Data.load_from_checkpoint(path).hparams.count]


def writes_files(job):
    """Each form takes the other's place at one path."""
    found = []
    for plugin in (None, TorchCheckpointIO(), None, AsyncCheckpointIO()):
        path, epochs = job.folder / "last.ckpt", len(found) + 1
        saving = builtin.ModelCheckpoint(job.folder, "last", enable_version_counter=False)
        trainer = job.fit(Net(), saving, resume=path if found else None, epochs=epochs, plugins=plugin)
        trainer.strategy.barrier()
        assert path.is_file() == bool(plugin or not job.backend)
        assert list(job.folder.iterdir()) == [path]
        found.append(
            torch.load(path)["state_dict"] if plugin else Net.load_from_checkpoint(path).state_dict()
        )
        trainer.strategy.barrier()
    return found


def steers_the_update(job):
    class Steered(Net):
        def on_before_zero_grad(self, optimizer):
            self.seen.append(self.head.bias.sum().item())

        def on_after_backward(self):
            self.head.bias.grad.mul_(0.5)

        def configure_gradient_clipping(self, optimizer, **_):
            self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.5).item())

        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 0.02 * (self.global_step + 1)
            optimizer.step(closure)
            self.head.weight.data.clamp_(-0.3, 0.3)

        def optimizer_zero_grad(self, epoch, index, optimizer):
            self.zero_grad()

        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.seen.append(copy.deepcopy(self).head.weight.norm().item())

    job.fit(model := Steered())
    return [weights(model), model.seen]


def calls_every_hook(job):
    """Rank 0 alone reads a weight and its gradient in each of them."""
    seen, model = [], None

    def recording(base, name):
        def hook(*args, **kwargs):
            seen.append(zlib.crc32(f"{base.__name__}.{name}".encode()))
            if torch.distributed.get_rank() == 0:
                seen.append(model.head.weight.sum().item())
                if name in ("on_after_backward", "on_before_optimizer_step"):
                    seen.append(model.head.weight.grad.sum().item())
            return getattr(base, name)(*args, **kwargs)

        return hook

    def hooks(base):
        names = [name for name in dir(base) if name.startswith("on_") or name in ("setup", "teardown")]
        return {name: recording(base, name) for name in names if callable(getattr(base, name))}

    model = with_hooks(**hooks(lightning.LightningModule), test_step=Net.validation_step)()
    callback = type("Hooks", (lightning.Callback,), hooks(lightning.Callback))()
    saving = builtin.ModelCheckpoint(job.folder)
    trainer = job.fit(model, callback, saving, epochs=1, num_sanity_val_steps=1, gradient_clip_val=0.5)
    trainer.test(model, rows(2), ckpt_path="best", verbose=False)
    trainer.predict(model, rows(2))
    return seen


def takes_the_trainers_arguments(job):
    class Plateau(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), eps=1e-3)
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "held_out"}}

    found = []
    for settings in (
        {"val_check_interval": 1, "inference_mode": False, "detect_anomaly": True, "profiler": "simple"},
        {"overfit_batches": 1, "reload_dataloaders_every_n_epochs": 1, "max_steps": 3, "epochs": 4},
        {"fast_dev_run": True},
    ):
        job.fit(model := Plateau(), **{"epochs": 3} | settings)
        found.append(weights(model))
    with (trainer := job.trainer(barebones=True, log_every_n_steps=0, limit_val_batches=0)).init_module():
        model = Net()
    trainer.fit(model, rows(8))
    return [*found, weights(model)]


def stops_for_sigterm(job):
    def signal(trainer, *_):
        trainer._signal_connector.received_sigterm = trainer.is_global_zero and trainer.current_epoch == 1

    trainer = job.trainer(builtin.LambdaCallback(on_train_epoch_start=signal))
    with pytest.raises(SIGTERMException):
        trainer.fit(Net(), rows(8))
    return trainer.global_step


def has_no_optimizer(job):
    trainer = job.trainer()
    trainer.callbacks.pop(0)
    trainer.fit(model := with_hooks(configure_optimizers=lambda self: None)(), rows(8))
    trainer.save_checkpoint(job.folder / "none.ckpt")
    return [weights(model), weights(Net.load_from_checkpoint(job.folder / "none.ckpt"))]


def is_used_after_fit(job):
    trainer, x = job.fit(model := Net()), torch.ones(2, 5)
    found = [model.to_torchscript(method="trace", example_inputs=x)(x).detach()]
    if trainer.is_global_zero:
        found.append(model.to_torchscript()(x).detach())
    trainer.strategy.barrier()
    model.freeze()
    found.append(model(x))
    model.unfreeze()
    job.fit(model)
    return [*found, weights(model)]


def fabric_training(job, **settings):
    fabric, plain = job.fabric(**settings), models.mlp()
    model, optimizer = fabric.setup(plain, models.sgd(plain))

    def update():
        fabric.backward(models.regression_loss(model, next(iter(rows(2, fabric.global_rank)))))
        optimizer.step()
        optimizer.zero_grad()

    update()
    return fabric, model, optimizer, update


def fabric_saves_and_loads(job):
    fabric, model, optimizer, update = fabric_training(job)
    state, found = {"model": model, "optimizer": optimizer, "note": {"a": 1, "b": Note(2)}}, []
    fabric.save(job.folder / "all", state | {"note": 3})
    some = {"model": lambda key, value: "bias" in key, "note": lambda key, value: key == "b"}
    fabric.save(job.folder / "some", state, filter=some)
    update()
    with pytest.raises(RuntimeError, match="Missing key"):
        fabric.load(job.folder / "some", {"model": model}, weights_only=False)
    rest = fabric.load(job.folder / "some", {"model": model}, strict=False, weights_only=False)
    found += [weights(model), len(rest), len(rest["note"]), rest["note"]["b"].number]
    everything = fabric.load(job.folder / "all")
    found += [everything["model"], copy.deepcopy(everything["optimizer"]["state"]), everything["note"]]
    optimizer.load_state_dict(everything["optimizer"])
    if fabric.is_global_zero:
        torch.save(model.state_dict(), job.folder / "raw.pt")
    fabric.barrier()
    update()
    fabric.load_raw(job.folder / "raw.pt", model)
    update()
    return [*found, weights(model)]


def fabric_writes_files(job):
    fabric, model, optimizer, update = fabric_training(
        job, plugins=lightning.fabric.plugins.TorchCheckpointIO()
    )
    fabric.save(path := job.folder / "file", {"model": model, "optimizer": optimizer})
    update()
    fabric.load(path, {"model": model, "optimizer": optimizer})
    update()
    return [weights(model), torch.load(path)["model"]]


HOOKS = {
    "saved weights": edits_the_saved_weights,
    "emptied optimizer": edits_the_optimizer("on_load_checkpoint", list.clear),
    "loaded rate": edits_the_optimizer(
        "on_load_checkpoint", lambda states: states[0]["param_groups"][0].update(lr=0.01)
    ),
    "loaded moment": edits_the_optimizer("on_load_checkpoint", halve_a_moment),
    "saved moment": edits_the_optimizer("on_save_checkpoint", halve_a_moment),
    "late save": saves_after_fit_and_validate,
    "strict_loading": loads_loosely,
    "state_dict": overrides_state_dict,
    "late layers": builds_layers_late,
    "objects": saves_any_object,
    "datamodule": keeps_a_datamodule,
    "files": writes_files,
    "update": steers_the_update,
    "every hook": calls_every_hook,
    "arguments": takes_the_trainers_arguments,
    "SIGTERM": stops_for_sigterm,
    "no optimizer": has_no_optimizer,
    "after fit": is_used_after_fit,
    "fabric": fabric_saves_and_loads,
    "fabric files": fabric_writes_files,
}
