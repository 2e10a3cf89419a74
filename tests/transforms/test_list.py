"""The transform that docs/development.md shows needs only its line in the list."""

import re
from pathlib import Path

import torch
from torch import nn

from lockstep.patches import Patches
from lockstep.strategies.training import model as prepared_model
from lockstep.strategies.training.transforms import transforms_for
from tests.support import models
from tests.support.parity import assert_matches, regression_job, train
from tests.support.ranks import every_way, on_ranks

PAGE = Path(__file__).parents[2] / "docs" / "development.md"


@every_way("fsdp-tight")
def test_a_new_transform_trains_and_is_undone_at_release(backend, monkeypatch):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)

    def with_one_more_line(*arguments, **keywords):
        transforms = transforms_for(*arguments, **keywords)
        transforms.inside_engine.insert(0, names["NormalizeLinearLayers"]())
        return transforms

    def swapped():
        names["NormalizeLinearLayers"]().apply(model := models.mlp(), Patches())
        return model

    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        assert not torch.allclose(model(torch.ones(5)), models.mlp()(torch.ones(5)))
        s.release(model)
        assert type(model[0]) is nn.Linear
        return train(s, regression_job(epochs=1))

    monkeypatch.setattr(prepared_model, "transforms_for", with_one_more_line)
    assert_matches(
        on_ranks(backend, 2, run, global_batch_size=12)[0], regression_job(build=swapped, epochs=1)
    )
