"""`state_dict`, `load_state_dict` and `optimizer.state` take and give what plain PyTorch's do."""

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from tests.support import model_parallel, models, plain_uses
from tests.support.parity import distance
from tests.support.ranks import EVERY_WAY, FREED, every_way, on_ranks
from tests.support.scripts import Loop, assert_as_plain, assert_close, on_host


@every_way("ddp", "zero2", "fsdp-tight")
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_state_is_read_and_written_as_in_plain_pytorch(backend, size):
    assert_as_plain(plain_uses.STATE, backend, size)


@every_way("zero2", among=EVERY_WAY[1:])
def test_in_half_precision_state_dicts_hold_the_master_weights_and_moments(backend):
    def run(s):
        loop = Loop(s)
        model, optimizer = loop.prepare(models.mlp(), plain_uses.adamw)
        assert distance(model.state_dict(), models.mlp().state_dict()) == 0
        loop.train(model, optimizer)
        saved = plain_uses.through_a_file(plain_uses.everything(model, optimizer))
        loop.train(model, optimizer)
        unbroken = on_host(plain_uses.everything(model, optimizer))
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        loop.updates = 2
        loop.train(model, optimizer)
        assert_close(on_host(plain_uses.everything(model, optimizer)), unbroken, tolerance=0)

    on_ranks(backend, 2, run, mixed_precision="bf16")


@every_way("fsdp", among=["fsdp", "zero3"])
def test_a_rank_that_reads_no_value_pays_no_memory(backend):
    def run(s):
        with s.init_context(lazy=True):
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
        s.prepare_eval(model)
        model.state_dict()
        before, files = psutil.Process().memory_info().rss, psutil.Process().num_fds()
        for _ in range(3):
            model.state_dict()
        assert psutil.Process().num_fds() <= files
        state = model.state_dict()
        if s.is_coordinator():
            assert all(value.isfinite().all() for value in state.values())
        return (psutil.Process().memory_info().rss - before) / sum(value.nbytes for value in state.values())

    reader, other = on_ranks(backend, 2, run)
    assert other < 0.15
    assert reader < 1.3


@every_way("zero3", among=["fsdp", "zero3"])
def test_on_one_rank_alone_a_state_dict_or_a_read_raises_on_all(backend):
    def run(s):
        model, optimizer = s.prepare(models.mlp(), plain_uses.adamw)
        Loop(s).train(model, optimizer, 1)
        alone = {
            r"state_dict\(\).*strategy\.export": model.state_dict,
            r"state_dict\(\).*checkpoint handle": optimizer.state_dict,
            r"read of 0\.weight.*strategy\.full_state_dict": model[0].weight.norm,
            r"write to 0\.weight.*strategy\.edit": lambda: model[0].weight.data.zero_(),
        }
        for message, call in alone.items():
            with pytest.raises(lockstep.RankMismatchError, match=message):
                call() if s.is_coordinator() else s.barrier()
        if s.is_coordinator():
            # None of these needs another rank.
            assert "0.weight" in repr(model[0].weight)
            assert model[0].weight.data.numel() == optimizer.state[model[0].weight]["exp_avg"].numel() == 35

    on_ranks(backend, 2, run)


@every_way("fsdp", among=["fsdp", "zero3"])
def test_safetensors_writes_a_state_dict_and_detached_parameters(backend, tmp_path):
    def run(s):
        model, _ = s.prepare(models.mlp(), models.sgd)
        save_file(model.state_dict(), tmp_path / f"state {s.rank()}")
        save_file(
            {name: p.detach() for name, p in model.named_parameters()}, tmp_path / f"detached {s.rank()}"
        )

    on_ranks(backend, 2, run)
    files = list(tmp_path.iterdir())
    assert len(files) == 4
    for file in files:
        assert_close(load_file(file), dict(models.mlp().state_dict()), tolerance=0)


def split_model_as_a_plain_one(loop):
    loop.use_tokens()
    model = model_parallel.tied_mixtral()
    model.model.layers[0].requires_grad_(False)
    model, optimizer = loop.prepare(model, plain_uses.adamw)
    layer = model.model.layers[1]
    for weight in (layer.self_attn.q_proj.weight, layer.self_attn.o_proj.weight):
        weight.register_hook(lambda gradient: gradient / gradient.norm())
    loop.train(model, optimizer, 1)
    sizes = model.num_parameters(), list(layer.self_attn.q_proj.weight.shape)
    layer.self_attn.k_proj.weight.data.div_(layer.self_attn.k_proj.weight.norm().item())
    layer.mlp.experts.down_proj.data.mul_(0.5)
    optimizer.state.pop(layer.self_attn.v_proj.weight)
    optimizer.load_state_dict(plain_uses.through_a_file(optimizer.state_dict()))
    model.requires_grad_(True)
    loop.train(model, optimizer)
    return sizes, plain_uses.everything(model, optimizer)


@pytest.mark.parametrize(
    ("backend", "kind"),
    model_parallel.cases(
        ("ddp", "tensor"),
        *[(backend, "tensor") for backend in ("zero2", *FREED)],
        *[(backend, "pipeline") for backend in ("ddp", "zero2", *FREED)],
    ),
)
def test_a_split_model_is_read_written_and_changed_as_a_plain_one(backend, kind):
    assert_as_plain([split_model_as_a_plain_one], backend, **model_parallel.sizes(kind))


def masking_experts(loop):
    loop.use_tokens()
    model, optimizer = loop.prepare(model_parallel.tied_mixtral())
    weight = model.model.layers[0].mlp.experts.down_proj
    weight.register_hook(lambda gradient: gradient * torch.arange(4.0).view(4, 1, 1))
    loop.train(model, optimizer)
    return list(weight.shape), plain_uses.everything(model, optimizer)


@every_way(among=["ddp", "zero2", *FREED])
def test_a_gradient_hook_sees_all_experts(backend):
    assert_as_plain([masking_experts], backend, **model_parallel.sizes("expert"))


def adding_tokens(loop):
    loop.use_tokens()
    model, optimizer = loop.prepare(
        model_parallel.tied_mixtral(), lambda m: torch.optim.SGD(m.parameters(), 0.1)
    )
    loop.train(model, optimizer, 1)
    with models.seeded(4):
        model.resize_token_embeddings(models.VOCABULARY + 3, mean_resizing=False)
    loop.train(model, optimizer, 1)
    return model.state_dict()


@every_way(among=["ddp", "zero2", *FREED])
def test_a_split_embedding_is_resized(backend):
    assert_as_plain([adding_tokens], backend, **model_parallel.sizes("tensor"))
