"""Settings, data and checks that the tests of several bridges share."""

import tokenizers
import transformers
from safetensors.torch import load_file

from tests.support.parity import distance
from tests.support.ranks import DISTRIBUTED, backend_of

WAYS = [*DISTRIBUTED, "fsdp-tight", "zero3-tight"]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        assert distance(found[key], expected[key]) < 1e-5, key


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}

SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 5,
    "optim": "sgd",
    "learning_rate": 0.2,
    "warmup_steps": 1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_steps": 2,
    "report_to": "none",
    "disable_tqdm": True,
}


def outcome(trainer, backend, folder, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    if backend is not None:
        prepared = trainer.accelerator.bridge.group_of(trainer.model).module
        assert backend_of(trainer.accelerator.strategy, prepared) == backend.partition("-")[0]
    trainer.save_model(folder / "out")
    trainer.accelerator.wait_for_everyone()
    files = sorted((folder / "out").rglob("*.safetensors"))
    weights = {
        f"{file.relative_to(folder)}: {key}": value
        for file in files
        for key, value in sorted(load_file(file).items())
    }
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry][-3:]
    found = {key: [entry[key] for entry in logs] for key in ("loss", "grad_norm", "learning_rate")}
    return found | {"weights": weights}


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)


def letters():
    vocabulary = {letter: number for number, letter in enumerate(["<end>", "?", *"abcdefghijklmnopqrst "])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")


def texts(count, offset=0):
    return ["abcdefghijklmnopqrst"[(n + offset) % 11 :][: 3 + n % 5] for n in range(count)]
