import contextlib
import importlib
import os

import pytest
import torch
import torch.distributed as dist

from lockstep.strategies import current
from tests.support import gpus

# Nothing that a test starts may ask a cloud's metadata address, a model hub or a statistics server.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
)
# Ranks are forked from this process, and a forked child can't use its parent's OpenMP threads.
torch.set_num_threads(1)
gpus.hide()


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="fail the GPU tests that would find no device"
    )


@pytest.fixture(scope="session", autouse=True)
def _import_once_before_forking():
    before = dict(os.environ)
    for name in ["torch._dynamo", "deepspeed", "transformers.models.gpt2.modeling_gpt2", "peft"]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for backend in ["ddp", "fsdp", "zero"]:
        importlib.import_module(f"lockstep.strategies.backends.{backend}")
    importlib.import_module("lockstep.strategies.registry")
    assert before.items() <= dict(os.environ).items()


@pytest.fixture(autouse=True)
def _nothing_leaks():
    def ours():
        return {k: v for k, v in os.environ.items() if k.startswith(WATCHED)}

    before = ours()
    yield
    left = list(current.live)
    for strategy in left:
        strategy.shutdown()
    assert not left, "The test left a strategy running."
    assert not dist.is_initialized(), "The test left a process group standing."
    assert ours() == before


WATCHED = ("ACCELERATE_", "DS_", "FSDP_", "LOCAL_", "MASTER_", "RANK", "WORLD_SIZE")
