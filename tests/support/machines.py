"""Network namespaces that stand for machines."""

import contextlib
import os
import subprocess

import pytest

ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def two():
    """Their names. They have one cable between them, and no way out."""
    names = [f"lockstep-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("It needs iproute2, and the right to make network namespaces.")
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names
