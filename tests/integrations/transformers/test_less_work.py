"""With `max_tokens` and `fused_loss`, trainers skip work and still give the real class's updates and logs."""

import contextlib

import datasets
import peft
import pytest
import torch
import transformers
import trl

import lockstep
from lockstep.integrations.transformers import with_lockstep
from tests.integrations.jobs import SETTINGS, assert_same, letters, outcome, texts
from tests.integrations.transformers.runs import cases, run
from tests.support import models
from tests.support.less_work import counting_positions, family, ragged
from tests.support.ranks import TIGHT

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

# Imported once, before the ranks are forked.
TRAINERS = {name: getattr(trl, f"{name}Trainer") for name in ["SFT", "DPO", "GRPO", "KTO"]}
PROMPTS = {"prompt": texts(26)}
TIMES = ("time", "second", "mfu")


def build(kind, backend, options=(), **arguments):
    torch.manual_seed(0)
    if backend is None:
        return kind(**arguments)
    name, _, is_tight = backend.partition("-")
    less_work = {"type": name, "timeout": 60, "max_tokens": 40, "fused_loss": True} | dict(options)
    return with_lockstep(kind)(strategy=less_work | (TIGHT[name] if is_tight else {}), **arguments)


def from_trl(name, backend, folder, columns, settings=(), options=(), **arguments):
    config = getattr(trl, f"{name}Config")(folder, **SETTINGS | dict(settings))
    given = {"model": models.tiny_llama(), "train_dataset": datasets.Dataset.from_dict(columns)} | arguments
    return build(TRAINERS[name], backend, options, args=config, processing_class=letters(), **given)


def with_logs(trainer, backend, folder, resume):
    """Everything that it logs but times, and how many positions its first block got."""
    with counting_positions(trainer.model) as counts:
        found = outcome(trainer, backend, folder, resume)
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry][-3:]
    found |= {key: [each[key] for each in logs] for key in logs[0] if not any(word in key for word in TIMES)}
    everyone = trainer.accelerator.gather(torch.tensor([sum(counts)]))
    return found | {"flos": trainer.state.total_flos}, int(everyone.sum())


def causal(backend, folder, resume=None):
    settings = SETTINGS | {"include_num_input_tokens_seen": "all"}
    arguments = {"model": models.tiny_llama(), "train_dataset": ragged(26)}
    trainer = build(
        transformers.Trainer, backend, args=transformers.TrainingArguments(folder, **settings), **arguments
    )
    return with_logs(trainer, backend, folder, resume)


def balanced_experts(backend, folder, resume=None):
    """The router's loss depends on the batch, so batches stay as they are."""
    model = family("mixtral", num_local_experts=2, output_router_logits=True, router_aux_loss_coef=0.5)()
    arguments = {"args": transformers.TrainingArguments(folder, **SETTINGS), "train_dataset": ragged(26)}
    return with_logs(build(transformers.Trainer, backend, model=model, **arguments), backend, folder, resume)


def sft(backend, folder, resume=None, settings=(), **arguments):
    columns = PROMPTS | {"completion": [text * (1 + n % 3) for n, text in enumerate(texts(26, 5))]}
    trainer = from_trl("SFT", backend, folder, columns, settings, {"max_tokens": 64}, **arguments)
    return with_logs(trainer, backend, folder, resume)


def sft_lora(backend, folder, resume=None):
    return sft(backend, folder, resume, peft_config=peft.LoraConfig(r=2, init_lora_weights=False))


def sft_dft(backend, folder, resume=None):
    return sft(backend, folder, resume, {"loss_type": "dft"})


def dpo(backend, folder, resume=None):
    pairs = PROMPTS | {"chosen": texts(26, 5), "rejected": [text[:2] for text in texts(26, 2)]}
    trainer = from_trl(
        "DPO",
        backend,
        folder,
        pairs,
        {"use_weighting": True},
        {"max_tokens": 64},
        ref_model=models.tiny_llama(1),
    )
    return with_logs(trainer, backend, folder, resume)


def kto(backend, folder, resume=None):
    columns = PROMPTS | {"completion": texts(26, 5), "label": [n % 2 == 0 for n in range(26)]}
    trainer = from_trl("KTO", backend, folder, columns, ref_model=models.tiny_llama(1))
    return with_logs(trainer, backend, folder, resume)


def grpo(backend, folder, resume=None):
    def letter_sum(completions, **_):
        return [sum(map(ord, text)) / 100 for text in completions]

    settings = {
        "max_completion_length": 4,
        "num_generations": 2,
        "beta": 0.5,
        "temperature": 0.8,
        "entropy_coef": 0.1,
    }
    policy = str(folder.parent / "base")
    trainer = from_trl("GRPO", backend, folder, PROMPTS, settings, model=policy, reward_funcs=letter_sum)
    return with_logs(trainer, backend, folder, resume)


@cases(
    [causal, balanced_experts, sft, sft_lora, sft_dft, dpo, kto, grpo], "sft-fsdp-tight", "dpo-zero3-tight"
)
def test_a_trainer_logs_and_resumes_as_the_real_class_with_fewer_positions(script, backend, tmp_path):
    models.tiny_llama().save_pretrained(tmp_path / "base")
    expected, padded = run(script, None, tmp_path / "peer")
    found, positions = run(script, backend, tmp_path / "ours")
    assert_same(found, expected)
    assert positions < padded
    if script in (causal, sft):
        resumed, _ = run(script, backend, tmp_path / "again", str(tmp_path / "ours" / "checkpoint-2"))
        # SFTTrainer counts its tokens anew after a resume.
        assert_same(resumed | {"num_tokens": 0}, expected | {"num_tokens": 0})


def test_an_option_that_can_do_nothing_says_so(tmp_path):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"], inputs["attention_mask"]).logits[:, 0].square().mean()

    def train(expectation, kind, model, settings=(), **options):
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS | {"max_steps": 1} | dict(settings))
        with contextlib.ExitStack() as stack, expectation:
            trainer = build(kind, "ddp", options, model=model, args=arguments, train_dataset=ragged(4))
            stack.callback(trainer.accelerator.strategy.shutdown)
            trainer.train()

    def main():
        warns, raises = (lambda text: pytest.warns(lockstep.LockstepWarning, match=text)), pytest.raises
        train(warns("fused_loss has had no effect"), OwnLoss, models.tiny_llama())
        train(warns("runs in one piece"), OwnLoss, models.tiny_llama(), max_tokens=4, fused_loss=False)
        mixing = family("lfm2", layer_types=["conv", "full_attention"])()
        train(raises(lockstep.ConfigError, match="can do nothing here"), OwnLoss, mixing)
        noise = {"neftune_noise_alpha": 5}
        train(raises(lockstep.ConfigError, match="NEFTune"), transformers.Trainer, models.tiny_llama(), noise)

    lockstep.launch(main, 1)


@pytest.mark.full
def test_skipped_padding_counts_neither_as_padding_nor_as_work(tmp_path):
    def stats(options):
        columns = PROMPTS | {"completion": texts(26, 5)}
        trainer = from_trl("SFT", "fsdp", tmp_path, columns, {"save_strategy": "no"}, options)
        trainer.train()
        return trainer.accelerator.strategy.stats()

    usual, lean = (
        lockstep.launch(stats, 2, each)[0] for each in ({"max_tokens": None, "fused_loss": False}, {})
    )
    assert (usual.padding > 0.05, lean.padding) == (True, 0)
    assert lean.flops_per_update == pytest.approx(usual.flops_per_update, rel=0.05)
