"""What `max_tokens` and `fused_loss` gain on rows of natural lengths, and what Lockstep's own loop costs.

    python benchmarks/less_work.py
    python benchmarks/less_work.py --device cuda --ranks 1     # a 1.1B model in bf16, compiled

The rows are functions of Python's standard library. Each one's first line and docstring have no labels.
"""

import argparse
import ast
import functools
import random
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
import transformers
from sequence_memory import Allocations
from torch import nn
from torch.utils.data import DataLoader

import lockstep

SIZES = {
    "cpu": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4},
    "cuda": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
    },
}
# Rows in a padded micro-batch, rows in an update, the longest row, and max_tokens.
BATCHES = {"cpu": (4, 16, 512, 1024), "cuda": (8, 128, 2048, 8192)}
TRAINERS = ("group_by_length", "batch_rebalance", "flattened")
OURS = "Lockstep, both options"


def llama(device, vocabulary=50_257):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **SIZES[device])
    return transformers.LlamaForCausalLM(config)


def functions(tokenizer, count, longest):
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py")):
        lines = path.read_text("utf-8").splitlines(keepends=True)
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef) and (body := node.body[bool(ast.get_docstring(node)) :]):
                middle = max(body[0].lineno - 1, node.lineno)
                found.append((lines[node.lineno - 1 : middle], lines[middle : node.end_lineno]))
    rows = []
    for parts in random.Random(0).sample(found, count):
        # GPT-2 spends a token on each space of an indentation.
        prompt, answer = (
            tokenizer("".join(line.lstrip(" ") for line in part))["input_ids"] for part in parts
        )
        prompt = prompt[: longest // 2]
        rows.append(
            {"input_ids": (prompt + answer)[:longest], "labels": ([-100] * len(prompt) + answer)[:longest]}
        )
    return rows


def collate(rows):
    fills = {"input_ids": 0, "labels": -100, "attention_mask": 0}
    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return {
        name: pad([torch.tensor(row[name]) for row in rows], padding_value=fill)
        for name, fill in fills.items()
    }


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.0, fused=True)


def with_lockstep(rows, device, backend):
    """Like the others, it returns the time and the loss after each update."""
    size, update, _, limit = BATCHES[device]
    options = {"mixed_precision": "bf16", "compile": True} if device == "cuda" else {}
    with lockstep.create_strategy(
        backend, device=device, global_batch_size=update, fused_loss=True, **options
    ) as strategy:
        model, optimizer = strategy.prepare(llama(device), adamw)
        loader = strategy.prepare_loader(DataLoader(rows, size, collate_fn=collate))
        marks = [(now(device), None)]
        for window in strategy.accumulate(loader, lockstep.count_tokens, max_tokens=limit):
            for batch in window:
                strategy.backward(model(**batch).loss, model)
            loss = strategy.step(optimizer, max_grad_norm=1.0).loss
            strategy.zero_grad(optimizer)
            marks.append((now(device), loss))
    return marks


def with_accelerate(rows, device):
    size, update, *_ = BATCHES[device]
    accelerator = accelerate.Accelerator(
        cpu=device == "cpu", mixed_precision="bf16" if device == "cuda" else "no"
    )
    ranks, model = accelerator.num_processes, llama(device).to(accelerator.device)
    accelerator.gradient_accumulation_steps = steps = update // (size * ranks)
    model, optimizer, loader = accelerator.prepare(
        model, adamw(model), DataLoader(rows, size, collate_fn=collate)
    )
    marks, total = [(now(device), None)], 0.0
    for batch in loader:
        own = rows[(len(marks) - 1) * update :][:update]
        tokens = sum(label != -100 for row in own for label in row["labels"][1:])
        with accelerator.accumulate(model):
            loss = model(**batch, num_items_in_batch=tokens).loss
            accelerator.backward(loss * steps * ranks)
            total += loss.detach()
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            marks.append((now(device), float(accelerator.reduce(total, "sum"))))
            total = 0.0
    return marks


def with_trainer(rows, device, way, ranks):
    """With grouping, its updates hold other rows, so it has no losses to compare."""
    size, update, *_ = BATCHES[device]
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append((now(device), None))

    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": update // (size * ranks)}
    settings |= {
        "use_cpu": device == "cpu",
        "bf16": device == "cuda",
        "learning_rate": 1e-4,
        "num_train_epochs": 1,
    }
    settings |= {
        "save_strategy": "no",
        "report_to": "none",
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
    }
    settings["train_sampling_strategy"] = "sequential" if way == "flattened" else way
    collator = transformers.DataCollatorWithFlattening() if way == "flattened" else collate
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(llama(device), arguments, collator, rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        Clock.on_epoch_begin = Clock.on_step_end
        trainer.train()
    return marks


def ragged(arguments):
    device, ranks = arguments.device, arguments.ranks
    _, update, longest, _ = BATCHES[device]
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    rows = functions(tokenizer, update * arguments.updates, longest)
    lengths = [len(row["labels"]) for row in rows]
    labelled = sum(label != -100 for row in rows for label in row["labels"]) / sum(lengths)
    print(
        f"{len(rows)} rows: median {statistics.median(lengths)} tokens, longest {max(lengths)}, {labelled:.0%} labelled"
    )
    contenders = {f"{OURS}, {name}": (with_lockstep, name) for name in ("ddp", "fsdp")}
    contenders |= {"Accelerate": (with_accelerate,)} | {
        f"Trainer, {way}": (with_trainer, way, ranks) for way in TRAINERS
    }
    rates, losses = {name: [] for name in contenders}, {}
    for number in range(arguments.rounds):
        for name, (function, *more) in contenders.items():
            # On a GPU the rows go through twice, and the first time is for compiling.
            passes = 2 if device == "cuda" else 1
            marks = lockstep.launch(function, ranks, rows * passes, device, *more)[0]
            rates[name].append(sum(lengths) / (marks[-1][0] - marks[-1 - arguments.updates][0]))
            print(f"Round {number + 1}, {name}: {rates[name][-1]:.0f} useful tokens/s")
            losses[name] = [loss for _, loss in marks if loss is not None]
    for own in filter(None, losses.values()):
        torch.testing.assert_close(own, losses["Accelerate"], rtol=1e-4 if device == "cpu" else 2e-2, atol=0)
    report(rates, arguments.plot)


def median_and_range(ratios, digits):
    return f"{statistics.median(ratios):.{digits}f} ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})"


def report(rates, path):
    """Each ratio is the median over the rounds, with its range."""
    best = [max(each) for each in zip(*(rates[f"Trainer, {way}"] for way in TRAINERS), strict=True)]
    over_accelerate = {}
    print("| useful tokens/s | over Accelerate | over Trainer's best |\n|---|---|---|")
    for name, own in rates.items():
        ratios = [[a / b for a, b in zip(own, peer, strict=True)] for peer in (rates["Accelerate"], best)]
        cells = [median_and_range(each, 2) for each in ratios]
        print(f"| {name} | {' | '.join(cells)} |")
        over_accelerate[name] = statistics.median(ratios[0])
    if path:
        plot(over_accelerate, path)


def plot(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.2), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if name.startswith(OURS) else "silver" for name in ratios]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("useful tokens/s, over Accelerate's")
    figure.savefig(path, dpi=110)


def activations(fused_loss):
    with lockstep.create_strategy("local", device="cpu", fused_loss=fused_loss) as strategy:
        model, _ = strategy.prepare(llama("cpu", 128_000), lambda m: torch.optim.SGD(m.parameters()))
        ids = torch.randint(128_000, (1, 1024))
        # This allocates the gradients.
        strategy.backward(model(ids[:, :8], labels=ids[:, :8]).loss, model)
        with Allocations() as allocations:
            strategy.backward(model(ids, labels=ids).loss, model)
    return allocations.peak


def memory(_):
    fused, whole = (lockstep.launch(activations, 1, each)[0] for each in (True, False))
    print(
        f"Peak activations at 128,000 words: {fused / whole:.2f} of those without fused_loss ({whole >> 20} MiB)"
    )


def twelve_layers(is_prepared, updates=400):
    """The median of Lockstep's time over bare DDP's, for updates that take turns."""

    def build():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))

    with lockstep.create_strategy("ddp", device="cpu") as strategy:
        (model, optimizer), bare = (
            strategy.prepare(build(), adamw),
            nn.parallel.DistributedDataParallel(build()),
        )
        theirs, x, ratios = adamw(bare), torch.randn(32, 512), []
        batches = [x] * updates
        if is_prepared:
            batches = strategy.prepare_loader(
                DataLoader(batches * strategy.size(), 1, collate_fn=lambda rows: rows[0])
            )
        windows = strategy.accumulate(batches)
        for _ in range(updates):
            began = now("cpu")
            for batch in next(windows):
                strategy.backward(model(batch).square().mean(), model)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
            middle = now("cpu")
            bare(x).square().mean().backward()
            theirs.step()
            theirs.zero_grad()
            ratios.append((middle - began) / (now("cpu") - middle))
    return statistics.median(ratios)


def own_cost(arguments):
    for label, is_prepared in [("a list", False), ("a prepared loader", True)]:
        ratios = [lockstep.launch(twelve_layers, 2, is_prepared)[0] for _ in range(arguments.rounds)]
        print(f"Twelve layers, {label}: {median_and_range(ratios, 3)} times bare DDP's time")


def main():
    parts = {"ragged": ragged, "memory": memory, "own-cost": own_cost}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="a name or folder of GPT-2's")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
