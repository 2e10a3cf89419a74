"""Jobs on a real Ray."""

import functools
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

import lockstep
from lockstep.integrations.ray import create_trainer, report, resume
from tests.integrations.ray import jobs
from tests.support import models
from tests.support.model_parallel import family_job, ragged_rows
from tests.support.parity import TOLERANCE, distance, regression_job, train, train_plain
from tests.support.ranks import DISTRIBUTED, running
from tests.support.ray import on_driver, one_node, run_python

pytestmark = pytest.mark.timeout(1500)


def test_a_file_on_the_driver_trains_and_ray_keeps_the_best_and_the_latest_checkpoint(tmp_path):
    def driver():
        from ray.train import CheckpointConfig, RunConfig, ScalingConfig

        file = tmp_path / "zero.json"
        file.write_text(json.dumps({"zero_optimization": {"stage": 2}, "train_batch_size": 12}))
        keep = CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score")
        trainer = create_trainer(
            jobs.train_fn,
            strategy=file,
            train_loop_config={"notes": tmp_path, "wait": False},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(name="run", storage_path=str(tmp_path), checkpoint_config=keep),
        )
        file.unlink()
        with one_node():
            result = trainer.fit()
        best = result.get_best_checkpoint("score", "max")
        weights = lockstep.read_state_dict(result.checkpoint)
        return result.return_value, result.metrics, weights, Path(result.checkpoint.path), Path(best.path)

    returned, metrics, weights, latest, best = on_driver(driver)
    jobs.assert_unbroken(weights)
    assert [(rank["backend"], rank["place"]) for rank in jobs.starts(tmp_path)[0]] == [
        ("zero2", [0, 2]),
        ("zero2", [1, 2]),
    ]
    assert returned == jobs.STEPS
    last_loss = pytest.approx(train_plain(jobs.JOB).losses[-1], abs=TOLERANCE)
    assert metrics == {"step": jobs.STEPS, "loss": last_loss, "score": -4}
    assert set((tmp_path / "run").glob("step-*")) == {best, latest}
    assert lockstep.checkpointing.inspect_checkpoint(best)["step"] == 2
    assert {file.name[:9] for file in latest.glob("*/*.safetensors")} == {"rank00000", "rank00001"}
    run_python("-m", "lockstep", "checkpoint", "verify", latest)


@pytest.mark.full
def test_every_backend_runs_in_a_frameworks_own_trainer_and_sends_its_model_to_the_driver(tmp_path):
    job = jobs.JOB

    def worker():
        import torch.distributed as dist

        rays_group, sent = dist.group.WORLD, {}
        for backend in DISTRIBUTED:
            with running(backend, device="auto", global_batch_size=job.global_batch_size) as strategy:
                assert strategy.device == torch.device("cpu")
                assert (strategy.local_rank(), strategy.local_size()) == (dist.get_rank(), 2)
                # `train` ends by releasing its model.
                strategy.release = lambda model, strategy=strategy, backend=backend: sent.update(
                    {backend: pickle.dumps(strategy.extract_model_for_serialization(model))}
                )
                train(strategy, job)
            assert dist.group.WORLD is rays_group
            dist.barrier()
        return sent

    def driver():
        from ray.train import RunConfig, ScalingConfig

        kind = lockstep.AccelerateStrategy
        trainer_class, arguments = kind.get_trainer_cls(kind.get_ray_trainer_backend(timeout_s=600))
        trainer = trainer_class(
            worker,
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=str(tmp_path)),
            **arguments,
        )
        with one_node():
            return trainer.fit().return_value

    sent = on_driver(driver)
    assert list(sent) == DISTRIBUTED
    for state in sent.values():
        model = lockstep.DistributedStrategy.replace_model_from_serialization(pickle.loads(state))
        jobs.assert_unbroken(model.state_dict())


@pytest.mark.full
def test_ray_data_shards_of_unequal_length_train_on_every_row_once(tmp_path):
    job = regression_job()

    def train_fn(strategy, config):
        import ray.train

        model, optimizer = strategy.prepare(job.build(), job.optimizer)
        batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2)
        updates = []
        for window in strategy.accumulate(batches):
            mine = []
            for batch in window:
                strategy.backward(job.loss(model, (batch["x"], batch["y"])), model)
                mine += [] if strategy.is_filler() else batch["id"].tolist()
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
            updates.append(strategy.allgather_object(mine))
        return updates, pickle.dumps(strategy.full_state_dict(model))

    def driver():
        import ray.data
        from ray.train import DataConfig, RunConfig, ScalingConfig

        class Uneven(DataConfig):
            def configure(self, datasets, *_, **__):
                return [{"train": part.iterator()} for part in datasets["train"].split_at_indices([20])]

        with one_node():
            rows = [{"id": i, "x": x.numpy(), "y": y.numpy()} for i, (x, y) in enumerate(job.rows)]
            make = functools.partial(
                create_trainer,
                train_fn,
                strategy="fsdp",
                global_batch_size=8,
                micro_batch_size=2,
                datasets={"train": ray.data.from_items(rows, override_num_blocks=2)},
                scaling_config=ScalingConfig(num_workers=2),
                run_config=RunConfig(storage_path=str(tmp_path)),
            )
            return [make(dataset_config=split).fit().return_value for split in (Uneven(), None)]

    # Ray's own split drops a row to make the shards equal.
    for (updates, weights), lengths in zip(on_driver(driver), [[20, 9], [14, 14]], strict=True):
        seen = [[i for update in updates for i in update[rank]] for rank in range(2)]
        assert [len(own) for own in seen] == lengths
        assert len({*seen[0], *seen[1]}) == sum(lengths)
        model = job.build()
        optimizer = job.optimizer(model)
        for first, second in updates:
            job.loss(model, default_collate([job.rows[i] for i in first + second])).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert distance(pickle.loads(weights), model.state_dict()) <= TOLERANCE


@pytest.mark.full
def test_a_strategy_registered_on_the_driver_reaches_the_workers_with_its_own_options(tmp_path):
    class Labelled(lockstep.AccelerateStrategy):
        def __init__(self, label, **options):
            self.label = label
            super().__init__(**options)

    def train_fn(strategy, config):
        model, _ = strategy.prepare(models.mlp(), models.sgd)
        handle = strategy.create_checkpoint_handle(model)
        with pytest.raises(lockstep.ConfigError, match=r"metrics\['loss'\] is a Path|PosixPath"):
            report(handle, 1, {"loss": tmp_path if strategy.rank() else 0.0})
        with pytest.raises(lockstep.ConfigError, match="metrics are a dict"):
            report(handle, 1, 0.5)
        # Ray deletes the first of these, which must not take the second along.
        report(handle, 1)
        report(handle, 1, export=True)
        return strategy.label, strategy.backend, config, resume(handle)

    def driver():
        from ray.train import CheckpointConfig, RunConfig, ScalingConfig

        lockstep.register_strategy("labelled", Labelled)
        run = RunConfig(name="run", storage_path=str(tmp_path), checkpoint_config=CheckpointConfig(1))
        spec = {"type": "labelled", "label": "mine"}
        with one_node():
            trainer = create_trainer(
                train_fn, spec, scaling_config=ScalingConfig(num_workers=2), run_config=run
            )
            return trainer.fit().return_value

    assert on_driver(driver) == ("mine", "ddp", {}, 1)
    (kept,) = (tmp_path / "run").glob("step-*")
    assert os.path.exists(kept / "export" / "model.safetensors")


@pytest.mark.full
def test_workers_that_split_a_model_share_a_dataset_and_resume_on_another_layout(tmp_path):
    job = family_job("llama", global_batch_size=4, rows=ragged_rows(8), epochs=2)

    def train_fn(strategy, config):
        import ray.train

        model, optimizer = strategy.prepare(job.build(), job.optimizer)
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
        shard = ray.train.get_dataset_shard(f"train-{strategy.data_parallel_rank()}")
        epoch = resume(handle)
        for window in strategy.accumulate(shard.iter_torch_batches(batch_size=2), job.weight):
            strategy.forward_backward(window, lambda batch: job.loss(model, batch))
            result = strategy.step(optimizer, max_grad_norm=job.max_grad_norm)
            strategy.zero_grad(optimizer)
        report(handle, epoch + 1, {"loss": result.loss})

    def driver():
        import ray.data
        from ray.train import DataConfig, RunConfig, ScalingConfig

        with one_node():
            dataset = ray.data.from_items([{key: t.numpy() for key, t in row.items()} for row in job.rows])
            in_order = ray.data.ExecutionOptions(preserve_order=True)
            for name, option in (("fsdp", "tensor_parallel_size"), ("ddp", "pipeline_parallel_size")):
                result = create_trainer(
                    train_fn,
                    strategy={"type": name, option: 2, "global_batch_size": 4, "micro_batch_size": 2},
                    datasets={f"train-{n}": part for n, part in enumerate(dataset.split(1, equal=True))},
                    dataset_config=DataConfig(datasets_to_split=[], execution_options=in_order),
                    scaling_config=ScalingConfig(num_workers=2),
                    run_config=RunConfig(name="run", storage_path=str(tmp_path)),
                ).fit()
        return result.metrics, lockstep.read_state_dict(result.checkpoint)

    metrics, weights = on_driver(driver)
    plain = train_plain(job)
    assert metrics == {"step": 2, "loss": pytest.approx(plain.losses[-1], abs=TOLERANCE)}
    assert distance(weights, plain.weights) <= TOLERANCE
