"""What the other tests lean on holds for the simulated device as for a real one. Lockstep plays no part."""

import pytest
import torch

from tests.support.gpu_activity import counting_waits, peak_growth
from tests.support.gpu_ranks import launch_on_gpus


def test_devices_do_not_mix():
    def run():
        x = torch.ones(3, device="cuda")
        assert (x[torch.tensor([0])] * torch.tensor(2.0)).device == x[:0].sort()[0].device == x.device
        for mixing in (lambda: x + torch.ones(3), lambda: torch.cat([x.cpu(), x])):
            with pytest.raises(RuntimeError, match="same device"):
                mixing()

    launch_on_gpus(run, 1)


def test_waits_and_memory_are_counted():
    def run():
        x = torch.ones(1024, device="cuda")
        with counting_waits() as queued:
            assert (x * 2).to("cpu", non_blocking=True).is_pinned()
        with counting_waits() as blocking:
            x.sum().item(), x.cpu(), torch.cuda.current_stream().synchronize()
        return queued.count, blocking.count, peak_growth(x.clone)

    assert launch_on_gpus(run, 1) == [(0, 3, 4096)]


def test_the_device_has_an_rng_state_of_its_own():
    def run():
        host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
        first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
        torch.cuda.set_rng_state(state)
        assert torch.rand(8, device="cuda").equal(first)
        assert not first.equal(second)
        assert torch.get_rng_state().equal(host)

    launch_on_gpus(run, 1)
