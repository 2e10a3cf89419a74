"""Callbacks and scripts that read or change the model do what they do with the real Trainer."""

import os
import signal

import peft
import pytest
import torch
import transformers
import trl
from safetensors import torch as safetensors

import lockstep
from tests.integrations.jobs import SETTINGS, Steps, assert_same, outcome
from tests.integrations.transformers.runs import build, cases, run
from tests.support import models

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

ROWS = models.token_rows(24)


def trainer_of(backend, folder, model, settings=None, **arguments):
    """The real class runs in one process, on the whole batch: DDP reduces only what was trained at its start."""
    batch = {"per_device_train_batch_size": 2 if backend else 4}
    settings = transformers.TrainingArguments(folder, **SETTINGS | batch | (settings or {}))
    return build(transformers.Trainer, backend, model=model, args=settings, train_dataset=ROWS, **arguments)


def load_file(path):
    return dict(sorted(safetensors.load_file(path).items()))


def lora(**settings):
    return peft.LoraConfig(r=2, init_lora_weights=False, **settings)


def adapters_in_turn(backend, folder):
    """Then they are merged, and the merged model is saved, and trained by a third trainer."""
    torch.manual_seed(0)
    model = peft.get_peft_model(models.tiny_llama(), lora())
    trainer_of(backend, folder / "first", model).train()
    model.add_adapter("second", lora(target_modules=["up_proj"]))
    model.set_adapter("second")
    second = trainer_of(backend, folder / "second", model)
    found = outcome(second, backend, folder)
    merged = model.merge_and_unload(adapter_names=["default", "second"])
    if second.is_world_process_zero():
        merged.save_pretrained(folder / "merged")
    second.accelerator.wait_for_everyone()
    found["merged"] = load_file(folder / "merged" / "model.safetensors")
    third = trainer_of(backend, folder / "third", merged.requires_grad_())
    return found | {"third": outcome(third, backend, folder / "third")}


def adapter_on_a_trained_model(backend, folder):
    model = models.tiny_llama()
    trainer_of(backend, folder / "first", model).train()
    return outcome(trainer_of(backend, folder, peft.get_peft_model(model, lora())), backend, folder)


class Meddler(transformers.TrainerCallback):
    """At each event it reads a weight, on the main process alone."""

    def __init__(self):
        self.seen = {}
        events = {name for name in dir(transformers.TrainerCallback) if name.startswith("on_")}
        # The ranks evaluate other numbers of batches than one process does.
        for name in events - vars(Meddler).keys() - {"on_prediction_step"}:
            setattr(self, name, lambda _, state, __, name=name, **given: self.read(name, state, **given))

    def read(self, event, state, model, **_):
        if state.is_world_process_zero:
            self.seen.setdefault(event, []).append(model.model.layers[1].mlp.up_proj.weight.sum().item())

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.grad.mul_(0.5)
        if state.is_world_process_zero:
            norms = [each.grad.norm().item() for each in model.parameters() if each.grad is not None]
            self.seen.setdefault("gradients", []).extend(norms)

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        moment = optimizer.state[model.lm_head.weight]["momentum_buffer"]
        self.seen.setdefault("moments", []).append(moment.norm().item())

    def on_step_end(self, args, state, control, model, **_):
        model.model.layers[1].mlp.down_proj.weight.data.clamp_(-0.02, 0.02)
        self.read("on_step_end", state, model)
        if state.global_step == 3:
            model.requires_grad_()


def meddling_callback(backend, folder):
    model, meddler = models.tiny_llama(), Meddler()
    model.model.layers[0].requires_grad_(False)
    trainer = trainer_of(
        backend,
        folder,
        model,
        {"eval_strategy": "steps", "eval_steps": 2},
        eval_dataset=ROWS[:4],
        optimizers=(models.sgd(model), None),
        callbacks=[meddler],
    )
    found = outcome(trainer, backend, folder)
    trainer.predict(ROWS[:4])
    trainer.accelerator.wait_for_everyone()
    return found | {"seen": dict(sorted(meddler.seen.items()))}


class Artifacts(transformers.TrainerCallback):
    """W&B's and DVCLive's callbacks save the model so."""

    def on_train_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            transformers.Trainer(model, args, eval_dataset=ROWS).save_model(f"{args.output_dir}/artifact")


def built_in_callbacks(backend, folder):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 9}
    callbacks = [trl.BEMACallback(update_freq=1), transformers.EarlyStoppingCallback(1, 10.0), Artifacts()]
    trainer = trainer_of(
        backend, folder, models.tiny_llama(), settings, eval_dataset=ROWS[:4], callbacks=callbacks
    )
    found = outcome(trainer, backend, folder)
    found |= {name: load_file(folder / name / "model.safetensors") for name in ("bema", "artifact")}
    return found | {"step": trainer.state.global_step}


def prompt_encoder(backend, folder):
    """peft computes what it saves of this adapter."""
    torch.manual_seed(0)
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=4)
    return outcome(
        trainer_of(backend, folder, peft.get_peft_model(models.tiny_llama(), config)), backend, folder
    )


class Annotated(transformers.LlamaForCausalLM):
    def save_pretrained(self, folder, **options):
        state = {f"annotated.{key}": value for key, value in self.state_dict().items()}
        super().save_pretrained(folder, **options | {"state_dict": state})


def also_saved_by_the_main_process(trainer, backend, folder):
    found = outcome(trainer, backend, folder)
    if trainer.is_world_process_zero():
        trainer.save_model(folder / "alone")
    trainer.accelerator.wait_for_everyone()
    return found | {"alone": load_file(folder / "alone" / "model.safetensors")}


def own_save_pretrained(backend, folder):
    model = models.tiny_llama()
    model.__class__ = Annotated
    trainer = trainer_of(backend, folder, model)
    return also_saved_by_the_main_process(trainer, backend, folder)


def repeated_trials(backend, folder):
    trainer = trainer_of(backend, folder, None, model_init=lambda: models.tiny_llama())
    trainer.train()
    # What `hyperparameter_search` does for each trial.
    trainer.args.learning_rate = 0.1
    trainer.create_accelerator_and_postprocess()
    return also_saved_by_the_main_process(trainer, backend, folder)


def other_arguments(backend, folder):
    recomputing = (
        "activation_checkpointing"
        if hasattr(transformers.TrainingArguments, "activation_checkpointing")
        else "gradient_checkpointing"
    )
    settings = {
        recomputing: True,
        "label_smoothing_factor": 0.1,
        "auto_find_batch_size": True,
        "optim": "adafactor",
    }
    settings |= {
        "learning_rate": 0.01,
        "eval_on_start": True,
        "debug": "underflow_overflow",
        "save_only_model": True,
        "save_on_each_node": True,
    }
    trainer = trainer_of(backend, folder, models.tiny_llama(), settings, eval_dataset=ROWS[:4])
    return outcome(trainer, backend, folder)


@cases(
    [
        *(adapters_in_turn, adapter_on_a_trained_model, meddling_callback, built_in_callbacks),
        *(prompt_encoder, own_save_pretrained, repeated_trials, other_arguments),
    ],
    "adapters_in_turn-fsdp-tight",
    "meddling_callback-zero3-tight",
    backends=("ddp", "zero2", "fsdp-tight", "zero3-tight"),
)
def test_it_gives_the_real_trainers_result(script, backend, tmp_path):
    assert_same(run(script, backend, tmp_path), run(script, None, tmp_path / "peer", ranks=1))


def evaluation_in_bf16(backend, folder):
    trainer = trainer_of(backend, folder, models.tiny_llama(), {"bf16_full_eval": True})
    trainer.train()
    return trainer.predict(ROWS[:4]).predictions, trainer.model.dtype


@cases([evaluation_in_bf16])
def test_full_evaluation_in_half_precision_casts_the_model(script, backend, tmp_path):
    expected, _ = run(script, None, tmp_path / "peer", ranks=1)
    found, dtype = run(script, backend, tmp_path)
    assert dtype == torch.bfloat16
    assert found == pytest.approx(expected, abs=2**-8)


class Preemption(Steps):
    def on_substep_end(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                os.sched_yield()


def preempted(backend, folder):
    preemption, settings = Preemption(), {"enable_jit_checkpoint": True, "save_strategy": "no"}
    trainer = trainer_of(backend, folder, models.tiny_llama(), settings, callbacks=[preemption])
    (preemption.manager,) = (
        each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
    )
    preemption.manager.kill_wait = 0
    trainer.train()
    return preemption.seen


def resumed(backend, folder, resume):
    return outcome(trainer_of(backend, folder, models.tiny_llama()), backend, folder, resume)


@pytest.mark.full
def test_a_sigterm_that_only_one_rank_has_seen_saves_on_all(tmp_path):
    assert lockstep.launch(preempted, 2, "fsdp", tmp_path) == [[1, 2, 3]] * 2
    assert_same(run(resumed, "zero3", tmp_path, True), run(resumed, None, tmp_path / "peer", None, ranks=1))
