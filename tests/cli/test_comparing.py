"""`lockstep checkpoint average`, `diff` and `clean`, and what `import` refuses."""

import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import lockstep
from lockstep.cli.checkpoint import app
from tests.support.checkpoints import Counting, counting
from tests.support.ranks import on_ranks


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(result.stdout) | {"code": result.exit_code}


def test_an_average_is_the_mean_of_the_weights_with_the_last_integers(strategy, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.checkpointing.comparing.CHUNK", 7)
    states = []
    for step in (3, 1, 2):
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5))
        model[1].num_batches_tracked += step
        states.append({key: value.clone() for key, value in model.state_dict().items()})
        handle = strategy.create_checkpoint_handle(strategy.prepare_eval(model))
        handle.save(tmp_path / str(step), step)
    sources = [tmp_path / name for name in "312"]
    assert command("average", *sources, tmp_path / "mean")["step"] == 3
    found = lockstep.read_state_dict(tmp_path / "mean")
    assert found.pop("1.num_batches_tracked") == 3
    torch.testing.assert_close(found, {key: sum(state[key] for state in states) / 3 for key in found})
    assert handle.load(tmp_path / "mean") == 3
    Counting(strategy).handle.save(tmp_path / "other")
    assert (
        "holds another model" in command("average", *sources, tmp_path / "other", tmp_path / "new")["error"]
    )
    # As when the destination is forgotten.
    assert "would replace" in command("average", *sources)["error"]
    assert "Name the checkpoints" in command("average", tmp_path / "new")["error"]
    assert not (tmp_path / "new").exists()


@pytest.mark.also_freed
def test_a_diff_sees_through_the_sharding_and_measures_what_differs(tmp_path):
    def sharded(strategy):
        job = Counting(strategy)
        job.handle.save(tmp_path / "sharded", job.advance())

    on_ranks("fsdp", 2, sharded)
    with counting(tmp_path / "run") as job:
        job.save_each(1, 2)
    same = command("diff", tmp_path / "sharded", tmp_path / "run" / "step-00000001", "--exit-code")
    assert (same["identical"], same["compared"], same["code"]) == (True, 4, 0)
    other = command("diff", tmp_path / "sharded", tmp_path / "run", "--exit-code")
    found = {(each["part"], each["name"]): each.get("max_abs") for each in other["differences"]}
    assert (found["model", "matrix"], found["optimizer", "vector/momentum_buffer"], other["code"]) == (
        2,
        1,
        1,
    )
    assert ("counter", ".state") in found
    table = CliRunner().invoke(app, ["diff", str(tmp_path / "sharded"), str(tmp_path / "run")]).stdout
    assert ["model", "matrix", "2", "2"] in [line.split() for line in table.splitlines()]


def test_clean_names_what_it_removes(tmp_path):
    with counting(tmp_path) as job:
        job.save_each(1, 2)
        job.checkpoints.resume(step=1)
        job.save_each(3)
    assert command("clean", tmp_path)["set_aside"] == ["step-00000002"]
    assert "There is no folder" in command("clean", tmp_path / "typo")["error"]


WEIGHTS = {"weight": torch.ones(2)}


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        ({"model": WEIGHTS, "step": -1}, "a step is a whole number"),
        ({"model": WEIGHTS, "step": 2**70}, "a step is a whole number"),
        ({"model": WEIGHTS, "step": torch.ones(2)}, "Can't read"),
        ({"model": WEIGHTS, 3: "three"}, "its key 3 can't name"),
        ({"model": {0: torch.ones(2)}}, "its key 0 can't name"),
        ({0: torch.ones(2)}, "its key 0 can't name"),
        ({"model": {".state": torch.ones(2)}}, "can't name"),
        ({"step": -1}, "neither a model nor an optimizer"),
        ([torch.ones(2)], "holds a list"),
    ],
)
def test_import_refuses_what_no_checkpoint_can_hold(saved, complaint, tmp_path):
    torch.save(saved, tmp_path / "old.pt")
    assert complaint in command("import", tmp_path / "old.pt", tmp_path / "new")["error"]
    assert not (tmp_path / "new").exists()
