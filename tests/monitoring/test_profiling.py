"""`profile()` writes each rank's trace with Lockstep's spans, and a short table."""

import contextlib
import io
import json

import pytest

import lockstep
from tests.support.monitoring import Watched, padded_rows
from tests.support.ranks import every_way, on_ranks


@every_way("fsdp-tight")
def test_each_rank_writes_a_trace_with_phases_and_collectives(backend, tmp_path):
    (tmp_path / "file").touch()

    def run(strategy):
        job = Watched(strategy, padded_rows([8] * 8))
        with contextlib.redirect_stdout(printed := io.StringIO()), strategy.profile(tmp_path / "traces"):
            job.epoch()
            strategy.create_checkpoint_handle(job.model).save(tmp_path / "saved")
        for wrong in (None, "s3://bucket/traces", tmp_path / "file" / "traces"):
            with pytest.raises(lockstep.ConfigError, match="profile"), strategy.profile(wrong):
                pass
        return printed.getvalue()

    printed = on_ranks(backend, 2, run, global_batch_size=4)
    assert printed[1:] in ([], [""])
    assert printed[0] == (tmp_path / "traces" / "rank0.txt").read_text()
    for rank in range(len(printed)):
        (trace,) = (tmp_path / "traces").glob(f"rank{rank}.*.pt.trace.json")
        names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
        assert {
            f"lockstep::{name}" for name in ("data", "forward", "backward", "step", "checkpoint")
        } <= names
        assert ("lockstep::collective: accumulate" in names) == (backend != "local")
        lines = (tmp_path / "traces" / f"rank{rank}.txt").read_text().splitlines()
        assert lines[0].startswith(f"Rank {rank}, 2 updates.")
        shares = [int(line.split("|")[3].strip(" %")) for line in lines if "%" in line]
        assert (len(shares), sum(shares)) == (6, pytest.approx(100, abs=3))
        operators = [line.split("|")[1].strip() for line in lines[-8:]]
        assert all(any(name.startswith(operator) for name in names) for operator in operators)
        assert len(lines) < 25
