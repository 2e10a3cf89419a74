"""GRPO: teach a small instruction model to answer sums with the bare number, from a reward that a program checks.

    python examples/grpo.py --strategy fsdp --ranks 2 --checkpoints run   # each rank also generates
    python examples/grpo.py --strategy zero3 --ranks 2 --ray              # Ray Train, with one generating actor

With --checkpoints, it goes on from the latest one, on any backend and number of ranks.
"""

import argparse
import os
import random
import re
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep

QUESTIONS, ANSWERS, NEW_TOKENS = 4, 8, 8
BETA = 0.02


class Engine:
    """Stands for a generation engine such as vLLM: a plain copy of the model, which is sent each update's weights."""

    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def move(self, device: torch.device | str) -> None:
        self.model.to(device)

    def load(self, name: str, weight: torch.Tensor) -> None:
        self.model.get_parameter(name).copy_(weight)

    def roll_out(self, number: int) -> dict[str, torch.Tensor]:
        """A group of answers to one question. They depend on its number alone, and not on who asks."""
        a, b = random.Random(number).choices(range(1, 10), k=2)
        chat = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {a} + {b}?"},
        ]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        start, end = prompt["input_ids"].shape[1], self.tokenizer.eos_token_id
        sampling = {
            "do_sample": True,
            "top_k": 0,
            "max_new_tokens": NEW_TOKENS,
            "num_return_sequences": ANSWERS,
        }
        with torch.random.fork_rng([self.model.device] if self.model.device.type == "cuda" else []):
            torch.manual_seed(number)
            ids = self.model.generate(**prompt.to(self.model.device), **sampling, eos_token_id=end).cpu()
        # An answer includes its end token.
        is_end = (ids == end) & (torch.arange(ids.shape[1]) >= start)
        mask = is_end.cumsum(1) - is_end.long() == 0
        texts = self.tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
        rewards = torch.tensor([reward(text, a + b) for text in texts])
        return {
            "input_ids": ids,
            "attention_mask": mask.long(),
            "labels": ids.where(mask & (torch.arange(ids.shape[1]) >= start), -100),
            "rewards": rewards,
            "advantages": (rewards - rewards.mean()) / (rewards.std() + 1e-4),
        }


def reward(text: str, total: int) -> float:
    """1 for the right number alone, and less for each character around it."""
    return len(str(total)) / len(text.strip()) if str(total) in re.findall(r"\d+", text) else 0.0


def grpo_loss(log_probs: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """A mean over the answers' tokens. Each rollout is used once, so the probability ratio needs no clipping."""
    ratio, gap = (log_probs - log_probs.detach()).exp(), batch["reference"] - log_probs
    losses = BETA * (gap.exp() - gap - 1) - ratio * batch["advantages"][:, None]
    is_answer = batch["labels"] != -100
    return (losses * is_answer).sum() / is_answer.sum()


def build_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=2e-5, eps=1e-6, weight_decay=0.0)


def train(
    strategy: lockstep.DistributedStrategy, arguments: argparse.Namespace, engine: Callable
) -> list[float]:
    """`engine(method, *args)` calls this rank's engine. Returns each update's mean reward."""
    with strategy.init_context():
        policy, reference = (
            AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32) for _ in "ab"
        )
    policy, optimizer = strategy.prepare(policy, build_optimizer)
    reference = strategy.prepare_eval(reference)
    handle = strategy.create_checkpoint_handle(policy, optimizer=optimizer)
    checkpoints = arguments.checkpoints and lockstep.CheckpointManager(handle, arguments.checkpoints, keep=2)
    means = []
    steps = range(checkpoints.resume() if checkpoints else 0, arguments.steps)
    for step in strategy.progress(steps, total=arguments.steps):
        with strategy.offloaded(policy, reference):
            engine("move", strategy.device)
            for name, weight in strategy.iter_full_weights(policy):
                engine("load", name, weight)
            strategy.barrier()
            numbers = range(step * QUESTIONS, (step + 1) * QUESTIONS)
            groups = [engine("roll_out", number) for number in numbers[strategy.rank() :: strategy.size()]]
            engine("move", "cpu")
        scores = strategy.map(lambda batch: strategy.log_probs(reference, batch), groups)
        groups = [group | {"reference": each} for group, each in zip(groups, scores, strict=True)]
        for window in strategy.accumulate(groups, lockstep.count_tokens, steps=QUESTIONS):
            strategy.forward_backward(
                window, lambda batch: grpo_loss(strategy.log_probs(policy, batch), batch)
            )
            strategy.step(optimizer, max_grad_norm=1.0)
            strategy.zero_grad(optimizer)
        total = sum(strategy.allgather_object(sum(float(group["rewards"].mean()) for group in groups)))
        means.append(total / QUESTIONS)
        strategy.print(f"update {step + 1:3d}  reward {means[-1]:.3f}", flush=True)
        if checkpoints and (not (step + 1) % 10 or step + 1 == arguments.steps):
            checkpoints.save(step + 1)
    return means


def main(arguments: argparse.Namespace) -> list[float]:
    with lockstep.create_strategy(arguments.strategy, max_tokens=arguments.max_tokens, seed=0) as strategy:
        engine = Engine(arguments.model)
        return train(strategy, arguments, lambda method, *args: getattr(engine, method)(*args))


def main_on_ray(arguments: argparse.Namespace) -> None:
    import ray.train

    from lockstep.integrations.ray import create_trainer, local_cluster

    def train_fn(strategy: lockstep.DistributedStrategy, config: dict) -> None:
        def call(method: str, *args: object) -> object:
            # The actor stays where it is, and one rank sends it the weights.
            if method == "roll_out" or (method == "load" and strategy.is_coordinator()):
                return ray.get(getattr(config["actor"], method).remote(*strategy.to_device(args, "cpu")))

        train(strategy, arguments, call)

    workers = arguments.ranks or 1
    with local_cluster(num_cpus=workers + 1):
        actor = ray.remote(Engine).remote(arguments.model)
        options = {"strategy": arguments.strategy, "max_tokens": arguments.max_tokens, "seed": 0}
        scaling = ray.train.ScalingConfig(num_workers=workers)
        run = ray.train.RunConfig(storage_path=os.path.abspath("ray_results"))
        create_trainer(
            train_fn, **options, train_loop_config={"actor": actor}, scaling_config=scaling, run_config=run
        ).fit()


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--strategy", default="accelerate")
    parser.add_argument("--ranks", type=int, help="start this many ranks here, in place of a launcher")
    parser.add_argument(
        "--ray", action="store_true", help="run on a Ray cluster of its own, on this machine's CPUs"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--checkpoints", type=os.path.abspath, help="a folder to save to and resume from")
    return parser.parse_args(argv)


if __name__ == "__main__":
    given = parse_arguments()
    if given.ray:
        main_on_ray(given)
    else:
        lockstep.launch(main, given.ranks, given) if given.ranks else main(given)
