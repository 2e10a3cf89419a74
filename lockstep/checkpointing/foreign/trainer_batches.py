"""How the run that wrote a `checkpoint-N` of Trainer cut its data into updates."""

import json
from pathlib import Path
from typing import NamedTuple

from lockstep.checkpointing.foreign.paths import ForeignPath
from lockstep.checkpointing.foreign.unpickling import load_description
from lockstep.checkpointing.format.manifest import MANIFEST
from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.storage import open_folder


class Batches(NamedTuple):
    per_rank: int
    accumulation: int
    ranks: int

    @property
    def global_size(self) -> int:
        return self.per_rank * self.accumulation * self.ranks

    def __str__(self) -> str:
        return f"{self.global_size} ({self.ranks} ranks x {self.per_rank} samples x {self.accumulation} micro-batches)"


def saved_batches(folder: Path, ranks_per_batch: int) -> Batches | None:
    """None where the folder doesn't say. Only a manifest tells how many ranks shared a batch: else it is as given."""
    size = json.loads((folder / "trainer_state.json").read_bytes()).get("train_batch_size")
    if not size or not (folder / "training_args.bin").exists():
        return None
    arguments = load_description(ForeignPath(open_folder(folder / "training_args.bin"))).state
    if (folder / MANIFEST).exists():
        ranks = Reader.open(open_folder(folder)).manifest.data_parallel_size
    else:
        state = getattr(arguments.get("distributed_state"), "state", None) or {}
        ranks = max(state.get("num_processes", 1) // ranks_per_batch, 1)
    if arguments["accelerator_config"].state.get("split_batches"):
        ranks = 1
    return Batches(size, arguments["gradient_accumulation_steps"], ranks)
