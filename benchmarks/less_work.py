"""What `max_tokens` and `fused_loss` gain on rows of natural lengths, and what Lockstep's own loop costs.

The rows are functions of Python's standard library. With `--device cuda`, the model is a compiled 1.1B Llama in bf16.
"""

import dataclasses
import functools
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import transformers
import typer
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from benchmarks.common.memory import Allocations
from benchmarks.common.options import Rounds, Size, Tiny, Updates, commas
from benchmarks.common.peers import Accelerate, Lockstep
from benchmarks.common.processes import CPU_RANKS, import_libraries
from benchmarks.common.reports import plot_bars, print_table, ratios, with_range
from benchmarks.common.timing import in_rounds, now, take_turns
from benchmarks.common.workloads import LLAMA_1B, LLAMA_4M, LanguageModel, function_rows, pad_rows

PARTS = ("ragged", "memory", "own-cost")
TRAINERS = ("group_by_length", "batch_rebalance", "flattened")

Rows = list[dict[str, list]]
# The time and the loss at the start and after each update.
Marks = list[tuple[float, float | None]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ragged(LanguageModel):
    """`batch_size` is that of a padded micro-batch, and `length` that of the longest row."""

    global_batch_size: int
    max_tokens: int


GPT2_WORDS = {"vocabulary": 50_257, "key_value_heads": None, "weight_decay": 0.0}
ON_CPU = {"heads": 4, "batch_size": 4, "length": 512, "global_batch_size": 16, "max_tokens": 1024}
ON_GPU = {"batch_size": 8, "global_batch_size": 128, "max_tokens": 8192}
WORKLOADS = {
    "cpu": Ragged(**vars(LLAMA_4M) | GPT2_WORDS | ON_CPU),
    "cuda": Ragged(**vars(LLAMA_1B) | GPT2_WORDS | ON_GPU),
}


def with_lockstep(workload: Ragged, rows: Rows, backend: str) -> Marks:
    size = workload.global_batch_size
    ours = Lockstep(workload, backend, global_batch_size=size, fused_loss=True, compile=workload.bf16)
    ours.read_from(DataLoader(rows, workload.batch_size, collate_fn=pad_rows), max_tokens=workload.max_tokens)
    marks: Marks = [(now(), None)]
    for _ in range(len(rows) // size):
        loss = ours.update()
        marks.append((now(), loss))
    return marks


def with_accelerate(workload: Ragged, rows: Rows) -> Marks:
    peer, size = Accelerate(workload, "ddp", best=True), workload.global_batch_size
    batches = iter(peer.accelerator.prepare(DataLoader(rows, workload.batch_size, collate_fn=pad_rows)))
    marks: Marks = [(now(), None)]
    for first in range(0, len(rows), size):
        # Accelerate averages the micro-batches, so each divides by their mean number of labels.
        labels = sum(label != -100 for row in rows[first : first + size] for label in row["labels"][1:])
        divisor = {"num_items_in_batch": labels * workload.batch_size / size}
        loss = peer.update({**batch, **divisor} for batch in itertools.islice(batches, workload.accumulation))
        marks.append((now(), float(peer.accelerator.reduce(loss, "mean"))))
    return marks


def with_trainer(workload: Ragged, rows: Rows, way: str) -> Marks:
    """With grouping, its updates hold other rows, so it has no losses to compare."""
    marks: Marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append((now(), None))

        on_epoch_begin = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=workload.batch_size,
            gradient_accumulation_steps=workload.accumulation,
            use_cpu=workload.device == "cpu",
            bf16=workload.bf16,
            learning_rate=workload.learning_rate,
            num_train_epochs=1,
            save_strategy="no",
            report_to="none",
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            train_sampling_strategy="sequential" if way == "flattened" else way,
        )
        collator = transformers.DataCollatorWithFlattening() if way == "flattened" else pad_rows
        trainer = transformers.Trainer(workload.build_model(), arguments, collator, rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return marks


CONTENDERS = {
    **{f"Lockstep, both options, {b}": functools.partial(with_lockstep, backend=b) for b in ("ddp", "fsdp")},
    "Accelerate": with_accelerate,
    **{f"Trainer, {way}": functools.partial(with_trainer, way=way) for way in TRAINERS},
}


def ragged(workload: Ragged, rows: Rows, ranks: int, rounds: int, plot: Path | None) -> None:
    lengths, updates = [len(row["labels"]) for row in rows], len(rows) // workload.global_batch_size
    labelled = sum(label != -100 for row in rows for label in row["labels"]) / sum(lengths)
    middle = statistics.median(lengths)
    print(f"{len(rows)} rows: median {middle} tokens, longest {max(lengths)}, {labelled:.0%} labelled")
    # On a GPU the rows go through twice, and the first time is for compiling.
    passes = 2 if workload.device == "cuda" else 1
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    losses = {}
    for _, name in in_rounds(CONTENDERS, rounds):
        marks = lockstep.launch(CONTENDERS[name], ranks, workload, rows * passes)[0]
        rates[name].append(sum(lengths) / (marks[-1][0] - marks[-1 - updates][0]))
        print(f"{name}: {rates[name][-1]:.0f} useful tokens/s", flush=True)
        losses[name] = [loss for _, loss in marks if loss is not None]
    for own in filter(None, losses.values()):
        torch.testing.assert_close(own, losses["Accelerate"], rtol=2e-2 if workload.bf16 else 1e-4, atol=0)
    peers = [[rates["Accelerate"]], [rates[f"Trainer, {way}"] for way in TRAINERS]]
    table = ([name, *(with_range(ratios(own, *each)) for each in peers)] for name, own in rates.items())
    print_table(["useful tokens/s", "over Accelerate", "over Trainer's best"], table)
    if plot:
        medians = {name: statistics.median(ratios(own, rates["Accelerate"])) for name, own in rates.items()}
        plot_bars(plot, medians, "useful tokens/s, over Accelerate's", "{:.2f}")


def activations(workload: LanguageModel, fused_loss: bool) -> int:
    with lockstep.create_strategy("local", device="cpu", fused_loss=fused_loss) as strategy:
        model, _ = strategy.prepare(workload.build_model(), lambda m: torch.optim.SGD(m.parameters()))
        ids = torch.randint(workload.vocabulary, (1, workload.length))
        # This allocates the gradients.
        strategy.backward(model(ids[:, :8], labels=ids[:, :8]).loss, model)
        with Allocations() as allocations:
            strategy.backward(model(ids, labels=ids).loss, model)
    return allocations.peak


def memory(workload: LanguageModel) -> None:
    fused, plain = (lockstep.launch(activations, 1, workload, each)[0] for each in (True, False))
    row = [f"{workload.length:,} tokens, {workload.vocabulary:,} words", plain >> 20, fused / plain]
    print_table(["peak activations", "MiB without fused_loss", "with it, over that"], [row])


def twelve_layers(is_prepared: bool, updates: int) -> float:
    """The median of Lockstep's time over bare DDP's, for updates that take turns."""

    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))

    def our_update(_: int) -> None:
        for batch in next(windows):
            strategy.backward(model(batch).square().mean(), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)

    def bare_update(_: int) -> None:
        bare(inputs).square().mean().backward()
        bare_optimizer.step()
        bare_optimizer.zero_grad()

    adamw = functools.partial(WORKLOADS["cpu"].build_optimizer, fused=True)
    with lockstep.create_strategy("ddp", device="cpu") as strategy:
        model, optimizer = strategy.prepare(build(), adamw)
        bare = nn.parallel.DistributedDataParallel(build())
        bare_optimizer, inputs = adamw(bare), torch.randn(32, 512)
        batches = [inputs] * updates
        if is_prepared:
            loader = DataLoader(batches * strategy.size(), 1, collate_fn=lambda rows: rows[0])
            batches = strategy.prepare_loader(loader)
        windows = strategy.accumulate(batches)
        return statistics.median(
            ratios(*take_turns([our_update, bare_update], range(updates), rotates=False))
        )


def own_cost(updates: int, rounds: int) -> None:
    def medians(is_prepared: bool) -> list[float]:
        return [lockstep.launch(twelve_layers, CPU_RANKS, is_prepared, updates)[0] for _ in range(rounds)]

    sources = {"a list": False, "a prepared loader": True}
    rows = ([name, with_range(medians(is_prepared), 3)] for name, is_prepared in sources.items())
    print_table(["twelve layers, from", "over bare DDP's time"], rows)


def main(
    parts: Annotated[Any, commas("What to measure.", choices=PARTS)] = PARTS,
    device: Literal["cpu", "cuda"] = "cpu",
    ranks: Size = CPU_RANKS,
    updates: Updates = 6,
    rounds: Rounds = 3,
    tokenizer: Annotated[str, typer.Option(help="A name or folder of GPT-2's.")] = "distilbert/distilgpt2",
    plot: Annotated[Path | None, typer.Option(help="Where to draw the ragged part.")] = None,
    tiny: Tiny = False,
) -> None:
    def sized(workload: Ragged) -> Ragged:
        return workload.shrink() if tiny else workload

    workload = sized(WORKLOADS[device])
    steps, rest = divmod(workload.global_batch_size, workload.batch_size * ranks)
    if rest:
        raise typer.BadParameter(f"--ranks must divide {workload.global_batch_size // workload.batch_size}.")
    if device == "cpu":
        import_libraries()
    if "ragged" in parts:
        # A rehearsal's tokens are bytes, so that it downloads nothing.
        encode = str.encode if tiny else transformers.AutoTokenizer.from_pretrained(tokenizer).encode
        rows = function_rows(encode, workload.global_batch_size * updates, workload.length)
        ragged(workload.replace(accumulation=steps), rows, ranks, rounds, plot)
    if "memory" in parts:
        memory(sized(WORKLOADS["cpu"].replace(vocabulary=128_000, length=1024)))
    if "own-cost" in parts:
        own_cost(4 if tiny else 400, rounds)
