"""With `log_with`, the figures reach the trackers by themselves, and no update gains a collective."""

import json
import math
import os
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.ranks.process_group import ProcessGroupCommunicator
from tests.support import models
from tests.support.monitoring import Recording, Watched, llama_flops, logged, padded_rows
from tests.support.ranks import on_ranks
from tests.support.traffic import Traffic

# Rank 0 gets the first two of each update, and rank 1 the others.
LENGTHS = [12, 10, 11, 9]
ROWS = padded_rows(LENGTHS) * 12
FLOPS = pytest.approx(llama_flops(LENGTHS), rel=1e-3)


def train_and_log(strategy):
    results = Watched(strategy, ROWS).epoch()
    # As a script would that logs once in an epoch.
    strategy.log({"accuracy": 0.5}, 1)
    return [result.loss for result in results]


def test_tensorboard_gets_the_figures_of_all_ranks(tmp_path):
    losses, _ = on_ranks("zero2", 2, train_and_log, log_with="tensorboard", log_dir=tmp_path, peak_flops=1e9)
    events = EventAccumulator(str(tmp_path)).Reload()
    found = {
        tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]
    }
    assert found["lockstep/loss"] == pytest.approx({step: losses[step - 1] for step in (2, 5, 10, 12)})
    assert [found["lockstep/flops_per_update"][step] for step in (2, 5, 10)] == [FLOPS] * 3
    for name in ("mfu", "weight_per_second", "tokens_per_second", "peak_memory", "grad_norm", "share_data"):
        assert min(found[f"lockstep/{name}"].values()) > 0
    assert sum(values[10] for tag, values in found.items() if "share" in tag) == pytest.approx(1)


def test_no_update_has_more_collectives_than_another_and_a_broken_tracker_stops_nothing():
    class Broken(Recording):
        def log(self, values, step=None):
            raise OSError("The disk is full.")

    def run(strategy):
        job, calls, original = Watched(strategy, ROWS), [], ProcessGroupCommunicator.roll_call
        ProcessGroupCommunicator.roll_call = lambda *args: calls[-1].append(args[1]) or original(*args)
        windows = strategy.progress(job.windows())
        with logged() as messages:
            for _ in range(12):
                calls.append([])
                with Traffic() as traffic:
                    job.update(next(windows))
                calls[-1] += [name for name, _ in traffic.calls]
        return calls[1:], messages()

    (calls, messages), (other_calls, _) = on_ranks("ddp", 2, run, log_with=Broken(), peak_flops=1e9)
    assert calls == other_calls == [["accumulate", "step", "allreduce"]] * 11
    assert [message.split()[4] for message in messages if "The disk is full" in message] == ["2", "5", "10"]


@pytest.mark.full
def test_mlflow_gets_the_figures_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def read():
        import mlflow

        client = mlflow.MlflowClient()
        (run,) = client.search_runs([client.get_experiment_by_name("run").experiment_id])
        history = client.get_metric_history(run.info.run_id, "lockstep/flops_per_update")
        return {each.step: each.value for each in history}, run.data.metrics["accuracy"]

    on_ranks("fsdp", 2, train_and_log, log_with="mlflow", log_dir=tmp_path / "run")
    ((flops, accuracy),) = lockstep.launch(read, 1)
    assert (sorted(flops), flops[10], accuracy) == ([2, 5, 10, 12], FLOPS, 0.5)


@pytest.mark.full
def test_weights_and_biases_gets_the_figures_offline_and_drops_none_of_the_scripts(tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # Its system monitor could ask a cloud's metadata address for the machine's kind.
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")

    def read():
        from wandb.proto.wandb_internal_pb2 import Record

        (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        rows = [Record.FromString(data).history.item for data in leveldb_records(file.read_bytes())]
        return [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in rows if row]

    on_ranks("fsdp", 2, train_and_log, log_with="wandb", log_dir=tmp_path)
    (rows,) = lockstep.launch(read, 1)
    flops = {row["_step"]: row["lockstep/flops_per_update"] for row in rows if "lockstep/loss" in row}
    assert (sorted(flops), flops[10]) == ([2, 5, 10, 12], FLOPS)
    assert [(row["step"], row["accuracy"]) for row in rows if "accuracy" in row] == [(1, 0.5)]


def leveldb_records(data):
    """Those of a log that is shorter than one block, after its header."""
    start = 7
    while start + 7 <= min(len(data), 2**15):
        end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
        if data[start + 6] == 1:
            yield data[start + 7 : end]
        start = end


# Under the bridges


def slow_collate(rows):
    time.sleep(0.1)
    return default_collate(rows)


def loss_of(model, batch, update):
    """Twelve good updates, and then only bad ones."""
    return model(**batch).loss * (math.nan if update >= 12 else 1)


def with_accelerate(tracker, folder):
    from lockstep.integrations.accelerate import Accelerator

    accelerator = Accelerator(strategy={"type": "fsdp", "max_skipped_updates": 2}, cpu=True, log_with=tracker)
    accelerator.init_trackers("run")
    model, loader = models.tiny_llama(), DataLoader(ROWS * 2, 2, collate_fn=slow_collate)
    model, optimizer, loader = accelerator.prepare(model, models.sgd(model), loader)
    for update, batch in enumerate(loader):
        accelerator.backward(loss_of(model, batch, update))
        optimizer.step()
        optimizer.zero_grad()


def with_trainer(tracker, folder):
    import transformers

    from lockstep.integrations.transformers import with_lockstep

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs, self.state.global_step)

        def _get_train_sampler(self, *_):
            return range(2 * len(ROWS))

    settings = {"use_cpu": True, "per_device_train_batch_size": 2, "report_to": "none", "disable_tqdm": True}
    with_lockstep(Trainer)(
        models.tiny_llama(),
        transformers.TrainingArguments(folder, **settings),
        slow_collate,
        ROWS * 2,
        strategy={"type": "zero2", "max_skipped_updates": 2, "log_with": tracker},
    ).train()


def with_lightning(tracker, folder):
    import lightning

    from lockstep.integrations.lightning import LockstepStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = models.tiny_llama()

        def training_step(self, batch, index):
            self.log("loss", loss := loss_of(self.model, batch, index))
            return loss

        def configure_optimizers(self):
            return models.sgd(self)

    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    strategy = LockstepStrategy("zero3", log_with=tracker, max_skipped_updates=2)
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **quiet)
    in_order = torch.utils.data.DistributedSampler(ROWS * 2, 2, int(os.environ["RANK"]), shuffle=False)
    trainer.fit(Module(), DataLoader(ROWS * 2, 2, sampler=in_order, collate_fn=slow_collate))


def with_fabric(tracker, folder):
    import lightning

    from lockstep.integrations.lightning import LockstepStrategy

    strategy = LockstepStrategy("ddp", log_with=tracker, max_skipped_updates=2)
    fabric = lightning.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    fabric.launch()
    model = models.tiny_llama()
    model, optimizer = fabric.setup(model, models.sgd(model))
    for update, batch in enumerate(
        fabric.setup_dataloaders(DataLoader(ROWS * 2, 2, collate_fn=slow_collate))
    ):
        fabric.backward(loss_of(model, batch, update))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.default_cases("with_accelerate")
@pytest.mark.parametrize("train", [with_accelerate, with_trainer, with_lightning, with_fabric])
def test_a_bridge_logs_the_figures_names_a_slow_loader_and_ends_a_job_that_only_skips(train, tmp_path):
    def run():
        tracker = Recording()
        with logged() as messages, pytest.raises(lockstep.LockstepError, match="Skipped 2 updates in a row"):
            train(tracker, tmp_path)
        return tracker.by_step, [message for message in messages() if not message.startswith("Skipped")]

    (figures, advice), _ = lockstep.launch(run, 2)
    assert [figures[step]["lockstep/flops_per_update"] for step in (2, 5, 10)] == [FLOPS] * 3
    assert figures[10]["lockstep/share_data"] > 0.2
    assert ["waiting for data." in each for each in advice] == [True], figures
