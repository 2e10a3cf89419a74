"""Options that work alone also work together, in half precision too."""

import functools
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import lockstep
from tests.support import models
from tests.support import sequence as jobs
from tests.support.parity import distance
from tests.support.ranks import on_ranks

OFFLOADS = {
    "ddp": [],
    "zero0": [],
    "zero1": ["offload_optimizer"],
    "zero2": ["offload_optimizer"],
    "fsdp": ["offload_optimizer", "offload_parameters"],
    "zero3": ["offload_optimizer", "offload_parameters"],
}
QUICK = {
    ("zero3", "bf16", "offload_parameters"),
    ("zero3", "fp16", "offload_optimizer+offload_parameters+activation_checkpointing"),
    ("fsdp", "bf16", "offload_optimizer+offload_parameters+activation_checkpointing+sequence_parallel_size"),
    ("zero2", "fp16", "offload_optimizer"),
}


def cases():
    for (backend, offloads), precision in itertools.product(OFFLOADS.items(), ["no", "bf16", "fp16"]):
        names = [*offloads, "activation_checkpointing", "sequence_parallel_size"]
        for count in range(1, len(names) + 1):
            for chosen in itertools.combinations(names, count):
                case = backend, precision, "+".join(chosen)
                yield pytest.param(*case, marks=[] if case in QUICK else pytest.mark.full)


def train_save_and_resume(strategy, build, folder):
    """The first two updates that aren't skipped, the weights after each, and those after a resume between."""
    with strategy.init_context():
        model = build()
    model, optimizer = strategy.prepare(model, models.sgd)
    frozen = strategy.prepare_eval(jobs.llama(), offload=strategy.config.offload_parameters)
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
    loader = strategy.prepare_loader(DataLoader(jobs.padded_rows(4), batch_size=2))

    def update():
        # Under fp16, updates are skipped until the loss scale has come down.
        for _ in range(16):
            for window in strategy.accumulate(loader, weight=lockstep.count_tokens):
                for batch in window:
                    with torch.no_grad():
                        reference = frozen(**batch).loss
                    strategy.backward(model(**batch).loss + reference, model)
                result = strategy.step(optimizer, max_grad_norm=1.0)
                strategy.zero_grad(optimizer)
            if not result.skipped:
                return [result.loss, result.grad_norm]
        pytest.fail("Every update was skipped.")

    figures = update()
    handle.save(folder)
    first = strategy.full_state_dict(model)
    figures += update()
    weights = strategy.full_state_dict(model)
    handle.load(folder)
    update()
    return figures, first, weights, strategy.full_state_dict(model)


def run_both_models(backend, folder, **options):
    def run(strategy):
        return [train_save_and_resume(strategy, build, folder) for build in (jobs.llama, jobs.lora_llama)]

    return on_ranks(backend, 2, run, global_batch_size=4, **options)[0]


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    return functools.cache(
        lambda precision: run_both_models("local", tmp_path_factory.mktemp("one"), mixed_precision=precision)
    )


@pytest.mark.also_freed
@pytest.mark.parametrize(("backend", "precision", "chosen"), list(cases()))
def test_a_combination_trains_like_one_process_and_resumes_bit_for_bit(
    backend, precision, chosen, tmp_path, in_one_process
):
    options = {name: 2 if name == "sequence_parallel_size" else True for name in chosen.split("+")}
    runs = run_both_models(backend, tmp_path, mixed_precision=precision, **options)
    # After the first update, a master weight may round to the other half-precision neighbour.
    allowed = {"no": 1e-5, "bf16": 2**-7, "fp16": 2**-9}[precision]
    # Slices of a sequence round their gradients to half precision apart, where one process rounds their sum.
    at_first = allowed if "sequence_parallel_size" in options else 1e-6
    for (figures, first, weights, resumed), (expected, plain_first, plain, _) in zip(
        runs, in_one_process(precision), strict=True
    ):
        assert figures[:2] == pytest.approx(expected[:2], rel=at_first)
        assert distance(first, plain_first) < at_first / 8
        assert figures == pytest.approx(expected, rel=allowed)
        assert distance(weights, plain) < allowed / 8
        assert distance(resumed, weights) == 0
