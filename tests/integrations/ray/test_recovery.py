"""Workers and nodes of a real Ray die, and the run still ends with the weights of an unbroken one."""

import threading

import pytest

import lockstep
from lockstep.integrations.ray import create_trainer
from tests.integrations.ray import jobs
from tests.support.ray import on_driver, one_node, raylets, run_python
from tests.support.s3 import s3_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]


def fit(backend, notes, *, workers=2, storage=None, failures=0, **config):
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

    run = RunConfig(
        name="run",
        storage_path=storage or str(notes),
        failure_config=FailureConfig(max_failures=failures),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
    )
    result = create_trainer(
        jobs.train_fn,
        strategy=jobs.spec(backend),
        train_loop_config={"notes": notes, **config},
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=run,
    ).fit()
    return lockstep.read_state_dict(result.checkpoint), result.checkpoint.path


def saved_steps(names):
    return sorted(int(name.split("-")[1]) for name in names if name.startswith("step-"))


@pytest.mark.parametrize(("backend", "wait"), [("ddp", True), ("fsdp", False), ("zero3", True)])
def test_workers_killed_in_training_and_in_saving_resume_to_the_same_weights(backend, wait, tmp_path):
    def driver():
        with one_node():
            return fit(
                backend, tmp_path, failures=2, wait=wait, faults={3: "die in training", 5: "die in saving"}
            )

    weights, _ = on_driver(driver)
    jobs.assert_unbroken(weights)
    assert [(ranks[0]["backend"], ranks[0]["step"]) for ranks in jobs.starts(tmp_path)] == [
        (backend, step) for step in (0, 2, 4)
    ]
    # The half-written step 5 is gone.
    assert saved_steps(path.name for path in (tmp_path / "run").iterdir()) == [5, 6]


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_an_elastic_run_on_two_nodes_loses_one_and_resumes_at_another_size(backend, tmp_path):
    fault = "wait for the node to go"

    def driver():
        import ray

        with raylets(2, 1) as (cluster, nodes):

            def remove_node():
                jobs.wait_for((tmp_path / fault).exists)
                cluster.remove_node(nodes[1], allow_graceful=True)

            ray.init(cluster.address)
            threading.Thread(target=remove_node, daemon=True).start()
            return fit(backend, tmp_path, workers=(2, 3), failures=2, faults={3: fault})

    weights, _ = on_driver(driver)
    jobs.assert_unbroken(weights)
    before, after = jobs.starts(tmp_path)
    assert len({rank["node"] for rank in before}) == 2
    # Ray counts local ranks by address, and both nodes have the same.
    assert [rank["place"] for rank in before] == [[0, 3], [1, 3], [2, 3]]
    assert [(rank["backend"], rank["step"], rank["place"]) for rank in after] == [
        (backend, 2, [0, 2]),
        (backend, 2, [1, 2]),
    ]


def test_a_run_on_s3_saves_in_the_background_and_resumes(tmp_path):
    def driver(storage):
        with one_node():
            return fit(
                "fsdp", tmp_path, storage=storage, failures=1, wait=False, faults={4: "die in training"}
            )

    with s3_server() as server:
        bucket = server.bucket()
        endpoint = f"endpoint_override=127.0.0.1:{server.port}&scheme=http&region=us-east-1"
        weights, path = on_driver(driver, f"{bucket}/runs?{endpoint}")
        names = [name.rpartition("/")[2] for name in server.filesystem().ls(f"{bucket}/runs/run")]
        run_python("-m", "lockstep", "checkpoint", "verify", f"s3://{path}")
    jobs.assert_unbroken(weights)
    assert [ranks[0]["step"] for ranks in jobs.starts(tmp_path)] == [0, 3]
    assert saved_steps(names) == [5, 6]


def test_a_new_fit_on_another_backend_passes_over_a_damaged_checkpoint(tmp_path):
    def driver():
        with one_node():
            fit("fsdp", tmp_path)
            victim = next((tmp_path / "run").glob("step-00000006-*/*/rank00001-*.safetensors"))
            content = bytearray(victim.read_bytes())
            content[len(content) // 2 :] = bytes(255 - byte for byte in content[len(content) // 2 :])
            victim.write_bytes(content)
            return fit("ddp", tmp_path, workers=1)

    weights, _ = on_driver(driver)
    jobs.assert_unbroken(weights)
    assert [(ranks[0]["backend"], ranks[0]["step"]) for ranks in jobs.starts(tmp_path)] == [
        ("fsdp", 0),
        ("ddp", 5),
    ]
    assert saved_steps(path.name for path in (tmp_path / "run" / "set-aside").iterdir()) == [6]


def test_workers_go_on_from_snapshots_after_one_dies_with_its_machines_memory(tmp_path):
    def driver():
        with one_node():
            return fit(
                "fsdp", tmp_path, failures=1, memory=tmp_path / "memory", faults={5: "lose the machine"}
            )

    weights, _ = on_driver(driver)
    jobs.assert_unbroken(weights)
    assert [ranks[0]["step"] for ranks in jobs.starts(tmp_path)] in ([0, 3], [0, 4])
    assert not list((tmp_path / "memory").glob("*/*"))


def test_a_fit_that_does_not_resume_is_refused_and_one_that_goes_back_does_so_once(tmp_path):
    def driver():
        with one_node():
            fit("ddp", tmp_path, workers=1)
            with pytest.raises(
                Exception, match=r"resume\(handle\).*another RunConfig.*resume\(handle, step=0\)"
            ):
                fit("ddp", tmp_path, workers=1, forgets_resume=True)
            return fit("ddp", tmp_path, workers=1, back=0, failures=1, faults={3: "die in training"}, last=4)

    _, path = on_driver(driver)
    assert [ranks[0]["step"] for ranks in jobs.starts(tmp_path)] == [0, 0, 0, 2]
    assert "step-00000004" in path
    assert saved_steps(path.name for path in (tmp_path / "run").iterdir()) == [3, 4]
    kept = sorted((tmp_path / "run" / "set-aside").iterdir())
    assert saved_steps(path.name for path in kept) == [5, 6]
    jobs.assert_unbroken(lockstep.read_state_dict(kept[-1]))
    lockstep.checkpointing.clean_root(tmp_path / "run")
    assert not (tmp_path / "run" / "set-aside").exists()
