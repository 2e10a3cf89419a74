"""What `max_tokens` and `fused_loss` gain on rows of natural lengths.

The rows are functions of Python's standard library. With `--device cuda`, the model is a compiled 1.1B Llama in bf16.
"""

import dataclasses
import functools
import importlib.util
import itertools
import re
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import datasets
import tokenizers
import torch
import transformers
import typer
from torch.utils.data import DataLoader
from trl import SFTConfig, SFTTrainer

import lockstep
from benchmarks.common.memory import Allocations
from benchmarks.common.options import Rounds, Size, Tiny, Updates, commas
from benchmarks.common.peers import Accelerate, Lockstep
from benchmarks.common.processes import CPU_RANKS, import_libraries, silence_libraries
from benchmarks.common.reports import plot_bars, print_table, ratios, with_range
from benchmarks.common.timing import in_rounds, now
from benchmarks.common.workloads import LLAMA_1B, LLAMA_4M, LanguageModel, function_rows, pad_rows
from lockstep.integrations import transformers as bridge

PARTS = ("ragged", "memory")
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


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._times.append(now())

    on_train_begin = on_step_end

    def time(self, trainer: Any) -> Marks:
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return list(zip(self._times, [None, *losses], strict=True))


def arguments_for(kind: Any, workload: Ragged, folder: str, **settings: Any) -> Any:
    """Without TRL's activation checkpointing, which would only slow it down here."""
    return kind(
        folder,
        per_device_train_batch_size=workload.batch_size,
        gradient_accumulation_steps=workload.accumulation,
        use_cpu=workload.device == "cpu",
        bf16=workload.bf16,
        gradient_checkpointing=False,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        **settings,
    )


def blank_tokenizer() -> Any:
    """TRL wants one, also for rows that are tokens already."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")


def with_trainer(workload: Ragged, rows: Rows, way: str) -> Marks:
    """With grouping, its updates hold other rows, so it has no losses to compare."""
    is_packed, has_liger = way.startswith("flattened"), way.endswith("Liger")
    collator = (
        transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_liger) if is_packed else pad_rows
    )
    settings = {"train_sampling_strategy": "sequential" if is_packed else way, "use_liger_kernel": has_liger}
    model = workload.build_model()
    if has_liger:
        model.set_attn_implementation("flash_attention_2")
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments_for(transformers.TrainingArguments, workload, folder, **settings)
        trainer = transformers.Trainer(model, arguments, collator, rows)
        return [(time, None) for time, _ in Clock().time(trainer)]


def with_sft(workload: Ragged, rows: Rows, backend: str | None = None) -> Marks:
    silence_libraries()
    datasets.disable_progress_bars()
    options = {
        "type": backend,
        "max_tokens": workload.max_tokens,
        "fused_loss": True,
        "compile": workload.bf16,
    }
    kind = functools.partial(bridge.with_lockstep(SFTTrainer), strategy=options) if backend else SFTTrainer
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments_for(
            SFTConfig, workload, folder, train_sampling_strategy="sequential", max_length=None
        )
        data = datasets.Dataset.from_list(rows)
        trainer = kind(
            workload.build_model(), arguments, train_dataset=data, processing_class=blank_tokenizer()
        )
        return Clock().time(trainer)


CONTENDERS = {
    **{f"Lockstep, both options, {b}": functools.partial(with_lockstep, backend=b) for b in ("ddp", "fsdp")},
    **{f"SFTTrainer under Lockstep, {b}": functools.partial(with_sft, backend=b) for b in ("ddp", "fsdp")},
    "SFTTrainer": with_sft,
    "Accelerate": with_accelerate,
    **{f"Trainer, {way}": functools.partial(with_trainer, way=way) for way in TRAINERS},
}
WITH_LIGER = {"Trainer, flattened with Liger": functools.partial(with_trainer, way="flattened with Liger")}


def ragged(
    workload: Ragged, rows: Rows, contenders: dict[str, Any], ranks: int, rounds: int, plot: Path | None
) -> None:
    lengths = [len(row["labels"]) for row in rows]
    labelled = sum(label != -100 for row in rows for label in row["labels"]) / sum(lengths)
    middle = statistics.median(lengths)
    print(f"{len(rows)} rows: median {middle} tokens, longest {max(lengths)}, {labelled:.0%} labelled")
    # A first update holds each contender's set-up. On a GPU all rows go through twice, first for compiling.
    updates = len(rows) // workload.global_batch_size
    warm_up = rows if workload.device == "cuda" else rows[: workload.global_batch_size]
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    losses = {}
    for _, name in in_rounds(contenders, rounds):
        marks = lockstep.launch(contenders[name], ranks, workload, warm_up + rows)[0]
        rates[name].append(sum(lengths) / (marks[-1][0] - marks[-1 - updates][0]))
        print(f"{name}: {rates[name][-1]:.0f} useful tokens/s", flush=True)
        losses[name] = [loss for _, loss in marks if loss is not None]
    for own in (known := list(filter(None, losses.values()))):
        torch.testing.assert_close(own, known[0], rtol=2e-2 if workload.bf16 else 1e-4, atol=0)
    starts = {"Accelerate": "Accelerate", "Trainer's best": "Trainer,", "SFTTrainer": "SFTTrainer$"}
    starts["Lockstep's loop"] = "Lockstep,"
    peers = {
        title: [own for name, own in rates.items() if re.match(start, name)]
        for title, start in starts.items()
    }
    peers = {title: each for title, each in peers.items() if each}
    table = (
        [name, *(with_range(ratios(own, *each)) for each in peers.values())] for name, own in rates.items()
    )
    print_table(["useful tokens/s", *(f"over {title}" for title in peers)], table)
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


def main(
    parts: Annotated[Any, commas("What to measure.", choices=PARTS)] = PARTS,
    device: Literal["cpu", "cuda"] = "cpu",
    ranks: Size = CPU_RANKS,
    updates: Updates = 6,
    rounds: Rounds = 3,
    tokenizer: Annotated[str, typer.Option(help="A name or folder of GPT-2's.")] = "distilbert/distilgpt2",
    plot: Annotated[Path | None, typer.Option(help="Where to draw the ragged part.")] = None,
    only: Annotated[str, typer.Option(help="A regular expression for the contenders to run.")] = "",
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
        has_liger = device == "cuda" and all(map(importlib.util.find_spec, ("liger_kernel", "flash_attn")))
        contenders = {
            name: each
            for name, each in (CONTENDERS | (WITH_LIGER if has_liger else {})).items()
            if re.search(only, name)
        }
        ragged(workload.replace(accumulation=steps), rows, contenders, ranks, rounds, plot)
    if "memory" in parts:
        memory(sized(WORKLOADS["cpu"].replace(vocabulary=128_000, length=1024)))
