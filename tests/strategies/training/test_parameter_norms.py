"""`norms()` gives what plain PyTorch's tensors have, in one collective."""

import pytest
import torch
from torch.utils.data import default_collate

from tests.support import models
from tests.support.monitoring import Watched, padded_rows
from tests.support.ranks import EVERY_WAY, on_ranks
from tests.support.traffic import Traffic

LAYOUTS = {
    **{way: (way, {}) for way in EVERY_WAY},
    **{kind: ("fsdp", {f"{kind}_parallel_size": 2}) for kind in ("tensor", "pipeline")},
    "fp16": ("zero2", {"mixed_precision": "fp16"}),
}


def build():
    model = models.tiny_llama()
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    model.model.norm.unused = torch.nn.Parameter(torch.ones(3))
    return model


@pytest.mark.default_cases("zero3-tight", "tensor")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_norms_are_those_of_one_process(layout):
    backend, options = LAYOUTS[layout]
    rows = padded_rows([5, 9, 3, 8, 7, 2, 9, 4])

    def run(strategy):
        job = Watched(strategy, rows, build())
        before = strategy.norms(job.model)
        strategy.forward_backward(next(job.windows()), lambda batch: job.model(**batch).loss)
        norms = strategy.norms(job.model)
        with Traffic() as traffic:
            assert strategy.norms(job.model) == norms
        assert [name for name, _ in traffic.calls] == ["allreduce"] * (strategy.size() > 1)
        total = sum((each.gradient or 0) ** 2 for each in norms.values()) ** 0.5
        assert strategy.step(job.optimizer).grad_norm == pytest.approx(total, rel=1e-5)
        return before, norms

    plain = build()
    plain(**default_collate(rows)).loss.backward()
    tolerance = 1e-2 if layout == "fp16" else 1e-5
    for before, norms in on_ranks(backend, 2, run, global_batch_size=8, **options):
        assert list(norms) == [name for name, _ in plain.named_parameters()]
        for name, parameter in plain.named_parameters():
            gradient = (
                None if parameter.grad is None else pytest.approx(parameter.grad.norm().item(), tolerance)
            )
            assert norms[name] == (pytest.approx(parameter.norm().item(), 1e-5), gradient), name
            assert before[name] == (norms[name].weight, None)
