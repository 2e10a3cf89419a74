"""Checkpoints behind fsspec URLs, on a real S3 server."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load
from typer.testing import CliRunner

import lockstep
from lockstep import CheckpointError, CheckpointManager, LockstepWarning
from lockstep.checkpointing import inspect_checkpoint, open_folder
from lockstep.checkpointing.storage import remote
from lockstep.cli.checkpoint import app
from tests.support import ROOT
from tests.support.checkpoints import Counting, counted_step
from tests.support.ranks import on_ranks
from tests.support.s3 import s3_server

s3fs = pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture
def root(server):
    server.set_faults()
    return f"{server.bucket()}/run"


@pytest.fixture
def options(server, monkeypatch):
    """The client's own retries are off, so those that are left are Lockstep's."""
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0.01, 0.01))
    return server.storage_options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


@pytest.mark.also_freed
def test_ranks_write_their_own_parts_and_another_backend_resumes(server, root, options):
    def run(strategy):
        job = Counting(strategy)
        checkpoints = CheckpointManager(job.handle, root, keep=2, storage_options=options, export=True)
        job.assert_at(checkpoints.resume())
        for _ in range(2):
            checkpoints.save(job.advance())
        checkpoints.wait()
        return checkpoints.latest()

    assert on_ranks("fsdp", 2, run) == [f"{root}/step-00000002"] * 2
    writes = [path for method, path, _ in server.set_faults() if method == "PUT"]
    assert any("rank00001-" in path for path in writes)
    assert writes[-1].endswith("step-00000002/manifest.json")
    [latest] = on_ranks("local", 1, run)
    assert counted_step(latest, storage_options=options) == 4
    store = server.filesystem()
    assert [name[-1] for name in store.ls(root)] == ["3", "4"]
    export = inspect_checkpoint(latest, storage_options=options)["export"]
    assert (load(store.cat(f"{export}/model.safetensors"))["vector"] == -10).all()


@pytest.mark.also_freed
def test_a_rank_reads_only_the_blocks_that_it_needs(server, root, options):
    def run(strategy, saves):
        model = strategy.prepare_eval(torch.nn.Embedding(2048, 2048))
        handle = strategy.create_checkpoint_handle(model)
        (handle.save if saves else handle.load)(root, storage_options=options)

    on_ranks("local", 1, run, True)
    server.set_faults()
    on_ranks("fsdp", 2, run, False)
    ranges = [wanted for _, path, wanted in server.set_faults() if path.endswith("-0000.safetensors")]
    spans = sorted(tuple(map(int, wanted.removeprefix("bytes=").split("-"))) for wanted in ranges)
    # 16 MiB behind a short header, in blocks of 4 MiB: only the block in the middle is read twice.
    assert [(start // 2**22, last // 2**22) for start, last in spans] == [(0, 2), (2, 4)]


def test_transient_errors_are_retried(strategy, server, root, options):
    job = Counting(strategy)
    checkpoints = CheckpointManager(job.handle, root, keep=1, storage_options=options)
    server.set_faults(busy_once=True)
    for _ in range(2):
        checkpoints.save(job.advance(), wait=True)
    job.advance()
    assert checkpoints.resume() == 2
    job.assert_at(2)
    uploads = [path for method, path, _ in server.set_faults() if method == "PUT"]
    assert min(map(uploads.count, uploads)) == 2


@pytest.mark.also_freed
def test_a_server_that_goes_away_in_mid_save_costs_only_that_save(server, root, options):
    def run(strategy):
        def set_faults(**faults):
            strategy.barrier()
            if strategy.is_coordinator():
                server.set_faults(**faults)
            strategy.barrier()

        job = Counting(strategy)
        job.handle.save(root, job.advance(), storage_options=options)
        # A save uploads a marker, a claim, four files for each rank, a hold, and the manifest.
        for writes in [0, 1, 2, 6, 10, 11]:
            set_faults(writes_before_outage=writes)
            job.handle.save(root, job.advance(), wait=False, storage_options=options)
            with pytest.raises(CheckpointError, match=f"Can't write {root}"):
                job.handle.wait()
            set_faults()
            job.assert_at(job.handle.load(root, storage_options=options))
            job.assert_at(1)
        job.handle.save(root, job.advance(), storage_options=options)

    on_ranks("fsdp", 2, run)
    assert counted_step(root, storage_options=options) == 2
    assert len(server.filesystem().find(root)) == 9


def test_resume_never_takes_a_failure_for_an_empty_folder(strategy, server, root, options):
    handle = Counting(strategy).handle

    def resume(url, **changes):
        return CheckpointManager(handle, url, storage_options=options | changes).resume()

    assert resume(root) == resume(server.bucket()) == 0
    with pytest.raises(CheckpointError, match="bucket"):
        resume("s3://misspelled/run")
    for faults in [{"denied": True}, {"writes_before_outage": -1}]:
        server.set_faults(**faults)
        with pytest.raises(CheckpointError, match=f"Can't list {root}"):
            resume(root)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(CheckpointError, match=f"Can't list {root}"):
            resume(root, endpoint_url=f"http://127.0.0.1:{not_listening.getsockname()[1]}")


def test_damage_on_the_server_is_named_and_passed_over(strategy, server, root, options):
    job, store = Counting(strategy), server.filesystem()
    checkpoints = CheckpointManager(job.handle, root, storage_options=options)
    for _ in range(3):
        checkpoints.save(job.advance(), wait=True)
    store.rm_file(store.find(f"{root}/step-00000003")[0])
    victim = store.find(f"{root}/step-00000002")[0]
    store.pipe(victim, store.cat(victim)[:-1] + b"?")
    with pytest.warns(LockstepWarning, match=r"DAMAGED.*safetensors is (missing|damaged)"):
        assert checkpoints.resume() == 1


def test_the_commands_take_urls_and_storage_options(strategy, server, root, options, tmp_path):
    job = Counting(strategy)
    CheckpointManager(job.handle, root, storage_options=options).save(job.advance(), wait=True)
    for command in [
        ["inspect", root],
        ["verify", root],
        ["export", root, str(tmp_path)],
        ["export", root, f"{root}/out"],
    ]:
        result = CliRunner().invoke(app, [*command, "--json", "--storage-options", json.dumps(options)])
        assert json.loads(result.stdout)["path"] == f"{root}/step-00000001"
    exported = server.filesystem().cat(f"{root}/out/model.safetensors")
    assert exported == (tmp_path / "model.safetensors").read_bytes()


def test_a_saves_requests_do_not_grow_with_the_history(strategy, server, root, options):
    job, counts = Counting(strategy), []
    for _ in range(8):
        CheckpointManager(job.handle, root, storage_options=options).save(job.advance(), wait=True)
        counts.append(len(server.set_faults()))
    assert len(set(counts[1:])) == 1, counts


def test_an_upload_that_fails_after_a_long_time_is_retried(strategy, server, root, options, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_WINDOW_SECONDS", 0.5)
    server.set_faults(busy_once=True, seconds=1)
    open_folder(root, options).write("file", [b"content"])
    server.set_faults()
    assert server.filesystem().cat(f"{root}/file") == b"content"


@pytest.mark.parametrize("max_shard_size", ["4GB", "40MB"])
def test_a_failed_export_leaves_the_old_one(strategy, server, root, options, monkeypatch, max_shard_size):
    monkeypatch.setattr(remote, "SINGLE_UPLOAD_BYTES", 2**20)
    folder = open_folder(root, options | {"default_block_size": 5 * 2**20})
    model = strategy.prepare_eval(torch.nn.Sequential(*(torch.nn.Embedding(2**13, 2**10) for _ in range(2))))
    store = server.filesystem()
    strategy.export(model, folder, max_shard_size=max_shard_size)
    before = store.cat(store.find(root))
    with strategy.edit(model):
        model[0].weight.zero_()
    server.set_faults(refused_part=2)
    with pytest.raises(CheckpointError, match="Can't write"):
        strategy.export(model, folder, max_shard_size=max_shard_size)
    server.set_faults()
    assert store.cat(store.find(root)) == before
    strategy.export(model, folder, max_shard_size=max_shard_size)
    after = store.cat(store.find(root))
    assert after.keys() == before.keys()
    assert not load(after[min(after)])["0.weight"].any()


@pytest.mark.parametrize("prefix", ["{root}", "file://{tmp_path}", "{tmp_path}"])
def test_a_name_may_contain_two_colons(strategy, server, root, prefix, tmp_path):
    job, path = Counting(strategy), prefix.format(root=root, tmp_path=tmp_path) + "/lr::3e-4"
    checkpoints = CheckpointManager(job.handle, path)
    checkpoints.save(job.advance())
    assert counted_step(checkpoints.latest()) == 1
    assert checkpoints.latest().endswith("/lr::3e-4/step-00000001")
    names = server.filesystem().ls(root) if path.startswith("s3") else map(str, tmp_path.iterdir())
    assert [name.rpartition("/")[2] for name in names] == ["lr::3e-4"]


@pytest.mark.full
def test_an_export_too_large_for_one_request_goes_up_in_parts(strategy, server, root):
    model = strategy.prepare_eval(torch.nn.Embedding(2**15, 2**10))
    strategy.export(model, root)
    assert [method for method, _, _ in server.set_faults()].count("PUT") > 1
    assert torch.equal(load(server.filesystem().cat(f"{root}/model.safetensors"))["weight"], model.weight)


EXITS_AT_ONCE = """
import sys, lockstep
from tests.support.checkpoints import Counting

job = Counting(lockstep.create_strategy("ddp", device="cpu"))
options = {"endpoint_url": sys.argv[2]}
lockstep.CheckpointManager(job.handle, sys.argv[1], storage_options=options).save(job.advance())
"""


@pytest.mark.full
def test_a_process_that_exits_normally_finishes_its_upload(server, root):
    # By name, as looking one up takes a thread pool, and those stop when the interpreter exits.
    words = [sys.executable, "-c", EXITS_AT_ONCE, root, f"http://localhost:{server.port}"]
    ending = subprocess.run(words, capture_output=True, text=True, cwd=ROOT)
    assert ending.returncode == 0, ending.stderr
    assert counted_step(f"{root}/step-00000001", storage_options=server.storage_options) == 1


@pytest.mark.parametrize("url", ["file://{}", "memory://{}", "dir://run::file://{}"])
def test_other_fsspec_urls_work(strategy, tmp_path, url):
    job = Counting(strategy)
    checkpoints = lockstep.CheckpointManager(job.handle, url.format(tmp_path), keep=1)
    assert checkpoints.resume() == 0
    for _ in range(2):
        checkpoints.save(job.advance())
    job.advance()
    assert checkpoints.resume() == 2
    job.assert_at(2)
    assert counted_step(checkpoints.latest()) == 2
