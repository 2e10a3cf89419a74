"""The unchanged loop, with ranks sharing each sequence, matches one process."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep import sequence
from tests.support import models
from tests.support import sequence as jobs
from tests.support.data import train_on
from tests.support.parity import Run, assert_matches, distance, train, train_plain
from tests.support.ranks import DISTRIBUTED, on_ranks

full = pytest.mark.full

JOBS = {
    "padding, at a length that doesn't divide": jobs.job(),
    "packed documents": jobs.job(rows=jobs.packed_rows(7)),
    "a slice and a batch without labels": jobs.job(rows=jobs.prompt_rows(7)),
    "GPT-2, with its cache left on": jobs.job(
        build=lambda: models.tiny_gpt2(n_head=4), rows=models.token_rows(3, length=8)
    ),
    "LoRA": jobs.job(build=jobs.lora_llama, optimizer=models.adamw),
}
LAYOUTS = [
    ("ddp", 4, 2),
    ("fsdp", 2, 2),
    ("zero3", 2, 2),
    *[pytest.param(b, 4, 2, marks=full) for b in [*DISTRIBUTED[1:], "fsdp-tight", "zero3-tight"]],
    *[pytest.param(b, 4, 4, marks=full) for b in ["ddp", "fsdp", "zero1", "zero3"]],
]


@pytest.mark.also_freed
@pytest.mark.parametrize(("backend", "size", "sharing"), LAYOUTS)
def test_weights_loss_and_gradient_norm_match_plain_pytorch(backend, size, sharing):
    def train_all(strategy):
        return [train(strategy, job) for job in JOBS.values()]

    everyone = jobs.on_shared(backend, size, train_all, sharing=sharing)
    for index, job in enumerate(JOBS.values()):
        assert_matches(everyone[0][index], job)
        assert all(runs[index].losses == everyone[0][index].losses for runs in everyone)


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["fsdp-tight", *[pytest.param(b, marks=full) for b in DISTRIBUTED]])
def test_activation_checkpointing_does_not_change_the_numbers(backend, monkeypatch):
    # Attention then goes in blocks, as for long sequences. Under left padding, some see no key at all.
    monkeypatch.setattr("lockstep.parallel.sequence.query_blocks.FEWEST_QUERIES", 2)
    chosen = [JOBS["packed documents"], JOBS["LoRA"]]
    runs = jobs.on_shared(backend, 2, lambda s: [train(s, j) for j in chosen], activation_checkpointing=True)
    for run, job in zip(runs[0], chosen, strict=True):
        assert_matches(run, job)


@pytest.mark.also_freed
@full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("backend", "checkpoints", "compiler"),
    # aot_eager traces both passes as inductor does, and spares the C++ builds.
    [("fsdp", True, "aot_eager"), ("zero3", False, "aot_eager"), ("ddp", False, "inductor")],
)
def test_compiled_blocks_match(backend, checkpoints, compiler):
    job = jobs.job(rows=jobs.padded_rows(8))

    def run(strategy):
        with torch.compiler.set_stance(force_backend=compiler):
            result = train(strategy, job)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        return result

    options = {"compile": True, "activation_checkpointing": checkpoints, "timeout": 1500}
    assert_matches(jobs.on_shared(backend, 2, run, **options)[0], job)


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend", ["fsdp", pytest.param("ddp", marks=full), pytest.param("zero3", marks=full)]
)
def test_bf16_is_as_close_to_fp32_as_without_sharing(backend):
    job = jobs.job()
    exact = train_plain(job).weights
    alone = on_ranks("local", 1, train, job, mixed_precision="bf16", global_batch_size=6)[0]
    shared = jobs.on_shared(backend, 2, train, job, mixed_precision="bf16")[0]
    assert 0 < distance(shared.weights, exact) < 3 * distance(alone.weights, exact)


def own_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return sequence.cross_entropy(logits, batch["shift_labels"])


def loss_on_gathered_logits(model, batch):
    logits = sequence.gather(model(batch["input_ids"], batch["attention_mask"]).logits)
    labels = sequence.whole(batch)["labels"]
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def loss_through_the_decoder(model, batch):
    embedded = model.model.embed_tokens(batch["input_ids"])
    hidden = model.model(inputs_embeds=embedded, attention_mask=batch["attention_mask"]).last_hidden_state
    return sequence.cross_entropy(model.lm_head(hidden), batch["shift_labels"])


def loss_of_picked_fields(model, batch):
    return model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"], return_dict=False)[0]


def test_losses_of_one_s_own_match():
    losses = [own_loss, loss_on_gathered_logits, loss_through_the_decoder, loss_of_picked_fields]
    for run in jobs.on_shared("ddp", 2, lambda s: [train(s, jobs.job(loss=loss)) for loss in losses])[0]:
        assert_matches(run, jobs.job())


def shifted_by_hand(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend", ["ddp", pytest.param("fsdp", marks=full), pytest.param("zero3", marks=full)]
)
def test_whole_batches_and_wrapped_loaders_match(backend):
    job = jobs.job()
    batches = [default_collate(job.rows[start : start + 2]) for start in range(0, 9, 2)]

    def train_all(strategy):
        own = batches[strategy.data_parallel_rank() :: 2]
        loader = strategy.prepare_loader(DataLoader(job.rows, batch_size=2))
        return [
            train_on(strategy, job, own),
            train_on(strategy, jobs.job(loss=shifted_by_hand), own),
            train_on(strategy, job, (batch for batch in loader)),
        ]

    for run in jobs.on_shared(backend, 4, train_all, global_batch_size=8, micro_batch_size=2)[0]:
        assert_matches(run, jobs.job(global_batch_size=8, max_grad_norm=None))


def test_sequences_shorter_than_the_group_match():
    job = jobs.job(rows=models.token_rows(7, length=3))
    assert_matches(jobs.on_shared("ddp", 4, train, job, sharing=4)[0], job)


@pytest.mark.also_freed
def test_a_checkpoint_moves_between_sizes(tmp_path):
    job = jobs.job(rows=jobs.padded_rows(11), epochs=2)

    def one_update(strategy):
        model, optimizer = strategy.prepare(job.build(), job.optimizer)
        loader = strategy.prepare_loader(DataLoader(job.rows, batch_size=2))
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, loader=loader)
        checkpoints = lockstep.CheckpointManager(handle, tmp_path)
        step = checkpoints.resume()
        for batch in next(strategy.accumulate(loader, weight=lockstep.count_tokens)):
            strategy.backward(model(**batch).loss, model)
        result = strategy.step(optimizer, max_grad_norm=1.0)
        strategy.zero_grad(optimizer)
        checkpoints.save(step + 1, wait=True)
        return strategy.full_state_dict(model), result

    layouts = [("fsdp", 2, 2), ("ddp", 2, 1), ("ddp", 4, 4), ("zero2", 2, 2)]
    updates = [jobs.on_shared(b, size, one_update, sharing=n, seed=0)[0] for b, size, n in layouts]
    results = [result for _, result in updates]
    assert_matches(Run(updates[-1][0], [r.loss for r in results], [r.grad_norm for r in results]), job)
