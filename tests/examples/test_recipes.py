"""The examples of recipes, against loops in plain PyTorch on the same models and data."""

import itertools

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import default_collate

import lockstep
from tests.support import models
from tests.support.examples import run_script
from tests.support.parity import TOLERANCE, Job, distance, train_plain
from tests.support.ranks import BACKENDS, every_way

STEPS = 4


def launch(main, backend, *arguments, size=2):
    return lockstep.launch(main, 1 if backend == "local" else size, backend, *arguments)[0]


def seeded(build):
    def run():
        torch.manual_seed(0)
        return build()

    return run


def assert_matches(found, one, other):
    assert distance(found, one) <= max(TOLERANCE, 10 * distance(one, other))


def plain_runs(job):
    return lockstep.launch(lambda: [train_plain(job, piece) for piece in (None, job.global_batch_size)], 1)[0]


@every_way("fsdp", among=BACKENDS)
def test_a_contrastive_model_and_its_average(backend, example, tmp_path):
    script = example("contrastive")

    def plain(order):
        model = seeded(script.Towers)()
        optimizer, losses, pairs = script.build_optimizer(model), [], script.build_pairs(STEPS, seed=0)
        average = {name: p.detach().clone() for name, p in sorted(model.named_parameters())}
        for first in range(0, len(pairs), len(script.SCENES)):
            images, texts = model(default_collate(pairs[first : first + len(script.SCENES)][::order]))
            (loss := script.contrastive_loss(images @ texts.T)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            for name, p in model.named_parameters():
                average[name] = script.DECAY * average[name] + (1 - script.DECAY) * p.detach()
        return losses, average

    losses = launch(script.main, backend, STEPS, tmp_path, size=3)
    found = losses, dict(sorted(load_file(tmp_path / "model.safetensors").items()))
    for triple in zip(found, plain(1), plain(-1), strict=True):
        assert_matches(*triple)


@every_way("zero3", among=BACKENDS)
def test_pretraining_with_muon_on_a_stream_that_resumes(backend, example, tmp_path):
    script = example("pretrain")
    losses = launch(script.main, backend, 2, tmp_path / "run", tmp_path / "logs")
    losses += launch(script.main, backend, STEPS, tmp_path / "run", size=3)
    rows = list(itertools.islice(script.SourceCode(), STEPS * script.GLOBAL_BATCH_SIZE))
    sizes = {"batch_size": script.BATCH_SIZE, "global_batch_size": script.GLOBAL_BATCH_SIZE}
    job = Job(
        build=seeded(script.build_model),
        optimizer=script.build_optimizers,
        rows=rows,
        epochs=1,
        max_grad_norm=1.0,
        **sizes,
    )
    one, other = plain_runs(job)
    assert_matches(losses, one.losses, other.losses)
    assert_matches(lockstep.read_state_dict(tmp_path / f"run/step-{STEPS:08d}"), one.weights, other.weights)
    assert list((tmp_path / "logs").glob("events.*"))


@every_way("zero2", among=BACKENDS)
def test_qlora_with_a_merged_export(backend, example, tmp_path):
    script, base = example("qlora"), tmp_path / "base"
    letters = {letter: number for number, letter in enumerate("?etaoinshrdlu")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    )
    tokenizer.save_pretrained(base)
    models.tiny_llama(hidden_size=64, intermediate_size=128).save_pretrained(base)
    losses = launch(script.main, backend, base, 2, tmp_path / "run")
    losses += launch(script.main, backend, base, STEPS, tmp_path / "run", tmp_path / "out")

    rows = script.build_rows(transformers.AutoTokenizer.from_pretrained(base))[
        : STEPS * script.GLOBAL_BATCH_SIZE
    ]
    sizes = {"batch_size": script.BATCH_SIZE, "global_batch_size": script.GLOBAL_BATCH_SIZE}
    build = seeded(lambda: script.build_model(base, torch.device("cpu")))
    one, other = plain_runs(
        Job(build=build, optimizer=script.build_optimizer, rows=rows, epochs=1, max_grad_norm=1.0, **sizes)
    )
    assert_matches(losses, one.losses, other.losses)

    def logits(model, run=None):
        if run:
            model.load_state_dict(
                {key: value for key, value in run.weights.items() if "lora" in key}, strict=False
            )
        return model(rows[0]["input_ids"][None]).logits.detach()

    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_matches(logits(merged), logits(build(), one), logits(build(), other))


@pytest.mark.full
def test_qlora_on_distilgpt2_saves_little_and_exports_a_working_model(tmp_path):
    flags = f"--strategy fsdp --ranks 2 --steps 4 --checkpoints {tmp_path}/run --export {tmp_path}/out"
    result = run_script("qlora.py", *flags.split())
    assert result.returncode == 0, result.stderr
    adapter = sum(
        tensor.nbytes for tensor in lockstep.read_state_dict(tmp_path / "run/step-00000004").values()
    )
    assert sum(file.stat().st_size for file in (tmp_path / "run").rglob("*")) < 3.1 * adapter

    def loss(name):
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            "The statement is evaluated in the current scope.", return_tensors="pt"
        ).input_ids
        return transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()

    assert abs(loss(tmp_path / "out") - loss("distilbert/distilgpt2")) < 1
