"""With `log_with`, `report` gives Ray the run's figures."""

import pytest

from lockstep.integrations.ray import create_trainer, report
from tests.support.monitoring import Watched, llama_flops, padded_rows
from tests.support.ray import on_driver, one_node

LENGTHS = [12, 10, 11, 9]


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_report_adds_the_figures_since_the_last_one(tmp_path):
    def train_fn(strategy, config):
        job = Watched(strategy, padded_rows(LENGTHS * 3))
        loss = job.epoch()[-1].loss
        report(strategy.create_checkpoint_handle(job.model), 3, {"loss": loss})

    def driver():
        from ray.train import RunConfig, ScalingConfig

        with one_node():
            trainer = create_trainer(
                train_fn,
                strategy={"type": "fsdp", "log_with": "tensorboard", "log_dir": str(tmp_path / "logs")},
                scaling_config=ScalingConfig(num_workers=2),
                run_config=RunConfig(name="run", storage_path=str(tmp_path)),
            )
            return trainer.fit().metrics

    metrics = on_driver(driver)
    assert metrics["lockstep/flops_per_update"] == pytest.approx(llama_flops(LENGTHS), rel=1e-3)
    assert min(metrics[name] for name in ("loss", "lockstep/weight_per_second", "lockstep/share_forward")) > 0
    assert list((tmp_path / "logs").glob("events.out.tfevents.*"))
