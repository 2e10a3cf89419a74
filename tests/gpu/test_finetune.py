"""The main job on CUDA: `examples/finetune.py` trains, is killed, resumes elsewhere and exports."""

import contextlib
import re
import shutil
import sys
import time

import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import lockstep
from tests.support import gpus, models
from tests.support.checkpoints import identical
from tests.support.examples import EXAMPLES
from tests.support.parity import distance
from tests.support.ports import free_port

SMALL = ["--length", "16", "--batch-size", "3", "--global-batch-size", "12", "--save-every", "2"]
BACKENDS = {
    "default": "backend='ddp'",
    "ddp": "backend='ddp'",
    "fsdp": "backend='fsdp'",
    "zero3": "zero_stage=3",
}
# Each strategy on one rank and on two is once the one that is killed, and once the one that resumes.
LEGS = [
    (("default", 1, "python"), ("zero3", 2, "python")),
    pytest.param(("fsdp", 2, "torchrun"), ("default", 1, "torchrun"), marks=pytest.mark.full),
    pytest.param(("zero3", 2, "python"), ("fsdp", 1, "python"), marks=pytest.mark.full),
    pytest.param(("fsdp", 1, "torchrun"), ("default", 2, "python"), marks=pytest.mark.full),
    pytest.param(("default", 2, "torchrun"), ("zero3", 1, "torchrun"), marks=pytest.mark.full),
    pytest.param(("zero3", 1, "python"), ("fsdp", 2, "torchrun"), marks=pytest.mark.full),
]


@contextlib.contextmanager
def started(leg, folder, *flags):
    strategy, size, launcher = leg
    command = [EXAMPLES / "finetune.py", *SMALL, "--checkpoints", folder / "run", *flags]
    command += [] if strategy == "default" else ["--strategy", strategy]
    command += [] if size <= gpus.count() else ["--process-group-backend", "gloo"]
    if launcher == "torchrun":
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={size}"]
        command = ["-m", "torch.distributed.run", *meeting, *command]
    elif size > 1:
        command += ["--ranks", size]
    with (folder / "output.txt").open("w") as output:
        arguments = [sys.executable, "-u", *map(str, command)]
        process = psutil.Popen(arguments, env=gpus.environment(), stdout=output, stderr=output)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            members = [process, *process.children(recursive=True)]
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def saved_steps(folder):
    return [int(path.parent.name.removeprefix("step-")) for path in folder.glob("run/step-*/manifest.json")]


def assert_ran_on_cuda(leg, folder, news):
    strategy, size, _ = leg
    output = (folder / "output.txt").read_text()
    assert f"{BACKENDS[strategy]}, rank=0, size={size}) on cuda:0: {news}" in output, output
    return output


@pytest.mark.parametrize(("first", "second"), LEGS, ids=lambda leg: "-".join(map(str, leg)))
def test_a_killed_run_resumes_on_another_backend_and_exports(first, second, tmp_path, example):
    with started(first, tmp_path, "--steps", 1000) as process:
        while not saved_steps(tmp_path) and process.poll() is None:
            time.sleep(0.01)
    assert_ran_on_cuda(first, tmp_path, "starting afresh")
    step = max(saved_steps(tmp_path))
    assert step < 1000

    with started(second, tmp_path, "--steps", step + 3, "--export", tmp_path / "out") as process:
        assert process.wait() == 0, (tmp_path / "output.txt").read_text()
    output = assert_ran_on_cuda(second, tmp_path, f"resumed at update {step}")
    assert "Sample: The " in output

    finetune = example("finetune")
    flags = [*SMALL, "--steps", str(step + 3), "--strategy", "local", "--quiet"]
    unbroken = lockstep.launch(finetune.main, 1, finetune.parse_arguments(flags))[0]
    printed = [float(loss) for loss in re.findall(r"update +\d+ +loss (\S+)", output)]
    # They are printed with four decimals.
    assert distance(printed, list(unbroken.values())[-3:]) < 5e-5 + 1e-5
    final = lockstep.read_state_dict(next(tmp_path.glob(f"run/step-*0{step + 3}")))
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert final.keys() - exported.keys() <= {"head.weight"}
    assert identical(exported, {key: final[key] for key in exported})


@pytest.fixture(scope="module")
def distilgpt2(tmp_path_factory):
    """Its architecture with random weights and no dropout, and a tokenizer of bytes."""
    folder = tmp_path_factory.mktemp("distilgpt2")
    config = transformers.GPT2Config(n_layer=6, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    with models.seeded(0):
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], special_tokens=["<|endoftext|>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text").write_text("\n\n".join("to be or not to be"[: 3 + 5 * n % 9] for n in range(600)))
    return folder


def plain_losses(finetune, flags, steps):
    """In fp32 on the CPU, with padding and whole logits."""
    arguments = finetune.parse_arguments(list(map(str, flags)))
    model = finetune.build_model(arguments)
    optimizer = finetune.optimizer_recipe(arguments)(model)
    scheduler, losses = finetune.build_scheduler(optimizer), []
    rows = finetune.build_dataset(arguments, finetune.load_tokenizer(arguments))
    for batch in DataLoader(rows[: steps * arguments.global_batch_size], arguments.global_batch_size):
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("first", "second"),
    [(("ddp", 2), ("fsdp", 1)), (("fsdp", 2), ("zero3", 1)), (("zero3", 2), ("ddp", 1))],
    ids=lambda leg: "-".join(map(str, leg)),
)
def test_distilgpt2_does_so_compiled_in_bf16_with_a_fused_loss_and_regrouped_rows(
    first,
    second,
    distilgpt2,
    tmp_path,
    example,
    monkeypatch,
):
    monkeypatch.setenv("TORCH_LOGS", "graph_code")
    first, second = (*first, "python"), (*second, "python")
    flags = ["--model", distilgpt2, "--text", distilgpt2 / "text", "--no-shuffle", "--max-tokens", 24]
    flags += ["--compile", "--mixed-precision", "bf16", "--batch-size", 2, "--global-batch-size", 4]
    with started(first, tmp_path, *flags, "--steps", 40) as process:
        while not saved_steps(tmp_path) and process.poll() is None:
            time.sleep(0.01)
    assert "TRACED GRAPH" in assert_ran_on_cuda(first, tmp_path, "starting afresh")
    step = max(saved_steps(tmp_path))
    assert step < 40

    with started(second, tmp_path, *flags, "--steps", step + 2, "--export", tmp_path / "out") as process:
        assert process.wait() == 0, (tmp_path / "output.txt").read_text()
    output = assert_ran_on_cuda(second, tmp_path, f"resumed at update {step}")
    assert "TRACED GRAPH" in output

    expected = plain_losses(example("finetune"), [*SMALL, *flags], step + 2)
    printed = [float(loss) for loss in re.findall(r"update +\d+ +loss (\S+)", output)]
    # One unit in bf16's last place, which is far less than an update changes the loss.
    assert printed == pytest.approx(expected[-2:], rel=2**-8)
    assert expected[-1] != pytest.approx(expected[-2], rel=2**-5)
    final = lockstep.read_state_dict(next(tmp_path.glob(f"run/step-*0{step + 2}")))
    assert identical(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), final)
    # Each checkpoint takes a gigabyte.
    shutil.rmtree(tmp_path / "run")
