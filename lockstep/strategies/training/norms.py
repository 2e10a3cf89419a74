"""Norms of gradients that are sharded or replicated over the ranks."""

import math
from collections.abc import Iterable

import torch


def norm_term(
    shards: Iterable[tuple[torch.Tensor, int]], device: torch.device, order: float = 2.0
) -> torch.Tensor:
    """This rank's term of the sum of powers, or of the maximum, from gradient shards with their counts of replicas."""
    groups: dict[tuple[int, torch.device], list[torch.Tensor]] = {}
    for gradient, replicas in shards:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if values.numel():
            groups.setdefault((replicas, values.device), []).append(values)
    terms = []
    for (replicas, _), alike in groups.items():
        norm = torch.nn.utils.get_total_norm(alike, order).to(device, torch.float64, non_blocking=True)
        # The replicas of a shard together count it once.
        terms.append(norm if order == math.inf else norm**order / replicas)
    if len(terms) < 2:
        return terms[0] if terms else torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(terms).max() if order == math.inf else torch.stack(terms).sum()
