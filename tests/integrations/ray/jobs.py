"""The job that the Ray tests run, with faults to order."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lockstep.integrations.ray import report, resume, snapshot
from tests.support.parity import TOLERANCE, Job, distance, train_plain
from tests.support.ranks import backend_of


def decay(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)


# Three updates an epoch, the last one short.
JOB = Job(max_grad_norm=0.5, scheduler=decay)
STEPS = 6


def spec(name, **options):
    return {"type": name, "global_batch_size": JOB.global_batch_size, "timeout": 300, **options}


def assert_unbroken(weights):
    assert distance(weights, train_plain(JOB).weights) <= TOLERANCE


def first_time(folder, event):
    try:
        Path(folder, event).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_next_data_file():
    """Once this rank's first file of a save is written, and so before the save is committed."""
    fsync = os.fsync

    def sync_then_die(descriptor):
        fsync(descriptor)
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"):
            die()

    os.fsync = sync_then_die


def wait_for(condition):
    deadline = time.monotonic() + 500
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def starts(folder):
    """What each worker noted when it had resumed, by attempt and rank."""
    return [json.loads(line) for line in Path(folder, "starts").read_text().splitlines()]


def train_fn(strategy, config):
    import ray.train

    notes = config["notes"]
    model, optimizer = strategy.prepare(JOB.build(), JOB.optimizer)
    scheduler = JOB.scheduler(optimizer)
    loader = strategy.prepare_loader(DataLoader(JOB.rows, batch_size=JOB.batch_size))
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    if "memory" in config:
        os.environ["LOCKSTEP_SNAPSHOT_DIR"] = f"{config['memory']}/{strategy.rank()}"
    step = 0 if config.get("forgets_resume") else resume(handle, config.get("back"))
    everyone = strategy.allgather_object(
        {
            "step": step,
            "backend": backend_of(strategy, model),
            "place": [strategy.local_rank(), strategy.local_size()],
            "node": ray.get_runtime_context().get_node_id(),
        }
    )
    if strategy.is_coordinator():
        with open(Path(notes, "starts"), "a") as file:
            print(json.dumps(everyone), file=file)

    for _ in range(loader.epoch, JOB.epochs):
        for window in strategy.accumulate(loader, weight=JOB.weight):
            fault = config.get("faults", {}).get(step + 1)
            if fault:
                # The restart is then from the step before, whatever the timing.
                ray.train.get_all_reported_checkpoints()
                strategy.barrier()
                fault = strategy.rank() == strategy.size() - 1 and first_time(notes, fault) and fault
            for batch in window:
                loss = JOB.loss(model, batch)
                if fault == "lose the machine":
                    shutil.rmtree(os.environ["LOCKSTEP_SNAPSHOT_DIR"], ignore_errors=True)
                if fault in ("die in training", "lose the machine"):
                    die()
                if fault == "wait for the node to go":
                    wait_for(lambda: False)
                strategy.backward(loss, model)
            result = strategy.step(optimizer, max_grad_norm=JOB.max_grad_norm)
            strategy.zero_grad(optimizer)
            scheduler.step()
            step += 1
            if fault == "die in saving":
                die_at_next_data_file()
            metrics = {"loss": result.loss, "score": torch.tensor(-abs(step - 2))}
            if "memory" in config:
                snapshot(handle, step)
            if "memory" not in config or step == STEPS:
                report(handle, step, metrics, wait=config.get("wait", True))
            if step == config.get("last"):
                return step
    return step
