import collections
import contextlib
import functools
import gc
import importlib
import inspect
import os
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist

from lockstep.ranks import live
from lockstep.strategies.backends.base import ModelPlan
from tests.support import gpus
from tests.support.examples import EXAMPLES
from tests.support.ranks import running

pytest.register_assert_rewrite(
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

SHARDS_WEIGHTS = re.compile(r"(fsdp|zero3)(?!-tight)|\b(BACKENDS|DISTRIBUTED|SHARDED_WEIGHTS)\b")
# Their ranks are not forked from the test, or they list both modes themselves.
NOT_RUN_AGAIN = (
    "gpu/",
    "integrations/",
    "benchmarks/test_model_parallel.py",
    "checkpointing/foreign/test_foreign.py",
    "checkpointing/storage/test_clouds.py",
    "checkpointing/test_adapters.py",
    "checkpointing/test_shared_folders.py",
    "checkpointing/test_soak.py",
    "config/test_accelerate_launch.py",
    "data/test_regrouping.py",
    "data/test_streams.py",
    "examples/test_recipes.py",
    "models/test_diffusers.py",
    "models/test_modules.py",
    "models/test_timm.py",
    "models/test_transformers.py",
    "parallel/pipeline/test_crossings.py",
    "parallel/test_checkpoints.py",
    "parallel/test_families.py",
    "parallel/test_layouts.py",
    "parallel/test_own_models.py",
    "parallel/test_recipes.py",
    "parallel/test_refusals.py",
    "ranks/test_launcher_variables.py",
    "ranks/test_launchers.py",
    "ranks/test_lost_ranks.py",
    "ranks/test_restarts.py",
    "strategies/backends/test_blocks.py",
    "strategies/backends/test_random_models.py",
    "strategies/guards/test_shards.py",
    "strategies/guards/test_writes.py",
    "strategies/test_tracking.py",
    "strategies/training/optimizers/test_full_tensor.py",
    "strategies/training/test_average.py",
    "strategies/training/test_drift.py",
    "strategies/training/test_gather_for_loss.py",
    "transforms/test_less_work.py",
)
# Of the many layouts of a test in these files, every third runs by default and the rest in the full suite.
THINNED = re.compile(
    r"tests/(gpu/test_(checkpoints|offload|parity|precision|waits)|strategies/test_memory_options|models/test_models"
    r"|transforms/test_precision|strategies/training/(optimizers/test_optimizers|test_several_models))"
    r"\.py::(?!test_weights_loss_and_gradient_norm.*-2\])"
)


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="fail the GPU tests that would find no device"
    )


@pytest.fixture(
    autouse=True, params=[pytest.param(False, id=pytest.HIDDEN_PARAM), pytest.param(True, id="freed")]
)
def blocks_are_freed(request, monkeypatch):
    """A tiny model stays gathered. So each test of FSDP or ZeRO-3 runs again, as if memory were short."""
    if request.param:
        monkeypatch.setattr(ModelPlan, "fits_whole", functools.partialmethod(ModelPlan.fits_whole, part=0))
    return request.param


@pytest.fixture
def strategy():
    with running("local", global_batch_size=12, micro_batch_size=2, seed=0) as strategy:
        yield strategy


@pytest.fixture
def example(monkeypatch):
    """Imports a script of `examples/` by its name."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("blocks_are_freed"):
            if item.nodeid.removeprefix("tests/").startswith(NOT_RUN_AGAIN) or not _shards_weights(item):
                continue
            item.add_marker(pytest.mark.full)
        kept.append(item)
    items[:] = kept
    _thin_out(kept)


def _thin_out(items):
    cases = collections.defaultdict(list)
    for item in items:
        if THINNED.match(item.nodeid) and not item.get_closest_marker("full"):
            cases[item.path, item.originalname].append(item)
    # Each test starts at another case, so that together they still meet every layout.
    for offset, group in enumerate(group for group in cases.values() if len(group) > 3):
        for index, item in enumerate(group):
            if (index + offset) % 3:
                item.add_marker(pytest.mark.full)


def _shards_weights(item):
    given = item.callspec.params
    if "backend" in given:
        return SHARDS_WEIGHTS.search(str(given["backend"]))
    body = inspect.getsource(item.function).partition(f"def {item.originalname}")[2]
    return SHARDS_WEIGHTS.search(f"{item.name} {body}")


@pytest.fixture(scope="session", autouse=True)
def _import_once_before_forking():
    before = dict(os.environ)
    for name in ["torch._dynamo", "deepspeed", "transformers.models.gpt2.modeling_gpt2", "peft"]:
        with contextlib.suppress(ImportError):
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
