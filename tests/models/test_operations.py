"""`stats()` finds in transformers' architectures the operations that PyTorch's counter does."""

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from tests.models.architectures import ARCHITECTURES, architecture_job
from tests.support.monitoring import logged


@pytest.mark.full
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_has_the_counters_operations(name, strategy):
    job = architecture_job(name)
    batch, plain = default_collate(job.rows[:2]), job.build()
    if any(getattr(module, "groups", 1) > 1 for module in plain.modules()):
        pytest.skip("The counter's formula for a convolution's backward pass leaves out its groups.")
    # It has no formulas for grouped products, or for the CPU's own attention kernel.
    plain.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        job.loss(plain, batch).backward()
    model, optimizer = strategy.prepare(job.build(), job.optimizer)
    strategy.backward(job.loss(model, batch), model)
    strategy.step(optimizer)
    # Nothing reads the last layer of its vision tower, whose backward pass is counted all the same.
    tolerance = 0.1 if name.startswith("Llava") else 0.02
    with logged() as messages:
        assert strategy.stats().flops_per_update == pytest.approx(counter.get_total_flops(), rel=tolerance)
    assert messages() == []
