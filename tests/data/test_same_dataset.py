"""Datasets that should be the same on all ranks, and are not."""

import dataclasses
import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

import lockstep
from tests.support.ranks import on_ranks


class Wrapper(Dataset):
    def __init__(self, rows):
        self.rows, self.cache = rows, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        raise AssertionError("No sample may be loaded.")


@dataclasses.dataclass
class Example:
    text: str


def chosen(seed):
    return random.Random(seed).sample(range(200), 160)


def tokens(seed):
    """Each row begins with two start tokens, and ends with padding."""
    return torch.nn.functional.pad(torch.tensor(chosen(seed))[:, None].repeat(1, 20), (2, 30))


def split_rows(seed):
    rows = datasets.Dataset.from_dict({"n": list(range(200))}).with_transform(lambda _: 1 / 0)
    return rows.train_test_split(0.2, seed=seed)["train"]


KINDS = {
    "numbers": chosen,
    "a sorted sample": lambda seed: [*range(-50, 0), *sorted(chosen(seed))],
    "dicts": lambda seed: [{"label": 0, "text": str(n)} for n in chosen(seed)],
    "dataclasses": lambda seed: [Example(str(n)) for n in chosen(seed)],
    "tokens": lambda seed: TensorDataset(tokens(seed)),
    "rows of tokens": lambda seed: [{"input_ids": row} for row in tokens(seed)],
    "an array of texts": lambda seed: Wrapper(np.array(list(map(str, chosen(seed))), dtype=object)),
    "a data frame": lambda seed: Wrapper(pd.DataFrame({"n": range(200)}).sample(160, random_state=seed)),
    "Hugging Face": split_rows,
    "joined": lambda seed: ConcatDataset([Wrapper([0] * 9), Wrapper(split_rows(seed))]),
}


def test_different_rows_are_refused_on_all_ranks_and_equal_ones_pass():
    def run(strategy):
        for make in KINDS.values():
            with pytest.raises(lockstep.RankMismatchError, match=r"rank 2 holds different rows.*seed=0"):
                strategy.prepare_loader(DataLoader(make(strategy.rank() // 2)))
            strategy.prepare_loader(DataLoader(make(0)))
        # Under `seed`, each rank has an RNG state of its own.
        with pytest.raises(lockstep.RankMismatchError, match="train_test_split"):
            strategy.prepare_loader(DataLoader(split_rows(None)))

    on_ranks("ddp", 3, run, seed=0)


def test_caches_and_rounding_may_differ_and_the_user_can_vouch_for_the_rest():
    def run(strategy):
        data = Wrapper(torch.linspace(1, 2, 50) + 2e-7 * strategy.rank())
        data.cache |= dict.fromkeys(range(strategy.rank() * 3), "loaded")
        paths = Wrapper([f"/disk{strategy.rank()}/{n}.png" for n in range(50)])
        with pytest.raises(lockstep.RankMismatchError, match=r"at dataset\.rows.*sharded=False"):
            strategy.prepare_loader(DataLoader(paths))
        loaders = (
            strategy.prepare_loader(DataLoader(data)),
            strategy.prepare_loader(DataLoader(paths), sharded=False),
        )
        return list(map(len, loaders))

    assert on_ranks("ddp", 2, run) == [[25, 25]] * 2
