"""Code that takes a shard for the whole is right, or refused with the call to use."""

import pytest
import torch

import lockstep
from tests.strategies.guards.outcomes import assert_right_or_refused
from tests.support import models
from tests.support.checkpoints import names_in
from tests.support.parity import assert_all_match, distance, regression_job
from tests.support.ranks import FREED, every_way, on_ranks
from tests.support.unusual_models import lora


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
    "a mask where there is a gradient": lambda model, _: [
        p.grad.mul_(0.5) for p in model[3].parameters() if p.grad is not None
    ],
}


@every_way("zero2", "fsdp")
def test_uses_of_grad_are_right_or_refused(backend):
    def before_step(use):
        def synced(model, optimizer, strategy):
            if strategy:
                strategy.wait_optimizer_synced(optimizer)
            use(model, optimizer)

        return synced

    jobs = {
        name: regression_job(before_step=before_step(use), epochs=1) for name, use in GRADIENT_USES.items()
    }
    refused = assert_right_or_refused(jobs, backend, "strategy.full_gradient")
    assert refused == (set() if backend in ("local", "ddp") else set(jobs))


@every_way("ddp")
def test_uses_of_grad_before_the_reduction_is_finished_are_right_or_refused(backend):
    jobs = {
        name: regression_job(before_step=lambda model, optimizer, _, use=use: use(model, optimizer), epochs=1)
        for name, use in GRADIENT_USES.items()
    }
    assert_right_or_refused(jobs, backend, "strategy.")


@every_way("fsdp-tight")
def test_a_gradient_hook_registered_after_prepare_masks_the_gradient(backend):
    def after_step(model, *_):
        model[1].up.weight.register_hook(lambda gradient: gradient * (torch.arange(7) < 3))

    assert_all_match({"hook": regression_job(after_step=after_step, epochs=1)}, backend)


def penalised(penalty):
    return regression_job(loss=lambda m, batch: models.regression_loss(m, batch) + penalty(m), epochs=1)


@every_way("fsdp")
def test_a_loss_on_the_weights_is_right_or_refused(backend):
    jobs = {
        "all": penalised(lambda model: 0.01 * sum(p.square().sum() for p in model.parameters())),
        "the head's": penalised(lambda model: model[3].weight.norm()),
        "a product": penalised(lambda model: (torch.ones(7) @ model[1].up.weight.T).mean()),
    }
    assert_right_or_refused(jobs, backend, "strategy.mark_forward_method")


READS = {
    "a norm": lambda weight: weight.norm().item(),
    "a list": lambda weight: weight.data.tolist(),
    "an array": lambda weight: weight.detach().cpu().numpy(),
    "a copy's sum": lambda weight: float(weight.detach().clone().sum()),
    "an element": lambda weight: float(weight.data[-1, -1]),
}


@every_way(*FREED)
def test_weights_read_outside_a_call_are_whole_or_refused_and_whole_inside_gathered(backend):
    expected = {name: read(models.mlp()[1].up.weight) for name, read in READS.items()}

    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        for name, read in READS.items():
            try:
                found = read(model[1].up.weight)
            except lockstep.LockstepError as error:
                found, refusal = expected[name], str(error)
                assert "strategy.full_state_dict" in refusal
            assert distance(found, expected[name]) < 1e-6, name
            with s.gathered(model):
                assert distance(read(model[1].up.weight), expected[name]) < 1e-6, name

    on_ranks(backend, 2, run)


@every_way("zero3-tight")
def test_save_pretrained_on_one_rank_is_whole_or_names_export(backend, tmp_path):
    from safetensors.torch import load_file

    def run(s):
        for name, build in [("adapter", lora), ("model", models.tiny_llama)]:
            model, _ = s.prepare(build(), models.sgd)
            if s.is_model_parallel():
                with pytest.raises(lockstep.LockstepError, match=r"strategy\.export"):
                    model.save_pretrained(tmp_path / name)
            with s.gathered(model):
                if s.is_coordinator():
                    model.save_pretrained(tmp_path / name)

    on_ranks(backend, 2, run)
    for name, build in [("adapter", lora), ("model", models.tiny_llama)]:
        build().save_pretrained(tmp_path / "plain" / name)
        (file,) = [file for file in names_in(tmp_path / name) if file.endswith(".safetensors")]
        assert distance(load_file(tmp_path / name / file), load_file(tmp_path / "plain" / name / file)) == 0
