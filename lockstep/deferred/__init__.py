"""Building a model without holding its weights, so that `prepare` can fetch and shard them one at a time."""

from lockstep.deferred.context import deferring, not_deferring
from lockstep.deferred.tensor import Deferred

__all__ = ["Deferred", "deferring", "not_deferring"]
