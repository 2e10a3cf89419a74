"""A resume takes up whatever the real Trainer wrote, and keeps its place in the data or raises."""

import peft
import pytest
import torch
import transformers

import lockstep
from tests.integrations.jobs import SETTINGS, assert_same, outcome
from tests.integrations.transformers.runs import build, cases, run
from tests.support import models

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


def lora(**settings):
    return peft.LoraConfig(r=2, init_lora_weights=False, **settings)


def named_adapter():
    return peft.get_peft_model(models.tiny_llama(), lora(), "named")


def second_adapter():
    model = peft.get_peft_model(models.tiny_llama(), lora())
    model.add_adapter("second", lora(target_modules=["up_proj"]))
    model.set_adapter("second")
    return model


def unwrapped_adapters():
    model = models.tiny_llama()
    for name in ("first", "second"):
        model.add_adapter(lora(target_modules=["q_proj"]), name)
    return model


def adapted_embeddings():
    config = lora(target_modules=["embed_tokens", "q_proj"], modules_to_save=["norm"])
    return peft.get_peft_model(models.tiny_llama(), config)


def named_adapter_on_embeddings():
    return peft.get_peft_model(models.tiny_llama(), lora(target_modules=["embed_tokens", "lm_head"]), "named")


def prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(models.tiny_llama(), config)


def causal_lm(kind, **settings):
    sizes = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, **sizes, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def mixtral():
    return causal_lm("mixtral", num_key_value_heads=2, num_local_experts=3)


def qwen_moe():
    return causal_lm("qwen3_moe", num_key_value_heads=2, num_experts=11, moe_intermediate_size=8)


def renamed_head():
    return causal_lm("gpt_neox")


def train(backend, folder, make, resume=None):
    torch.manual_seed(0)
    # Adam's moments must reach their parameters too. The large epsilon keeps rounding from growing.
    settings = SETTINGS | {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
    trainer = build(
        transformers.Trainer,
        backend,
        model=make(),
        args=transformers.TrainingArguments(folder, **settings),
        train_dataset=models.token_rows(26),
    )
    found = outcome(trainer, backend, folder, resume)
    return found | {"weights": dict(trainer.model.state_dict())}


@cases(
    [
        *(named_adapter, second_adapter, unwrapped_adapters, adapted_embeddings, named_adapter_on_embeddings),
        *(prompt_tuning, mixtral, qwen_moe, renamed_head),
    ],
    "named_adapter_on_embeddings-fsdp-tight",
    "mixtral-zero3-tight",
)
def test_it_takes_up_whatever_save_pretrained_wrote(script, backend, tmp_path):
    expected = run(train, None, tmp_path / "peer", script)
    assert_same(run(train, backend, tmp_path, script, str(tmp_path / "peer" / "checkpoint-2")), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("saved", "resumed", "message"),
    [(named_adapter, second_adapter, "Missing keys.*second"), (mixtral, qwen_moe, "Missing keys")],
)
def test_a_folder_without_the_trained_weights_is_refused(saved, resumed, message, tmp_path):
    run(train, None, tmp_path / "peer", saved, ranks=1)
    with pytest.raises(lockstep.CheckpointError, match=f"{message}|has groups of"):
        run(train, "ddp", tmp_path, resumed, str(tmp_path / "peer" / "checkpoint-2"), ranks=1)


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, input_ids):
        self.seen += input_ids[:, 0].tolist()
        return {"loss": super().forward(input_ids[:, :1].float()).mean()}


def samples(backend, folder, tries, resume=None, count=24):
    """For each of the settings `tries`, the samples of this rank, or the error."""
    found = []
    for batch, accumulation, changes in tries:
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer = build(
            transformers.Trainer,
            backend,
            model=Recorder(),
            args=transformers.TrainingArguments(folder, **SETTINGS | sizes | changes),
            train_dataset=[{"input_ids": [n] * (1 + n % 7)} for n in range(count)],
            data_collator=lambda rows: {"input_ids": torch.tensor([row["input_ids"][:1] for row in rows])},
        )
        try:
            trainer.train(resume)
            found.append(trainer.model.seen)
        except lockstep.CheckpointError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize("first", ["fsdp", pytest.param(None, marks=pytest.mark.full)])
def test_a_resume_on_other_ranks_keeps_its_place_in_the_data_or_raises(first, tmp_path):
    seen = [each for (each,) in lockstep.launch(samples, 2, first, tmp_path / "first", [(2, 2, {})])]
    tries = [
        (2, 4, {}),
        (8, 1, {}),
        (2, 2, {}),
        (2, 2, {"ignore_data_skip": True}),
        (2, 4, {"train_sampling_strategy": "group_by_length"}),
    ]
    *kept, smaller, given_up, grouped = run(
        samples, "ddp", tmp_path, tries, str(tmp_path / "first" / "checkpoint-2"), ranks=1
    )
    for found in kept:
        updates = [sorted(found[n : n + 8]) for n in range(0, 24, 8)]
        assert updates == [sorted(seen[0][n : n + 4] + seen[1][n : n + 4]) for n in range(8, 20, 4)]
    assert "global batch of 8 (2 ranks x 2 samples x 2 micro-batches), and this run has 4" in smaller
    assert len(given_up) == 12
    assert "keep 2 ranks" in grouped


@pytest.mark.full
def test_a_dropped_last_batch_that_changes_the_length_of_an_epoch_is_refused(tmp_path):
    # 26 samples make 3 updates of one batch of 8, but 4 updates of batches of 2.
    dropping = {"dataloader_drop_last": True}
    run(samples, "ddp", tmp_path, [(8, 1, dropping)], None, 26, ranks=1)
    (found,) = run(samples, "ddp", tmp_path, [(2, 4, dropping)], str(tmp_path / "checkpoint-4"), 26, ranks=1)
    assert "an epoch of 3 updates and now of 4" in found


def test_without_a_checkpoint_it_raises_what_the_real_trainer_does(tmp_path):
    def tries():
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
        for backend in (None, "local"):
            trainer = build(transformers.Trainer, backend, model=Recorder(), args=arguments)
            with pytest.raises(ValueError, match="No valid checkpoint found in output directory"):
                trainer.train(True)
            with pytest.raises(ValueError, match="Can't find a valid checkpoint at"):
                trainer.train(str(tmp_path))

    lockstep.launch(tries, 1)
