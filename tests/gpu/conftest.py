"""These tests run on this machine's GPUs if PyTorch is a CUDA build, and otherwise on simulated ones."""

import pytest

from tests.support import gpu_ranks, gpus


@pytest.fixture(scope="package", autouse=True)
def _ranks_end_with_these_tests():
    yield
    gpu_ranks.close_all()


@pytest.fixture(autouse=True)
def _needs_a_device(request):
    if not gpus.count():
        if request.config.getoption("--require-cuda"):
            pytest.fail("PyTorch sees no GPU here.", pytrace=False)
        pytest.skip("There is no GPU, and only the CPU-only build of PyTorch on Linux can simulate one.")
    if gpus.IS_SIMULATED and request.node.get_closest_marker("real_gpu"):
        pytest.skip("The simulated device lacks what this needs.")
