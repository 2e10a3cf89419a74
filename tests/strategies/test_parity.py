"""Promise 1: the design's loop computes what plain PyTorch does, on every backend and world size."""

import pytest
import torch

from tests.support import models
from tests.support.parity import Job, assert_all_match, assert_matches, train
from tests.support.ranks import DISTRIBUTED, on_ranks


def decay(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)


JOBS = {
    "SGD with momentum, no clipping": Job(),
    "SGD, clipped, on a schedule": Job(max_grad_norm=0.5, scheduler=decay),
    "AdamW in two groups, no clipping": Job(optimizer=models.adamw),
    "AdamW, clipped, on a schedule": Job(optimizer=models.adamw, max_grad_norm=0.5, scheduler=decay),
    "one micro-batch for all ranks": Job(batch_size=12),
    "GPT-2": Job(build=models.tiny_gpt2, max_grad_norm=1.0),
}
LAYOUTS = [
    (backend, size) for backend in [*DISTRIBUTED, "zero0", "fsdp-tight", "zero3-tight"] for size in (1, 2, 3)
]


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("backend", "size", "options"),
    [
        ("fsdp-tight", 3, {}),
        pytest.param("fsdp", 2, {"offload_optimizer": True}, marks=pytest.mark.full),
        pytest.param("fsdp", 4, {"fsdp_config": {"shard_size": 2}}, marks=pytest.mark.full),
        pytest.param("fsdp", 4, {"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
)
def test_fsdps_collectives_in_place_match(backend, size, options, monkeypatch):
    """Only blocks of 32 MiB take them otherwise."""
    monkeypatch.setattr("lockstep.strategies.backends.fsdp_gloo.LARGE_BYTES", 0)
    assert_all_match({"Llama": Job(build=models.tiny_llama, epochs=1)}, backend, size, **options)


@pytest.mark.default_cases(
    "local-1",
    "ddp-3",
    "fsdp-1",
    "fsdp-2",
    "zero0-2",
    "zero1-3",
    "zero2-2",
    "zero3-1",
    "zero3-3",
    "fsdp-tight-3",
    "zero3-tight-2",
)
@pytest.mark.also_freed
@pytest.mark.parametrize(("backend", "size"), [("local", 1), *LAYOUTS])
def test_weights_loss_and_gradient_norm_match_plain_pytorch(backend, size):
    def train_all(strategy):
        return [train(strategy, job) for job in JOBS.values()]

    everyone = on_ranks(backend, size, train_all, global_batch_size=12)
    for index, job in enumerate(JOBS.values()):
        assert_matches(everyone[0][index], job)
        for runs in everyone[1:]:
            assert runs[index].weights == {}
            assert (runs[index].losses, runs[index].norms) == (
                everyone[0][index].losses,
                everyone[0][index].norms,
            )
