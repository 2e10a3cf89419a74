"""Telling whose checkpoint a path is, and which of its files holds what."""

import contextlib
import itertools
import json
from typing import Any

from lockstep.checkpointing.foreign.contents import Contents, as_values, read_safetensors
from lockstep.checkpointing.foreign.dcp import is_dcp, read_dcp
from lockstep.checkpointing.foreign.paths import ForeignPath, opened
from lockstep.checkpointing.foreign.unpickling import load_torch, unreadable
from lockstep.checkpointing.foreign.zero import is_deepspeed, read_deepspeed
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.manifest import MANIFEST, is_inside
from lockstep.checkpointing.storage import open_folder
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError
from lockstep.ranks.communicator import LocalCommunicator
from lockstep.rng import CPU

# Accelerate puts `_1`, `_2` and so on in place of the star, for further ones. The first that exists counts.
ADAPTERS = ("adapter_model*.safetensors", "adapter_model*.bin")
MODELS = (
    "pytorch_model_fsdp#",
    "pytorch_model_fsdp*.bin",
    "model*.safetensors",
    "model*.safetensors.index.json",
    "pytorch_model*.bin",
    "pytorch_model*.bin.index.json",
    *ADAPTERS,
)
OPTIMIZERS = ("optimizer#", "optimizer*.bin", "optimizer*.pt")
SCHEDULERS = ("scheduler*.bin", "scheduler*.pt")
UNUSED = {
    "r*_state*": "the RNG state",
    "scaler.pt": "the loss scale",
    "sampler*.bin": "a sampler",
}


def is_foreign(location: Any, storage_options: Any = None) -> bool:
    """Whether it looks like one. Nothing is read."""
    with contextlib.suppress(CheckpointError, ConfigError):
        return _is_foreign(ForeignPath(open_folder(location, storage_options)))
    return False


def _is_foreign(path: ForeignPath) -> bool:
    if not path.is_dir() or _is_ours(path):
        return path.is_file()
    marks = [_find(path, patterns, 0) for patterns in (MODELS, OPTIMIZERS)]
    has_latest = path.has("latest") and (path / "latest").is_file()
    return any([*marks, is_dcp(path), is_deepspeed(path), has_latest]) or bool(_named_adapters(path))


def _is_ours(path: ForeignPath) -> bool:
    """Also if it has lost its manifest. Trainer's copy of the weights must then not pass for the checkpoint."""
    saves = layout.save_ids(path.folder) if path.is_dir() else []
    return path.has(MANIFEST) or any(layout.was_committed(path.folder, save_id) for save_id in saves)


def has_optimizer(location: Any) -> bool:
    """Whether another library's folder seems to hold one. Nothing is read."""
    path = ForeignPath(open_folder(location))
    return bool(_find(path, OPTIMIZERS, 0) or _deepspeed_tags(path))


def read_values(location: Any) -> dict[str, Any]:
    """The entries of a saved dict that are no model, optimizer or scheduler."""
    with opened(LocalCommunicator(CPU), location) as path:
        return as_values(read_foreign(path).rest)


def read_foreign(path: ForeignPath) -> Contents:
    contents = Contents()
    if _is_ours(path):
        raise CheckpointError(f"{path} is Lockstep's own checkpoint. Call handle.load(path).")
    if not _is_foreign(path):
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {path} of DeepSpeed, torch.distributed.checkpoint, Accelerate, Trainer or "
            "Lightning."
        )
    try:
        _read_folder(path, contents) if path.is_dir() else _take_in(contents, path, _read(path))
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OSError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise unreadable(getattr(error, "filename", None) or path, error) from error
    if not contents.models and not contents.optimizers:
        raise CheckpointError(f"{path} holds neither a model nor an optimizer that Lockstep can make out.")
    return contents


def _take_in(contents: Contents, path: ForeignPath, saved: Any) -> None:
    try:
        contents.take_in(saved)
    except CheckpointError as error:
        raise unreadable(path, error) from error


def _read_folder(folder: ForeignPath, contents: Contents) -> None:
    if is_dcp(folder):
        _take_in(contents, folder, read_dcp(folder))
        # Lightning keeps all that is not sharded in this.
        if folder.has("meta.pt"):
            contents.take_in(load_torch(folder / "meta.pt"))
        return
    for tag in _deepspeed_tags(folder):
        read_deepspeed(tag, contents)
    if not contents.models:
        _read_adapters(folder, contents)
    for kind, patterns, table in [
        ("model", MODELS, contents.models),
        ("optimizer", OPTIMIZERS, contents.optimizers),
        ("scheduler", SCHEDULERS, contents.schedulers),
    ]:
        # DeepSpeed's master weights are more exact than the copy that Trainer puts beside them.
        if table:
            continue
        for number in itertools.count():
            if not (path := _find(folder, patterns, number)):
                break
            state = _read(path)
            contents.add(kind, state[kind] if path.is_dir() else state)
            contents.is_pretrained |= path.name.startswith("model.") and folder.has("config.json")
    for path in folder.glob("custom_checkpoint_*.pkl"):
        contents.objects[path.name.removesuffix(".pkl").replace("_checkpoint", "")] = load_torch(path)
    for path in folder.glob("dl_state_dict*.bin"):
        contents.loaders[path.name.removesuffix(".bin").replace("dl_state_dict", "loader")] = path
    if folder.has("trainer_state.json"):
        contents.step = int(json.loads((folder / "trainer_state.json").read_bytes())["global_step"])
    if contents.schedulers and not contents.optimizers and _find(folder, SCHEDULERS, 0):
        raise CheckpointError(
            f"{folder} has a scheduler's file, but its optimizer's is missing. Copy the whole checkpoint."
        )
    contents.left_out += [label for pattern, label in UNUSED.items() if any(folder.glob(pattern))]


def _named_adapters(folder: ForeignPath) -> list[ForeignPath]:
    """peft gives each adapter but the default one a subfolder. A folder of checkpoints has such subfolders too."""
    if not folder.has("training_args.bin") and not folder.has("README.md"):
        return []
    inner = (each for each in folder.glob("*") if not each.has("trainer_state.json"))
    return [file for each in inner if (file := _find(each, ADAPTERS, 0))]


def _read_adapters(folder: ForeignPath, contents: Contents) -> None:
    default = _find(folder, ADAPTERS, 0)
    if (named := _named_adapters(folder)) and (default or not _find(folder, MODELS, 0)):
        state = {f"{file.parent.name}/{key}": value for file in named for key, value in _read(file).items()}
        contents.add("model", state | (_read(default) if default else {}))


def _deepspeed_tags(folder: ForeignPath) -> list[ForeignPath]:
    if is_deepspeed(folder):
        return [folder]
    # Accelerate has one for each model.
    if tags := [tag for tag in folder.glob("pytorch_model*") if tag.is_dir() and is_deepspeed(tag)]:
        return tags
    if not (folder / "latest").is_file():
        return []
    if not is_inside(tag := (folder / "latest").read_bytes().decode("utf-8-sig").strip()):
        raise ValueError("the file 'latest' points outside its folder")
    return [folder / tag]


def _find(folder: ForeignPath, patterns: tuple[str, ...], number: int) -> ForeignPath | None:
    names = (
        each.replace("*", f"_{number}" if number else "").replace("#", f"_{number}") for each in patterns
    )
    return next((folder / name for name in names if folder.has(name)), None)


def _read(path: ForeignPath) -> Any:
    if path.is_dir():
        return read_dcp(path)
    if path.name.endswith(".index.json"):
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        if not all(map(is_inside, names)):
            raise ValueError("its index points outside its folder")
        return {key: tensor for name in names for key, tensor in _read(path.parent / name).items()}
    return read_safetensors(path) if path.name.endswith(".safetensors") else load_torch(path)
