"""A `.ckpt` is Lockstep's folder, or Lightning's own file where the user has given a `CheckpointIO` plugin."""

import contextlib
import functools
import os
import pickle
import secrets
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem

from lockstep import spans
from lockstep.checkpointing import open_folder
from lockstep.checkpointing.foreign.contents import as_values
from lockstep.checkpointing.foreign.paths import opened
from lockstep.checkpointing.foreign.unpickling import load_torch
from lockstep.checkpointing.format.layout import remove_checkpoint
from lockstep.checkpointing.format.manifest import MANIFEST
from lockstep.integrations.lightning.shared import Connection
from lockstep.pytree import replace_tensors
from lockstep.ranks.communicator import LocalCommunicator
from lockstep.rng import CPU

# A file's largest entries, which hold nothing but tensors and numbers.
BULK = ("state_dict", "current_model_state", "optimizer_states")


def _is_path(path: Any) -> bool:
    """Lightning also reads open files, and downloads from the web."""
    return isinstance(path, str | os.PathLike) and not str(path).startswith(("http://", "https://"))


def is_folder(path: Any) -> bool:
    return _is_path(path) and get_filesystem(path).isdir(str(path))


def is_ours(path: Any) -> bool:
    return is_folder(path) and open_folder(path).exists(MANIFEST)


def on_host(node: Any) -> Any:
    """With ordinary tensors on the CPU in place of aliases. The other ranks serve a rank that does this alone."""

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu() if type(tensor) is torch.Tensor else tensor.detach().clone().cpu()

    return replace_tensors(plain, node)


@contextlib.contextmanager
def replacing(path: Any, storage_options: Any, *, is_coordinator: bool, by_folder: bool) -> Iterator[None]:
    """What the other form has left at `path`, or the link of `save_last="link"`, is set aside during a save."""
    name, aside = str(path), f"{path}.{secrets.token_hex(4)}.replaced"
    if not is_coordinator:
        yield
        return
    system = get_filesystem(path, **(storage_options or {}) if by_folder else {})
    is_link = os.path.islink(name)
    if not (is_link or (system.isfile(name) if by_folder else is_ours(path))):
        yield
        return
    move = os.rename if os.path.lexists(name) else functools.partial(system.mv, recursive=True)
    move(name, aside)
    try:
        yield
    except BaseException:
        if not system.exists(name):
            move(aside, name)
        raise
    if is_link:
        os.unlink(aside)
    elif by_folder:
        system.rm(aside)
    else:
        remove_checkpoint(open_folder(aside))


class _MappedFiles(TorchCheckpointIO):
    """A file's tensors are mapped, so that the ranks of a machine hold them once."""

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        if _is_path(path) and get_filesystem(path).isfile(str(path)):
            with opened(LocalCommunicator(CPU), path) as file:
                if zipfile.is_zipfile(file.on_disk()):
                    try:
                        return torch.load(file.on_disk(), "cpu", weights_only=weights_only, mmap=True)
                    except pickle.UnpicklingError:
                        if weights_only:
                            raise
                    # Objects such as a `Namespace` of hyperparameters are read as plain data.
                    saved = load_torch(file)
                    return {key: value if key in BULK else as_values(value) for key, value in saved.items()}
        return super().load_checkpoint(path, weights_only=weights_only)


class FilesAndFolders:
    """For the strategies of both `Trainer` and `Fabric`."""

    connection: Connection
    is_global_zero: bool
    writes_files = False

    @property
    def checkpoint_io(self) -> Any:
        return super().checkpoint_io if self.writes_files else _MappedFiles()  # type: ignore[misc]

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        self.writes_files = plugin is not None
        super(FilesAndFolders, type(self)).checkpoint_io.fset(self, plugin)  # type: ignore[misc]

    def is_folder(self, path: Any) -> bool:
        """A plugin may write folders of its own."""
        return is_ours(path) if self.writes_files else is_folder(path)

    @spans.CHECKPOINT
    def write_file(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        """Collective."""
        checkpoint = on_host(checkpoint) if self.is_global_zero else {}
        self.connection.sync()
        if self.is_global_zero:
            with replacing(path, None, is_coordinator=True, by_folder=False):
                self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def remove(self, path: Any) -> None:
        if os.path.islink(path):
            os.unlink(path)
        elif self.is_folder(path):
            remove_checkpoint(open_folder(path))
        else:
            self.checkpoint_io.remove_checkpoint(path)
