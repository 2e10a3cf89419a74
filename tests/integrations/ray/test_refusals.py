"""What fails on the driver, before any cluster exists."""

import importlib.util
import re
import sys

import pytest

import lockstep
from lockstep.integrations.ludwig import register
from lockstep.integrations.ray import create_trainer, local_cluster, report, resume
from tests.support import models
from tests.support.ray import on_driver


def train_fn(strategy, config):
    raise AssertionError("No worker should start.")


@pytest.mark.parametrize(
    ("strategy", "scaling", "arguments", "message"),
    [
        ("zero4", {}, {}, "Did you mean 'zero"),
        ("absent.json", {}, {}, "absent.json"),
        ("ddp", {}, {"scaling_confg": None}, "Did you mean 'scaling_config'"),
        ("ddp", {}, {"mixed_precison": "bf16"}, "Did you mean 'mixed_precision'"),
        ("local", {"num_workers": 2}, {}, "'local' is one process"),
        ("ddp", {}, {"device": "cuda"}, "use_gpu=True"),
        ("ddp", {"num_workers": (1, 2)}, {}, "Give the strategy a global_batch_size"),
        (
            "ddp",
            {"num_workers": (1, 2)},
            {"global_batch_size": 8, "gradient_accumulation_steps": 2},
            "one size",
        ),
        ("ddp", {"num_workers": 3}, {"sequence_parallel_size": 2}, "3 workers"),
        (
            "fsdp",
            {"num_workers": 6},
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            "multiple of 4",
        ),
        ("fsdp", {"num_workers": (2, 4)}, {"expert_parallel_size": 2}, "3 workers.*not a range"),
        ("ddp", {"num_workers": 2}, {"tensor_parallel_size": 2, "datasets": {"train": list}}, "other rows"),
    ],
)
def test_a_job_that_could_not_run_is_refused_before_ray_starts(strategy, scaling, arguments, message):
    import ray.train

    with pytest.raises(lockstep.ConfigError, match=message):
        create_trainer(train_fn, strategy, scaling_config=ray.train.ScalingConfig(**scaling), **arguments)
    assert not ray.is_initialized()


def test_a_bad_config_file_is_refused_on_the_driver(tmp_path):
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 7}}')
    with pytest.raises(lockstep.ConfigError, match=r"zero\.json.*stage"):
        create_trainer(train_fn, tmp_path / "zero.json")


def test_a_function_written_for_a_plain_torch_trainer_is_shown_the_right_signature():
    with pytest.raises(lockstep.ConfigError, match=r"def train_fn\(strategy, config\)"):
        create_trainer(lambda config: None)


def test_rays_process_group_gets_the_strategys_timeout():
    assert create_trainer(train_fn, "ddp", timeout=90).backend_config.timeout_s == 90


def test_a_framework_gets_the_trainer_that_create_trainer_builds():
    kind = lockstep.DistributedStrategy
    trainer_class, arguments = kind.get_trainer_cls(kind.get_ray_trainer_backend(timeout_s=90))
    theirs, ours = trainer_class(lambda: None, **arguments), create_trainer(train_fn, "ddp", timeout=90)
    assert (type(theirs), theirs.backend_config) == (type(ours), ours.backend_config)


def test_a_frameworks_wrong_arguments_for_the_trainer_are_shown_the_right_ones():
    kind = lockstep.DistributedStrategy
    with pytest.raises(lockstep.ConfigError, match="Did you mean 'timeout_s'"):
        kind.get_ray_trainer_backend(timeout=5)
    with pytest.raises(lockstep.ConfigError, match=r"get_trainer_cls\(get_ray_trainer_backend\(\)\)"):
        kind.get_trainer_cls({"backend": "gloo"})


def test_report_and_resume_outside_a_worker_point_to_the_manager():
    with lockstep.create_strategy("local", device="cpu") as strategy:
        model, _ = strategy.prepare(models.mlp(), models.sgd)
        handle = strategy.create_checkpoint_handle(model)
        for call in (lambda: report(handle, 1), lambda: resume(handle)):
            with pytest.raises(lockstep.LockstepError, match="CheckpointManager"):
                call()
        with pytest.raises(lockstep.ConfigError, match="Expected a checkpoint handle"):
            report({"loss": 1.0}, 1)


def test_a_local_cluster_takes_no_address():
    with pytest.raises(lockstep.ConfigError, match=r"ray\.init\(address\)"), local_cluster(address="local"):
        pass


@pytest.mark.parametrize(
    "call",
    [
        lambda: create_trainer(train_fn),
        lambda: report(None, 1),
        lambda: resume(None),
        lambda: local_cluster().__enter__(),
        lambda: lockstep.DistributedStrategy.get_ray_trainer_backend(),
        lambda: lockstep.DistributedStrategy.get_trainer_cls(None),
    ],
)
def test_without_ray_the_adapters_give_the_install_command(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(lockstep.ConfigError, match=re.escape('pip install ".[ray]"')):
        call()


def test_without_ludwig_register_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ludwig", None)
    with pytest.raises(lockstep.ConfigError, match='pip install "ludwig'):
        register()


def test_importing_the_adapters_imports_no_framework():
    def imported():
        for name in ("integrations.ray", "integrations.ludwig", "testing"):
            importlib.import_module(f"lockstep.{name}")
        return {"ray", "ludwig", "deepspeed"} & sys.modules.keys()

    assert on_driver(imported) == set()
