"""`lockstep check`."""

import json
import sys

import pytest

from lockstep import cli

JOBS = '''
import torch
from torch import nn
from torch.nn import functional as F


def build(middle=nn.Identity, loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), **more):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), middle(), nn.Tanh(), nn.Linear(6, 1))
    data = torch.utils.data.TensorDataset(torch.randn(27, 4), torch.randn(27, 1))
    return {"model": model, "data": torch.utils.data.DataLoader(data, 3, shuffle=True), "loss": loss, **more}


def with_dropout_and_statistics():
    return build(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5)))


class CountsCalls(nn.Module):
    """State that each rank keeps for itself."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + (self.calls > 4) * 0.5)


def stateful():
    return build(CountsCalls)


class Lookup(nn.Embedding):
    def forward(self, x):
        return x + super().forward((x[:, 0] > 0).long())


def sparse():
    return build(lambda: Lookup(2, 6, sparse=True), optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))


def blocks():
    job = build()
    job["model"] = nn.Sequential(*(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(3)))
    job["loss"] = lambda model, batch: F.mse_loss(model(batch[0]), batch[0])
    return job | {"tp_plan": {"*.0": "colwise", "*.2": "rowwise"}, "blocks_per_stage": [1, 2]}


def ragged():
    data = torch.utils.data.TensorDataset(torch.randn(27, 4), torch.arange(27) % 5 - 1)
    loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], ignore_index=-1)
    return {"model": nn.Linear(4, 4), "data": torch.utils.data.DataLoader(data, 3), "loss": loss}


def experts():
    from tests.support import model_parallel as jobs

    data = torch.utils.data.DataLoader(jobs.ragged_rows(), 2)
    return {"model": jobs.family("mixtral"), "data": data, "loss": jobs.trimmed_loss}


def misspelled():
    return build(optimiser=torch.optim.SGD)
'''


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    (tmp_path / "job.py").write_text(JOBS)
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["lockstep", "check", *arguments.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capfd.readouterr()
        return stop.value.code, output.out, output.err

    return run


@pytest.mark.also_freed
def test_a_sound_job_matches_on_every_backend(check):
    code, output, _ = check("job.py:build --json")
    report = json.loads(output)
    assert code == 0
    assert [(row["backend"], row["ranks"], row["verdict"]) for row in report["rows"]] == [
        ("local", 1, "match"),
        *((name, 2, "match") for name in ("ddp", "fsdp", "zero1", "zero2", "zero3")),
    ]
    assert 0 < report["floor"]["grad_norm"] < 1e-5


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("arguments", "backends"),
    [
        ("job.py:blocks --tensor-parallel-size 2 --backends fsdp", 1),
        ("job.py:blocks --pipeline-parallel-size 2 --backends ddp", 1),
        pytest.param("job.py:experts --expert-parallel-size 2", 5, marks=pytest.mark.full),
        pytest.param(
            "job.py:blocks --tensor-parallel-size 2 --pipeline-parallel-size 2 -b zero1",
            1,
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_job_is_checked_under_model_parallelism(check, arguments, backends):
    code, output, _ = check(f"{arguments} --json")
    report = json.loads(output)
    assert [(row["verdict"], row["detail"]) for row in report["rows"]] == [("match", "")] * backends
    assert "_parallel_size=2" in report["explanations"][-1]
    assert code == 0


def test_a_mismatch_names_the_first_parameter_and_fails(check):
    code, output, _ = check("job.py:stateful --backends ddp --ranks 1,2")
    assert code == 1
    assert "rounding floor" in output
    assert "ddp on 1:" not in output
    assert "ddp on 2: first parameter that diverges: 0.weight" in output
    assert "after update 2" in output


def test_with_no_weight_plain_pytorch_counts_labels_too(check):
    assert check("job.py:ragged --backends ddp")[0] == 0


@pytest.mark.also_freed
def test_dropout_and_batch_statistics_are_explained_and_are_no_mismatch(check):
    code, output, _ = check("job.py:with_dropout_and_statistics --backends fsdp")
    assert code == 0
    assert "Dropout in 1.1 was turned off" in output
    assert "Batch statistics in 1.0" in output
    code, output, _ = check("job.py:with_dropout_and_statistics --backends ddp --keep-dropout")
    assert code == 0
    assert "expected" in output


@pytest.mark.also_freed
def test_a_backend_that_refuses_the_job_fails_the_check_with_its_reason(check):
    code, output, _ = check("job.py:sparse --backends fsdp")
    assert code == 1
    assert "fsdp on 2: failed: ConfigError:" in output
    assert "sparse" in output.partition("ConfigError:")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job.py", "my_job.py:build"),
        ("other.py:build", "no file other.py"),
        ("job.py:biuld", "Did you mean 'build'?"),
        ("job.py:misspelled", "Did you mean 'optimizer'?"),
        ("job.py:build --backends fdsp", "Did you mean 'fsdp'?"),
        ("job.py:build --ranks two", "--ranks takes numbers"),
        ("job.py:blocks --tensor-parallel-size 2 --ranks 2,3", "must divide the number of ranks, which is 3"),
    ],
)
def test_bad_input_gets_a_clear_error(check, arguments, message):
    code, _, errors = check(arguments)
    assert code != 0
    assert message in " ".join(errors.split())
    assert "Traceback" not in errors
