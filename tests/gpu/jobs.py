"""Jobs that are compared with plain PyTorch on the CPU, and a model whose size shows in device memory."""

import dataclasses

from torch import nn

from tests.support import gpus, models
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import Job, assert_matches, regression_job, train
from tests.support.unusual_models import Encoder, Recurrent, build, lora, unused_job

CLIPPED = Job(max_grad_norm=0.5)
JOBS = [
    CLIPPED,
    Job(optimizer=models.adamw, epochs=1),
    Job(build=models.tiny_llama, epochs=1),
    Job(build=lora, epochs=1),
    dataclasses.replace(unused_job(models.sgd), epochs=1),
    regression_job(build=build(Encoder), epochs=1),
]
# Only cuDNN has the kernels for it.
JOBS += [] if gpus.IS_SIMULATED else [regression_job(build=build(Recurrent), epochs=1)]


def assert_jobs_match(jobs, backend, size, **options):
    def train_all(strategy):
        return [train(strategy, job) for job in jobs]

    runs = on_gpus(backend, size, train_all, global_batch_size=jobs[0].global_batch_size, **options)[0]
    for job, run in zip(jobs, runs, strict=True):
        assert_matches(run, job)


WIDTH, LAYERS = 128, 16
MODEL_BYTES = 4 * WIDTH * WIDTH * LAYERS


def stack():
    with models.seeded(0):
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(LAYERS)))
