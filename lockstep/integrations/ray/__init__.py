"""Lockstep on Ray Train.

def train_fn(strategy, config):
    ...
    step = resume(handle)
    ...
    report(handle, step, {"loss": loss})

create_trainer(train_fn, strategy="zero2", scaling_config=ScalingConfig(num_workers=4)).fit()
"""

from lockstep.integrations.ray.checkpoints import report, resume, snapshot
from lockstep.integrations.ray.cluster import local_cluster
from lockstep.integrations.ray.trainer import create_trainer

__all__ = ["create_trainer", "local_cluster", "report", "resume", "snapshot"]
