"""`bf16=True` rounds in other places than the real Trainer does, and learns the same."""

import pytest
import torch
import transformers

from tests.integrations.jobs import SETTINGS
from tests.integrations.transformers.runs import build, run
from tests.support import models

pytestmark = pytest.mark.full


def progressions():
    """Rows with a rule to learn: each goes up by a step of its own."""
    with models.seeded(0):
        starts, steps = torch.randint(models.VOCABULARY, (512, 1)), torch.randint(1, 4, (512, 1))
    return [
        {"input_ids": row, "labels": row} for row in (starts + steps * torch.arange(9)) % models.VOCABULARY
    ]


def losses(backend, folder, seed):
    settings = {"bf16": True, "max_steps": 300, "logging_steps": 30, "save_strategy": "no", "seed": seed}
    settings |= {"optim": "adamw_torch", "learning_rate": 3e-3, "per_device_train_batch_size": 8}
    settings |= {"gradient_accumulation_steps": 1}
    trainer = build(
        transformers.Trainer,
        backend,
        model=models.tiny_llama(),
        args=transformers.TrainingArguments(folder, **SETTINGS | settings),
        train_dataset=progressions(),
    )
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def test_over_300_updates_the_curve_is_nearer_to_the_real_one_than_that_of_another_order_of_the_data(
    tmp_path,
):
    real, other_order = (run(losses, None, tmp_path, seed, ranks=1) for seed in (0, 1))
    found = run(losses, "fsdp", tmp_path, 0, ranks=1)
    gap, noise = (float((curve - real).abs().max()) for curve in (found, other_order))
    print(f"loss {real[0]:.3f} to {real[-1]:.3f}; largest gap {gap:.4f}, and between two seeds {noise:.4f}")
    assert real[-1] < real[0] / 2
    assert gap < noise


def test_the_forward_pass_is_that_of_a_bf16_copy_of_the_model_under_autocast(tmp_path):
    rows = progressions()[:2]

    def logits(backend, folder):
        arguments = transformers.TrainingArguments(folder, **SETTINGS | {"bf16": True})
        return (
            build(transformers.Trainer, backend, model=models.tiny_llama(), args=arguments)
            .predict(rows)
            .predictions
        )

    real, found = (run(logits, backend, tmp_path, ranks=1).tolist() for backend in (None, "fsdp"))
    model, ids = models.tiny_llama(), torch.stack([row["input_ids"] for row in rows])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert real == model(ids).logits.tolist()
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        assert found == model(ids).logits.tolist() != real
