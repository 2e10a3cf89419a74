"""Telling whether all ranks went through a sharded model's blocks in the same order."""

import zlib


class Order:
    """A checksum of events. Ranks at different blocks of one size would exchange the wrong data with no error."""

    def __init__(self) -> None:
        self._checksum = 0

    def note(self, event: str, block: int) -> None:
        self._checksum = zlib.crc32(f"{event} {block}".encode(), self._checksum)

    def take(self) -> int:
        checksum, self._checksum = self._checksum, 0
        return checksum
