"""fp8 and selective activation checkpointing on CUDA."""

import pytest
import torch

import lockstep
from lockstep.environment import changed_environment
from lockstep.transforms import float8
from tests.support import gpus, models
from tests.support.gpu_activity import counting_waits
from tests.support.gpu_ranks import launch_on_gpus, on_gpus
from tests.support.parity import Job, distance, train
from tests.support.ranks import running


@pytest.mark.full
@pytest.mark.parametrize("backend", ["local", "ddp", "fsdp-tight", "zero3"])
def test_fp8_trains_as_bf16_does_and_is_refused_on_an_older_gpu(backend):
    job = Job(build=lambda: models.tiny_llama(hidden_size=64, intermediate_size=72), epochs=1)

    def losses(precision):
        with running(backend, device="cuda", mixed_precision=precision, global_batch_size=12) as strategy:
            return train(strategy, job).losses

    def run():
        is_native = float8.has_fp8(torch.device("cuda", 0))
        if not is_native:
            with pytest.raises(lockstep.ConfigError, match="needs a GPU with fp8"):
                losses("fp8")
        with changed_environment({float8.EMULATION_VARIABLE: str(not is_native)}):
            return losses("fp8"), losses("bf16")

    [(eighth, half)] = launch_on_gpus(run, 1)
    assert eighth != half
    assert eighth == pytest.approx(half, rel=0.01)


@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 37])
def test_fp8_operands_have_the_sizes_and_strides_that_cudas_kernels_ask_for(tokens):
    """PyTorch's shape function checks them, also on a device that lacks the kernels."""

    def run():
        from torch._subclasses import FakeTensorMode

        product = float8.fp8_product(emulate=False)
        with FakeTensorMode():
            x, weight, gradient = (
                torch.empty(shape, dtype=torch.bfloat16, device="cuda")
                for shape in [(tokens, 64), (40, 64), (tokens, 40)]
            )
            found = (
                product(x, weight.t(), True),
                product(gradient, weight, False),
                product(gradient.t(), x, False),
            )
        return [(tuple(each.shape), each.dtype) for each in found]

    expected = [(shape, torch.bfloat16) for shape in [(tokens, 40), (tokens, 64), (40, 64)]]
    assert launch_on_gpus(run, 1) == [expected]


def test_selective_checkpointing_replays_dropout_and_adds_no_wait_after_its_first_call():
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_llama(attention_dropout=0.3).train(), models.sgd)
        rows = torch.utils.data.DataLoader(models.token_rows(4), 2, pin_memory=True)
        for window in strategy.accumulate(strategy.prepare_loader(rows)):
            with counting_waits() as waits:
                strategy.forward_backward(window, lambda batch: model(**batch).loss)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
        return strategy.full_state_dict(model), waits.count

    (plain, _), (selective, waits) = (
        on_gpus("fsdp", 1, run, seed=0, activation_checkpointing=how)[0] for how in (False, "selective")
    )
    assert distance(selective, plain) <= (0 if gpus.IS_SIMULATED else 1e-6)
    assert waits == 0
