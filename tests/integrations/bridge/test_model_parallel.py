"""Under tensor and expert parallelism, each bridge gives its library's result on the data-parallel ranks."""

import functools
import os

import accelerate
import datasets
import lightning
import pytest
import torch
import torchmetrics
import transformers
from accelerate import ParallelismConfig
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import lockstep
from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.lightning import LockstepStrategy
from lockstep.integrations.transformers import with_lockstep
from tests.integrations.jobs import QUIET, SETTINGS, assert_same, letters, outcome, texts
from tests.support import models
from tests.support.model_parallel import family

full = functools.partial(pytest.param, marks=pytest.mark.full)


def spec(backend, kind):
    return {"type": backend, f"{kind}_parallel_size": 2, "timeout": 60}


def model_for(kind):
    return family("llama" if kind == "tensor" else "mixtral")


def assert_split(strategy):
    (model,) = strategy.training.models
    assert any(record.box for record in model.engine.records().values())


def compare(script, backend, kind, ranks, folder):
    data_ranks = ranks // 2 if kind == "tensor" else ranks
    expected = lockstep.launch(script, data_ranks, None, kind, folder / "peer")[0]
    assert_same(lockstep.launch(script, ranks, backend, kind, folder)[0], expected)
    return expected


class Stream(IterableDataset):
    def __iter__(self):
        return iter(models.token_rows(8, seed=3))


def accelerate_script(backend, kind, folder):
    arguments = {"cpu": True, "gradient_accumulation_steps": 2}
    if backend is None:
        accelerator = accelerate.Accelerator(**arguments)
    elif kind == "tensor":
        accelerator = Accelerator(
            strategy=backend, parallelism_config=ParallelismConfig(tp_size=2), **arguments
        )
    else:
        accelerator = Accelerator(strategy=spec(backend, kind), **arguments)
    # Only the first rank's seed may decide the order.
    torch.manual_seed(accelerator.state.process_index)
    model = model_for(kind)
    optimizer = models.sgd(model)
    scheduler = transformers.get_scheduler("linear", optimizer, 0, 6 * accelerator.num_processes)
    model, optimizer, scheduler, shuffled, stream, held_out = accelerator.prepare(
        model,
        optimizer,
        scheduler,
        DataLoader(models.token_rows(16), batch_size=2, shuffle=True),
        DataLoader(Stream(), batch_size=2),
        DataLoader(models.token_rows(5, seed=2), batch_size=2),
    )
    if backend:
        assert_split(accelerator.strategy)
    norms, tokens = [], []
    for loader in (shuffled, stream):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 1.0)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            tokens.append(int(accelerator.reduce((batch["labels"] != -100).sum())))
    accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    logits, objects = [], []
    with torch.no_grad():
        for batch in held_out:
            logits.append(accelerator.gather_for_metrics(model(**batch).logits))
            objects += accelerator.gather_for_metrics(batch["input_ids"][:, 0].tolist())
    with accelerator.split_between_processes([1, 2, 3]) as mine:
        found = {"norms": norms, "tokens": tokens, "objects": objects, "mine": mine}
    weights = dict(sorted(accelerator.get_state_dict(model).items()))
    return found | {"logits": torch.cat(logits), "weights": weights, "rate": scheduler.get_last_lr()}


@pytest.mark.parametrize(
    ("backend", "kind", "ranks"),
    [("ddp", "tensor", 2), full("fsdp", "tensor", 4), full("zero3", "tensor", 4), full("zero2", "expert", 2)],
)
def test_an_accelerate_script_matches(backend, kind, ranks, tmp_path):
    compare(accelerate_script, backend, kind, ranks, tmp_path)


class Masking:
    """A collator that draws random numbers, in a worker that Trainer seeds by rank."""

    def __call__(self, rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)}


def trainer_script(backend, kind, folder, resume=None, **more):
    changes = {"include_num_input_tokens_seen": "all", "dataloader_num_workers": len(more)}
    if backend and kind == "tensor":
        changes["parallelism_config"] = ParallelismConfig(tp_size=2)
    strategy = backend if kind == "tensor" else spec(backend, kind)
    build = (
        functools.partial(with_lockstep(transformers.Trainer), strategy=strategy)
        if backend
        else transformers.Trainer
    )
    arguments = transformers.TrainingArguments(folder, **SETTINGS | changes)
    trainer = build(model=model_for(kind), args=arguments, train_dataset=models.token_rows(26), **more)
    found = outcome(trainer, backend, folder, resume)
    if backend:
        assert_split(trainer.accelerator.strategy)
    found |= {
        "tokens": trainer.state.num_input_tokens_seen,
        "batch": trainer.get_total_train_batch_size(arguments),
    }
    if more:
        return found
    predicted = trainer.predict(models.token_rows(5, seed=2))
    return found | {"logits": predicted.predictions, "held_out": predicted.metrics["test_loss"]}


@pytest.mark.parametrize(
    ("backend", "kind", "ranks"), [("fsdp", "tensor", 2), ("ddp", "expert", 2), full("zero2", "tensor", 4)]
)
def test_a_trainer_matches(backend, kind, ranks, tmp_path):
    compare(trainer_script, backend, kind, ranks, tmp_path)


@pytest.mark.full
def test_a_trainer_resumes_under_tensor_parallelism(tmp_path):
    expected = compare(trainer_script, "ddp", "tensor", 2, tmp_path)
    for folder in (tmp_path, tmp_path / "peer"):
        resume = str(folder / "checkpoint-2")
        assert_same(lockstep.launch(trainer_script, 2, "zero3", "tensor", tmp_path, resume)[0], expected)


@pytest.mark.full
def test_a_trainers_workers_draw_alike_on_ranks_that_share_a_batch(tmp_path):
    compare(functools.partial(trainer_script, data_collator=Masking()), "ddp", "tensor", 2, tmp_path)


def trl_script(name, backend, kind, folder):
    import trl

    columns = (
        {"completion": texts(26, 5)} if name == "SFT" else {"chosen": texts(26, 5), "rejected": texts(26, 2)}
    )
    real = getattr(trl, f"{name}Trainer")
    build = functools.partial(with_lockstep(real), strategy=spec(backend, kind)) if backend else real
    trainer = build(
        model=models.tiny_llama(),
        args=getattr(trl, f"{name}Config")(folder, **SETTINGS),
        train_dataset=datasets.Dataset.from_dict({"prompt": texts(26)} | columns),
        processing_class=letters(),
        **{"ref_model": models.tiny_llama(1)} if name == "DPO" else {},
    )
    return outcome(trainer, backend, folder) | {"tokens": trainer.state.log_history[-2]["num_tokens"]}


@pytest.mark.full
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_trls_trainers_match_under_tensor_parallelism(name, tmp_path):
    compare(functools.partial(trl_script, name), "fsdp", "tensor", 2, tmp_path)


class Planned(nn.Module):
    def __init__(self):
        super().__init__()
        with models.seeded(0):
            self.up, self.down = nn.Linear(5, 8), nn.Linear(8, 3)
        self.tp_plan = {"up": "colwise", "down": "rowwise"}

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Language(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net, self.rows = model_for(kind), torchmetrics.SumMetric()

    def training_step(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch):
        self.rows.update(len(batch["labels"]))
        self.log("rows", self.rows)
        self.log("held_out", self.net(**batch).loss, sync_dist=True, batch_size=2)
        self.log("tokens", (batch["labels"] != -100).sum().float(), sync_dist=True, reduce_fx="sum")
        self.gathered = self.all_gather(batch["input_ids"])

    def configure_optimizers(self):
        return models.sgd(self)


def lightning_script(backend, kind, folder):
    model = Language(kind)
    trainer = lightning.Trainer(
        strategy=LockstepStrategy(spec(backend, kind)) if backend else "ddp",
        devices=int(os.environ["WORLD_SIZE"]),
        max_epochs=3,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        # It stops after the second epoch, if all ranks say so.
        callbacks=EarlyStopping("tokens", patience=1),
        default_root_dir=folder,
        **QUIET,
    )
    loaders = [DataLoader(models.token_rows(count, seed=count), batch_size=2) for count in (16, 8)]
    trainer.fit(model, *loaders)
    if backend:
        assert_split(trainer.strategy.connection.bridge.strategy)
    found = {"steps": trainer.global_step, "gathered": model.gathered, "weights": dict(model.state_dict())}
    return found | dict(trainer.callback_metrics)


@pytest.mark.parametrize(
    ("backend", "kind", "ranks"), [("ddp", "tensor", 2), full("fsdp", "tensor", 4), full("fsdp", "expert", 2)]
)
def test_a_lightning_trainer_matches(backend, kind, ranks, tmp_path):
    compare(lightning_script, backend, kind, ranks, tmp_path)


def fabric_script(backend, kind, folder):
    strategy = LockstepStrategy(spec(backend, kind)) if backend else "ddp"
    fabric = lightning.Fabric(accelerator="cpu", devices=2 if backend else 1, strategy=strategy)
    fabric.launch()
    plain = Planned()
    model, optimizer = fabric.setup(plain, models.sgd(plain))
    sums = []
    for inputs, targets in fabric.setup_dataloaders(DataLoader(models.regression_rows(8), 2, shuffle=True)):
        fabric.backward(loss := F.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
        sums.append(float(fabric.all_reduce(loss.detach(), reduce_op="sum")))
    return {"sums": sums, "weights": dict(plain.state_dict())}


def test_fabric_splits_a_model_by_its_attribute_tp_plan(tmp_path):
    compare(fabric_script, "fsdp", "tensor", 2, tmp_path)


def test_what_cannot_be_right_is_refused():
    with pytest.raises(lockstep.ConfigError, match="forward_backward"):
        LockstepStrategy("fsdp", pipeline_parallel_size=2)

    def run():
        with (
            lockstep.create_strategy(spec("ddp", "pipeline"), device="cpu") as strategy,
            pytest.raises(lockstep.ConfigError, match="forward_backward"),
        ):
            Accelerator(strategy=strategy)
        with lockstep.create_strategy(spec("ddp", "tensor"), device="cpu") as strategy:
            with pytest.raises(lockstep.ConfigError, match="2 ranks make 1 data-parallel"):
                Accelerator(
                    strategy=strategy, parallelism_config=ParallelismConfig(dp_shard_size=2, tp_size=2)
                )
            accelerator = Accelerator(strategy=strategy)
            model = models.mlp()
            with pytest.raises(lockstep.ConfigError, match=r"model\.tp_plan = "):
                accelerator.prepare(model, models.sgd(model))
            model = Planned()
            accelerator.prepare(model, models.sgd(model))
            with pytest.raises(lockstep.RankMismatchError, match="their losses differ"):
                accelerator.backward(model(torch.ones(5)).sum() + strategy.rank())
            with torch.no_grad(), pytest.raises(lockstep.ConfigError, match="not on the main process alone"):
                model(torch.ones(5)) if accelerator.is_main_process else accelerator.wait_for_everyone()

    lockstep.launch(run, 2)
