"""A small Llama job to watch, and the usual formula for its operations."""

import contextlib
import logging
import logging.handlers

import torch
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader

import lockstep
from tests.support import models

WIDTH, MLP_WIDTH, LAYERS = 16, 22, 2


def llama_flops(lengths, experts=0):
    """6 N for each token, and 12 L H Q T for attention, as in PaLM's paper. Each token goes to two experts."""
    attention = 2 * WIDTH * WIDTH + 2 * WIDTH * WIDTH // 2
    mlp = 3 * WIDTH * MLP_WIDTH * (2 if experts else 1) + WIDTH * experts
    weights = LAYERS * (attention + mlp) + WIDTH * models.VOCABULARY
    return sum(length * (6 * weights + 12 * LAYERS * WIDTH * length) for length in lengths)


def padded_rows(lengths, width=None):
    rows = []
    for length in lengths:
        mask = torch.arange(width or max(lengths)) < length
        ids = (torch.arange(len(mask)) * length % 20 + 1) * mask
        rows.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return rows


class Watched:
    def __init__(self, strategy, rows, model=None, **loading):
        self.strategy = strategy
        self.model, self.optimizer = strategy.prepare(model or models.tiny_llama(), models.sgd)
        self.loader = strategy.prepare_loader(DataLoader(rows, batch_size=2, **loading))

    def windows(self):
        return self.strategy.accumulate(self.loader, weight=lockstep.count_tokens)

    def update(self, window):
        self.strategy.forward_backward(window, lambda batch: self.model(**batch).loss)
        result = self.strategy.step(self.optimizer)
        self.strategy.zero_grad(self.optimizer)
        return result

    def epoch(self):
        return [self.update(window) for window in self.windows()]


@contextlib.contextmanager
def logged():
    """Yields a function that gives the messages so far."""
    handler, logger = logging.handlers.BufferingHandler(10_000), logging.getLogger("lockstep")
    logger.addHandler(handler)
    try:
        yield lambda: [record.getMessage() for record in handler.buffer]
    finally:
        logger.removeHandler(handler)


class Recording(GeneralTracker):
    name, requires_logging_directory, tracker, main_process_only = "recording", False, None, False

    def __init__(self):
        super().__init__()
        self.by_step = {}

    def log(self, values, step=None):
        self.by_step.setdefault(step, {}).update(values)
