"""`max_tokens` and `fused_loss` on CUDA: one wait, few shapes, and results that no attention kernel changes."""

import dataclasses

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.patches import patched
from lockstep.transforms import varlen
from tests.support import models
from tests.support.gpu_activity import counting_waits
from tests.support.gpu_ranks import on_gpus
from tests.support.less_work import counting_positions, family, job, own_loss, plain_log_probs, ragged
from tests.support.parity import TOLERANCE, assert_matches, distance, train

FULL_ROWS = [row | {"attention_mask": torch.ones_like(row["attention_mask"])} for row in ragged(36)]
CASES = {
    "no mask": (models.token_rows(36), None),
    "a mask of ones": (FULL_ROWS, None),
    "padding": (ragged(36), None),
    "left padding": (ragged(36, "left"), None),
    "documents": ([row | {"position_ids": torch.arange(9) % 4} for row in models.token_rows(36)], None),
    "max_tokens": (ragged(36), 32),
    "max_tokens on left padding": (ragged(36, "left", prompt=0), 32),
}


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.full), {"fused_loss": True, "activation_checkpointing": True}],
    ids=["plain", "fused_loss"],
)
@pytest.mark.parametrize(("backend", "size"), [("ddp", 1), pytest.param("fsdp", 2, marks=pytest.mark.full)])
def test_an_update_of_a_llama_waits_once_and_matches(backend, size, options):
    def count(strategy, data, max_tokens, weight=None):
        model, optimizer = strategy.prepare(models.tiny_llama(), models.sgd)
        loader = strategy.prepare_loader(DataLoader(data, batch_size=3))
        windows = strategy.accumulate(loader, weight, max_tokens=max_tokens)
        for _ in range(3):
            with counting_waits() as waits:
                strategy.forward_backward(next(windows), lambda batch: own_loss(model, batch))
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
        strategy.release(model)
        return waits.count

    def run(strategy):
        waits = {name: count(strategy, *case) for name, case in CASES.items()}
        return waits, {name: train(strategy, each) for name, each in jobs.items()}

    def without_cache(model, batch):
        return model(**batch, use_cache=False).loss

    jobs = {name: job(rows=data[:24], max_tokens=limit) for name, (data, limit) in CASES.items()}
    waits, runs = on_gpus(backend, size, run, global_batch_size=12, process_group_backend="nccl", **options)[
        0
    ]
    assert waits == dict.fromkeys(waits, 1)
    for name, each in jobs.items():
        assert_matches(runs[name], dataclasses.replace(each, loss=without_cache))


def test_results_do_not_depend_on_what_a_kernel_gives_a_query_that_may_see_no_key():
    def run(strategy):
        attend = F.scaled_dot_product_attention

        def like_cudnn(query, key, value, attn_mask=None, **options):
            bias = None if attn_mask is None else torch.where(attn_mask, 0.0, -1e4)
            return attend(query, key, value, attn_mask=bias, **options)

        strategy.prepare_eval(models.tiny_llama())
        with patched(F, "scaled_dot_product_attention", like_cudnn):
            return train(strategy, task)

    task = job(max_tokens=32, rows=ragged(side="left", prompt=0))
    assert_matches(on_gpus("local", 1, run, global_batch_size=12, activation_checkpointing=True)[0], task)


def test_a_long_run_has_few_shapes_and_little_padding():
    lengths = (
        torch.empty(3200)
        .log_normal_(4.4, 0.8, generator=torch.Generator().manual_seed(0))
        .int()
        .clamp(2, 1000)
    )

    def batches():
        for part in lengths.split(8):
            mask = (torch.arange(int(part.max())) < part[:, None]).long()
            yield {"input_ids": mask, "attention_mask": mask}

    def run(strategy):
        # Its positions leave out padding, so it fails the trial for packed rows.
        build = family("opt", ffn_dim=16, word_embed_proj_dim=16, max_position_embeddings=1000)
        strategy.prepare(build(), models.sgd)
        windows = strategy.accumulate(batches(), steps=8, max_tokens=4096)
        return [tuple(batch["input_ids"].shape) for window in windows for batch in window]

    (shapes,) = on_gpus("local", 1, run)
    assert sum(count for count, _ in shapes) == len(lengths)
    assert max(width for _, width in shapes) <= 1000
    assert max(count * width for count, width in shapes) <= 4096
    # Eight widths up to 64, and four for each doubling.
    assert len({width for _, width in shapes}) <= 8 + 4 * 4
    assert len(set(shapes)) <= len(shapes) / 4
    assert sum(count * width for count, width in shapes) <= 1.6 * lengths.sum()


@pytest.mark.default_cases("fsdp-1")
@pytest.mark.parametrize(("backend", "size"), [("fsdp", 1), ("ddp", 2), ("zero3", 2)])
def test_an_update_from_log_probs_skips_padding_and_waits_once(backend, size):
    batch = default_collate(ragged(6, "left"))

    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_llama(), models.sgd)
        (scores,) = strategy.map(lambda own: strategy.log_probs(model, own), [batch])
        assert scores.is_cuda
        windows = strategy.accumulate([batch | {"old": scores.cpu()}] * 3, lockstep.count_tokens)
        for _ in range(3):
            with counting_waits() as waits, counting_positions(model) as positions:
                for own in next(windows):
                    strategy.backward((strategy.log_probs(model, own) - own["old"]).square().sum(), model)
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
        return scores.cpu(), waits.count, sum(strategy.allgather_object(sum(positions)))

    scores, waits, positions = on_gpus(backend, size, run, max_tokens=32, process_group_backend="nccl")[0]
    assert distance(scores, plain_log_probs(models.tiny_llama(), batch)[0].detach()) <= TOLERANCE
    assert waits == 1
    assert positions <= size * (batch["attention_mask"].sum() + batch["attention_mask"].sum(1).min())


@pytest.mark.real_gpu
def test_pytorchs_variable_length_attention_agrees_with_the_reference():
    assert on_gpus("local", 1, lambda strategy: varlen.flash_is_right(strategy.device)) == [True]
