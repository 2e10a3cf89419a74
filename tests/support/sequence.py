"""Models and data for the tests of sequence parallelism."""

import torch
from torch.utils.data import DataLoader, default_collate

from tests.support import models
from tests.support.parity import Job
from tests.support.ranks import on_ranks


def llama(**settings):
    # Larger weights make attention matter. Without a cache, transformers keeps packed documents apart.
    return models.tiny_llama(**{"initializer_range": 0.2, "use_cache": False} | settings)


def lora_llama():
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    with models.seeded(0):
        return get_peft_model(llama(), settings)


def padded_rows(count, length=9):
    """Padded on the left or on the right, by up to more than a slice."""
    rows = models.token_rows(count, length)
    for index, row in enumerate(rows):
        mask = (torch.arange(length) < length - (2 * index + 1) % (length - 2)).long()
        row["attention_mask"] = mask.flip(0) if index % 2 else mask
        # The first real token is not predicted from padding.
        is_first = row["attention_mask"].cumsum(0) == 1
        row["labels"] = row["input_ids"].masked_fill((row["attention_mask"] == 0) | is_first, -100)
    return rows


def packed_rows(count):
    """Documents end inside a slice, on the border between two, and after one token."""
    layouts = [(3, 6), (5, 4), (1, 6, 2), (9,)]
    rows = models.token_rows(count)
    for index, row in enumerate(rows):
        row["position_ids"] = torch.cat([torch.arange(length) for length in layouts[index % len(layouts)]])
        row["labels"] = row["input_ids"].masked_fill(row["position_ids"] == 0, -100)
    return rows


def prompt_rows(count):
    """Only the last two tokens are labelled, so the first slice has no label. One batch has none at all."""
    rows = models.token_rows(count)
    for index, row in enumerate(rows):
        row["labels"] = row["input_ids"].masked_fill(torch.arange(9) < (9 if index < 2 else 7), -100)
    return rows


def job(**changes):
    usual = {"build": llama, "rows": padded_rows(9), "global_batch_size": 6, "epochs": 1}
    return Job(**usual | {"max_grad_norm": 1.0} | changes)


def on_shared(backend, size, function, *args, sharing=2, **options):
    options = {"sequence_parallel_size": sharing, "global_batch_size": 6} | options
    return on_ranks(backend, size, function, *args, **options)


def sliced(strategy, rows):
    """One batch of all `rows`, as the loader hands it out."""
    return next(iter(strategy.prepare_loader(DataLoader([default_collate(rows)], batch_size=None))))
