"""`save_state` and `load_state`, with Accelerate's naming and hooks around one checkpoint."""

import collections
import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from lockstep.checkpointing import per_rank
from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.checkpointing.format.manifest import MANIFEST
from lockstep.checkpointing.numbered import by_number, is_complete, saved_at
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError
from lockstep.integrations.bridge import Bridge
from lockstep.integrations.bridge.core import numbered
from lockstep.ranks.requests import RequestKind


class _LazyWeights(collections.UserDict):
    """Most hooks only pop these from their list, so they are gathered when they are read."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data = self._model.state_dict()
        return self.data


class States:
    def __init__(self, accelerator: Any, bridge: Bridge) -> None:
        self._accelerator, self._bridge = accelerator, bridge
        self._save = bridge.served(RequestKind.SAVE, self._save_together)

    def state_dict(self) -> dict[str, int]:
        """The count of micro-batches, by which `accumulate` knows when to sync."""
        return {"step": self._step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._accelerator.step = state["step"]

    def _parts(self, lists: Any) -> dict[str, Any]:
        self._step = self._accelerator.step
        loaders = [
            per_rank(each) for each in lists.loaders if getattr(each, "use_stateful_dataloader", False)
        ]
        parts = self._bridge.parts() | numbered("scheduler", [each.scheduler for each in lists.schedulers])
        return (
            parts | numbered("loader", loaders) | {f"custom_{n}": each for n, each in enumerate(lists.custom)}
        )

    def save(self, folder: Any) -> Path:
        project, lists = self._accelerator.project_configuration, self._accelerator.lists
        if project.automatic_checkpoint_naming:
            folder = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if (folder / MANIFEST).exists() and folder not in self._replaceable():
                raise CheckpointError(
                    f"{folder} exists. Set project_configuration.iteration to a later number."
                )
        elif folder is None:
            raise ConfigError(
                "save_state needs a folder, or a ProjectConfiguration with automatic_checkpoint_naming."
            )
        self._bridge.prepare_pending()
        weights = [_LazyWeights(model) for model in lists.models]
        for hook in lists.save_hooks.values():
            os.makedirs(folder, exist_ok=True)
            hook(lists.models, weights, os.fspath(folder))
        self._save("save_state", (os.fspath(folder), self._accelerator.step))
        return Path(folder)

    def _save_together(self, request: tuple[str, int], _: object) -> None:
        project, parts = self._accelerator.project_configuration, self._parts(self._accelerator.lists)
        # A rank that only serves the call has begun the next micro-batch.
        folder, self._step = request
        self._bridge.save(parts | {"accelerator": self}, folder)
        project.iteration += 1
        if project.automatic_checkpoint_naming and project.total_limit and self._accelerator.is_main_process:
            others = (path for path in reversed(self._automatic_folders()) if path != Path(folder))
            # A damaged checkpoint doesn't count, and stays: its missing file may come back.
            for old in list(filter(is_complete, others))[project.total_limit - 1 :]:
                shutil.rmtree(old)

    def _automatic_folders(self) -> list[Path]:
        """The oldest first."""
        return sorted(
            by_number(Path(self._accelerator.project_dir, "checkpoints"), "checkpoint_"), key=saved_at
        )

    def _replaceable(self) -> list[Path]:
        """Those that Accelerate would remove before a save, to make room for it, and those that go after it here."""
        limit = self._accelerator.project_configuration.total_limit
        found = by_number(Path(self._accelerator.project_dir, "checkpoints"), "checkpoint_")
        count = max(len(found) + 1 - limit, 0) if limit else 0
        return found[:count] + self._automatic_folders()[:count]

    def load(self, folder: Any) -> None:
        lists = self._accelerator.lists
        if folder is None and not self._accelerator.project_configuration.automatic_checkpoint_naming:
            raise ConfigError(
                "load_state needs a folder, or a ProjectConfiguration with automatic_checkpoint_naming."
            )
        if folder is None and not (
            folder := next(filter(is_complete, reversed(self._automatic_folders())), None)
        ):
            raise CheckpointNotFoundError(
                f"There is no checkpoint in {self._accelerator.project_dir}/checkpoints."
            )
        parts = self._parts(lists) | ({} if is_foreign(folder) else {"accelerator": self})
        self._bridge.load(parts, folder)
        modules = [group.module for group in self._bridge.groups]
        with (
            self._bridge.strategy.edit(*modules) if lists.load_hooks and modules else contextlib.nullcontext()
        ):
            models = list(lists.models)
            for hook in lists.load_hooks.values():
                hook(models, os.fspath(folder))
