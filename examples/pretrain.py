"""Pre-train a small language model with Muon and AdamW, on a stream that resumes without reading again.

    python examples/pretrain.py --strategy fsdp --ranks 2 --checkpoints runs/muon --logs runs/muon-logs

The text is the source of Python's standard library. Run it again with more --steps to go on, on any strategy and
number of ranks.
"""

import argparse
import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from finetune import ByteTransformer, positive
from torch.utils.data import DataLoader, IterableDataset

import lockstep

LENGTH = 64
BATCH_SIZE, GLOBAL_BATCH_SIZE = 4, 16


class SourceCode(IterableDataset):
    """Rows of bytes from one file after another. Its state is a file's number and an offset in it."""

    def __init__(self) -> None:
        self.paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self.place = (0, 0)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        while self.place[0] < len(self.paths):
            number, offset = self.place
            with self.paths[number].open("rb") as file:
                file.seek(offset)
                while len(row := file.read(LENGTH)) == LENGTH:
                    self.place = number, file.tell()
                    yield dict.fromkeys(["input_ids", "labels"], torch.tensor(list(row)))
            self.place = number + 1, 0
        self.place = (0, 0)

    def state_dict(self) -> dict[str, tuple[int, int]]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, tuple[int, int]]) -> None:
        self.place = state["place"]


def build_model() -> ByteTransformer:
    return ByteTransformer(LENGTH, width=64, layers=2)


def build_optimizers(model: ByteTransformer) -> list[torch.optim.Optimizer]:
    """Muon is for the matrices inside the blocks."""
    matrices = {name: p for name, p in model.named_parameters() if p.ndim == 2 and name.startswith("layers.")}
    rest = [p for name, p in model.named_parameters() if name not in matrices]
    return [torch.optim.Muon(matrices.values(), lr=0.02), torch.optim.AdamW(rest, lr=3e-3)]


def main(
    strategy_name: str, steps: int = 100, root: str | None = None, logs: str | None = None
) -> list[float]:
    tracking = {"log_with": "tensorboard", "log_dir": logs} if logs else {}
    with lockstep.create_strategy(
        strategy_name, global_batch_size=GLOBAL_BATCH_SIZE, seed=0, **tracking
    ) as strategy:
        model, optimizers = strategy.prepare(build_model(), build_optimizers)
        loader = strategy.prepare_loader(DataLoader(SourceCode(), BATCH_SIZE), sharded=False)
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizers, loader=loader)
        checkpoints = lockstep.CheckpointManager(handle, root, keep=2) if root else None
        step = checkpoints.resume() if checkpoints else 0

        losses = []
        epochs = (strategy.accumulate(loader, weight=lockstep.count_tokens) for _ in itertools.count())
        windows = itertools.islice(itertools.chain.from_iterable(epochs), max(0, steps - step))
        for window in strategy.progress(windows, total=steps):
            for batch in window:
                strategy.backward(model(**batch).loss, model)
            result = strategy.step(optimizers, max_grad_norm=1.0)
            strategy.zero_grad(optimizers)
            step += 1
            losses.append(result.loss)
            if logs:
                strategy.log({"loss": result.loss}, step)
            if checkpoints and (step % 20 == 0 or step == steps):
                checkpoints.save(step)
        return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="accelerate")
    parser.add_argument("--steps", type=positive, default=100, help="the update to stop at")
    parser.add_argument("--checkpoints", help="a folder or URL to resume from and save to")
    parser.add_argument("--logs", help="a folder for TensorBoard, which must be installed")
    parser.add_argument("--ranks", type=positive, help="start this many ranks here, in place of a launcher")
    given = parser.parse_args()
    arguments = given.strategy, given.steps, given.checkpoints, given.logs
    lockstep.launch(main, given.ranks, *arguments) if given.ranks else main(*arguments)
