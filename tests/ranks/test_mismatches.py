"""Ranks that disagree, never arrive or die get an error that names them. Nothing hangs."""

import os
import signal
import tempfile
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lockstep
from lockstep.ranks import functional, local_sockets
from tests.support import models
from tests.support.ranks import DISTRIBUTED, FREED, SHARDED_WEIGHTS, on_ranks, running

X = torch.ones(2, 5)
# Long enough for a loaded machine to set up in, and short enough to wait for.
TIMEOUT = 6


def mismatch_of(call):
    with pytest.raises(lockstep.RankMismatchError) as caught:
        call()
    return str(caught.value)


@pytest.mark.default_cases("ddp", "fsdp", "zero2")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", DISTRIBUTED)
def test_ranks_in_different_calls_are_named_and_can_go_on(backend):
    def run(s):
        model, optimizer = s.prepare(models.mlp(), models.sgd)
        s.backward(model(X).sum(), model)
        is_odd = s.rank() == 1
        errors = [
            mismatch_of(lambda: s.broadcast_object(1) if is_odd else s.barrier()),
            mismatch_of(lambda: s.full_state_dict(model) if is_odd else s.step(optimizer)),
            mismatch_of(lambda: s.allreduce(torch.ones(1 + is_odd))),
        ]
        s.barrier()
        return errors

    for calls, step, shapes in on_ranks(backend, 3, run):
        assert "ranks 0, 2: in barrier; rank 1: in broadcast_object" in calls
        assert "ranks 0, 2: in step; rank 1: in full_state_dict" in step
        assert "rank 1: in allreduce (sum) of a cpu tensor (2,)" in shapes


@pytest.mark.parametrize("obstacle", [None, "listen", "introduce"])
def test_roll_calls_use_gloo_only_where_a_rank_cannot_reach_the_socket(obstacle, monkeypatch, tmp_path):
    introduce = local_sockets._introduce
    if obstacle == "listen":
        # No socket's path may be this long.
        (tmp_path / ("long" * 30)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 30)))
    if obstacle == "introduce":
        # Rank 2 has a file system of its own, as in a container.
        monkeypatch.setattr(
            local_sockets,
            "_introduce",
            lambda stack, path, rank: introduce(stack, path + "x" * (rank == 2), rank),
        )

    def run(s):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
            s.barrier()
        assert all_gather.called == bool(obstacle)
        assert s._training.comm.roll_call("test", [s.rank(), 0.1]) == [[0, 0.1], [1, 0.1], [2, 0.1]]
        return mismatch_of(lambda: s.broadcast_object(1) if s.rank() == 1 else s.barrier())

    for error in on_ranks("ddp", 3, run):
        assert "ranks 0, 2: in barrier; rank 1: in broadcast_object" in error


def test_a_rank_that_died_before_a_roll_call_is_named_on_every_other_rank(tmp_path, monkeypatch):
    def run(s):
        s.barrier()
        if s.rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        record_error(tmp_path / str(s.rank()), s.barrier)

    monkeypatch.setattr("lockstep.ranks.launch.GRACE_SECONDS", 60)
    with pytest.raises(lockstep.LockstepError, match="Rank 2 ended with exit code -9"):
        on_ranks("ddp", 3, run, timeout=TIMEOUT)
    assert all("rank 2: died or frozen" in (tmp_path / name).read_text() for name in "01")


@pytest.mark.also_freed
def test_different_configurations_models_and_optimizers_are_told_at_set_up():
    def run():
        rank = int(os.environ["RANK"])
        errors = [mismatch_of(lambda: lockstep.create_strategy(["ddp", "fsdp"][rank], seed=rank))]
        with running("fsdp") as s:
            errors.append(mismatch_of(lambda: s.prepare(models.mlp(outputs=3 + rank), models.sgd)))
            errors.append(mismatch_of(lambda: s.prepare(models.mlp(), [models.sgd, models.adamw][rank])))
            errors.append(
                mismatch_of(
                    lambda: s.prepare_eval(models.mlp()) if rank else s.prepare(models.mlp(), models.sgd)
                )
            )
        return errors

    for configs, shapes, optimizers, calls in lockstep.launch(run, 2):
        assert "backend (rank 0: 'ddp'; rank 1: 'fsdp')" in configs
        assert "seed (rank 0: 0; rank 1: 1)" in configs
        assert "3.weight (rank 0: (3, 7)" in shapes
        assert "rank 0: SGD; rank 1: AdamW" in optimizers
        assert "rank 0: in prepare; rank 1: in prepare_eval" in calls


def test_a_rank_that_never_arrives_is_named():
    def run():
        if os.environ["RANK"] == "0":
            return mismatch_of(lambda: lockstep.create_strategy("ddp", timeout=2))
        return None

    assert "rank 1: never arrived" in lockstep.launch(run, 2)[0]


def record_error(path, call):
    """`launch` raises for the rank that died, so the survivor leaves its error in a file."""
    path.write_text(mismatch_of(call))


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend",
    ["ddp", "zero3", *(pytest.param(b, marks=pytest.mark.full) for b in ("fsdp", "zero1", "zero2"))],
)
def test_a_rank_that_died_is_named(backend, tmp_path, monkeypatch):
    def run(s):
        model, optimizer = s.prepare(models.mlp(), models.sgd)
        s.barrier()
        if s.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        record_error(tmp_path / "error", lambda: (s.backward(model(X).sum(), model), s.step(optimizer)))

    monkeypatch.setattr("lockstep.ranks.launch.GRACE_SECONDS", 60)
    with pytest.raises(lockstep.LockstepError, match="Rank 1 ended with exit code -9"):
        on_ranks(backend, 2, run, timeout=TIMEOUT)
    assert "rank 1: died or frozen" in (tmp_path / "error").read_text()


@pytest.mark.full
def test_a_rank_that_died_is_named_from_inside_a_compiled_graph(tmp_path, monkeypatch):
    def run(s):
        dim = s.training.mesh.tensor
        layer = torch.compile(lambda x: functional.all_reduce(x, dim).sin(), backend="aot_eager")
        layer(X)
        s.barrier()
        if s.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        record_error(tmp_path / "error", dim.comm.inside("a forward pass")(lambda: layer(X)))

    monkeypatch.setattr("lockstep.ranks.launch.GRACE_SECONDS", 60)
    with pytest.raises(lockstep.LockstepError, match="Rank 1 ended with exit code -9"):
        on_ranks("ddp", 2, run, tensor_parallel_size=2)
    assert "rank 1: died or frozen" in (tmp_path / "error").read_text()


def test_a_models_own_error_is_not_taken_for_a_collectives_whatever_it_says():
    def fail(_):
        raise RuntimeError("The gloo dataset's connection timed out.")

    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        (loss := model(X).sum()).register_hook(fail)
        with pytest.raises(RuntimeError, match=r"^The gloo dataset"):
            s.backward(loss, model)

    on_ranks("ddp", 2, run)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend", ["fsdp", *(pytest.param(b, marks=pytest.mark.full) for b in DISTRIBUTED if b != "fsdp")]
)
def test_a_rank_inside_the_engines_collective_fails_with_the_same_diagnosis(backend, blocks_are_freed):
    def run(s):
        model, optimizer = s.prepare(models.mlp(), models.sgd)
        if s.rank() == 1:
            return mismatch_of(s.barrier)
        return mismatch_of(lambda: (s.backward(model(X).sum(), model), s.step(optimizer)))

    # Where blocks are freed, the ranks already meet as the call begins.
    places = ["a call of the model"] if blocks_are_freed else ["a forward pass", "backward"]
    for error in on_ranks(backend, 2, run, timeout=TIMEOUT):
        assert "rank 1: in barrier" in error
        assert any(f"rank 0: in {place}" in error for place in places)


def test_a_rank_that_stays_in_its_own_code_is_named(tmp_path):
    def run(s):
        s.barrier()
        if s.rank() == 1:
            return wait_for(tmp_path / "error")
        return record_error(tmp_path / "error", lambda: s.allreduce(X))

    on_ranks("ddp", 2, run, timeout=TIMEOUT)
    assert "rank 1: in its own code, after barrier" in (tmp_path / "error").read_text()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(models.Block(5, 0.0) for _ in range(2))

    def forward(self, x, order):
        return self.experts[order[1]](self.experts[order[0]](x))


@pytest.mark.parametrize("backend", FREED)
def test_a_new_order_of_blocks_on_one_rank_is_told_at_once(backend):
    def run(s):
        model, optimizer = s.prepare(Experts(), models.sgd)

        def update(order):
            s.backward(model(X, order).sum(), model)
            s.step(optimizer)
            s.zero_grad(optimizer)

        update((0, 1))
        return mismatch_of(lambda: update([(0, 1), (1, 0)][s.rank()]))

    # Waiting for this timeout would outlast the test's own.
    assert all("dynamic_graph=True" in error for error in on_ranks(backend, 2, run, timeout=3600))


class Heads(Experts):
    def forward(self, x):
        return [expert(x) for expert in self.experts]


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", SHARDED_WEIGHTS)
def test_the_losses_of_ranks_may_depend_on_different_blocks(backend):
    def run(s):
        with models.seeded(0):
            model, _ = s.prepare(Heads(), models.sgd)
        outputs = model(X)
        with pytest.raises(lockstep.ConfigError, match="no gradient"):
            s.backward(outputs[0].sum().detach(), model)
        s.backward(outputs[s.rank()].sum(), model)
        return [s.full_gradient(expert.up.weight) for expert in model.experts]

    with models.seeded(0):
        plain = Heads()
    (sum(output.sum() for output in plain(X)) / 2).backward()
    for gradients in on_ranks(backend, 2, run):
        torch.testing.assert_close(gradients, [expert.up.weight.grad for expert in plain.experts])
