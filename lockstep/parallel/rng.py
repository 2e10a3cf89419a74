"""Keeping torch's RNG state equal on ranks that hold the same activations."""

import contextlib
import zlib
from collections.abc import Iterator

import torch

from lockstep.ranks.communicator import Communicator


def get_state(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def set_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[1], device)


def checksum_of(state: list[torch.Tensor]) -> int:
    return zlib.crc32(torch.cat(state).numpy().data)


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def draw_seed() -> int:
    return int(torch.randint(2**52, (), device="cpu"))


def align(comm: Communicator, call: str) -> None:
    """Give all ranks the first one's state, which a draw on the coordinator alone may have moved. Collective."""
    state = get_state(comm.device)
    if len({theirs for (theirs,) in comm.roll_call(call, [checksum_of(state)])}) > 1:
        set_state(comm.broadcast_object(state), comm.device)


@contextlib.contextmanager
def forked(rank: int, device: torch.device) -> Iterator[None]:
    """A stream for `rank` alone. It follows from the shared state, so that a recomputation draws the same."""
    shared = get_state(device)
    reseed(checksum_of(shared) + rank + 1, device)
    fresh = checksum_of(get_state(device))
    try:
        yield
    finally:
        was_used = checksum_of(get_state(device)) != fresh
        set_state(shared, device)
        if was_used:
            # Or else the next fork would repeat this one.
            draw_seed()
