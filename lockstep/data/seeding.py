"""Whose random numbers are drawn when: each rank's own outside windows, and inside them the micro-batch's."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.config import StrategyConfig
from lockstep.ranks.mesh import MeshDim, ParallelMesh
from lockstep.rng import (
    ForkedRng,
    RngState,
    capture_rng_state,
    derive_seed,
    fingerprints,
    restore_rng_state,
    seed_rngs,
)


@dataclasses.dataclass(eq=False)
class _SetAside:
    """The RNG state that a micro-batch has interrupted."""

    state: RngState


class Seeding:
    def __init__(self, mesh: ParallelMesh, config: StrategyConfig) -> None:
        self._mesh, self._device = mesh, mesh.comm.device
        self._seeds_micro_batches = config.global_batch_size is not None
        self._seed = config.seed
        self._windows = 0
        # Whether the ranks have compared their RNG states, and whether this one has made sure that its own differs.
        self._has_compared = self._has_diverged = False
        # From the last `survey`: torch's seed, and the RNGs whose state a lower data-parallel rank had too.
        self._surveyed: tuple[int, list[str]] | None = None
        self._set_aside: list[_SetAside] = []

    # When training starts

    def survey(self) -> None:
        """Prepare for a `before_call` that is not collective. Collective."""
        if not self._has_compared:
            self._surveyed = torch.initial_seed(), self._shared_with_lower_ranks()

    def before_call(self) -> None:
        """A model may be called on some ranks alone, so this can't ask the other data-parallel ranks."""
        if self._has_diverged or self._surveyed is None:
            return
        self._follow_first_rank(self._mesh.tensor, self._mesh.pipeline)
        seed, shared = self._surveyed
        if seed != torch.initial_seed() and self._mesh.data.rank:
            # Seeded since the survey, and as a rule alike on all ranks.
            shared = list(capture_rng_state(self._device))
        self._diverge(shared)

    def before_reading(self) -> None:
        """Collective."""
        if self._has_compared:
            return
        mesh = self._mesh
        mesh.comm.roll_call("reading the first batch")
        self._seed = mesh.comm.broadcast_object(self._run_seed())
        self._follow_first_rank(mesh.sequence, mesh.tensor, mesh.pipeline)
        self._diverge(self._shared_with_lower_ranks())
        self._has_compared = True

    def _run_seed(self) -> int:
        return torch.initial_seed() if self._seed is None else self._seed

    def _follow_first_rank(self, *dims: MeshDim) -> None:
        for comm in (dim.comm for dim in dims if dim.size > 1):
            restore_rng_state(comm.broadcast_object(capture_rng_state(self._device)), self._device)

    def _shared_with_lower_ranks(self) -> list[str]:
        everyone = self._mesh.comm.allgather_object(fingerprints(capture_rng_state(self._device)))
        *lower, mine = (
            everyone[ranks[0]] for ranks in self._mesh.ranks_by_batch()[: self._mesh.data.rank + 1]
        )
        return [name for name in mine if any(theirs.get(name) == mine[name] for theirs in lower)]

    def _diverge(self, names: list[str]) -> None:
        self._has_diverged = True
        if names:
            state = capture_rng_state(self._device)
            shared = {name: state[name] for name in names}
            seed_rngs(derive_seed(fingerprints(shared), self._mesh.rng_rank), self._device)
            fresh = capture_rng_state(self._device)
            restore_rng_state(state | {name: fresh[name] for name in names}, self._device)

    # Micro-batches

    def count_window(self) -> int:
        self._windows += 1
        return self._windows

    def for_micro_batch(self, window: int, sweep: int, place: int) -> ForkedRng | None:
        """`sweep` counts the passes over the window. None where windows differ with the world size."""
        if not self._seeds_micro_batches:
            return None
        return ForkedRng(derive_seed(self._seed, "micro-batch", window, sweep, place), self._device)

    @contextlib.contextmanager
    def drawing_from(self, rng: ForkedRng) -> Iterator[None]:
        """Unlike `rng.active()`, these may end in any order, as the generators that hold them do."""
        stack, own = self._set_aside, _SetAside(capture_rng_state(self._device))
        stack.append(own)
        rng.install()
        try:
            yield
        finally:
            if stack and stack[-1] is own:
                rng.state = capture_rng_state(self._device)
                restore_rng_state(stack.pop().state, self._device)
            elif own in stack:
                later = stack[stack.index(own) + 1]
                rng.state, later.state = later.state, own.state
                stack.remove(own)

    def close(self) -> None:
        if self._set_aside:
            restore_rng_state(self._set_aside[0].state, self._device)
            self._set_aside.clear()

    # Checkpoints

    @contextlib.contextmanager
    def own_state(self) -> Iterator[None]:
        """Inside, the global RNG state is this rank's own, even while a micro-batch is current."""
        if not self._set_aside:
            yield
            return
        rng = ForkedRng(0, self._device)
        rng.state = self._set_aside[0].state
        with rng.active():
            yield
        self._set_aside[0].state = rng.state

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._run_seed(),
            "windows": self._windows,
            "has_compared": self._has_compared,
            "has_diverged": self._has_diverged,
        }

    def load_state_dict(self, state: dict[str, Any] | None, step: int) -> None:
        """Without a `state`, the `step` serves as the count of windows."""
        if state is None:
            self._windows, self._has_diverged = step, True
        else:
            self._seed, self._windows = state["seed"], state["windows"]
            self._has_compared, self._has_diverged = state["has_compared"], state["has_diverged"]
