"""Seeding, saving and forking the global RNG state of Python, NumPy and torch."""

import contextlib
import hashlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")

# By "python", "numpy", "torch" and "cuda".
RngState = dict[str, Any]


def derive_seed(*ingredients: object) -> int:
    """A 63-bit seed that depends on the ingredients alone, the same in every process and release."""
    digest = hashlib.blake2b(repr(ingredients).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def rank_seed(seed: int, rank: int) -> int:
    """The seed of one data-parallel rank's RNG. Rank 0 draws what a plain process would."""
    return seed if rank == 0 else derive_seed(seed, "rank", rank)


def seed_rngs(seed: int, device: torch.device = CPU) -> None:
    """Seed the host's RNGs, and that of `device`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def draw_seed() -> int:
    """From torch's global RNG."""
    return int(torch.randint(2**52, (), device="cpu"))


def capture_rng_state(device: torch.device = CPU) -> RngState:
    return {"python": random.getstate(), "numpy": np.random.get_state(), **capture_torch_rng_state(device)}


def restore_rng_state(state: RngState, device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    restore_torch_rng_state(state, device)


def capture_torch_rng_state(device: torch.device) -> RngState:
    """For each call of a model or a layer, where Python's and NumPy's would take too long."""
    state = {"torch": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore_torch_rng_state(state: RngState, device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def torch_rng_checksum(state: RngState) -> int:
    return zlib.crc32(torch.cat(list(state.values())).numpy().data)


def fingerprints(state: RngState) -> dict[str, int]:
    """A checksum of each RNG's state, the same in every process."""

    def as_bytes(part: Any) -> bytes:
        if isinstance(part, torch.Tensor | np.ndarray):
            return np.asarray(part).tobytes()
        if isinstance(part, tuple) and len(part) < 8:
            return b"".join(map(as_bytes, part))
        return np.array(part).tobytes() if isinstance(part, tuple) else repr(part).encode()

    return {name: zlib.crc32(as_bytes(part)) for name, part in state.items()}


@contextlib.contextmanager
def restoring_rng_state(device: torch.device = CPU) -> Iterator[None]:
    before = capture_rng_state(device)
    try:
        yield
    finally:
        restore_rng_state(before, device)


class ForkedRng:
    """Forks the global RNG state, for code that takes no `torch.Generator`."""

    def __init__(self, seed: int, device: torch.device = CPU) -> None:
        self._seed = seed
        self._device = device
        self.state: dict[str, Any] | None = None

    def install(self) -> None:
        if self.state is None:
            seed_rngs(self._seed, self._device)
        else:
            restore_rng_state(self.state, self._device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with restoring_rng_state(self._device):
            self.install()
            try:
                yield
            finally:
                self.state = capture_rng_state(self._device)


@contextlib.contextmanager
def torch_rng_of_rank(rank: int, device: torch.device) -> Iterator[None]:
    """Forks torch's RNG state for `rank` alone. It follows from the shared one, so a recomputation draws the same."""
    shared = capture_torch_rng_state(device)
    seed = torch_rng_checksum(shared) + rank + 1
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    fresh = torch_rng_checksum(capture_torch_rng_state(device))
    try:
        yield
    finally:
        was_used = torch_rng_checksum(capture_torch_rng_state(device)) != fresh
        restore_torch_rng_state(shared, device)
        if was_used:
            # Or else the next fork would repeat this one.
            draw_seed()
