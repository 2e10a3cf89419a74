"""Telling whose checkpoint a path is, and which of its files holds what."""

import itertools
import json
from pathlib import Path
from typing import Any

from lockstep.checkpointing.foreign.contents import Contents, read_safetensors
from lockstep.checkpointing.foreign.dcp import is_dcp, read_dcp
from lockstep.checkpointing.foreign.unpickling import load_torch, unreadable
from lockstep.checkpointing.foreign.zero import is_deepspeed, read_deepspeed
from lockstep.checkpointing.format.manifest import MANIFEST, is_inside
from lockstep.checkpointing.storage import local_path
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError

# Accelerate puts `_1`, `_2` and so on in place of the star, for further ones. The first that exists counts.
MODELS = (
    "pytorch_model_fsdp#",
    "pytorch_model_fsdp*.bin",
    "model*.safetensors",
    "model*.safetensors.index.json",
    "pytorch_model*.bin",
    "pytorch_model*.bin.index.json",
    "adapter_model*.safetensors",
    "adapter_model*.bin",
)
OPTIMIZERS = ("optimizer#", "optimizer*.bin", "optimizer*.pt")
SCHEDULERS = ("scheduler*.bin", "scheduler*.pt")
UNUSED = {
    "r*_state*": "the RNG state",
    "scaler.pt": "the loss scale",
    "sampler*.bin": "a sampler",
    "dl_state_dict*": "a loader's position",
}


def is_foreign(location: Any) -> bool:
    """Whether it looks like one. Nothing is read."""
    if (path := local_path(location)) is None:
        return False
    if not path.is_dir() or (path / MANIFEST).exists():
        return path.is_file()
    marks = [_find(path, patterns, 0) for patterns in (MODELS, OPTIMIZERS)]
    return any([*marks, is_dcp(path), is_deepspeed(path), (path / "latest").is_file()])


def read_foreign(location: Any) -> Contents:
    if (path := local_path(location)) is None:
        raise ConfigError(
            f"Another library's checkpoint is read from a disk, not from {location!r}. Copy it there."
        )
    contents = Contents()
    if (path / MANIFEST).exists():
        raise CheckpointError(f"{path} is Lockstep's own checkpoint. Call handle.load(path).")
    if not is_foreign(path):
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {path} of DeepSpeed, torch.distributed.checkpoint, Accelerate, Trainer or "
            "Lightning."
        )
    try:
        _read_folder(path, contents) if path.is_dir() else contents.take_in(_read(path))
    except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
        raise unreadable(getattr(error, "filename", None) or path, error) from error
    if not contents.models and not contents.optimizers:
        raise CheckpointError(f"{path} holds neither a model nor an optimizer that Lockstep can make out.")
    return contents


def _read_folder(folder: Path, contents: Contents) -> None:
    if is_dcp(folder):
        contents.take_in(read_dcp(folder))
        # Lightning keeps all that is not sharded in this.
        if (folder / "meta.pt").exists():
            contents.take_in(load_torch(folder / "meta.pt"))
        return
    for tag in _deepspeed_tags(folder):
        read_deepspeed(tag, contents)
    for kind, patterns, table in [
        ("model", MODELS, contents.models),
        ("optimizer", OPTIMIZERS, contents.optimizers),
        ("scheduler", SCHEDULERS, contents.objects),
    ]:
        # DeepSpeed's master weights are more exact than the copy that Trainer puts beside them.
        for number in () if table else itertools.count():
            if not (path := _find(folder, patterns, number)):
                break
            state = _read(path)
            contents.add(kind, state[kind] if path.is_dir() else state)
    for path in sorted(folder.glob("custom_checkpoint_*.pkl")):
        contents.objects[path.stem.replace("_checkpoint", "")] = load_torch(path)
    if (folder / "trainer_state.json").exists():
        contents.step = int(json.loads((folder / "trainer_state.json").read_bytes())["global_step"])
    if contents.objects and not contents.optimizers and _find(folder, SCHEDULERS, 0):
        raise CheckpointError(
            f"{folder} has a scheduler's file, but its optimizer's is missing. Copy the whole checkpoint."
        )
    contents.left_out += [label for pattern, label in UNUSED.items() if any(folder.glob(pattern))]


def _deepspeed_tags(folder: Path) -> list[Path]:
    if is_deepspeed(folder):
        return [folder]
    # Accelerate has one for each model.
    if tags := sorted(tag for tag in folder.glob("pytorch_model*") if tag.is_dir() and is_deepspeed(tag)):
        return tags
    if not (folder / "latest").is_file():
        return []
    if not is_inside(tag := (folder / "latest").read_text("utf-8-sig").strip()):
        raise ValueError("the file 'latest' points outside its folder")
    return [folder / tag]


def _find(folder: Path, patterns: tuple[str, ...], number: int) -> Path | None:
    names = (
        each.replace("*", f"_{number}" if number else "").replace("#", f"_{number}") for each in patterns
    )
    return next((folder / name for name in names if (folder / name).exists()), None)


def _read(path: Path) -> Any:
    if path.is_dir():
        return read_dcp(path)
    if path.name.endswith(".index.json"):
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        if not all(map(is_inside, names)):
            raise ValueError("its index points outside its folder")
        return {key: tensor for name in names for key, tensor in _read(path.parent / name).items()}
    return read_safetensors(path) if path.suffix == ".safetensors" else load_torch(path)
