"""One run of finetune.py, handed from backend to backend through its checkpoints.

DDP on 2 ranks, FSDP on 3, ZeRO-3 on 2 and tensor parallelism on 2 each train for a while. Their losses are printed
beside those of one plain PyTorch process that was never interrupted.
"""

import argparse
import itertools
import os
import sys
import tempfile

import finetune
import torch
from rich.console import Console
from rich.table import Table
from torch.utils.data import DataLoader

import lockstep

# Each leg's name, ranks and flags.
LEGS = [
    ("ddp", 2, "--strategy ddp"),
    ("fsdp", 3, "--strategy fsdp"),
    ("zero3", 2, "--strategy zero3"),
    ("tensor parallel", 2, "--strategy ddp --tensor-parallel-size 2"),
]


def train_plain(arguments: argparse.Namespace, pieces: int) -> list[float]:
    """Splitting each batch into `pieces` changes nothing but the rounding."""
    torch.manual_seed(0)
    model = finetune.build_model(arguments)
    optimizer = finetune.optimizer_recipe(arguments)(model)
    scheduler = finetune.build_scheduler(optimizer)
    dataset = finetune.build_dataset(arguments, finetune.load_tokenizer(arguments))
    batches = itertools.cycle(DataLoader(dataset, arguments.global_batch_size))
    losses = []
    for batch in itertools.islice(batches, arguments.steps):
        rows = batch["input_ids"]
        loss = sum(model(part, part).loss * len(part) / len(rows) for part in rows.chunk(pieces))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


def main(steps_per_leg: int) -> None:
    console = Console()
    if torch.cuda.device_count() < max(ranks for _, ranks, _ in LEGS):
        # Each rank would need a GPU of its own.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    relay: dict[int, tuple[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for leg, (name, ranks, layout) in enumerate(LEGS, start=1):
            console.rule(f"{name} on {ranks} ranks")
            flags = f"{layout} --steps {leg * steps_per_leg} --no-shuffle".split()
            arguments = finetune.parse_arguments([*flags, "--checkpoints", folder])
            losses = lockstep.launch(finetune.main, ranks, arguments)[0]
            relay |= {step: (f"{name} x {ranks}", loss) for step, loss in losses.items()}
    with console.status("Training in plain PyTorch"):
        plain, resplit = train_plain(arguments, pieces=1), train_plain(arguments, pieces=6)
    floor = max(abs(one - other) for one, other in zip(plain, resplit, strict=True))

    table = Table("update", "backend", "relay loss", "plain PyTorch", "difference")
    differences = {step: abs(loss - plain[step - 1]) for step, (_, loss) in relay.items()}
    for step, (backend, loss) in relay.items():
        if step % steps_per_leg in (0, 1, 2):
            cells = (str(step), backend, f"{loss:.6f}", f"{plain[step - 1]:.6f}", f"{differences[step]:.1e}")
            table.add_row(*cells, end_section=step % steps_per_leg == 0)
    console.print(table)
    console.print(f"Largest difference in {len(relay)} updates: {max(differences.values()):.1e}")
    console.print(f"Two plain runs that only split the batch differently: {floor:.1e}")
    if not all(difference <= max(1e-5, 10 * floor) for difference in differences.values()):
        sys.exit("The relay does not match plain PyTorch.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps-per-leg", type=finetune.positive, default=30)
    try:
        main(parser.parse_args().steps_per_leg)
    except lockstep.LockstepError as error:
        sys.exit(f"{type(error).__name__}: {error}")
