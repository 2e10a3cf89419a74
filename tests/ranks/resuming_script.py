"""A job that resumes, saves each step, and leaves notes for the test that started it.

    python -m tests.ranks.resuming_script FOLDER LAST_STEP [TIMEOUT]

With LOCKSTEP_SNAPSHOT_DIR set, it saves only the last step, and takes a snapshot of the others.
After each save it writes `<step>-of-<size>-by-<rank>` with its process id, and waits while `pause-at-<step>` exists.
"""

import os
import sys
import time
from pathlib import Path

import lockstep
from tests.support.checkpoints import Counting


def main(folder, last, timeout=60):
    folder = Path(folder)
    with lockstep.create_strategy("fsdp", device="cpu", timeout=float(timeout)) as strategy:
        job = Counting(strategy)
        checkpoints = lockstep.CheckpointManager(job.handle, folder / "run", keep=2)
        job.assert_at(step := checkpoints.resume())
        (folder / f"resumed-{step}-of-{strategy.size()}").touch()
        while step < int(last):
            step = job.advance()
            if "LOCKSTEP_SNAPSHOT_DIR" in os.environ and step < int(last):
                checkpoints.snapshot(step)
                checkpoints.wait()
            else:
                checkpoints.save(step, wait=True)
            note = folder / f"{step}-of-{strategy.size()}-by-{strategy.rank()}"
            note.with_suffix(".new").write_text(str(os.getpid()))
            note.with_suffix(".new").rename(note)
            while (folder / f"pause-at-{step}").exists():
                time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
