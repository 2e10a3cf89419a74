"""Other libraries' loops on CUDA, against plain PyTorch on the same batches."""

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.transformers import with_lockstep
from tests.support import gpus, models
from tests.support.gpu_ranks import close_all, launch_on_gpus, on_gpus
from tests.support.parity import TOLERANCE, distance
from tests.support.ranks import backend_of

ROWS = 4
some_layouts = pytest.mark.parametrize(
    ("backend", "size"),
    [("fsdp", 2), *(pytest.param(*each, marks=pytest.mark.full) for each in [("ddp", 1), ("zero3", 2)])],
)


def plain(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        loss(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def regression():
    batch = default_collate(models.regression_rows(ROWS))
    return plain(models.mlp(), lambda model: models.regression_loss(model, batch))


@some_layouts
def test_an_accelerate_script_matches(backend, size, tmp_path):
    def run(strategy):
        accelerator, model = Accelerator(strategy=strategy), models.mlp()
        loader = DataLoader(models.regression_rows(ROWS), ROWS // size)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader
        )
        for batch in [*loader, *loader]:
            assert batch[0].is_cuda
            accelerator.backward(models.regression_loss(model, batch))
            accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return backend_of(strategy, model)

    assert on_gpus(backend, size, run)[0] == backend
    assert distance(lockstep.read_state_dict(tmp_path), regression()) <= TOLERANCE


@some_layouts
def test_a_trainer_matches(backend, size, tmp_path):
    transport = gpus.usual_transport(size)

    def run():
        settings = {
            "optim": "sgd",
            "learning_rate": 0.1,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0.3,
        }
        with lockstep.create_strategy(backend, process_group_backend=transport) as strategy:
            arguments = transformers.TrainingArguments(
                tmp_path, max_steps=2, per_device_train_batch_size=ROWS // size, report_to="none", **settings
            )
            trainer = with_lockstep(transformers.Trainer)(
                models.tiny_gpt2(), arguments, train_dataset=models.token_rows(ROWS), strategy=strategy
            )
            trainer.train()
            return backend_of(strategy, trainer.model), strategy.device.type

    assert launch_on_gpus(run, size)[0] == (backend, "cuda")
    batch = default_collate(models.token_rows(ROWS))
    expected = plain(models.tiny_gpt2(), lambda model: model(**batch).loss)
    assert distance(lockstep.read_state_dict(tmp_path / "checkpoint-2"), expected) <= TOLERANCE


@some_layouts
def test_fabric_matches(backend, size, tmp_path):
    pytest.importorskip("lightning")
    transport = gpus.usual_transport(size)

    def run():
        import lightning

        from lockstep.integrations.lightning import LockstepStrategy

        strategy = LockstepStrategy(backend, process_group_backend=transport)
        fabric = lightning.Fabric(accelerator="cuda", devices=size, strategy=strategy)
        fabric.launch()
        inner = models.mlp()
        model, optimizer = fabric.setup(inner, torch.optim.SGD(inner.parameters(), 0.1))
        loader = fabric.setup_dataloaders(DataLoader(models.regression_rows(ROWS), ROWS // size))
        for batch in [*loader, *loader]:
            assert batch[0].is_cuda
            fabric.backward(models.regression_loss(model, batch))
            fabric.clip_gradients(model, optimizer, max_norm=0.3)
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(tmp_path, {"model": model})
        return backend_of(lockstep.current_strategy(), inner)

    if size > gpus.count():
        pytest.skip("Lightning needs a GPU for each rank.")
    # Lightning leaves its process group and variables behind, so these ranks serve no other test.
    close_all()
    try:
        assert launch_on_gpus(run, size)[0] == backend
    finally:
        close_all()
    assert distance(lockstep.read_state_dict(tmp_path), regression()) <= TOLERANCE
