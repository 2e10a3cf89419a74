"""`model_type: llm` on two ranks, against Ludwig in one process with no Lockstep."""

import pytest
import tokenizers
import transformers

import lockstep
from tests.integrations.ludwig.jobs import assert_same, engine_watcher, lockstep_backend, run_folder
from tests.support import models

pytestmark = pytest.mark.ludwig

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnop"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    with models.seeded(0):
        config = transformers.LlamaConfig(vocab_size=len(WORDS), max_position_embeddings=64, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def table(count, offset):
    """Of equal lengths, since Ludwig's loss is a mean over each batch's tokens."""
    import pandas as pd

    def text(start, length):
        return " ".join(WORDS[4 + (start + offset + 3 * n) % 16] for n in range(length))

    return pd.DataFrame([{"question": text(n, 4), "answer": text(5 * n, 3)} for n in range(count)])


def new_model(base, backend, trainer, **more):
    from ludwig.api import LudwigModel

    config = {
        "model_type": "llm",
        "base_model": base,
        "input_features": [{"name": "question", "type": "text"}],
        "output_features": [{"name": "answer", "type": "text"}],
        "generation": {"max_new_tokens": 3, "do_sample": False, "temperature": 1.0},
        "trainer": trainer,
    }
    return LudwigModel(config | more, backend=backend)


def train(model, folder, **arguments):
    data = {"training_set": table(16, 0), "validation_set": table(8, 1), "test_set": table(8, 2)}
    return model.train(**data, output_directory=str(folder), skip_save_log=True, **arguments)


def fine_tune_and_resume(base, backends, ranks, folder, more):
    engines, resume = [], None
    for epochs, backend in enumerate(backends, 1):
        trainer = {
            "type": "finetune",
            "epochs": epochs,
            "batch_size": 4 // ranks,
            "eval_batch_size": 4 // ranks,
        }
        trainer |= {"optimizer": {"type": "sgd", "momentum": 0.9}, "learning_rate": 0.2}
        model = new_model(base, backend, trainer | {"learning_rate_scaling": "constant"}, **more)
        watchers = [engine_watcher(engines)] if ranks > 1 else []
        results = train(model, folder, model_resume_path=resume, callbacks=watchers)
        resume = str(run_folder(folder))
    found = {
        "weights": dict(model.model.state_dict()),
        "curve": results.train_stats.validation["combined"]["loss"],
    }
    return engines, found, model.predict(table(3, 3))[0]["answer_response"].tolist()


@pytest.mark.parametrize(
    ("backends", "more"),
    [
        (["fsdp", "ddp"], {}),
        (["ddp", "zero3"], {}),
        (["zero3", "fsdp"], {"adapter": {"type": "lora", "dropout": 0.0}}),
    ],
    ids=["fsdp", "ddp", "zero3 with an adapter"],
)
def test_fine_tuning_resuming_and_generating_match_one_process(backends, more, base, tmp_path):
    _, expected, answers = lockstep.launch(
        fine_tune_and_resume, 1, base, ["local"] * 2, 1, tmp_path / "a", more
    )[0]
    ours = [lockstep_backend(name) for name in backends]
    for engines, found, theirs in lockstep.launch(
        fine_tune_and_resume, 2, base, ours, 2, tmp_path / "b", more
    ):
        assert_same(found, expected)
        assert (engines, theirs) == (backends, answers)


def test_a_model_that_is_not_trained_answers_as_in_one_process(base, tmp_path):
    def run(backend, folder):
        model = new_model(base, backend, {"type": "none"})
        train(model, folder)
        return model.predict(table(3, 3))[0]["answer_response"].tolist()

    expected = lockstep.launch(run, 1, "local", tmp_path / "a")
    assert lockstep.launch(run, 2, lockstep_backend("fsdp"), tmp_path / "b") == expected * 2
