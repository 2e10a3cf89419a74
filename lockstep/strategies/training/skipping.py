"""Updates that change nothing: saying why, and ending a job that makes only such."""

import logging
import math
import weakref
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from lockstep.errors import LockstepError, abridge
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.training.losses import UpdateLosses

logger = logging.getLogger("lockstep")

NO_WEIGHT = "No micro-batch of the update had any weight, or none gave a gradient."


def explain_skip(
    comm: Communicator,
    call: str,
    losses: UpdateLosses,
    names: Sequence[str],
    gradients: Sequence[torch.Tensor | None],
    scale: float,
) -> str:
    """Why the gradient norm is not finite. The coordinator logs it. Collective."""
    everyone = comm.exchange(f"{call}, explaining a skip", (losses.first_not_finite(), _worst(gradients)))
    if bad := [(rank, *loss) for rank, (loss, _) in enumerate(everyone) if loss]:
        (rank, number, value), *others = bad
        reason = f"The loss of micro-batch {number} on rank {rank} is {value}"
        if others:
            reason += f", and {abridge(f'that of micro-batch {n} on rank {r} is {v}' for r, n, v in others)}"
    else:
        largest, index = max((worst for _, worst in everyone), key=lambda worst: (worst[0], -worst[1]))
        reason = f"The gradient of {names[index]} is not finite, though every loss is"
        if largest < math.inf:
            reason = f"The gradient of {names[index]} reaches {largest:.3g}, so that the norm is not finite"
    reason += "." if scale == 1 else f" (loss scale {scale:g})."
    if comm.rank == 0:
        logger.warning("Skipped an update. %s", reason)
    return reason


def _worst(gradients: Sequence[torch.Tensor | None]) -> tuple[float, int]:
    """The largest magnitude in these shards, with inf for NaN, and the first one that has it."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, gradient in enumerate(gradients):
        values = gradient.coalesce().values() if gradient is not None and gradient.is_sparse else gradient
        if values is not None and values.numel():
            by_device.setdefault(values.device, {})[index] = values.norm(math.inf).double()
    found = [
        (math.inf if math.isnan(size) else size, index)
        for sizes in by_device.values()
        for index, size in zip(sizes, torch.stack(list(sizes.values())).tolist(), strict=True)
    ]
    return max(found, key=lambda each: (each[0], -each[1]), default=(0.0, 0))


class SkipLimit:
    """Counts each optimizer's skips in a row. The counts are equal on all ranks."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit or math.inf
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def record(self, optimizer: Optimizer, reason: str | None, *, is_seeking_scale: bool) -> None:
        if reason == NO_WEIGHT or (reason and is_seeking_scale):
            return
        count = self._counts.pop(optimizer, 0) + 1
        if reason and count >= self._limit:
            raise LockstepError(
                f"Skipped {count} update{'s' * (count > 1)} in a row, so the model is not learning. {reason} Look at "
                "that batch, lower the learning rate, or go back to a checkpoint. To go on regardless, pass "
                "max_skipped_updates=None to create_strategy."
            )
        if reason:
            self._counts[optimizer] = count
