import contextlib
import gc
import importlib
import os
import sys
import types
import warnings

import pytest
import torch
import torch.distributed as dist

from lockstep.ranks import live
from tests.support import gpus
from tests.support.examples import EXAMPLES
from tests.support.ranks import running

pytest_plugins = ["tests.support.marks"]
pytest.register_assert_rewrite(
    "tests.integrations.accelerate.jobs",
    "tests.integrations.jobs",
    "tests.integrations.ludwig.jobs",
    "tests.models.sweep",
    "tests.parallel.sequence.families",
    "tests.strategies.guards.outcomes",
    "tests.support.random_numbers",
    "tests.support.selftest",
    "tests.support.weighting",
)

# Nothing that a test starts may ask a cloud's metadata address, a model hub or a statistics server.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
    # On a CUDA device, a pretrained transformers model would download kernels.
    USE_HUB_KERNELS="0",
)
# Ranks are forked from this process, and a forked child can't use its parent's OpenMP threads.
torch.set_num_threads(1)
gpus.hide()
if torch.version.cuda is None:
    # timm imports torchvision, whose wheels are built for CUDA and can't register their operators here.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("nothing")


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="fail the GPU tests that would find no device"
    )


@pytest.fixture
def strategy():
    with running("local", global_batch_size=12, micro_batch_size=2, seed=0) as strategy:
        yield strategy


@pytest.fixture
def example(monkeypatch):
    """Imports a script of `examples/` by its name."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture(scope="session", autouse=True)
def _import_once_before_forking():
    before = dict(os.environ)
    for name in [
        "torch._dynamo",
        "deepspeed",
        # DeepSpeed's first engine imports this, and with it 500 modules of inductor.
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "transformers.models.gpt2.modeling_gpt2",
        "peft",
    ]:
        with contextlib.suppress(ImportError), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)
    for backend in ["ddp", "fsdp", "zero"]:
        importlib.import_module(f"lockstep.strategies.backends.{backend}")
    importlib.import_module("lockstep.strategies.registry")
    # DeepSpeed collects garbage for each engine, and would walk all of these modules.
    gc.freeze()
    assert before.items() <= dict(os.environ).items()


@pytest.fixture(autouse=True)
def _nothing_leaks():
    def ours():
        return {k: v for k, v in os.environ.items() if k.startswith(WATCHED)}

    before = ours()
    yield
    left = list(live.strategies)
    for strategy in left:
        strategy.shutdown()
    assert not left, "The test left a strategy running."
    assert not dist.is_initialized(), "The test left a process group standing."
    assert ours() == before


WATCHED = ("ACCELERATE_", "DS_", "FSDP_", "LOCAL_", "MASTER_", "RANK", "WORLD_SIZE")
