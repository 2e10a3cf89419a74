"""Processes that a test starts, and ends."""

import contextlib
import multiprocessing
import os
import subprocess
import time

import psutil

from tests.support import ROOT


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never came about."
        time.sleep(0.02)


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in [parent, *parent.children(recursive=True)] if process.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@contextlib.contextmanager
def started(command, log, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    with (
        log.open("a") as output,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            kill_with_children(process)


@contextlib.contextmanager
def beside(function):
    """Runs `function(is_wanted)` in a forked process, which must then end by itself and with no error."""
    context = multiprocessing.get_context("fork")
    is_over = context.Value("b", False, lock=False)
    process = context.Process(target=function, args=(lambda: not is_over.value,))
    process.start()
    try:
        yield
        is_over.value = True
        process.join(120)
        assert process.exitcode == 0
    finally:
        process.kill()
        process.join()
