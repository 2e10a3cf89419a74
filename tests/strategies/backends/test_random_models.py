"""Models that mix the patterns at random."""

import random

import pytest

from tests.support.parity import assert_all_match
from tests.support.ranks import every_way
from tests.support.stacks import CALLS, EXITS, LAYERS, UPDATES, Level, on_two_views, once, stack_job


def random_job(seed):
    draw = random.Random(seed)

    def level():
        skipped_in = tuple(update for update in range(UPDATES) if draw.random() < 0.4)
        choices = (draw.choice(list(table)) for table in (LAYERS, EXITS, CALLS))
        return Level(*choices, skipped_in if draw.random() < 0.5 else ())

    levels = [level() for _ in range(draw.randint(2, 5))]
    loss = draw.choice([once, once, on_two_views])
    return f"seed {seed}: {loss.__name__}, {levels}", stack_job(levels, loss, seed)


@every_way("zero1", "fsdp-tight", "zero3-tight")
@pytest.mark.parametrize(
    ("seeds", "size"),
    [
        (range(5), 2),
        pytest.param(range(100, 140), 2, marks=pytest.mark.full),
        pytest.param(range(200, 210), 3, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_random_model_matches_plain_pytorch(backend, seeds, size):
    assert_all_match(dict(map(random_job, seeds)), backend, size, resplit=False)
