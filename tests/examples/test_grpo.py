"""`examples/grpo.py` makes plain PyTorch's updates on the same rollouts, resumes, and learns."""

import re

import pytest
import tokenizers
import torch
import transformers

import lockstep
from tests.support import ROOT
from tests.support.examples import run_script
from tests.support.less_work import family, plain_log_probs
from tests.support.parity import distance
from tests.support.ranks import every_way
from tests.support.ray import run_python

STEPS = 3
# A hundredth of what one update moves a weight by.
TOLERANCE = 2e-7


@pytest.fixture
def tiny_model(tmp_path):
    """It speaks in digits, so that some of its random answers are right."""
    words = {word: number for number, word in enumerate(["<end>", "?", *"0123456789 +"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(tmp_path / "model")
    family("llama", vocab_size=len(words), eos_token_id=0, initializer_range=0.2)().save_pretrained(
        tmp_path / "model"
    )
    return str(tmp_path / "model")


def train_plain(script, name):
    engine = script.Engine(name)
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    optimizer = script.build_optimizer(policy)
    for step in range(STEPS):
        engine.model.load_state_dict(policy.state_dict())
        groups = [engine.roll_out(step * script.QUESTIONS + number) for number in range(script.QUESTIONS)]
        tokens = [(group["labels"] != -100).sum() for group in groups]
        for group, count in zip(groups, tokens, strict=True):
            group["reference"] = plain_log_probs(reference, group)[0].detach()
            (script.grpo_loss(plain_log_probs(policy, group)[0], group) * count / sum(tokens)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert distance(policy.state_dict(), reference.state_dict()) > 100 * TOLERANCE
    return policy.state_dict()


@every_way("fsdp", among=["ddp", "fsdp", "zero3"])
def test_its_updates_are_plain_pytorchs_across_a_resume_at_another_world_size(
    backend, example, tiny_model, tmp_path
):
    script = example("grpo")
    for name, ranks, steps in [(backend, 2, STEPS - 1), ("zero3", 3, STEPS)]:
        flags = f"--model {tiny_model} --strategy {name} --steps {steps} --max-tokens 100 --checkpoints {tmp_path}/run"
        rewards = lockstep.launch(script.main, ranks, script.parse_arguments(flags.split()))[0]
    assert len(rewards) == 1
    found = lockstep.read_state_dict(tmp_path / "run" / f"step-{STEPS:08d}")
    assert distance(found, lockstep.launch(train_plain, 1, script, tiny_model)[0]) <= TOLERANCE


@pytest.mark.full
def test_on_ray_an_actor_generates_with_the_trained_weights(example, tiny_model, tmp_path):
    flags = f"--model {tiny_model} --strategy fsdp --ranks 2 --ray --steps {STEPS} --checkpoints run"
    run_python(ROOT / "examples" / "grpo.py", *flags.split(), cwd=tmp_path)
    found = lockstep.read_state_dict(tmp_path / "run" / f"step-{STEPS:08d}")
    assert distance(found, lockstep.launch(train_plain, 1, example("grpo"), tiny_model)[0]) <= TOLERANCE


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_it_raises_an_instruction_models_reward(backend):
    result = run_script("grpo.py", "--strategy", backend, "--ranks", 2, "--steps", 8)
    assert result.returncode == 0, result.stderr
    rewards = [float(each) for each in re.findall(r"reward (\S+)", result.stdout)]
    assert sum(rewards[-2:]) > 2 * sum(rewards[:2])
