"""A run that another library began and saved goes on in Lockstep, at another world size, as it would have there."""

import json
import os
import shutil
import warnings

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import default_collate
from typer.testing import CliRunner

import lockstep
from lockstep.checkpointing import import_checkpoint
from lockstep.cli.checkpoint import app
from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import on_ranks, running
from tests.support.s3 import s3_server

ROWS = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in models.token_rows(24)]
STOP, END = 2, 4


def build():
    """Tied, with a frozen matrix, a scalar and a buffer."""
    return models.tiny_lm()


def adamw(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3, weight_decay=0.1)


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)


def batch_of(step):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return default_collate(ROWS[6 * step : 6 * step + 6][rank::size])


def plain_loop(model, optimizer, scheduler, save, backward=torch.Tensor.backward):
    for step in range(END):
        backward(model(**batch_of(step)))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step + 1 == STOP:
            save()
    return probe(model)


def probe(model):
    with torch.no_grad():
        return model(ROWS[0]["input_ids"][None])


def allow_deepspeed_on_cpus():
    import deepspeed

    os.environ["LOCAL_SIZE"] = "2"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def deepspeed_run(folder, stage, **zero):
    import deepspeed

    allow_deepspeed_on_cpus()
    deepspeed.init_distributed("gloo")
    model = build()
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage} | zero,
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adamw(model), lr_scheduler=schedule, config=config
    )
    for step in range(END):
        engine.backward(engine(**batch_of(step)))
        engine.step()
        if step + 1 == STOP:
            engine.save_checkpoint(folder)
    return probe(engine)


def dcp_run(folder, as_torchtitan=False):
    dist.init_process_group("gloo")
    model = build()
    for block in model.blocks:
        fully_shard(block)
    # FSDP takes no scalar, and then nothing would average its gradient.
    model.temperature.register_hook(lambda gradient: dist.all_reduce(total := gradient / 2) or total)
    fully_shard(model, ignored_params={model.temperature})
    scheduler = schedule(optimizer := adamw(model))

    def save():
        options = StateDictOptions(flatten_optimizer_state_dict=as_torchtitan)
        weights, state = get_state_dict(model, optimizer, options=options)
        saved = {"model": weights, "optim": state, "step": STOP}
        if as_torchtitan:
            saved = weights | {"optimizer": state, "train_state": {"step": STOP, "ntokens_seen": 99}}
            saved["dataloader"] = {"dp_rank_0": b"pickled", "world_size": 2}
        dcp.save(saved | {"lr_scheduler": scheduler.state_dict()}, checkpoint_id=folder)

    return plain_loop(model, optimizer, scheduler, save)


def without_scalar():
    model = build()
    model.temperature = torch.nn.Parameter(model.temperature.detach().view(1))
    return model


def accelerate_run(folder, engine, kind=None):
    state, plugins = accelerate.PartialState(cpu=True), {}
    if engine == "fsdp":
        state.distributed_type = accelerate.DistributedType.MULTI_GPU
        plugins["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=kind
        )
        accelerate.PartialState.wait_for_everyone = lambda self: dist.barrier()
    elif engine == "deepspeed":
        allow_deepspeed_on_cpus()
        config = {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": kind},
        }
        plugins["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(config | {"gradient_accumulation_steps": 1})
    accelerator = accelerate.Accelerator(cpu=not plugins, step_scheduler_with_optimizer=False, **plugins)
    assert str(accelerator.distributed_type.value).lower() == {"ddp": "multi_cpu"}.get(engine, engine)
    model = without_scalar() if engine == "fsdp" else build()
    model, optimizer, scheduler = accelerator.prepare(model, optimizer := adamw(model), schedule(optimizer))
    return plain_loop(
        model, optimizer, scheduler, lambda: accelerator.save_state(folder), accelerator.backward
    )


def trainer_run(folder):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**batch_of(self.state.global_step))

    # Trainer writes a plain module as safetensors, which takes no tied weights.
    model = untied()
    settings = {
        "max_steps": END,
        "save_steps": STOP,
        "max_grad_norm": 0,
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(folder.parent / "trainer", use_cpu=True, **settings)
    trainer = Own(
        model, arguments, train_dataset=ROWS, optimizers=(optimizer := adamw(model), schedule(optimizer))
    )
    trainer.train()
    if arguments.should_save:
        shutil.copytree(folder.parent / "trainer" / f"checkpoint-{STOP}", folder)
    return probe(model)


class Lit(models.TinyLM, lightning.LightningModule):
    def training_step(self, _):
        return self(**batch_of(self.global_step))

    def configure_optimizers(self):
        optimizer = adamw(self)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"},
        }


def lightning_run(path):
    with models.seeded(0):
        model = Lit()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        path.parent, "{step}", every_n_train_steps=STOP, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_steps=END, callbacks=saving, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(99)))
    if trainer.is_global_zero:
        (path.parent / f"step={STOP}.ckpt").rename(path)
    return probe(model)


def untied():
    model = build()
    model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
    return model


# The run, the model, the step that the files tell, and whether they name the optimizer's parameters.
PEERS = {
    "zero1": (lambda path: deepspeed_run(path, 1), build, STOP, True),
    "zero2": (lambda path: deepspeed_run(path, 2, round_robin_gradients=True), build, STOP, True),
    "zero3": (lambda path: deepspeed_run(path, 3, sub_group_size=100), build, STOP, True),
    "dcp": (dcp_run, build, STOP, True),
    "accelerate-ddp": (lambda path: accelerate_run(path, "ddp"), build, 0, False),
    "accelerate-fsdp": (
        lambda path: accelerate_run(path, "fsdp", "SHARDED_STATE_DICT"),
        without_scalar,
        0,
        True,
    ),
    "accelerate-fsdp-full": (
        lambda path: accelerate_run(path, "fsdp", "FULL_STATE_DICT"),
        without_scalar,
        0,
        True,
    ),
    "accelerate-deepspeed": (lambda path: accelerate_run(path, "deepspeed", 2), build, STOP, True),
    "trainer": (trainer_run, untied, STOP, False),
    "lightning": (lightning_run, build, STOP, False),
    "torchtitan": (lambda path: dcp_run(path, as_torchtitan=True), build, STOP, True),
}


def go_on(strategy, make, path, how="load_foreign"):
    warnings.filterwarnings("error", category=lockstep.LockstepWarning)
    warnings.filterwarnings("ignore", "Not carried over")
    model, optimizer = strategy.prepare(make(), adamw)
    scheduler = schedule(optimizer)
    step = getattr(strategy.create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler), how)(
        path
    )
    for index in range(STOP, END):
        strategy.backward(model(**batch_of(index)), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        scheduler.step()
    return step, probe(model)


def snapshot(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


@pytest.mark.parametrize(
    ("name", "backend"), list(zip(PEERS, ["fsdp", "zero3", "ddp", "zero2", "zero1"] * 3, strict=False))
)
def test_a_peers_run_goes_on_and_converts(name, backend, tmp_path):
    run, make, step, is_named = PEERS[name]
    path = tmp_path / ("saved.ckpt" if name == "lightning" else "saved")
    expected = lockstep.launch(run, 2, path)[0]
    before = snapshot(path)
    found = on_ranks(backend, 3, go_on, make, path)[0]
    assert found[0] == step
    assert distance(found[1], expected) < 1e-5

    result = CliRunner().invoke(
        app, ["import", str(path), str(tmp_path / "imported"), "--json"], catch_exceptions=False
    )
    report = json.loads(result.stdout)
    assert report["parts"] == ["model", *["optimizer"] * is_named, "scheduler"]
    assert any("only numbers its parameters" in item for item in report["left_out"]) != is_named
    if is_named:
        assert (
            distance(on_ranks("local", 1, go_on, make, tmp_path / "imported", "load")[0][1], expected) < 1e-5
        )
    assert snapshot(path) == before


class Command:
    def __init__(self, text):
        self.text = text

    def __reduce__(self):
        return os.system, (self.text,)


def test_what_cannot_be_loaded_says_why_and_changes_nothing(tmp_path):
    lockstep.launch(deepspeed_run, 2, tmp_path / "whole", 2)
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    next((tmp_path / "cut").glob("*/zero_pp_rank_1*")).unlink()
    torch.save(
        {"model": build().state_dict(), "extra": Command(f"touch {tmp_path}/ran")}, tmp_path / "armed.pt"
    )
    torch.save({"model": models.tiny_lm(width=9).state_dict()}, tmp_path / "wider.pt")
    torch.save({"model": untied().state_dict() | {"head.weight": torch.zeros(23, 7)}}, tmp_path / "untied.pt")
    (tmp_path / "junk.ckpt").write_bytes(b"junk")
    complaints = {
        "cut": r"zero_pp_rank_1_mp_rank_00_optim_states\.pt is missing",
        "armed.pt": r"names \w+\.system, and Lockstep runs no code",
        "wider.pt": r"Misshapen keys: .*embed\.weight",
        "untied.pt": "Tied in the model, but saved apart",
        "junk.ckpt": "it is damaged",
        "nowhere": "There is no checkpoint",
    }

    def run(strategy):
        warnings.simplefilter("ignore", lockstep.LockstepWarning)
        model, optimizer = strategy.prepare(models.tiny_lm(1), adamw)
        handle, before = strategy.create_checkpoint_handle(model, optimizer=optimizer), probe(model)
        for name, complaint in complaints.items():
            with pytest.raises(lockstep.CheckpointError, match=complaint):
                handle.load_foreign(tmp_path / name, only=["model"])
        for name in ("whole", "wider.pt"):
            with pytest.raises(lockstep.CheckpointError, match=r"handle\.load_foreign\(path\)"):
                handle.load(tmp_path / name)
        assert distance(probe(model), before) == 0
        assert not optimizer.state
        other, plain = strategy.prepare(
            build(), lambda m: torch.optim.SGD(adamw(m).param_groups[0]["params"])
        )
        with pytest.raises(lockstep.CheckpointError, match="another kind of optimizer"):
            strategy.create_checkpoint_handle(other, optimizer=plain).load_foreign(tmp_path / "whole")

    on_ranks("fsdp", 2, run)
    assert not (tmp_path / "ran").exists()


def test_it_says_what_it_could_not_carry_over(tmp_path):
    torch.save(
        {"state_dict": {f"module.{k}": v for k, v in models.tiny_lm(1).state_dict().items()}, "best": 0.5},
        tmp_path / "old.pt",
    )
    with running("local") as strategy:
        model, optimizer = strategy.prepare(build(), adamw)
        with pytest.raises(lockstep.CheckpointError, match=r"nothing for 'optimizer'.*only=\['model'\]"):
            strategy.create_checkpoint_handle(model, optimizer=optimizer).load_foreign(tmp_path / "old.pt")
        loader = strategy.prepare_loader(torch.utils.data.DataLoader(ROWS))
        with pytest.raises(lockstep.CheckpointError, match=r"nothing for 'loader'.*only=.*set_epoch"):
            strategy.create_checkpoint_handle(model, loader=loader).load_foreign(tmp_path / "old.pt")
        assert distance(probe(model), probe(build())) == 0
        with pytest.warns(lockstep.LockstepWarning, match=r"Not carried over.*'best'"):
            assert strategy.create_checkpoint_handle(model).load_foreign(tmp_path / "old.pt") == 0
        assert distance(probe(model), probe(models.tiny_lm(1))) == 0


def test_of_several_models_in_a_file_it_takes_the_trained_one_or_asks(tmp_path):
    first, second = (models.tiny_lm(seed).state_dict() for seed in (1, 2))
    torch.save({"ema": first, "net": second, "head": {"weight": torch.ones(1)}}, tmp_path / "ema.pt")
    torch.save({"old": first, "new": second}, tmp_path / "two.pt")
    with running("local") as strategy:
        model = strategy.prepare_eval(build())
        handle = strategy.create_checkpoint_handle(model)
        with pytest.raises(lockstep.CheckpointError, match=r"'old', 'new'.*only=\{'model': "):
            handle.load_foreign(tmp_path / "two.pt")
        for name, only, seed in [
            ("ema", ["model"], 2),
            ("ema", {"model": "ema"}, 1),
            ("two", {"model": "new"}, 2),
        ]:
            handle.load_foreign(tmp_path / f"{name}.pt", only=only)
            assert distance(probe(model), probe(models.tiny_lm(seed))) == 0


@pytest.mark.parametrize(
    "name", ["torchtitan", *(pytest.param(each, marks=pytest.mark.full) for each in ("zero2", "trainer"))]
)
def test_a_peers_run_goes_on_from_s3(name, tmp_path):
    run, make, *_ = PEERS[name]
    expected = lockstep.launch(run, 2, tmp_path / "saved")[0]
    with s3_server() as server:
        url = f"{server.bucket()}/saved"
        lockstep.launch(
            lambda: server.filesystem().put(str(tmp_path / "saved"), url, recursive=True) and 0, 1
        )
        step, found = on_ranks("fsdp", 2, go_on, make, url)[0]
        assert lockstep.launch(import_checkpoint, 1, url, tmp_path / "imported")[0]["step"] == step == STOP
    assert distance(found, expected) < 1e-5


def test_a_ray_checkpoint_is_read_like_the_folder_it_names(tmp_path):
    from ray.train import Checkpoint

    empty, foreign = (tmp_path / name for name in ("empty", "foreign"))
    empty.mkdir()
    foreign.mkdir()
    torch.save(models.tiny_lm(1).state_dict(), foreign / "pytorch_model.bin")
    with running("local") as strategy:
        model, _ = strategy.prepare(build(), adamw)
        handle = strategy.create_checkpoint_handle(model)
        with pytest.raises(lockstep.CheckpointNotFoundError):
            handle.load(Checkpoint.from_directory(empty))
        with pytest.raises(lockstep.CheckpointError, match=r"handle\.load_foreign\(path\)"):
            handle.load(Checkpoint.from_directory(foreign))
        handle.load_foreign(Checkpoint.from_directory(foreign), only=["model"])
        assert distance(probe(model), probe(models.tiny_lm(1))) == 0
