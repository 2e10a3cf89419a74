"""Scripts written for Accelerate give its DDP results on every backend, with only the class changed."""

import copy
import functools
import warnings

import accelerate
import pytest
import torch
import transformers
from accelerate.logging import get_logger
from accelerate.utils import (
    DataLoaderConfiguration,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    DummyOptim,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
    ProjectConfiguration,
    gather_object,
    set_seed,
)
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lockstep
from lockstep.integrations.accelerate import Accelerator
from tests.integrations.accelerate.jobs import Counter, on, real
from tests.integrations.jobs import WAYS, assert_same
from tests.support import models
from tests.support.ranks import backend_of, every_way


def language_model(build, folder, resumes=False, batch_size=2):
    """In the manner of transformers' `*_no_trainer.py`."""
    accelerator = build(gradient_accumulation_steps=2)
    get_logger(__name__).info(accelerator.state)
    set_seed(0)
    with accelerator.main_process_first():
        model, counter = models.tiny_gpt2(), Counter()
    optimizer = models.sgd(model)
    training = DataLoader(models.token_rows(28), batch_size=batch_size, shuffle=batch_size == 3)
    held_out = DataLoader(models.token_rows(5, seed=2), batch_size=2)
    scheduler = transformers.get_scheduler("linear", optimizer, 2, 20)
    scheduler, held_out, optimizer, training, model = accelerator.prepare(
        scheduler, held_out, optimizer, training, model
    )
    accelerator.register_for_checkpointing(counter)
    if resumes:
        accelerator.load_state(folder / "state")
    norms = []
    for epoch in range(2):
        model.train()
        for batch in accelerator.skip_first_batches(training, 4) if resumes and not epoch else training:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 1.0)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            counter.steps += accelerator.sync_gradients
            if counter.steps == 2 and accelerator.sync_gradients:
                accelerator.save_state(folder / "state")
    model.eval()
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model(**batch).logits) for batch in held_out])
        tokens = accelerator.unwrap_model(model).generate(
            torch.tensor([[3]]),
            max_new_tokens=2 + accelerator.process_index,
            min_new_tokens=2 + accelerator.process_index,
        )
    tokens = accelerator.gather(accelerator.pad_across_processes(tokens, dim=1))
    with accelerator.split_between_processes([1, 2, 3]) as mine:
        assert gather_object(mine) == [1, 2, 3]
    accelerator.wait_for_everyone()
    saving = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
    accelerator.unwrap_model(model).save_pretrained(folder / "out", **saving)
    accelerator.save_model(model, folder / "plain")
    total = accelerator.reduce(torch.tensor(float(counter.steps)))
    accelerator.end_training()
    if accelerator.is_main_process:
        files = {
            name: dict(sorted(load_file(folder / name / "model.safetensors").items()))
            for name in ("out", "plain")
        }
        return files | {"norms": norms[-6:], "logits": logits, "tokens": tokens, "total": total}
    return None


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    return folder, lockstep.launch(language_model, 2, real, folder)[0]


@every_way("ddp", "fsdp", "zero3-tight", among=WAYS)
def test_a_script_matches_and_resumes_on_another_backend(backend, peer, tmp_path):
    assert_same(lockstep.launch(language_model, 2, on(backend), tmp_path)[0], peer[1])
    assert_same(lockstep.launch(language_model, 2, on("zero2"), tmp_path, resumes=True)[0], peer[1])


@pytest.mark.filterwarnings("ignore:Not carried over")
def test_load_state_takes_up_a_run_of_accelerates_own(peer):
    assert_same(lockstep.launch(language_model, 2, on("zero3"), peer[0], resumes=True)[0], peer[1])


@pytest.mark.full
def test_batches_are_shuffled_and_dealt_as_accelerate_does(tmp_path):
    found, expected = (
        lockstep.launch(language_model, 2, each, tmp_path / name, batch_size=3)[0]
        for name, each in [("a", on("fsdp")), ("b", real)]
    )
    assert_same(found, expected)


def on_the_main_process(build, folder, dispatches):
    """In the manner of diffusers' scripts: two models share an optimizer, and rank 0 alone saves and samples."""
    naming = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    accelerator = build(
        project_config=naming, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatches)
    )
    encoder, decoder, hooked = models.mlp(0, outputs=5), models.mlp(1), []
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1, momentum=0.9)
    loader = DataLoader(
        models.regression_rows(12), batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(0)
    )
    encoder, decoder, optimizer, loader = accelerator.prepare(encoder, decoder, optimizer, loader)

    def save_hook(prepared, weights, output):
        if accelerator.is_main_process:
            torch.save(accelerator.unwrap_model(prepared[1]).state_dict(), f"{output}/decoder.pt")
            weights.pop()

    def load_hook(prepared, source):
        accelerator.unwrap_model(prepared.pop()).load_state_dict(torch.load(f"{source}/decoder.pt"))
        hooked.append(source)

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    samples, x = [], torch.ones(1, 5)
    for epoch in range(2):
        for index, (inputs, targets) in enumerate(loader):
            accelerator.backward(F.mse_loss(decoder(encoder(inputs)), targets))
            accelerator.clip_grad_value_(encoder.parameters(), 0.05)
            samples.append(
                accelerator.clip_grad_norm_(decoder.parameters(), 0.2, norm_type=float("inf")).view(1)
            )
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            if accelerator.is_main_process and index == 1:
                naming.automatic_checkpoint_naming = False
                accelerator.save_state(folder / f"epoch-{epoch}")
        if accelerator.is_main_process:
            with torch.no_grad():
                samples += [
                    accelerator.unwrap_model(decoder)(accelerator.unwrap_model(encoder)(x * n))[0]
                    for n in (1, 2)
                ]
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "epoch-0")
    assert len(hooked) == 1
    if accelerator.is_main_process:
        weights = {
            name: copy.deepcopy(accelerator.unwrap_model(model).state_dict())
            for name, model in [("encoder", encoder), ("decoder", decoder)]
        }
        return weights | {"samples": torch.cat(samples)}
    return None


@every_way("zero2", "fsdp-tight", among=WAYS)
def test_what_only_the_main_process_does_is_served_by_the_others(backend, tmp_path):
    # A loader that dispatches, as that of an IterableDataset does, broadcasts each batch.
    dispatches = backend.startswith("fsdp")
    found, expected = (
        lockstep.launch(on_the_main_process, 2, each, tmp_path / name, dispatches)[0]
        for name, each in [("a", on(backend)), ("b", real)]
    )
    assert_same(found, expected)


def averaged(build):
    """One average is made before `prepare` and one after. Rank 0 alone samples with each, and training goes on."""
    from diffusers.training_utils import EMAModel

    accelerator, model = build(), models.mlp()
    next(model.parameters()).requires_grad_(False)
    early = EMAModel(model.parameters(), min_decay=0.5)
    model, optimizer = accelerator.prepare(model, models.sgd(model))
    late = EMAModel(parameters=model.parameters(), min_decay=0.8, foreach=True)
    rows, samples = torch.linspace(-1, 1, 10).view(2, 5) + accelerator.process_index, []
    for _ in range(3):
        accelerator.backward(model(rows).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        early.step(model.parameters())
        for average in (early, late) if accelerator.is_main_process else ():
            if average is late:
                late.step(model.parameters())
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                samples.append(accelerator.unwrap_model(model)(rows))
            average.restore(model.parameters())
    trained = copy.deepcopy(accelerator.get_state_dict(model))
    early.copy_to(model.parameters())
    weights = {"trained": trained, "averaged": accelerator.get_state_dict(model)}
    return weights | {"samples": torch.cat(samples)} if accelerator.is_main_process else None


@every_way("zero2", "fsdp-tight", among=WAYS)
def test_the_moving_average_of_diffusers_sees_whole_weights(backend):
    pytest.importorskip("diffusers.training_utils")
    assert_same(lockstep.launch(averaged, 2, on(backend))[0], lockstep.launch(averaged, 2, real)[0])


def adversaries(build):
    """Each is prepared by itself, one is evaluated before it has optimizers, and its two step in turn."""
    accelerator = build(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    maker, judge = (
        accelerator.prepare(models.mlp(0, outputs=5)),
        accelerator.prepare(models.mlp(1, outputs=1)),
    )
    rows = torch.linspace(-1, 1, 10).view(2, 5) + accelerator.process_index
    making = accelerator.prepare(models.sgd(maker))
    with torch.no_grad():
        first = judge(rows)
    layers = list(judge.parameters())
    judging = [
        accelerator.prepare(torch.optim.SGD(part, lr=0.1, momentum=0.5)) for part in (layers[:2], layers[2:])
    ]
    for _ in range(3):
        making.zero_grad()
        accelerator.backward(judge(maker(rows)).square().mean())
        making.step()
        # The second keeps the gradients that the pass above left in it.
        judging[0].zero_grad()
        accelerator.backward((judge(torch.cat([rows, maker(rows).detach()])) - 1).square().mean())
        for optimizer in judging:
            optimizer.step()
            optimizer.zero_grad()
    weights = {
        name: accelerator.get_state_dict(model) for name, model in [("maker", maker), ("judge", judge)]
    }
    maker = accelerator.unwrap_model(maker)
    accelerator.free_memory()
    return weights | {"first": first, "freed": maker(rows).detach()}


@every_way("ddp", "zero3", among=WAYS)
def test_models_and_optimizers_may_arrive_one_by_one_and_step_by_themselves(backend):
    assert_same(lockstep.launch(adversaries, 2, on(backend))[0], lockstep.launch(adversaries, 2, real)[0])


@pytest.mark.parametrize(
    ("backend", "arguments"),
    [
        ("zero3", lambda: {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=3, gradient_accumulation_steps=2)}),
        (
            "fsdp",
            lambda: {
                "fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2),
                "gradient_accumulation_steps": 2,
            },
        ),
        ("zero1", lambda: {"strategy": {"type": "zero1", "global_batch_size": 8}}),
    ],
    ids=["DeepSpeedPlugin", "FSDP plugin", "global batch"],
)
def test_plugins_choose_the_backend(backend, arguments):
    def run():
        warnings.simplefilter("error", lockstep.LockstepWarning)
        accelerator, model = Accelerator(mixed_precision="bf16", cpu=True, **arguments()), models.mlp()
        model, *_ = accelerator.prepare(model, models.sgd(model), DataLoader(range(8), batch_size=2))
        with accelerator.autocast():
            dtype = (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
        return (
            backend_of(accelerator.strategy, model),
            accelerator.gradient_accumulation_steps,
            accelerator.mixed_precision,
            dtype,
        )

    assert lockstep.launch(run, 2)[0] == (backend, 2, "bf16", torch.bfloat16)


def test_a_live_strategy_has_an_accelerator_that_names_its_checkpoints_and_logs(tmp_path):
    def run():
        with lockstep.create_strategy("fsdp", device="cpu") as strategy:
            assert strategy.accelerator is strategy.accelerator
            assert strategy.accelerator.gather(torch.tensor([strategy.rank()])).tolist() == [0, 1]
            naming = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
            accelerator, model = (
                Accelerator(strategy=strategy, project_config=naming, log_with="tensorboard"),
                models.mlp(),
            )
            accelerator.prepare(model, models.sgd(model))
            accelerator.init_trackers("run")
            for step in range(3):
                accelerator.log({"loss": 1.0}, step)
                accelerator.save_state()
            accelerator.load_state()
            accelerator.end_training()
        assert not accelerate.PartialState._shared_state

    lockstep.launch(run, 2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "checkpoint_1",
        "checkpoint_2",
    ]
    assert len(list((tmp_path / "run").iterdir())) == 1


def test_anything_else_raises_by_name():
    def run():
        build = functools.partial(Accelerator, strategy="local")
        for name, arguments in {
            "GradScalerKwargs": {"kwargs_handlers": [GradScalerKwargs()]},
            "megatron_lm_plugin": {"megatron_lm_plugin": object()},
            "dynamo_backend": {"dynamo_backend": "onnxrt"},
            "fp8": {"mixed_precision": "fp8"},
        }.items():
            with pytest.raises(lockstep.ConfigError, match=name):
                build(**arguments)
        accelerator = build()
        for name, call in {
            "join_uneven_inputs": lambda: accelerator.join_uneven_inputs([]),
            "DummyOptim": lambda: accelerator.prepare(DummyOptim([])),
            "create_graph": lambda: accelerator.backward(torch.ones(()), create_graph=True),
            "Prepare the optimizer": lambda: accelerator.backward(torch.ones(())),
        }.items():
            with pytest.raises(lockstep.ConfigError, match=name):
                call()

    lockstep.launch(run, 1)
