"""Offload and checkpoints pin what they need, where PyTorch's allocator would pin up to twice as much."""

import pytest
import torch
from torch import nn

from lockstep.transfers import empty_on_host
from tests.gpu.layouts import OFFLOADS
from tests.support import models
from tests.support.gpu_activity import AllocatorPins, HostCopies
from tests.support.gpu_ranks import launch_on_gpus, on_gpus
from tests.support.parity import distance

# Each weight is just above a power of two.
WIDTH, LAYERS = 260, 4
MODEL_BYTES = 4 * WIDTH * WIDTH * LAYERS


def stack():
    with models.seeded(0):
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(LAYERS)))


def assert_pinned_without_the_allocator(pins, seen):
    large = [copy for copy in seen.copies if copy.elements >= WIDTH * WIDTH]
    assert large
    assert all(copy.is_pinned for copy in large)
    assert pins.size < 0.05 * MODEL_BYTES


def test_a_buffer_has_its_own_size_and_is_unpinned_with_its_last_view():
    def run():
        # The same pages come again, and CUDA refuses to pin them twice.
        for _ in range(10):
            view = empty_on_host([3, 100_001], torch.float32, pinned=True)[1]
            view.copy_(torch.ones(100_001, device="cuda"))
            assert (view.is_pinned(), view.untyped_storage().nbytes(), view.sum()) == (
                True,
                1_200_012,
                100_001,
            )

    launch_on_gpus(run, 1)


@pytest.mark.default_cases("zero2", "zero3-both", "fsdp")
@pytest.mark.parametrize("name", OFFLOADS)
def test_offload_pins_what_it_needs(name):
    x = torch.ones(2, WIDTH)

    def run(strategy):
        with AllocatorPins() as pins:
            model, optimizer = strategy.prepare(stack(), lambda m: torch.optim.SGD(m.parameters(), lr=0.01))
            with HostCopies() as seen:
                strategy.backward(model(x.to(strategy.device)).sum(), model)
                strategy.step(optimizer)
        assert_pinned_without_the_allocator(pins, seen)
        return strategy.full_state_dict(model)

    plain = stack()
    plain(x).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.01).step()
    backend, options = OFFLOADS[name]
    assert distance(on_gpus(backend, 1, run, **options)[0], plain.state_dict()) < 1e-5


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_an_offloaded_frozen_model_pins_what_it_needs(backend):
    def run(strategy):
        with AllocatorPins() as pins:
            model = strategy.prepare_eval(stack(), offload=True)
        with HostCopies() as seen:
            model(torch.ones(2, WIDTH, device=strategy.device))
        assert_pinned_without_the_allocator(pins, seen)

    on_gpus(backend, 1, run)


def test_a_background_save_pins_what_it_needs(tmp_path):
    def run(strategy):
        handle = strategy.create_checkpoint_handle(strategy.prepare_eval(stack()))
        with AllocatorPins() as pins, HostCopies() as seen:
            handle.save(tmp_path, wait=False).result()
        assert_pinned_without_the_allocator(pins, seen)

    on_gpus("ddp", 1, run)
