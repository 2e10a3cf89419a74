"""Lightning's `Trainer` and `Fabric` give their DDP results on every backend, and resume on another."""

import contextlib
import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.nn import functional as F

import lockstep
from lockstep.integrations.lightning import LockstepStrategy
from tests.integrations.jobs import QUIET, WAYS, assert_same
from tests.integrations.lightning.jobs import rows, strategy_for
from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import backend_of, every_way

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


class Regression(lightning.LightningModule):
    def __init__(self, backend=None, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.scale = models.mlp(), torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.net(x) * self.scale

    def on_train_start(self):
        if backend := self.hparams.backend:
            assert (
                backend_of(self.trainer.strategy.connection.bridge.strategy, self)
                == backend.partition("-")[0]
            )

    def training_step(self, batch):
        loss = F.mse_loss(self(batch[0]), batch[1]) + 0.01 * self.scale.square().sum()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("held_out", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.rate, momentum=0.9)
        schedule = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def fit(backend, folder, resume=None, algorithm="norm"):
    model = Regression(backend)
    saving = ModelCheckpoint(folder, "{epoch}", monitor="held_out", save_top_k=2, mode="max", save_last=True)
    clipping = {
        "gradient_clip_val": 0.3 if algorithm == "norm" else 0.05,
        "gradient_clip_algorithm": algorithm,
    }
    trainer = lightning.Trainer(
        strategy=strategy_for(backend, "ddp"),
        devices=2,
        max_epochs=3,
        accumulate_grad_batches=2,
        callbacks=saving,
        **clipping | QUIET,
    )
    before = trainer.validate(model, rows(6, 2), verbose=False)[0]["held_out"]
    trainer.fit(model, rows(20), rows(6, 2), ckpt_path=resume)
    found = {"before": before, "loss": trainer.callback_metrics["loss_epoch"], "steps": trainer.global_step}
    found["weights"] = {key: value.clone() for key, value in model.state_dict().items()}
    found["predictions"] = torch.cat(trainer.predict(model, rows(5, 3)))
    found["best"] = trainer.test(model, rows(6, 2), ckpt_path="best", verbose=False)[0]["held_out"]
    return found


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    return folder, lockstep.launch(fit, 2, None, folder)[0]


def kept(folder):
    return sorted(path.name for path in folder.iterdir())


@every_way("ddp", "zero3-tight", among=WAYS)
def test_a_trainer_matches_and_resumes_on_another_backend(backend, peer, tmp_path):
    assert_same(lockstep.launch(fit, 2, backend, tmp_path)[0], peer[1])
    assert kept(tmp_path) == kept(peer[0])
    first = tmp_path / kept(tmp_path)[0]
    assert lockstep.read_state_dict(first, "lightning")["hyper_parameters"]["rate"] == 0.1
    assert_same(lockstep.launch(fit, 2, "zero2", tmp_path, first)[0], peer[1])


def test_it_takes_up_a_run_of_lightnings_own(peer):
    assert_same(lockstep.launch(fit, 2, "zero3", peer[0], peer[0] / kept(peer[0])[0])[0], peer[1])


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = models.mlp(0, outputs=5), models.mlp(1, outputs=1)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer, target in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward((self.judge(self.maker(batch[0])) - target).square().mean())
            self.clip_gradients(optimizer, 0.05, "value")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return models.sgd(self.maker), models.sgd(self.judge)


@every_way("fsdp", among=WAYS)
def test_manual_optimization_with_toggled_optimizers_matches(backend):
    def run(backend):
        model, strategy = Adversaries(), strategy_for(backend, DDPStrategy(find_unused_parameters=True))
        lightning.Trainer(
            strategy=strategy, devices=2, max_epochs=1, enable_checkpointing=False, **QUIET
        ).fit(model, rows(12))
        return model.state_dict()

    assert distance(lockstep.launch(run, 2, backend)[0], lockstep.launch(run, 2, None)[0]) < 1e-5


def with_fabric(backend, path, resumes=False, precision="32-true"):
    fabric = lightning.Fabric(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=strategy_for(backend, "ddp"),
        precision=precision,
    )
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    with fabric.init_module():
        plain = models.mlp()
    model, optimizer = fabric.setup(plain, models.sgd(plain))
    assert (
        not backend
        or backend_of(fabric.strategy.connection.bridge.strategy, plain) == backend.partition("-")[0]
    )
    loader = fabric.setup_dataloaders(rows(16))
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7),
        "epoch": 0,
    }
    if resumes:
        fabric.load(path, state)
    norms = []
    for epoch in range(state["epoch"], 2):
        for index, batch in enumerate(loader):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(models.regression_loss(model, batch) / 2)
            if index % 2:
                norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.3))
                optimizer.step()
                optimizer.zero_grad()
                state["scheduler"].step()
        if epoch == 0:
            fabric.save(path, state | {"epoch": 1})
    ranks = (
        fabric.all_gather(torch.tensor(fabric.global_rank)),
        fabric.all_reduce(torch.tensor(float(fabric.global_rank))),
    )
    return {
        "weights": model.state_dict(),
        "norms": norms[-2:],
        "gathered": ranks[0],
        "mean": ranks[1],
        "first": fabric.broadcast(fabric.global_rank),
    }


@every_way("fsdp", "zero3-tight", among=WAYS)
def test_fabric_matches_and_resumes_on_another_backend_and_from_its_own_file(backend, tmp_path):
    expected = lockstep.launch(with_fabric, 2, None, tmp_path / "peer.ckpt")[0]
    assert_same(lockstep.launch(with_fabric, 2, backend, tmp_path / "run")[0], expected)
    for path in ("run", "peer.ckpt"):
        assert_same(lockstep.launch(with_fabric, 2, "zero2", tmp_path / path, True)[0], expected)


def test_lightnings_precision_is_the_strategys(tmp_path):
    exact, half = (
        lockstep.launch(with_fabric, 2, "fsdp", tmp_path, precision=each)[0]
        for each in ("32-true", "bf16-mixed")
    )
    assert 1e-5 < distance(half["weights"], exact["weights"]) < 2**-8
    for kind in (lightning.Trainer, lightning.Fabric):
        with pytest.raises(lockstep.ConfigError, match="bf16-true"):
            kind(accelerator="cpu", strategy=LockstepStrategy("fsdp"), precision="bf16-true")
    with pytest.raises(lockstep.ConfigError, match="accumulate_grad_batches"):
        LockstepStrategy("fsdp", global_batch_size=8)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_only_being_given_to_fabric_changes_the_strategys_class():
    strategy = LockstepStrategy("fsdp")
    for name in dir(strategy):
        with contextlib.suppress(Exception):
            getattr(strategy, name)
    assert type(strategy) is LockstepStrategy
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, precision="bf16-mixed")
    assert isinstance(fabric.strategy, lightning.fabric.strategies.DDPStrategy)
    assert fabric.strategy.accelerator is fabric.accelerator
    assert fabric.strategy.precision.precision == "bf16-mixed"


def test_the_table_for_moving_from_fabric_gives_its_results(tmp_path):
    """The right-hand column of docs/migrating.md, against the left-hand one."""

    def run(resumes):
        with lockstep.create_strategy(
            "zero3", device="cpu", seed=0, gradient_accumulation_steps=2
        ) as strategy:
            with strategy.init_context():
                model = models.mlp()
            model, optimizer = strategy.prepare(model, models.sgd(model))
            loader, scheduler = (
                strategy.prepare_loader(rows(16)),
                torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7),
            )
            handle, norms = (
                strategy.create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler),
                [],
            )
            if resumes:
                handle.load(tmp_path / "run")
            for window in strategy.accumulate(loader):
                for batch in window:
                    strategy.backward(models.regression_loss(model, batch), model)
                norms.append(strategy.step(optimizer, max_grad_norm=0.3).grad_norm)
                strategy.zero_grad(optimizer)
                scheduler.step()
            handle.save(tmp_path / "run")
            rank = torch.tensor(float(strategy.rank()))
            between = {"gathered": strategy.allgather(rank), "mean": strategy.allreduce(rank, "mean")}
            return {
                "weights": strategy.full_state_dict(model),
                "norms": norms,
                "first": strategy.broadcast_object(rank),
            } | between

    lockstep.launch(run, 2, False)
    assert_same(
        lockstep.launch(run, 2, True)[0], lockstep.launch(with_fabric, 2, None, tmp_path / "peer.ckpt")[0]
    )
