"""Jobs whose losses are averaged over different things, and their updates on whole batches."""

import dataclasses
import functools

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import lockstep
from tests.support import models
from tests.support.parity import TOLERANCE, Job, distance, train, train_plain

CLASS_WEIGHTS = torch.tensor([1.0, 20.0, 0.0])


def labelled_rows(ignored=None, positions=(), count=29):
    """The first two rows make a batch with no weight."""
    with models.seeded(2):
        x, y = (
            torch.randn(count, *positions, 5),
            torch.multinomial(torch.tensor([5.0, 1, 2]), count * 4, True),
        )
        y = y[: x[..., 0].numel()].view(count, *positions)
        y[:2] = 2
        return list(zip(x, y if ignored is None else y.masked_fill(y == 2, ignored), strict=True))


def entropy(model, batch, **options):
    options = {key: value.to(batch[0].device) if key == "weight" else value for key, value in options.items()}
    return F.cross_entropy(model(batch[0]).movedim(-1, 1), batch[1], **options)


def classifying(rows, loss=entropy, **options):
    return Job(
        build=models.mlp, rows=rows, loss=functools.partial(loss, **options), weight=None, max_grad_norm=0.5
    )


def masked_lm():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    with models.seeded(0):
        config = transformers.BertConfig(
            vocab_size=models.VOCABULARY, max_position_embeddings=9, **sizes | rates
        )
        return transformers.BertForMaskedLM(config)


JOBS = {
    "a Llama's own loss": Job(build=models.tiny_llama, weight=None),
    "BERT's own loss": Job(build=masked_lm, weight=None),
    "count_tokens on BERT": Job(build=masked_lm, weight=lockstep.count_tokens),
    "count_labels on a Llama": Job(build=models.tiny_llama, weight=lockstep.count_labels),
    "a loss inside a model of one's own": Job(weight=None),
    "labels with no name": classifying(labelled_rows(-100)),
    "another ignore_index": classifying(labelled_rows(-1), ignore_index=-1),
    "class weights": classifying(labelled_rows(), weight=CLASS_WEIGHTS),
    "smoothing over positions": classifying(labelled_rows(7, (4,)), ignore_index=7, label_smoothing=0.2),
    "constant factors": classifying(labelled_rows(-100), lambda *given: 3 * entropy(*given) / 7 + 1),
    "nll_loss": classifying(labelled_rows(-100), lambda m, b: nn.NLLLoss()(m(b[0]).log_softmax(-1), b[1])),
    "a sum of means over samples": classifying(
        labelled_rows(), lambda m, b: entropy(m, b) + m(b[0]).square().mean()
    ),
    "a term for each sample": classifying(
        labelled_rows(), lambda m, b: torch.stack(list(map(F.cross_entropy, m(b[0]), b[1]))).mean()
    ),
}


def on_whole_batches(job):
    """Nothing is weighed: each update is one pass."""
    return train_plain(dataclasses.replace(job, weight=None), piece=job.global_batch_size)


def assert_as_on_whole_batches(run, job):
    plain = on_whole_batches(job)
    for field in ("weights", "losses", "norms"):
        assert distance(getattr(run, field), getattr(plain, field)) <= TOLERANCE, field


def train_all(strategy, how=train):
    return {name: how(strategy, job) for name, job in JOBS.items()}


def gradients_before_each_step(strategy, job, how=train):
    seen = []

    def read(model, _, strategy):
        first = next(model.parameters())
        is_readable = strategy is None or strategy.allow_clip_gradients()
        seen.append((first.grad.clone() if is_readable else strategy.full_gradient(first)).cpu())

    reading = dataclasses.replace(job, before_step=read)
    how(strategy, reading) if strategy else on_whole_batches(reading)
    return seen
