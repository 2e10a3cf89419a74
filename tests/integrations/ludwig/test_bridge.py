"""The real Ludwig on two ranks, against Ludwig in one process with no Lockstep."""

import copy
import os
import re

import numpy as np
import pytest
import torch

import lockstep
from tests.integrations.ludwig.jobs import assert_same, engine_watcher, lockstep_backend, run_folder
from tests.support import ROOT
from tests.support.parity import TOLERANCE, distance

pytestmark = pytest.mark.ludwig

BACKENDS = ["ddp", "fsdp", "zero2", "zero3"]
GLOBAL_BATCH = 16
CONFIG = {
    "input_features": [
        {"name": "size", "type": "number"},
        {"name": "age", "type": "number"},
        {"name": "colour", "type": "category", "encoder": {"type": "dense", "embedding_size": 3}},
    ],
    "combiner": {"type": "concat", "num_fc_layers": 2, "output_size": 7},
    "output_features": [{"name": "price", "type": "number"}, {"name": "sold", "type": "binary"}],
    "trainer": {
        "epochs": 2,
        "optimizer": {"type": "sgd", "momentum": 0.9},
        "learning_rate": 0.05,
        "learning_rate_scaling": "constant",
    },
}


def table(count, seed):
    import pandas as pd

    random = np.random.default_rng(seed)
    size, age, colour = random.normal(size=count), random.normal(size=count), random.integers(3, size=count)
    names = np.array(["red", "green", "blue"])[colour]
    return pd.DataFrame(
        {"size": size, "age": age, "colour": names, "price": size - age / 2 + colour, "sold": size + age > 0}
    )


def new_model(backend, ranks, **trainer):
    from ludwig.api import LudwigModel

    config = copy.deepcopy(CONFIG)
    config["trainer"] |= {"batch_size": GLOBAL_BATCH // ranks, "eval_batch_size": 32 // ranks} | trainer
    return LudwigModel(config, backend=backend)


def train(model, folder, **arguments):
    data = {"training_set": table(80, 0), "validation_set": table(32, 1), "test_set": table(32, 2)}
    return model.train(**data, output_directory=str(folder), skip_save_log=True, **arguments)


def observe(model, results):
    fresh = table(21, 3)
    # In one process, Ludwig would count the training batches since its last checkpoint too.
    model.model.reset_metrics()
    scores = model.evaluate(fresh)[0]
    predictions = model.predict(fresh)[0]
    curves = results.train_stats
    return {
        "weights": dict(model.model.state_dict()),
        "training curve": curves.training["combined"]["loss"],
        "validation curve": curves.validation["combined"]["loss"],
        "validation accuracy": curves.validation["sold"]["accuracy"],
        "evaluation": [scores["price"]["mean_absolute_error"], scores["sold"]["accuracy"]],
        "predictions": predictions["price_predictions"].tolist(),
    }


def train_then_resume(first, second, ranks, folder, callbacks=()):
    model = new_model(first, ranks)
    before = observe(model, train(model, folder, callbacks=list(callbacks)))
    model = new_model(second, ranks, epochs=4)
    results = train(model, folder, model_resume_path=str(run_folder(folder)), callbacks=list(callbacks))
    return before, observe(model, results)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return lockstep.launch(train_then_resume, 1, "local", "local", 1, tmp_path_factory.mktemp("plain"))[0]


@pytest.mark.parametrize(("first", "second"), [*zip(BACKENDS, BACKENDS, strict=True), ("zero2", "fsdp")])
def test_training_resuming_evaluating_and_predicting_match_one_process(first, second, plain, tmp_path):
    def rank_main():
        engines = []
        backends = lockstep_backend(first), lockstep_backend(second)
        return engines, train_then_resume(*backends, 2, tmp_path, [engine_watcher(engines)])

    for engines, (before, after) in lockstep.launch(rank_main, 2):
        assert engines == [first, second]
        assert_same(before, plain[0])
        assert_same(after, plain[1])
        assert len(after["validation curve"]) == 4
    latest = run_folder(tmp_path) / "model" / "training_checkpoints" / "latest.ckpt"
    assert distance(lockstep.read_state_dict(latest), plain[1]["weights"]) <= TOLERANCE


def test_the_saved_model_loads_in_plain_ludwig_and_on_all_ranks(plain, tmp_path):
    from ludwig.api import LudwigModel

    def predict(**arguments):
        model = LudwigModel.load(str(run_folder(tmp_path) / "model"), **arguments)
        return model.predict(table(21, 3))[0]["price_predictions"].tolist()

    def rank_main():
        backend = lockstep_backend("fsdp")
        train(new_model(backend, 2), tmp_path)
        return [predict(backend=backend), predict(backend=backend, from_checkpoint=True)]

    found = [*lockstep.launch(rank_main, 2)[1], *lockstep.launch(lambda: predict(backend="local"), 1)]
    for predictions in found:
        assert distance(predictions, plain[0]["predictions"]) <= TOLERANCE


SETTINGS = {
    "accumulation that an epoch cuts short": {"gradient_accumulation_steps": 2, "steps_per_checkpoint": 4},
    "a schedule": {"learning_rate_scheduler": {"decay": "linear", "warmup_fraction": 0.3}},
    "a model soup": {"model_soup": "uniform", "model_soup_top_k": 2, "epochs": 4},
    "no clipping": {"gradient_clipping": {"clipglobalnorm": None}},
    "frozen layers": {"layers_to_freeze_regex": "combiner.*bias"},
    "Adam": {"optimizer": {"type": "adam"}, "learning_rate": 0.001},
}


@pytest.mark.parametrize(
    ("strategy", "settings", "arguments"),
    [
        *[pytest.param("fsdp", settings, {}, id=name) for name, settings in SETTINGS.items()],
        pytest.param(
            "ddp", {"gradient_clipping": {"clipglobalnorm": None, "clipvalue": 0.1}}, {}, id="clipvalue"
        ),
        pytest.param(
            "zero2", {"regularization_type": "l2", "regularization_lambda": 0.1}, {}, id="a penalty"
        ),
        pytest.param("zero3", {}, {"skip_save_model": True}, id="skip_save_model"),
    ],
)
def test_ludwigs_own_settings_keep_their_meaning(strategy, settings, arguments, tmp_path):
    def run(backend, ranks):
        model = new_model(backend, ranks, **settings)
        return observe(model, train(model, tmp_path / str(ranks), **arguments))

    (expected,) = lockstep.launch(run, 1, "local", 1)
    for found in lockstep.launch(run, 2, lockstep_backend(strategy), 2):
        assert_same(found, expected)


def test_online_training_matches_one_process():
    def run(backend, ranks):
        model = new_model(backend, ranks)
        for seed in range(2):
            model.train_online(table(32, seed))
        return dict(model.model.state_dict())

    (expected,) = lockstep.launch(run, 1, "local", 1)
    for found in lockstep.launch(run, 2, lockstep_backend("fsdp"), 2):
        assert distance(found, expected) <= TOLERANCE


def test_a_damaged_checkpoint_stops_a_resume_instead_of_starting_afresh(tmp_path):
    def run(**arguments):
        train(new_model(lockstep_backend("ddp"), 2), tmp_path, **arguments)

    lockstep.launch(run, 2)
    victim = next(run_folder(tmp_path).glob("model/training_checkpoints/latest.ckpt/*/*.safetensors"))
    os.truncate(victim, 10)
    with pytest.raises(lockstep.CheckpointError, match=victim.name):
        lockstep.launch(lambda: run(model_resume_path=str(run_folder(tmp_path))), 2)


def test_nan_weights_stop_every_rank_together(tmp_path):
    from ludwig.callbacks import Callback

    class Poison(Callback):
        def on_epoch_start(self, trainer, progress, *_, **__):
            if progress.epoch == 1:
                trainer.dist_model.register_buffer("poison", torch.tensor(torch.nan), persistent=False)

    def run():
        results = train(new_model(lockstep_backend("ddp"), 2, epochs=3), tmp_path, callbacks=[Poison()])
        return len(results.train_stats.validation["combined"]["loss"])

    assert lockstep.launch(run, 2) == [1, 1]


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"max_grad_norm": 1.0}, {}, "trainer.gradient_clipping.clipglobalnorm"),
        ({"global_batch_size": 16}, {}, "trainer.effective_batch_size"),
        ({"mixed_precison": "bf16"}, {}, "Did you mean 'mixed_precision'"),
        ({}, {"gradient_clipping": {"clipvalue": 0.1}}, "needs full, unscaled gradients"),
        ({}, {"regularization_type": "l2", "regularization_lambda": 0.1}, "weight_decay"),
        ({}, {"use_mixed_precision": True}, "mixed_precision: bf16"),
        ({}, {"compile": True}, "compile: true"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(options, settings, message, tmp_path):
    with pytest.raises(lockstep.ConfigError, match=message):
        lockstep.launch(
            lambda: train(new_model(lockstep_backend("fsdp", **options), 1, **settings), tmp_path), 1
        )


def test_the_script_in_the_docs_trains_from_a_csv_file_on_two_ranks(tmp_path):
    page = (ROOT / "docs" / "ludwig.md").read_text()
    (script,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "LudwigModel" in block]
    table(200, 0).to_csv(tmp_path / "houses.csv", index=False)

    def run():
        os.chdir(tmp_path)
        names = {}
        exec(script, names)
        return names["predictions"]["price_predictions"].tolist()

    first, second = lockstep.launch(run, 2)
    assert first == second
    assert np.corrcoef(first, table(200, 0)["price"])[0, 1] > 0.9
