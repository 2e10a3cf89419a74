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


def capture_rng_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore_rng_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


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
