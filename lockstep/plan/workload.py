"""Turning what the user names into a model without weights, one micro-batch and a loss."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.check.job import OTHER_NAMES, find_builder
from lockstep.deferred import deferring
from lockstep.errors import ConfigError, LockstepError, require_extra
from lockstep.models.kinds import is_four_bit, transformers_models
from lockstep.pytree import replace_tensors, tensors_in

FORMS = "Give a transformers model's name, its folder or its config.json, or a function as my_model.py:build."
JOB = '{"model": model, "data": loader, "loss": lambda model, batch: ...}'
WITHOUT_4_BITS = (
    "For QLoRA, plan a function that builds the LoRA model in bf16. A 4-bit weight takes 1.5 bytes less."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    model: nn.Module
    batch: Any
    loss: Callable[[nn.Module, Any], torch.Tensor]
    # The ids of the parameters that the optimizer updates.
    optimized: set[int]
    # The sequences in the micro-batch and their length, where it consists of token ids.
    shape: tuple[int, int] | None
    # The job's `tp_plan` and `blocks_per_stage`.
    splitting: dict[str, Any]
    # What a plan of it leaves out.
    notes: list[str]


def load_workload(target: str, tokens: int | None, length: int | None) -> Workload:
    job: dict[str, Any] = (
        _call_builder(target) if _names_function(target) else {"model": _from_config(target)}
    )
    model = job["model"]
    if any(map(is_four_bit, model.modules())):
        raise ConfigError(
            f"The model of {target} has 4-bit layers, which a plan can't count. {WITHOUT_4_BITS}"
        )
    notes = []
    if getattr(getattr(model, "config", None), "quantization_config", None):
        notes.append(
            f"The config's quantization is not counted: these figures are for unquantized weights. {WITHOUT_4_BITS}"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError(f"The model of {target} has no parameter with requires_grad=True to train.")
    optimizer = job.get("optimizer")
    if callable(optimizer):
        optimizer = optimizer(model)
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else [{"params": model.parameters()}]
    optimized = {id(parameter) for group in groups for parameter in group["params"]}
    if length and not tokens:
        tokens = length
    shape = _split_into_sequences(model, tokens, length) if tokens else None
    splitting = {key: job[key] for key in ("tp_plan", "blocks_per_stage") if key in job}
    given = {"model": model, "optimized": optimized, "splitting": splitting, "notes": notes}
    if "data" in job:
        batch = next(iter(job["data"]), None)
        if batch is None:
            raise ConfigError(f"The data of {target} is empty. Give it at least one batch.")
        batch = _resized(batch, shape) if shape else batch
        return Workload(batch=batch, loss=job["loss"], shape=_shape_of(batch), **given)
    if shape is None:
        raise ConfigError("Say how many tokens one micro-batch has on one rank, as in --tokens 4096.")
    ids = torch.ones(shape, dtype=torch.long)
    return Workload(batch=ids, loss=_token_loss, shape=shape, **given)


def _names_function(target: str) -> bool:
    return target.endswith(".py") or (":" in target and not Path(target).exists())


def _call_builder(target: str) -> dict[str, Any]:
    try:
        with deferring(new_parameters=True):
            built = find_builder(target)()
    except LockstepError:
        raise
    except Exception as error:
        raise ConfigError(
            f"{target} raised {type(error).__name__}: {error}. It is called with no arguments and no GPU."
        ) from error
    fields = built if isinstance(built, Mapping) else {"model": built}
    job = {OTHER_NAMES.get(key, key): value for key, value in fields.items() if value is not None}
    if not isinstance(job.get("model"), nn.Module) or ("data" in job) != callable(job.get("loss")):
        raise ConfigError(f"{target} must return an nn.Module that takes token ids, or {JOB}.")
    return job


def _from_config(target: str) -> nn.Module:
    require_extra("transformers", "transformers", "Planning from a model's config")
    import transformers

    path = Path(target).expanduser()
    if path.is_dir():
        path /= "config.json"
    if path.suffix == ".json" or path.exists() or target.startswith((".", "/", "~")):
        _require_config_file(path)
        target = str(path)
    try:
        config = transformers.AutoConfig.from_pretrained(target, trust_remote_code=False)
        classes = [getattr(transformers, name, None) for name in config.architectures or ()]
        with torch.device("meta"):
            if classes and classes[0] is not None and classes[0].__name__.endswith("ForMaskedLM"):
                model = transformers.AutoModelForMaskedLM.from_config(config)
            elif config.is_encoder_decoder:
                model = transformers.AutoModelForSeq2SeqLM.from_config(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n")[0].split())
        raise ConfigError(
            f"transformers can't build a language model from {target}: {cause} {FORMS}"
        ) from error
    return model


def _require_config_file(path: Path) -> None:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. {FORMS}")
    try:
        content = json.loads(path.read_bytes()) if path.suffix == ".json" else None
    except (OSError, ValueError) as error:
        raise ConfigError(f"Can't read {path} as JSON: {error}. {FORMS}") from error
    if not isinstance(content, dict) or "model_type" not in content:
        raise ConfigError(f"{path} is no transformers config, which is JSON with a model_type. {FORMS}")


def _split_into_sequences(model: nn.Module, tokens: int, length: int | None) -> tuple[int, int]:
    """By default, into as few as the model's positions allow."""
    if length:
        if tokens % length:
            raise ConfigError(
                f"--tokens {tokens} is no whole number of sequences of --sequence-length {length}. "
                "Give the batch size times the length."
            )
        return tokens // length, length
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    rows = math.ceil(tokens / longest) if isinstance(longest, int) and longest > 0 else 1
    return rows, math.ceil(tokens / rows)


def _shape_of(batch: Any) -> tuple[int, int] | None:
    ids = next((t for t in tensors_in(batch) if t.ndim == 2 and t.dtype in (torch.int32, torch.int64)), None)
    return None if ids is None or not ids.numel() else (ids.shape[0], ids.shape[1])


def _resized(batch: Any, shape: tuple[int, int]) -> Any:
    """Repeats or cuts the rows and the positions of a batch."""
    given = _shape_of(batch)
    if given is None:
        raise ConfigError(
            "The job's first batch has no token ids to resize. Leave out --tokens and --sequence-length, and the "
            "batch is planned for as it is."
        )

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        for dim, (old, new) in enumerate(zip(given, shape, strict=True)):
            if tensor.ndim <= dim or tensor.shape[dim] != old:
                break
            tensor = tensor.index_select(dim, torch.arange(new) % old)
        return tensor

    return replace_tensors(resize, batch)


def _token_loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    if transformers_models(model):
        return model(input_ids=ids, labels=ids).loss
    output = next(iter(tensors_in(model(ids))))
    if output.shape[:-1] == ids.shape:
        return nn.functional.cross_entropy(output.float().flatten(0, 1), torch.zeros_like(ids).flatten())
    return output.float().sum()
