"""Which of Trainer's checkpoints to resume from, and whether Trainer would find its place in the data."""

from pathlib import Path
from typing import Any

from torch.utils.data import BatchSampler

from lockstep.checkpointing.foreign.layouts import has_optimizer, is_foreign
from lockstep.checkpointing.foreign.trainer_batches import Batches
from lockstep.checkpointing.numbered import by_number, is_complete, saved_at
from lockstep.errors import CheckpointError, CheckpointNotFoundError


class NoCheckpointError(CheckpointNotFoundError, ValueError):
    """Scripts catch Trainer's `ValueError`, and some go by its first words, to start afresh."""


def last_complete_checkpoint(root: Path, has_only_models: bool) -> str:
    for path in reversed(sorted(by_number(root, "checkpoint-"), key=saved_at)):  # noqa: C413
        # This file is written last.
        state = path / "trainer_state.json"
        is_finished = state.exists() and state.stat().st_size and is_complete(path)
        if is_finished and (has_only_models or not is_foreign(path) or has_optimizer(path)):
            return str(path)
    raise NoCheckpointError(
        f"No valid checkpoint found in output directory {root}: there is no complete checkpoint-N. Leave "
        "resume_from_checkpoint out."
    )


def require_checkpoint(path: Path) -> None:
    if not (path / "trainer_state.json").exists():
        raise NoCheckpointError(f"Can't find a valid checkpoint at {path}: it has no trainer_state.json.")


def require_same_place(saved: Batches, now: Batches, loader: Any, arguments: Any, step: int) -> None:
    """Trainer skips as many updates as were done, which must therefore have the samples that they had."""
    if saved != now and (cause := _what_moves_samples(saved, now, loader, arguments, step)):
        raise CheckpointError(
            f"The checkpoint was trained on a global batch of {saved}, and this run has {now}. Trainer finds its place "
            f"in the data by counting updates, so it would repeat or skip samples: {cause}. Or set "
            "ignore_data_skip=True to give up the place."
        )


def _what_moves_samples(saved: Batches, now: Batches, loader: Any, arguments: Any, step: int) -> str | None:
    if saved.global_size != now.global_size:
        return (
            "choose per_device_train_batch_size and gradient_accumulation_steps for a global batch of "
            f"{saved.global_size}"
        )
    # Accelerate wraps the batch sampler to shard it.
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    if sampler is not None and type(sampler) is not BatchSampler and saved.per_rank != now.per_rank:
        return f"{type(sampler).__name__} fills the batches, so keep their size of {saved.per_rank}"
    if arguments.train_sampling_strategy == "group_by_length" and saved.ranks != now.ranks:
        return f"group_by_length sorts within one rank's share of an update, so keep {saved.ranks} ranks"
    if arguments.dataloader_drop_last and hasattr(loader.dataset, "__len__"):
        before, after = (
            -(-(len(loader.dataset) // (each.per_rank * each.ranks)) // each.accumulation)
            for each in (saved, now)
        )
        if before != after and step >= min(before, after):
            return f"dataloader_drop_last made an epoch of {before} updates and now of {after}, so keep the batches"
    return None
