"""The optimizer argument of `prepare`, and a DeepSpeed file's optimizer block."""

import dataclasses
import types

import pytest
import torch

import lockstep
from lockstep import ConfigError, load_config
from lockstep.strategies.training.optimizers.recipes import build_optimizer
from tests.support import models
from tests.support.parity import Job, assert_matches, train
from tests.support.ranks import every_backend, on_ranks

SETTINGS = {"betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-3, **SETTINGS)


@pytest.mark.default_cases("local", "fsdp", "zero2")
@every_backend
def test_all_three_kinds_of_optimizer_argument_match_plain_pytorch(backend):
    job = Job(optimizer=adamw, epochs=1)

    def train_each(strategy):
        model = job.build()
        given = adamw(model)
        recipes = [
            {"build": lambda: model, "optimizer": given},
            {},
            {"optimizer": {"optimizer": {"type": "adamw", **SETTINGS}, "learning_rate": 2e-3}},
        ]
        return [train(strategy, dataclasses.replace(job, **recipe)) for recipe in recipes]

    for run in on_ranks(backend, 2, train_each, global_batch_size=12)[0]:
        assert_matches(run, job)


@dataclasses.dataclass
class Momentum:
    type: str = "SGD"
    momentum: float = 0.9
    dampening: float | None = None


@pytest.fixture
def strategy():
    with lockstep.create_strategy("local", device="cpu") as strategy:
        yield strategy


@pytest.mark.parametrize(
    "trainer",
    [
        {"optimizer": {"type": "sgd", "momentum": 0.9}},
        {"optimizer": {"type": "sgd", "momentum": "9e-1"}, "learning_rate": "auto"},
        types.SimpleNamespace(optimizer={"type": "sgd", "momentum": 0.9}),
        types.SimpleNamespace(optimizer=types.SimpleNamespace(type="sgd", momentum=0.9)),
        types.SimpleNamespace(optimizer=Momentum()),
    ],
)
def test_a_trainer_config_is_read_by_key_or_attribute(strategy, trainer):
    for _, optimizer in [
        strategy.prepare(models.mlp(), trainer, 0.3),
        strategy.prepare(models.mlp(), trainer_config=trainer, base_learning_rate=0.3),
    ]:
        assert isinstance(optimizer, torch.optim.SGD)
        assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.3, 0.9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "got no optimizer.*prepare_eval"),
        ((torch.optim.AdamW,), "the class AdamW in place of an optimizer. Call it as"),
        ((torch.nn.Linear(1, 1),), "a module too. Call it as"),
        ((lambda model: None,), "returned None, not an optimizer"),
        ((1e-3,), "but it is 0.001. Call it as"),
        (({"type": "adamw"},), "a trainer config with an `optimizer`"),
        (({"optimizer": {"type": "adamw"}},), "learning rate.*left open.*base_learning_rate"),
        (({"optimizer": {"type": "adam_w"}}, 0.1), "Did you mean 'adamw'"),
        (({"optimizer": {"type": "adamw", "weight_dacay": 0}}, 0.1), "Did you mean 'weight_decay'"),
        (({"optimizer": {"type": "adamw", "eps": -1}}, 0.1), "AdamW can't be built"),
        (({"optimizer": {"type": "adamw", "lr": 0.2}}, 0.1), r"0\.1.*0\.2"),
        ((adamw, 0.1), r"base_learning_rate is 0\.1.*0\.002"),
        ((adamw, []), "base_learning_rate must be a number.*Call it as"),
    ],
)
def test_a_wrong_argument_is_named_and_the_model_can_still_be_prepared(strategy, arguments, message):
    model = models.mlp()
    with pytest.raises(ConfigError, match=message):
        strategy.prepare(model, *arguments)
    optimizer = adamw(model)
    assert strategy.prepare(model, optimizer) == (model, optimizer)


def built(kind, params, recipe=None, rate=None):
    config = load_config({"optimizer": {"type": kind, "params": params}})
    return build_optimizer(models.mlp(), recipe, rate, config)


@pytest.mark.parametrize(
    ("kind", "params", "expected", "settings"),
    [
        ("AdamW", {"lr": 0.1, "betas": [0, 0.9]}, torch.optim.AdamW, {"betas": (0, 0.9), "weight_decay": 0}),
        (
            "adamw",
            dict.fromkeys(["lr", *SETTINGS], "auto"),
            torch.optim.AdamW,
            {"eps": 1e-8, "weight_decay": 0},
        ),
        ("AdamW", {"torch_adam": True}, torch.optim.AdamW, {"weight_decay": 0.01}),
        ("Adam", {"weight_decay": 0.2}, torch.optim.AdamW, {"weight_decay": 0.2}),
        ("Adam", {"weight_decay": 0.2, "adam_w_mode": False}, torch.optim.Adam, {"weight_decay": 0.2}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_a_block_builds_the_algorithm_that_deepspeed_would(kind, params, expected, settings):
    optimizer = built(kind, params, rate=0.1)
    assert type(optimizer) is expected
    assert ({"lr": 0.1} | settings).items() <= optimizer.param_groups[0].items()


@pytest.mark.parametrize(
    ("kind", "params", "recipe", "rate", "message"),
    [
        ("AdamW", {"lr": "auto"}, None, None, "left open.*base_learning_rate"),
        ("AdamW", {"lr": None}, None, None, "left open"),
        ("AdamW", {"lr": 0.2}, None, 0.1, r"0\.1.*0\.2"),
        ("Lamb", {"lr": 0.2}, None, None, "'Lamb', which Lockstep can't build"),
        ("AdamW", {"lr": 0.2}, adamw, None, r"params\.lr is 0\.2, but the optimizer's is 0\.002"),
        ("AdamW", {"betas": [0.9, 0.95]}, adamw, None, r"\(0\.9, 0\.95\).*\(0\.8, 0\.95\)"),
        ("AdamW", {"lr": "auto"}, models.sgd, None, "'AdamW', but the optimizer is SGD"),
        ("Adam", {"adam_w_mode": False}, adamw, None, "'Adam', but the optimizer is AdamW"),
        ("AdamW", {"eps": 1e-3}, {"optimizer": {"type": "adamw"}}, 0.1, "0.001.*1e-08"),
    ],
)
def test_an_open_or_different_value_is_an_error(kind, params, recipe, rate, message):
    with pytest.raises(ConfigError, match=message):
        built(kind, params, recipe, rate)


class Lion(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "params", "make"),
    [
        ("AdamW", dict.fromkeys(["lr", *SETTINGS], "auto"), adamw),
        ("Adam", {"lr": 2e-3, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}, adamw),
        ("AdamW", {"lr": 1e-3, "weight_decay": 0.1}, models.adamw),
        ("Lion", {"lr": 0.1}, lambda model: Lion(model.parameters(), lr=0.1)),
    ],
)
def test_the_users_own_optimizer_passes_with_auto_and_equal_values(kind, params, make):
    own = make(models.mlp())
    assert built(kind, params, own) is own
