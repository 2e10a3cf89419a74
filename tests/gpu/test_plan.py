"""`lockstep plan` against the peaks that the CUDA allocator measures."""

import pytest

from benchmarks import plan
from tests.support import gpus

# These take a few megabytes, which a real GPU's library workspaces would dwarf.
SMALL = ["weights-tight", "activations", "tensor", "expert", "pipeline"]
LARGE = ["gpu-weights", "gpu-activations", "gpu-tight"]


@pytest.mark.full
@pytest.mark.parametrize(
    "case", [*SMALL, *(pytest.param(name, marks=pytest.mark.real_gpu) for name in LARGE)]
)
def test_the_peak_is_within_15_percent_of_a_measured_one(case):
    if case in SMALL and not gpus.IS_SIMULATED:
        pytest.skip("It is sized for the simulated device.")
    chosen = plan.ALL_CASES[case]
    predicted = plan.predict(chosen, plan.BACKENDS)
    measured = {backend: plan.measure(chosen, backend) for backend in predicted}
    assert predicted == pytest.approx(measured, rel=0.15)
