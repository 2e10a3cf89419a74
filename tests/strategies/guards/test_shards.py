"""Code that reads weights or changes gradients outside a pass gets the full tensors."""

import pytest
import torch
from torch import nn

import lockstep
from tests.support import models
from tests.support.checkpoints import names_in
from tests.support.parity import assert_all_match, distance, regression_job
from tests.support.ranks import FREED, every_way, on_ranks
from tests.support.unusual_models import build, lora


def of_optimizer(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


GRADIENT_USES = {
    "clip_grad_norm_": lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "clipping the optimizer's": lambda _, optimizer: torch.nn.utils.clip_grad_norm_(
        of_optimizer(optimizer), 0.1
    ),
    "clip_grad_value_": lambda model, _: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "a norm": lambda model, _: model[1].up.weight.grad.div_(model[1].up.weight.grad.norm().item()),
    "a mask": lambda model, _: model[1].up.weight.grad[3:].zero_(),
    "assigning": lambda model, _: setattr(model[1].up.weight, "grad", model[1].up.weight.grad.sign() / 100),
    "dropping one": lambda model, _: setattr(model[1].up.weight, "grad", None),
    "a mask where there is a gradient": lambda model, _: [
        p.grad.mul_(0.5) for p in model[3].parameters() if p.grad is not None
    ],
}


@every_way("zero2", "fsdp")
def test_uses_of_grad_match_plain_pytorch(backend):
    def before_step(use):
        def synced(model, optimizer, strategy):
            if strategy:
                strategy.wait_optimizer_synced(optimizer)
            use(model, optimizer)

        return synced

    jobs = {
        name: regression_job(before_step=before_step(use), epochs=1) for name, use in GRADIENT_USES.items()
    }
    assert_all_match(jobs, backend)


@every_way("ddp")
def test_uses_of_grad_before_the_reduction_is_finished_match_plain_pytorch(backend):
    jobs = {
        name: regression_job(before_step=lambda model, optimizer, _, use=use: use(model, optimizer), epochs=1)
        for name, use in GRADIENT_USES.items()
    }
    assert_all_match(jobs, backend)


@every_way("fsdp-tight")
def test_a_gradient_hook_registered_after_prepare_masks_the_gradient(backend):
    def after_step(model, *_):
        model[1].up.weight.register_hook(lambda gradient: gradient * (torch.arange(7) < 3))

    assert_all_match({"hook": regression_job(after_step=after_step, epochs=1)}, backend)


def penalised(penalty):
    return regression_job(loss=lambda m, batch: models.regression_loss(m, batch) + penalty(m), epochs=1)


@every_way(*FREED)
def test_a_loss_on_the_weights_matches_plain_pytorch(backend):
    jobs = {
        "all": penalised(lambda model: 0.01 * sum(p.square().sum() for p in model.parameters())),
        "the head's": penalised(lambda model: model[3].weight.norm()),
        "a product": penalised(lambda model: (torch.ones(7) @ model[1].up.weight.T).mean()),
    }
    assert_all_match(jobs, backend)


READS = {
    "a norm": lambda weight: weight.norm().item(),
    "a list": lambda weight: weight.data.tolist(),
    "an array": lambda weight: weight.detach().cpu().numpy(),
    "a copy's sum": lambda weight: float(weight.detach().clone().sum()),
    "by as_tensor": lambda weight: torch.as_tensor(weight.detach(), dtype=torch.float64),
    "an element": lambda weight: float(weight.data[-1, -1]),
}


@every_way(*FREED)
def test_weights_read_outside_a_call_are_the_full_ones(backend):
    expected = {name: read(models.mlp()[1].up.weight) for name, read in READS.items()}

    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        for name, read in READS.items():
            assert distance(read(model[1].up.weight), expected[name]) < 1e-6, name
            with s.gathered(model):
                assert distance(read(model[1].up.weight), expected[name]) < 1e-6, name

    on_ranks(backend, 2, run)


@every_way("zero3-tight")
def test_save_pretrained_on_one_rank_is_whole_or_names_export(backend, tmp_path):
    from safetensors.torch import load_file

    def run(s):
        for name, make in [("adapter", lora), ("model", models.tiny_llama)]:
            model, _ = s.prepare(make(), models.sgd)
            if s.is_model_parallel():
                with pytest.raises(lockstep.LockstepError, match=r"strategy\.export"):
                    model.save_pretrained(tmp_path / name) if s.is_coordinator() else s.barrier()
            with s.gathered(model):
                if s.is_coordinator():
                    model.save_pretrained(tmp_path / name)

    on_ranks(backend, 2, run)
    for name, make in [("adapter", lora), ("model", models.tiny_llama)]:
        make().save_pretrained(tmp_path / "plain" / name)
        (file,) = [file for file in names_in(tmp_path / name) if file.endswith(".safetensors")]
        assert distance(load_file(tmp_path / name / file), load_file(tmp_path / "plain" / name / file)) == 0


class Rotating(nn.Module):
    """In a flat buffer with no padding, its complex weight would lie at an odd offset."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 3, bias=False)
        self.rotation = nn.Parameter(torch.randn(3, 2))
        self.last = nn.Linear(3, 3)
        self.odd, self.second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.randn(3, 2))

    def forward(self, x):
        assert all(parameter.data_ptr() % 64 == 0 for parameter in self.parameters())
        turned = self.first(x) * torch.view_as_complex(self.rotation) * torch.view_as_complex(self.second)
        return self.last(turned.real * self.odd)


@every_way("zero2")
def test_weights_keep_their_alignment(backend):
    assert_all_match({"complex": regression_job(build=build(Rotating), epochs=1)}, backend)


def test_the_weights_of_two_prepared_models_can_be_compared():
    def compare(strategy):
        one, other, third = (strategy.prepare_eval(models.mlp(seed))[0].weight for seed in (0, 0, 1))
        torch.testing.assert_close(one, other)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(one, third)

    on_ranks("fsdp", 2, compare)
