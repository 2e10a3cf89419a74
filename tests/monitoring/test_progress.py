"""The bar in a real pseudo-terminal and a real notebook kernel, and its plain lines in a log."""

import contextlib
import io
import os
import pty
import re
import sys
import termios

import pytest

import lockstep
from tests.support import ROOT
from tests.support.monitoring import Watched, padded_rows
from tests.support.ranks import on_ranks, running

FIGURES = r"loss \d\.\d+  grad norm \S+  \S+ tokens/s  MFU \d+%  \d+\.\d GB"
ROWS = padded_rows([8] * 24)


def test_a_log_gets_plain_lines_from_the_coordinator_that_are_right_after_a_resume(tmp_path):
    def run(strategy, resumes):
        job = Watched(strategy, ROWS)
        handle = strategy.create_checkpoint_handle(job.model, optimizer=job.optimizer, loader=job.loader)
        with contextlib.redirect_stderr(log := io.StringIO()):
            if resumes:
                handle.load(tmp_path)
                # The rest of the second epoch, and then a third as a part of the whole run.
                results = list(map(job.update, strategy.progress(job.windows())))
                results += map(job.update, strategy.progress(job.windows(), total=20))
                assert f"loss {results[-1].loss:#.4g}" in log.getvalue() or strategy.rank()
            else:
                job.epoch()
                # It is not collective.
                for number, window in enumerate(
                    job.windows() if strategy.rank() else strategy.progress(job.windows())
                ):
                    job.update(window)
                    if number == 1:
                        break
                handle.save(tmp_path)
        return log.getvalue().splitlines()

    def counts(lines):
        return [re.fullmatch(rf"update (\S+)  {FIGURES}  \d:\d\d:\d\d left", line)[1] for line in lines]

    options = {"global_batch_size": 4, "peak_flops": 1e9}
    first, others = on_ranks("fsdp", 2, run, False, **options)
    assert (counts(first), others) == (["1/6", "2/6"], [])
    assert counts(on_ranks("local", 1, run, True, **options)[0]) == ["3/6", "6/6", "13/20", "18/20"]


def test_any_iterable_comes_through_and_bad_arguments_are_refused(strategy, capsys):
    assert list(strategy.progress(iter("abc"))) == ["a", "b", "c"]
    assert list(strategy.progress([])) == []
    assert capsys.readouterr().err.splitlines() == ["update 1", "update 3"]
    for wrong in [(3,), ([], -1), ([], 2.5)]:
        with pytest.raises(lockstep.ConfigError, match="progress"):
            strategy.progress(*wrong)


@pytest.mark.parametrize("columns", [80, 30])
def test_a_terminal_gets_a_bar_that_fits_with_prints_above_it(columns):
    def run():
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, columns))
        for descriptor in (0, 1, 2):
            os.dup2(terminal, descriptor)
        sys.stdout, sys.stderr = (os.fdopen(n, "w", encoding="utf-8", closefd=False) for n in (1, 2))
        for name in ("COLUMNS", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
            os.environ.pop(name, None)
        os.environ["TERM"] = "xterm-256color"
        with running("local", global_batch_size=8, peak_flops=1e9) as strategy:
            job = Watched(strategy, ROWS)
            for window in strategy.progress(job.windows()):
                job.update(window)
                print("a line")
        print("the end", flush=True)
        written = b""
        while b"the end" not in written:
            written += os.read(screen, 2**16)
        return written.decode()

    (written,) = lockstep.launch(run, 1)
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", written))
    assert lines.count("a line") == 3
    assert max(map(len, lines)) <= columns
    last = max(number for number, line in enumerate(lines) if line.startswith("update"))
    assert re.fullmatch(r"update 3/3 (━+ )?0:00:00 left *", lines[last])
    assert re.match(FIGURES.replace("  ", " +"), " ".join(lines[last + 1 :]))
    assert columns < 80 or ("━" * 50 in lines[last] and lines[last + 2] == "the end")


NOTEBOOK = """
import torch, lockstep
with lockstep.create_strategy("local", device="cpu") as strategy:
    model, optimizer = strategy.prepare(torch.nn.Linear(2, 1), lambda m: torch.optim.SGD(m.parameters()))
    for window in strategy.progress(strategy.accumulate([torch.ones(3, 2)] * 4)):
        strategy.forward_backward(window, lambda x: model(x).mean())
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
"""


@pytest.mark.full
def test_a_notebook_gets_one_output_that_is_updated(tmp_path):
    from jupyter_client import KernelManager

    manager, messages = KernelManager(transport="ipc", ip=str(tmp_path / "kernel")), []
    paths = os.pathsep.join([str(ROOT), *sys.path])
    manager.start_kernel(env=os.environ | {"PYTHONPATH": paths, "IPYTHONDIR": str(tmp_path)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(NOTEBOOK, timeout=300, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    outputs = [message for message in messages if message["msg_type"] not in ("status", "execute_input")]
    assert [each["msg_type"] for each in outputs] == ["display_data"] + ["update_display_data"] * (
        len(outputs) - 1
    )
    assert all(words in outputs[-1]["content"]["data"]["text/html"] for words in ("update 4/4", "samples/s"))
