"""TRL's trainers give their DDP results on sharded models, and resume."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

from tests.integrations.jobs import SETTINGS, assert_same, letters, outcome, texts
from tests.integrations.transformers.runs import assert_matches_and_resumes, build, cases, run
from tests.support import models
from tests.support.traffic import Traffic

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

# Imported once, before the ranks are forked.
TRAINERS = {
    name: getattr(trl, f"{name}Trainer")
    for name in ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation"]
}
PROMPTS = {"prompt": texts(26)}
PAIRS = PROMPTS | {"chosen": texts(26, 5), "rejected": texts(26, 2)}
SAMPLING = {"max_completion_length": 4, "num_generations": 2}


def trainer_of(name, backend, folder, columns, settings=None, **arguments):
    torch.manual_seed(0)
    return build(
        TRAINERS[name],
        backend,
        args=getattr(trl, f"{name}Config")(folder, **SETTINGS | {"max_steps": 4} | (settings or {})),
        processing_class=letters(),
        **{"model": models.tiny_llama(), "train_dataset": datasets.Dataset.from_dict(columns)} | arguments,
    )


def lora(**settings):
    return peft.LoraConfig(r=2, init_lora_weights=False, **settings)


def reward_model(seed=0):
    with models.seeded(seed):
        config = models.tiny_llama(num_labels=1, pad_token_id=0).config
        return transformers.LlamaForSequenceClassification(config)


def letter_sum(completions, **_):
    return [sum(map(ord, text)) / 100 for text in completions]


def sft(backend, folder, resume=None):
    columns = PROMPTS | {"completion": texts(26, 5)}
    return outcome(trainer_of("SFT", backend, folder, columns), backend, folder, resume)


def sft_lora(backend, folder, resume=None):
    columns = PROMPTS | {"completion": texts(26, 5)}
    return outcome(trainer_of("SFT", backend, folder, columns, peft_config=lora()), backend, folder, resume)


def dpo(backend, folder, resume=None):
    trainer = trainer_of("DPO", backend, folder, PAIRS, ref_model=models.tiny_llama(1))
    return outcome(trainer, backend, folder, resume)


def dpo_reference_adapter(backend, folder, resume=None):
    torch.manual_seed(0)
    trainer = trainer_of(
        "DPO", backend, folder, PAIRS, model=peft.get_peft_model(models.tiny_llama(), lora())
    )
    assert list(trainer.model.peft_config) == ["default", "ref"]
    return outcome(trainer, backend, folder, resume)


def dpo_precomputed(backend, folder, resume=None):
    settings = {"precompute_ref_log_probs": True}
    # The ranks share the results through a file beside the dataset.
    rows = datasets.load_from_disk(folder.parent / "pairs")
    trainer = trainer_of("DPO", backend, folder, PAIRS, settings, peft_config=lora(), train_dataset=rows)
    return outcome(trainer, backend, folder, resume)


def kto(backend, folder, resume=None):
    columns = PROMPTS | {"completion": texts(26, 5), "label": [n % 2 == 0 for n in range(26)]}
    trainer = trainer_of("KTO", backend, folder, columns, ref_model=models.tiny_llama(1))
    return outcome(trainer, backend, folder, resume)


def reward(backend, folder, resume=None):
    return outcome(
        trainer_of("Reward", backend, folder, PAIRS, model=reward_model()), backend, folder, resume
    )


def grpo_synced_reference(backend, folder, resume=None):
    settings = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "cast_lm_head_to_fp32": True}
    trainer = trainer_of(
        "GRPO",
        backend,
        folder,
        PROMPTS,
        SAMPLING | settings,
        model=str(folder.parent / "base"),
        reward_funcs=letter_sum,
    )
    return outcome(trainer, backend, folder, resume) | {"reference": dict(trainer.ref_model.state_dict())}


def grpo_lora(backend, folder, resume=None):
    settings = SAMPLING | {"beta": 0.5}
    trainer = trainer_of(
        "GRPO", backend, folder, PROMPTS, settings, reward_funcs=letter_sum, peft_config=lora()
    )
    return outcome(trainer, backend, folder, resume)


def rloo_reward_model(backend, folder, resume=None):
    rewards = {"reward_funcs": [letter_sum, reward_model(2)], "reward_processing_classes": [None, letters()]}
    trainer = trainer_of(
        "RLOO", backend, folder, PROMPTS, SAMPLING, model=str(folder.parent / "base"), **rewards
    )
    return outcome(trainer, backend, folder, resume)


def distiller(backend, folder, columns=PROMPTS, teachers=None):
    settings = {"max_completion_length": 4, "max_grad_norm": 0.01}
    teacher = teachers or models.tiny_llama(1, initializer_range=0.2)
    return trainer_of("Distillation", backend, folder, columns, settings, teacher_model=teacher)


def distillation(backend, folder, resume=None):
    return outcome(distiller(backend, folder), backend, folder, resume)


def distillation_two_teachers(backend, folder, resume=None):
    """The ranks then call different teachers."""
    teachers = {name: models.tiny_llama(n, initializer_range=0.2) for n, name in enumerate("ab", 1)}
    columns = PROMPTS | {"teacher_id": list("ab" * 13)}
    return outcome(distiller(backend, folder, columns, teachers), backend, folder, resume)


SCRIPTS = [
    *(sft, sft_lora, dpo, dpo_precomputed, kto, reward),
    *(grpo_synced_reference, grpo_lora, rloo_reward_model, distillation, distillation_two_teachers),
]


@cases(SCRIPTS)
def test_a_trainer_matches_and_resumes(script, backend, tmp_path):
    # The trainers that sample load their reference model from where the policy came.
    models.tiny_llama().save_pretrained(tmp_path / "base")
    datasets.Dataset.from_dict(PAIRS).save_to_disk(tmp_path / "pairs")
    assert_matches_and_resumes(script, backend, tmp_path)


# With a second adapter, the real class of transformers 5.17 loses the trained one when it resumes.
@cases(
    [sft_lora, dpo, dpo_reference_adapter],
    "dpo_reference_adapter-fsdp-tight",
    backends=("ddp", "zero1", "fsdp-tight", "zero3-tight"),
)
def test_a_resumed_run_is_the_uninterrupted_one_on_another_backend(script, backend, tmp_path):
    expected = run(script, None, tmp_path / "peer")
    assert_same(run(script, backend, tmp_path), expected)
    assert_same(run(script, "zero3", tmp_path, str(tmp_path / "checkpoint-2")), expected)


def sft_with_chunks(backend, folder):
    return trainer_of("SFT", backend, folder, PROMPTS | {"completion": texts(26, 5)})


@cases([sft_with_chunks, distiller], "distiller-fsdp-tight")
def test_a_chunked_loss_gathers_the_head_no_more_often_with_more_chunks(
    script, backend, tmp_path, monkeypatch
):
    from trl.kernels import chunked_divergence, chunked_logprob

    def collectives(backend, folder):
        trainer = script(backend, folder)
        trainer.args.max_steps, trainer.args.save_strategy = 2, "no"
        with Traffic() as traffic:
            loss = trainer.train().training_loss
        return len(traffic.calls), loss

    count, loss = run(collectives, backend, tmp_path)
    for kernel in (chunked_divergence, chunked_logprob):
        monkeypatch.setattr(kernel, "TOKEN_CHUNK_SIZE", 2)
    assert run(collectives, backend, tmp_path) == (count, pytest.approx(loss, abs=1e-6))
