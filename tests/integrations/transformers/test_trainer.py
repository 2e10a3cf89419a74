"""transformers' trainers give their DDP results on every backend, and resume on another."""

import pytest
import transformers

import lockstep
from lockstep.integrations.transformers import with_lockstep
from tests.integrations.jobs import SETTINGS, WAYS, Steps, assert_same, outcome
from tests.integrations.transformers.runs import build, cases
from tests.support import models
from tests.support.ranks import every_way

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


def causal(backend, folder, resume=None, **changes):
    evaluation = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "save_total_limit": 2,
    }
    # The first checkpoint is then the best, and is kept.
    evaluation |= {"metric_for_best_model": "steps", "greater_is_better": False}
    arguments = transformers.TrainingArguments(folder, **SETTINGS | evaluation | changes)
    data = {"train_dataset": models.token_rows(26), "eval_dataset": models.token_rows(5, seed=2)}
    steps = Steps()

    def metrics(_):
        return {"steps": max(steps.seen, default=0)}

    trainer = build(
        transformers.Trainer,
        backend,
        model=models.tiny_gpt2(),
        args=arguments,
        callbacks=[steps],
        compute_metrics=metrics,
        **data,
    )
    # Once it has evaluated, the real Trainer would train without DDP.
    first = (
        trainer
        if backend
        else transformers.Trainer(models.tiny_gpt2(), arguments, compute_metrics=metrics, **data)
    )
    before = first.evaluate()["eval_loss"]
    found = outcome(trainer, backend, folder, resume)
    assert steps.seen == ([3, 4, 5] if resume else [1, 2, 3, 4, 5])
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-2:]
    return found | {
        "before": before,
        "evaluations": losses,
        "predictions": trainer.predict(data["eval_dataset"]).predictions,
    }


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    return folder, lockstep.launch(causal, 2, None, folder)[0]


@every_way("fsdp", "zero3-tight", among=WAYS)
def test_a_trainer_matches_and_resumes_on_another_backend(backend, peer, tmp_path):
    assert_same(lockstep.launch(causal, 2, backend, tmp_path)[0], peer[1])
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    assert lockstep.read_state_dict(tmp_path / "checkpoint-5", "scheduler")["last_epoch"] == 5
    # As if the job had been killed while it saved the later one.
    (tmp_path / "checkpoint-5" / "trainer_state.json").unlink()
    assert_same(lockstep.launch(causal, 2, "zero2", tmp_path, resume=True)[0], peer[1])


def test_it_takes_up_a_run_of_the_real_trainer(peer, tmp_path):
    assert_same(
        lockstep.launch(causal, 2, "fsdp", tmp_path, resume=str(peer[0] / "checkpoint-2"))[0], peer[1]
    )


ZERO_3 = {
    "zero_optimization": {"stage": 3},
    **dict.fromkeys(
        [
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        ],
        "auto",
    ),
}


@pytest.mark.parametrize(
    ("backend", "changes"),
    [("zero3", {"deepspeed": ZERO_3}), ("fsdp", {"fsdp": True})],
    ids=["deepspeed", "fsdp"],
)
def test_the_arguments_choose_the_backend(backend, changes, peer, tmp_path):
    models.tiny_gpt2().save_pretrained(tmp_path / "base")

    def run():
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS | changes)
        if backend == "zero3":
            import deepspeed

            # It would compile an all-reduce for a minute.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            # The arguments do this themselves, but only for a GPU.
            deepspeed.init_distributed("gloo")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        trainer = with_lockstep(transformers.Trainer)(
            model=model, args=arguments, train_dataset=models.token_rows(26)
        )
        return outcome(trainer, backend, tmp_path)["loss"]

    assert lockstep.launch(run, 2)[0] == pytest.approx(peer[1]["loss"], abs=1e-5)


def translation(backend, folder, resume=None):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    with models.seeded(0):
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=23, decoder_start_token_id=0, **sizes)
        )
    rows = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in models.token_rows(26)]
    arguments = transformers.Seq2SeqTrainingArguments(
        folder, predict_with_generate=True, generation_max_length=5, **SETTINGS
    )
    trainer = build(transformers.Seq2SeqTrainer, backend, model=model, args=arguments, train_dataset=rows)
    return outcome(trainer, backend, folder, resume) | {"generated": trainer.predict(rows[:5]).predictions}


@cases([translation], "translation-fsdp-tight", backends=("ddp", "fsdp-tight", "zero3"))
def test_a_trainer_built_on_it_matches_and_resumes(script, backend, tmp_path):
    expected = lockstep.launch(script, 2, None, tmp_path / "peer")[0]
    assert_same(lockstep.launch(script, 2, backend, tmp_path)[0], expected)
    assert_same(lockstep.launch(script, 2, "zero1", tmp_path, str(tmp_path / "checkpoint-2"))[0], expected)


def test_what_is_no_trainer_class_or_contradicts_the_arguments_is_refused(tmp_path):
    with pytest.raises(lockstep.ConfigError, match="takes a Trainer class"):
        with_lockstep(models.mlp())

    def run():
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
        with_lockstep(transformers.Trainer)(
            models.tiny_gpt2(), arguments, strategy={"type": "ddp", "global_batch_size": 6}
        )

    with pytest.raises(lockstep.ConfigError, match="global batch of 4"):
        lockstep.launch(run, 1)
