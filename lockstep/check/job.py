"""Finding the user's function, and making sense of what it returns."""

import dataclasses
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.errors import ConfigError, suggest
from lockstep.rng import seed_rngs

FORM = (
    'It must return {"model": model, "data": loader, "loss": lambda model, batch: ...}, and may add '
    '"optimizer" (built on the model, or a function of it), "weight", "max_grad_norm", "tp_plan" and '
    '"blocks_per_stage".'
)
OTHER_NAMES = {
    "loader": "data",
    "dataloader": "data",
    "dataset": "data",
    "batches": "data",
    "loss_fn": "loss",
}


def default_optimizer(model: nn.Module) -> Optimizer:
    # Adam would hide a gradient that is wrong by a constant factor.
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckJob:
    model: nn.Module
    data: Iterable[Any]
    loss: Callable[[nn.Module, Any], torch.Tensor]
    optimizer: Optimizer | Callable[[nn.Module], Optimizer] = default_optimizer
    weight: Callable[[Any], Any] | None = None
    max_grad_norm: float | None = None
    tp_plan: Mapping[str, str] | None = None
    blocks_per_stage: Sequence[int] | None = None

    def build_optimizer(self) -> Optimizer:
        return self.optimizer if isinstance(self.optimizer, Optimizer) else self.optimizer(self.model)


def find_builder(target: str) -> Callable[[], Any]:
    """`target` is "file.py:function" or "module:function"."""
    source, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        raise ConfigError(f"{target!r} names no function. Write it as my_job.py:build.")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not callable(builder := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise ConfigError(f"{source} has no function {name!r}. {suggest(name, functions)}")
    return builder


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(f"lockstep_job_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> Any:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Can't import {name}: {error}. For a file, write my_job.py:build.") from error


def build_job(target: str) -> CheckJob:
    """The same job on every call and rank, as far as it draws from the global RNGs."""
    seed_rngs(0)
    built = find_builder(target)()
    if not isinstance(built, Mapping):
        raise ConfigError(f"{target} returned a {type(built).__name__}. {FORM}")
    fields: dict[Any, Any] = {
        OTHER_NAMES.get(key, key): value for key, value in built.items() if value is not None
    }
    known = [field.name for field in dataclasses.fields(CheckJob)]
    for key in fields.keys() - known:
        raise ConfigError(f"{target} returned the unknown key {key!r}. {suggest(key, known)}")
    if (
        not isinstance(fields.get("model"), nn.Module)
        or "data" not in fields
        or not callable(fields.get("loss"))
    ):
        raise ConfigError(f"{target} left out the model, the data or the loss. {FORM}")
    return CheckJob(**fields)
