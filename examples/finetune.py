"""Train a causal language model on a text file, on any backend.

    python examples/finetune.py                                  # a small transformer, no download
    python examples/finetune.py --strategy fsdp --ranks 2 --checkpoints runs/small
    torchrun --nproc-per-node 2 examples/finetune.py --strategy zero3 --model distilbert/distilgpt2 \\
        --length 256 --max-tokens 1024

Run it again with the same --checkpoints and more --steps to go on, on any strategy and number of ranks.
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lockstep

WARMUP_STEPS = 10
TP_PLAN = {
    "layers.*.query_key_value": "colwise_gather_output",
    "layers.*.mix": "rowwise_split_input",
    "layers.*.mlp.0": "colwise",
    "layers.*.mlp.2": "rowwise",
    "head": "colwise_gather_output",
}


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--strategy", default="accelerate", help="local, ddp, fsdp, zero1, zero2, zero3, or a config file")
    add("--model", help="a Hugging Face name or folder (default: a small transformer over bytes)")
    add("--text", type=Path, help="a UTF-8 text file (default: the help topics that ship with Python)")
    add("--steps", type=positive, default=200, help="the update to stop at (default: 200)")
    add("--checkpoints", help="a folder or URL to resume from and save to")
    add("--save-every", type=positive, default=100, help="updates between checkpoints (default: 100)")
    add("--export", help="a folder for the trained weights")
    add("--ranks", type=positive, help="start this many ranks here, in place of a launcher")
    add("--tensor-parallel-size", type=positive, help="ranks that split each layer's matrices")
    add("--expert-parallel-size", type=positive, help="ranks over which a mixture's experts are spread")
    add("--pipeline-parallel-size", type=positive, help="stages into which the blocks are split")
    add("--global-batch-size", type=positive, default=24, help="sequences in one update (default: 24)")
    add("--batch-size", type=positive, default=4, help="sequences in one micro-batch (default: 4)")
    add("--length", type=positive, default=64, help="tokens in one sequence (default: 64)")
    add("--max-tokens", type=positive, help="train on paragraphs, regrouped into micro-batches of this size")
    add("--learning-rate", type=float, help="default: 1e-3, or 5e-5 with --model")
    add("--mixed-precision", choices=["no", "bf16", "fp16"])
    add("--device", help="cpu or cuda (default: cuda where there is a GPU)")
    add("--process-group-backend", choices=["gloo", "nccl"], help="gloo lets several ranks share one GPU")
    add("--compile", action="store_true", default=None, help="compile each block")
    add("--shuffle", action=argparse.BooleanOptionalAction, default=True)
    add("--prompt", default="The ", help="the start of the sample at the end")
    add("--quiet", action="store_true", help="print nothing")
    return parser.parse_args(argv)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def strategy_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "global_batch_size": arguments.global_batch_size,
        "mixed_precision": arguments.mixed_precision,
        "compile": arguments.compile,
        "tensor_parallel_size": arguments.tensor_parallel_size,
        "expert_parallel_size": arguments.expert_parallel_size,
        "pipeline_parallel_size": arguments.pipeline_parallel_size,
        "fused_loss": bool(arguments.model),
        "device": arguments.device,
        "process_group_backend": arguments.process_group_backend,
        "seed": 0,
    }


def main(arguments: argparse.Namespace) -> dict[int, float]:
    """What each rank runs. Returns the loss of each update."""
    with lockstep.create_strategy(arguments.strategy, **strategy_options(arguments)) as strategy:
        job = build_job(strategy, arguments)
        checkpoints = arguments.checkpoints and lockstep.CheckpointManager(
            job.handle, arguments.checkpoints, keep=3
        )
        start = checkpoints.resume() if checkpoints else 0
        say = (lambda *_: None) if arguments.quiet else strategy.print
        say(
            f"{strategy} on {strategy.device}: {f'resumed at update {start}' if start else 'starting afresh'}"
        )

        losses = {}
        for step, result in updates(strategy, job, start, arguments.steps):
            losses[step] = result.loss
            if checkpoints and (step % arguments.save_every == 0 or step == arguments.steps):
                checkpoints.save(step)
        if checkpoints:
            checkpoints.wait()

        for step in sorted({*list(losses)[:: max(1, len(losses) // 10)], *list(losses)[-1:]}):
            say(f"update {step:5d}  loss {losses[step]:.4f}")
        if arguments.export:
            strategy.export(job.model, arguments.export, processor=job.tokenizer if arguments.model else None)
        if not arguments.quiet:
            say(f"Sample: {sample(strategy, job, arguments.prompt)}")
        return losses


@dataclasses.dataclass(kw_only=True)
class Job:
    model: Any
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    loader: Any
    handle: lockstep.CheckpointHandle
    tokenizer: Any
    max_tokens: int | None
    is_quiet: bool


def build_job(strategy: lockstep.DistributedStrategy, arguments: argparse.Namespace) -> Job:
    with strategy.coordinator_first():
        tokenizer = load_tokenizer(arguments)
    dataset = build_dataset(arguments, tokenizer)
    loader = strategy.prepare_loader(DataLoader(dataset, arguments.batch_size, shuffle=arguments.shuffle))
    with strategy.init_context():
        model = build_model(arguments)
    # A transformers model has a plan of its own.
    plan = {"tp_plan": TP_PLAN} if strategy.config.tensor_parallel_size > 1 and not arguments.model else {}
    model, optimizer = strategy.prepare(model, optimizer_recipe(arguments), **plan)
    scheduler = build_scheduler(optimizer)
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    return Job(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        handle=handle,
        tokenizer=tokenizer,
        max_tokens=arguments.max_tokens,
        is_quiet=arguments.quiet,
    )


def updates(
    strategy: lockstep.DistributedStrategy, job: Job, step: int, last_step: int
) -> Iterator[tuple[int, lockstep.StepResult]]:
    """The training loop. It yields after each update, which is when a checkpoint can be saved."""
    epochs = (
        strategy.accumulate(job.loader, weight=lockstep.count_tokens, max_tokens=job.max_tokens)
        for _ in itertools.count()
    )
    windows = itertools.islice(itertools.chain.from_iterable(epochs), max(0, last_step - step))
    for window in windows if job.is_quiet else strategy.progress(windows, total=last_step):
        strategy.forward_backward(window, lambda batch: job.model(**batch).loss)
        result = strategy.step(job.optimizer, max_grad_norm=1.0)
        strategy.zero_grad(job.optimizer)
        job.scheduler.step()
        step += 1
        yield step, result


def sample(strategy: lockstep.DistributedStrategy, job: Job, prompt: str) -> str:
    """Every rank generates, since each holds a part of a sharded model."""
    job.model.eval()
    ids = torch.tensor([job.tokenizer.encode(prompt)], device=strategy.device)
    settings = {
        "attention_mask": torch.ones_like(ids),
        "do_sample": True,
        "pad_token_id": job.tokenizer.eos_token_id,
    }
    return job.tokenizer.decode(job.model.generate(ids, max_new_tokens=80, top_k=8, **settings)[0].tolist())


# From here on it is plain PyTorch.


def load_tokenizer(arguments: argparse.Namespace) -> Any:
    if not arguments.model:
        return SimpleNamespace(
            encode=lambda text, **_: list(text.encode()),
            decode=lambda ids: bytes(ids).decode(errors="replace"),
            eos_token_id=None,
        )
    try:
        from transformers import AutoTokenizer
    except ImportError:
        sys.exit('--model needs transformers. In Lockstep\'s source folder run: pip install ".[hf]"')
    return AutoTokenizer.from_pretrained(arguments.model)


def build_dataset(arguments: argparse.Namespace, tokenizer: Any) -> Any:
    text = (
        arguments.text.read_text("utf-8-sig")
        if arguments.text
        else "\n".join(map(topics.get, sorted(topics)))
    )
    if arguments.max_tokens:
        paragraphs = (tokenizer.encode(part, verbose=False) for part in text.split("\n\n"))
        if not (rows := [padded(tokens, arguments.length) for tokens in paragraphs if len(tokens) > 1]):
            sys.exit("The text has no paragraph of two tokens or more.")
        return rows
    ids = torch.tensor(tokenizer.encode(text, verbose=False), dtype=torch.long)
    count = len(ids) // arguments.length
    if count == 0:
        sys.exit(
            f"The text has {len(ids)} tokens, fewer than one sequence. Lower --length from {arguments.length}."
        )
    return [{"input_ids": row, "labels": row} for row in ids[: count * arguments.length].view(count, -1)]


def padded(tokens: list[int], length: int) -> dict[str, torch.Tensor]:
    ids = F.pad(torch.tensor(tokens), (0, length - len(tokens)))
    mask = torch.arange(length) < len(tokens)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def build_model(arguments: argparse.Namespace) -> nn.Module:
    if not arguments.model:
        return ByteTransformer(arguments.length)
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(arguments.model).train()


def optimizer_recipe(arguments: argparse.Namespace) -> Callable[[nn.Module], torch.optim.Optimizer]:
    def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
        groups = [
            {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=arguments.learning_rate or (5e-5 if arguments.model else 1e-3))

    return build_optimizer


def build_scheduler(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    # It doesn't depend on --steps, so that a longer run continues a shorter one.
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=WARMUP_STEPS)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None


class ByteTransformer(nn.Module):
    """A small GPT, called like a transformers model."""

    def __init__(self, length: int, width: int = 96, layers: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.empty(length, width))
        self.layers = nn.ModuleList(Layer(width, heads=4) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embedding.weight
        self.length = length
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(
        self, input_ids: torch.Tensor, labels: torch.Tensor | None = None, attention_mask: Any = None
    ) -> Output:
        """Padding on the right needs no mask, since no token sees a later one."""
        x = self.embedding(input_ids) + self.positions[: input_ids.shape[1]]
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x))
        if labels is None:
            return Output(logits, None)
        return Output(logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))

    @torch.no_grad()
    def generate(self, ids: torch.Tensor, *, max_new_tokens: int, top_k: int, **_: Any) -> torch.Tensor:
        for _step in range(max_new_tokens):
            likeliest = self(ids[:, -self.length :]).logits[:, -1].float().topk(top_k)
            chosen = torch.multinomial(likeliest.values.softmax(-1), 1)
            ids = torch.cat([ids, likeliest.indices.gather(1, chosen)], dim=1)
        return ids


if __name__ == "__main__":
    given = parse_arguments()
    try:
        if given.ranks:
            lockstep.launch(main, given.ranks, given)
        else:
            main(given)
    except (lockstep.LockstepError, OSError, UnicodeDecodeError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
