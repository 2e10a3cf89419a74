"""Sequence parallelism. Its public functions are in `lockstep.sequence`."""
