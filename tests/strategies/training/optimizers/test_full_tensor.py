"""Any optimizer, and any list of them, matches plain PyTorch and resumes on another backend and world size."""

import collections
import dataclasses
import importlib
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import lockstep
from lockstep.strategies.training.optimizers.coupling import Coupling, find_coupling
from tests.support import models
from tests.support.parity import Job, assert_all_match, distance, named, regression_job, train_plain
from tests.support.ranks import DISTRIBUTED, every_way, on_ranks, running

BATCHES = [default_collate(models.regression_rows(4, seed)) for seed in range(6)]


class TrustRatio(torch.optim.Optimizer):
    """As LARS. It takes for granted that every parameter has a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def direction(self, p):
        return p.grad

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p, direction in [(p, self.direction(p)) for p in group["params"]]:
                p.sub_(direction * (0.1 * p.norm() + 0.1) / (direction.norm() + 1e-8), alpha=group["lr"])


class ClippedTrustRatio(TrustRatio):
    """As timm's LAMB, it first clips by the norm of all gradients."""

    def direction(self, p):
        total = torch.stack([each.grad.norm() for each in self.param_groups[0]["params"]]).norm()
        return self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad / total.clamp(min=0.1), 0.5)


class Polyak(torch.optim.Optimizer):
    """As Prodigy, it keeps a statistic of all weights among its settings, and a count in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "size": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        self.state["count"] = self.state.get("count", 0) + 1
        group["size"] += float(sum((p * p.grad).abs().sum() for p in group["params"]))
        for p in group["params"]:
            p.sub_(p.grad, alpha=group["lr"] * self.state["count"] / group["size"])


class ByItsOwnBooks(torch.optim.Optimizer):
    """It knows its matrices by a list, by ids, by a mark and by state, as published Muons do."""

    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {"lr": 0.05})
        self.matrices = [p for p in parameters if p.ndim == 2]
        self.rates = {id(p): p.ndim + 1 for p in parameters}
        for p in parameters:
            p.is_wide = self.state[p]["is_wide"] = p.shape[-1] > 6

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            assert p.is_wide == self.state[p]["is_wide"]
            if p.grad is not None:
                is_matrix = any(p is matrix for matrix in self.matrices)
                direction = p.grad / p.grad.norm(dim=-1, keepdim=True) if is_matrix else p.grad
                p.sub_(direction, alpha=0.01 * (self.rates[id(p)] + p.is_wide))


class SlowWeights(torch.optim.Optimizer):
    """As Lookahead: it shares the inner optimizer's groups, has its own state, and never calls `super().__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = collections.defaultdict(dict)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        for group in self.param_groups:
            group["count"] = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"] if group["count"] % 2 else ():
                p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


def in_two(first):
    def build(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        return [first(matrices), torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2], lr=0.01)]

    return build


def schedule_free(model):
    optimizer = importlib.import_module("schedulefree").AdamWScheduleFree(model.parameters(), lr=0.02)
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "LARS": lambda model: TrustRatio(model.parameters()),
    "LAMB": lambda model: ClippedTrustRatio(model.parameters()),
    "coupled": lambda model: Polyak(model.parameters()),
    "its own books": lambda model: ByItsOwnBooks(model.parameters()),
    "Lookahead": lambda model: SlowWeights(models.adamw(model)),
    "schedule-free": schedule_free,
    "Adafactor and AdamW": in_two(torch.optim.Adafactor),
}
pytestmark = pytest.mark.filterwarnings("ignore:Polyak couples its parameters")


@every_way("ddp", "fsdp", "zero2")
def test_optimizers_that_need_whole_tensors_match(backend):
    jobs = {name: regression_job(optimizer=build, max_grad_norm=0.5) for name, build in OPTIMIZERS.items()}
    jobs["tied, frozen and scalar"] = Job(optimizer=in_two(torch.optim.Adafactor), epochs=1)
    assert_all_match(jobs, backend, 3 if backend == "fsdp" else 2)


@pytest.mark.parametrize(
    ("backend", "size", "options"),
    [
        ("fsdp", 4, {"fsdp_config": {"shard_size": 2}}),
        pytest.param("fsdp", 1, {}, marks=pytest.mark.full),
        pytest.param("fsdp", 2, {"offload_parameters": True}, marks=pytest.mark.full),
        pytest.param("zero2", 2, {"offload_optimizer": True}, marks=pytest.mark.full),
    ],
)
def test_owners_serve_hsdp_and_offload(backend, size, options):
    assert_all_match(
        {"Adafactor": Job(optimizer=OPTIMIZERS["Adafactor"], epochs=1)}, backend, size, **options
    )


def test_a_rank_learns_no_more_of_the_others_parameters_than_the_optimizer_needs():
    found = {
        name: find_coupling(OPTIMIZERS[name](models.mlp()), torch.device("cpu"))
        for name in [*OPTIMIZERS][:-1]
    }
    expected = {"LARS": Coupling.GRADIENT_NORMS, "LAMB": Coupling.GRADIENT_NORMS, "coupled": Coupling.ALL}
    assert found == dict.fromkeys(found, Coupling.NONE) | expected


def updates(strategy, model, optimizer, batches):
    """Every rank gets the same batch, so on two ranks or one the gradients are those of plain PyTorch to the bit."""
    for batch in batches:
        if strategy:
            strategy.backward(models.regression_loss(model, batch), model)
            strategy.step(optimizer)
        else:
            models.regression_loss(model, batch).backward()
            for each in optimizer if isinstance(optimizer, list) else [optimizer]:
                each.step()
        model.zero_grad()


def assert_resumes(build, optimizers, first, second, size, folder):
    def half(strategy, resumes):
        weights = {}
        for name, make in optimizers.items():
            with named(name):
                model, optimizer = strategy.prepare(build(), make)
                handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
                if resumes:
                    handle.load(folder / name)
                updates(strategy, model, optimizer, BATCHES[3:] if resumes else BATCHES[:3])
                handle.save(folder / name)
                weights[name] = strategy.full_state_dict(model)
        return weights

    on_ranks(first, 2, half, False)
    for name, weights in on_ranks(second, size, half, True)[0].items():

        def plain(make=optimizers[name]):
            model = build()
            updates(None, model, make(model), BATCHES)
            return model.state_dict()

        assert distance(weights, lockstep.launch(plain, 1)[0]) < 1e-5, name


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("zero1", "fsdp"),
        *(
            pytest.param(*pair, marks=pytest.mark.full)
            for pair in [("ddp", "zero3"), ("fsdp", "ddp"), ("zero3", "zero2")]
        ),
    ],
)
def test_their_state_resumes_on_another_backend_and_world_size(first, second, tmp_path):
    assert_resumes(models.mlp, OPTIMIZERS, first, second, 3, tmp_path)
    saved = lockstep.read_state_dict(tmp_path / "Adafactor and AdamW", "optimizer")
    assert saved["algorithm"] == "Adafactor and AdamW"
    assert saved["state"]["0.weight"]["row_var"].shape == (7, 1)


def wide():
    with models.seeded(0):
        return nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))


@pytest.mark.parametrize(
    ("first", "second"), [("fsdp", "zero2"), pytest.param("ddp", "zero3", marks=pytest.mark.full)]
)
def test_muon_and_8_bit_state_match_and_resume(first, second, tmp_path, monkeypatch):
    """They round inside, which would amplify any other rounding."""
    bitsandbytes, torchao = (
        importlib.import_module("bitsandbytes.optim"),
        importlib.import_module("torchao.optim"),
    )
    # torchao compiles its step for each shape.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    optimizers = {
        "Muon": lambda model: torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.01),
        "bitsandbytes": lambda model: bitsandbytes.AdamW8bit(model.parameters(), lr=0.01),
        "torchao": lambda model: torchao.AdamW8bit(model.parameters(), lr=0.01),
    }
    assert_resumes(wide, optimizers, first, second, 2, tmp_path)
    for name, key in [("bitsandbytes", "state1"), ("torchao", "exp_avg")]:
        state = lockstep.read_state_dict(tmp_path / name, "optimizer")["state"]["2.weight"][key]
        assert (state["tensors"]["codes"] if name == "torchao" else state).dtype == torch.uint8


@every_way("zero3")
@pytest.mark.parametrize("precision", ["no", pytest.param("bf16", marks=pytest.mark.full)])
def test_a_mode_of_the_optimizer_changes_the_weights_that_the_model_computes_with(backend, precision):
    def run(strategy):
        model = models.mlp()
        model, optimizer = (
            strategy.prepare(model, schedule_free) if strategy else (model, schedule_free(model))
        )
        outputs = []
        for _ in range(2):
            optimizer.train()
            updates(strategy, model, optimizer, BATCHES[:3])
            optimizer.eval()
            outputs.append(model(BATCHES[0][0]).detach())
        return torch.cat(outputs)

    expected = run(None) if precision == "no" else on_ranks("local", 1, run, mixed_precision=precision)[0]
    assert distance(on_ranks(backend, 2, run, mixed_precision=precision)[-1], expected) < 1e-5


def test_owners_share_out_state_and_work():
    def run(strategy):
        model, optimizer = strategy.prepare(
            models.tiny_llama(num_hidden_layers=4),
            lambda m: torch.optim.Muon([p for p in m.model.layers.parameters() if p.ndim == 2]),
        )
        strategy.backward(models.lm_loss(model, default_collate(models.token_rows(2))), model)
        strategy.step(optimizer)
        with strategy.training.live_optimizer(optimizer).on_shards():
            return sum(state["momentum_buffer"].numel() for state in optimizer.state.values())

    (whole,), parts = on_ranks("local", 1, run), on_ranks("fsdp", 4, run)
    assert sum(parts) == whole
    assert max(parts) < 0.3 * whole


def test_a_list_is_stepped_as_one_and_saved_with_its_schedulers(tmp_path):
    with running("local") as strategy:
        model = models.mlp()
        with pytest.raises(lockstep.ConfigError, match=r"Several optimizers hold 0\.weight"):
            strategy.prepare(model, [models.sgd(model), models.sgd(model[0])])
        given = [models.sgd(model[0]), models.adamw(model[1:])]
        model, optimizers = strategy.prepare(model, given)
        assert optimizers == given
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
        with pytest.raises(lockstep.ConfigError, match="with the list that prepare returned"):
            strategy.step(optimizers[0])
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizers, scheduler=schedulers)
        handle.save(tmp_path)
        updates(strategy, model, optimizers, BATCHES[:1])
        schedulers[0].step()
        handle.load(tmp_path)
        assert (schedulers[0].last_epoch, optimizers[0].param_groups[0]["lr"]) == (0, 0.05)
        assert not optimizers[1].state


class Lookup(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        self.table = nn.Embedding(models.VOCABULARY, 4, sparse=True)
        self.head = nn.Linear(4, models.VOCABULARY)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(self.head(self.table(input_ids[:, 0])), input_ids[:, 1])


def sparse_job(first, is_tied=False, **changes):
    def build():
        with models.seeded(0):
            return Lookup(is_tied)

    def optimizers(model):
        rest = [p for p in model.parameters() if p is not model.table.weight]
        return [first([model.table.weight], lr=0.05), torch.optim.SGD(rest, lr=0.05)]

    return Job(build=build, optimizer=optimizers, weight=None, rows=models.token_rows(25), **changes)


@pytest.mark.parametrize("backend", ["local", "ddp"])
def test_sparse_gradients_stay_sparse_and_match(backend, tmp_path):
    def save(model, optimizer, strategy):
        assert model.table.weight.grad is None
        if strategy:
            handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
            handle.load(handle.save(tmp_path).result())

    def look(model, optimizer, strategy):
        if strategy:
            assert strategy.full_gradient(model.table.weight).shape == model.table.weight.shape
            assert model.table.weight.grad.is_sparse

    warnings.filterwarnings("ignore", "Sparse invariant checks|These batches have labels")
    jobs = {
        "SparseAdam": sparse_job(
            torch.optim.SparseAdam, max_grad_norm=0.2, before_step=look, after_step=save
        ),
        "Adagrad": sparse_job(torch.optim.Adagrad),
        "momentum": sparse_job(lambda *a, **k: torch.optim.SGD(*a, **k, momentum=0.9), after_step=save),
        "tied": sparse_job(torch.optim.Adam, is_tied=True),
    }
    jobs["alone"] = dataclasses.replace(
        jobs["Adagrad"],
        build=lambda: nn.Sequential(jobs["Adagrad"].build().table),
        optimizer=lambda m: torch.optim.SparseAdam(m.parameters()),
        loss=lambda m, batch: m(batch["input_ids"]).square().mean(),
    )
    assert_all_match(jobs, backend)
    assert distance(train_plain(jobs["alone"]).weights, jobs["alone"].build().state_dict()) > 1e-3


@every_way("zero1", among=DISTRIBUTED[1:])
def test_sparse_gradients_are_refused_where_they_would_be_sharded(backend):
    with pytest.raises(lockstep.ConfigError, match="sparse=False, or ddp"):
        on_ranks(backend, 2, lambda strategy: strategy.prepare(Lookup(), models.sgd))
