"""`save_state` and `load_state`, with Accelerate's naming and hooks around one checkpoint."""

import copy
import os
import shutil
from pathlib import Path
from typing import Any

from accelerate.checkpointing import load_accelerator_state
from accelerate.utils import RNG_STATE_NAME
from torch import nn

from lockstep.checkpointing import per_rank
from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.checkpointing.format.manifest import MANIFEST
from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.numbered import by_number, is_complete, saved_at
from lockstep.checkpointing.parts import OfCoordinator
from lockstep.checkpointing.storage import open_folder
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError
from lockstep.integrations.accelerate.hook_weights import LazyStateDict, models_left
from lockstep.integrations.bridge import Bridge
from lockstep.integrations.bridge.core import Group, as_part, numbered
from lockstep.internals.torch import uncompiled
from lockstep.pytree import map_tensors
from lockstep.ranks.agreement import on_coordinator
from lockstep.ranks.requests import RequestKind
from lockstep.rng import capture_rng_state, restore_rng_state
from lockstep.strategies.guards.state_dicts import host_values

# The part that stands in for the models' where a save hook has edited their state dicts.
EDITED = "edited_weights"


class States:
    """As in Accelerate, hooks run first, on the ranks that make the call, and take over what they pop."""

    def __init__(self, accelerator: Any, bridge: Bridge) -> None:
        self._accelerator, self._bridge, self._comm = accelerator, bridge, bridge.loop.mesh.comm
        self._count_savers = bridge.served(RequestKind.SAVE, lambda _, askers: len(askers))
        self._save = bridge.served(RequestKind.SAVE, self._save_together)
        # What this rank's save hooks have left, while it is in `save`.
        self._weights: list[Any] | None = None

    def _parts(self, models: list[nn.Module]) -> dict[str, Any]:
        """Of the models, those that are or hold one of `models`."""
        lists, parts = self._accelerator.lists, self._bridge.parts()
        kept = self._groups_of(models)
        for name, group in numbered("model", self._bridge.groups).items():
            if group not in kept:
                del parts[name]
        parts |= numbered("scheduler", [each.scheduler for each in lists.schedulers])
        parts |= numbered("loader", map(per_rank, self._stateful_loaders()))
        custom = enumerate(lists.custom)
        return parts | {
            f"custom_{n}": OfCoordinator(each) for n, each in custom if not self._is_prepared(each)
        }

    def _is_prepared(self, registered: object) -> bool:
        """Such a one has a part already."""
        lists = self._accelerator.lists
        return registered in (*lists.models, *lists.optimizers)

    def _groups_of(self, models: list[nn.Module]) -> list[Group]:
        return [
            group
            for group in self._bridge.groups
            if not set(group.members).isdisjoint(map(uncompiled, models))
        ]

    def _stateful_loaders(self) -> list[Any]:
        loaders = self._accelerator.lists.loaders
        return [each for each in loaders if getattr(each, "use_stateful_dataloader", False)]

    # Saving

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
        try:
            if lists.save_hooks:
                self._run_save_hooks(os.fspath(folder))
            self._save("save_state", (os.fspath(folder), self._accelerator.step))
        finally:
            self._weights = None
        return Path(folder)

    def _run_save_hooks(self, folder: str) -> None:
        lists, is_on_all = self._accelerator.lists, self._count_savers("save_state") == self._comm.size
        models = list(lists.models)
        weights: list[Any] = list(map(LazyStateDict, models))
        os.makedirs(folder, exist_ok=True)
        for hook in lists.save_hooks.values():
            hook(models, weights, folder)
        if models_left(weights) is None and self._comm.rank == 0:
            weights = map_tensors(
                lambda tensor: host_values(tensor).detach().cpu().clone(), list(map(dict, weights))
            )
        self._bridge.loop.pass_on_writes()
        if is_on_all:
            # A rank with nothing to do in the hooks must not begin the save without the others.
            self._bridge.requests.sync()
        self._weights = weights

    def _save_together(self, request: tuple[str, int], askers: list[int]) -> None:
        # A rank that only serves the call has begun the next micro-batch, so its step and loaders are ahead.
        (folder, step), comm = request, self._comm
        project, models = self._accelerator.project_configuration, self._accelerator.lists.models
        left = models if self._weights is None else models_left(self._weights)
        places = comm.broadcast_object(left and [models.index(model) for model in left])
        parts = self._parts([models[place] for place in places or ()])
        if places is None:
            parts[EDITED] = OfCoordinator({"weights": None if comm.rank else self._weights})
        parts["accelerator"] = {"step": step}
        if len(askers) < comm.size:
            parts["accelerator"]["savers"] = askers
            states = comm.broadcast_object(
                [each.state_dict() for each in self._stateful_loaders()], askers[0]
            )
            parts |= numbered("loader", map(per_rank, states))
        with self._bridge.loop.coordinators_optimizers():
            self._bridge.save(parts, folder)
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

    # Loading

    def load(self, folder: Any, *, strict: bool) -> None:
        # The main process may still be saving it.
        self._bridge.requests.sync()
        folder, lists = self._folder_to_load(folder), self._accelerator.lists
        held = on_coordinator(self._comm, "load_state", lambda: _names_of_parts(folder))
        models = list(lists.models)
        # The load may replace what a hook writes, so that need not be the same on all ranks.
        with self._bridge.requests.taking_first_write():
            for hook in lists.load_hooks.values():
                hook(models, folder)
            self._bridge.requests.sync()
        self._bridge.prepare_pending()
        if not all(map(self._bridge.group_of, models)):
            raise ConfigError(
                "A load hook has put a model into `models` that is not prepared. Load it in the hook."
            )
        if held is None:
            self._load_accelerates(folder, models, strict)
        else:
            self._load_own(folder, models, strict, is_edited=EDITED in held)

    def _folder_to_load(self, folder: Any) -> str:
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
        return os.path.expanduser(folder)

    def _popped_members(self, models: list[nn.Module]) -> list[nn.Module]:
        """Those that share an optimizer, and so a part, with one of `models`."""
        left = set(map(uncompiled, models))
        return [member for group in self._groups_of(models) for member in group.members if member not in left]

    def _load_own(self, folder: str, models: list[nn.Module], strict: bool, *, is_edited: bool) -> None:
        mesh, in_parts = self._bridge.loop.mesh, [] if is_edited else models
        own: dict[str, dict[str, Any]] = {name: {} for name in ["accelerator", *[EDITED] * is_edited]}
        weights = [(member, copy.deepcopy(member.state_dict())) for member in self._popped_members(in_parts)]
        rng_state = capture_rng_state(self._comm.device)
        self._bridge.loop.handle(self._parts(in_parts) | own).load(folder, strict=strict)
        if is_edited:
            if len(edited := own[EDITED]["weights"]) < len(models):
                raise CheckpointError(
                    f"The save hooks left {len(edited)} state dicts in {folder}, and the load hooks {len(models)} "
                    "models. All but the weights was loaded. Pop the same ones in both."
                )
            weights = list(zip(models, edited, strict=False))
        for model, state in weights:
            model.load_state_dict(state, strict=strict)
        self._accelerator.step = own["accelerator"].get("step", 0)
        savers = own["accelerator"].get("savers")
        # As in Accelerate, only the ranks that called `save_state` get their RNG state back.
        if savers and set(savers).isdisjoint(mesh.ranks_by_batch()[mesh.data.rank]):
            restore_rng_state(rng_state, self._comm.device)

    def _load_accelerates(self, folder: str, models: list[nn.Module], strict: bool) -> None:
        """Accelerate numbers the files of the models that the hooks have left."""
        as_state_dicts = models if self._popped_members(models) or not strict else []
        groups = [] if as_state_dicts else self._groups_of(models)
        parts = numbered("model", map(as_part, groups)) | self._parts([])
        has_rng_state = Path(folder, f"{RNG_STATE_NAME}_0.pkl").exists()
        if self._bridge.replaced:
            raise CheckpointError(
                f"One optimizer has replaced another, so it is not plain which file in {folder} is whose, and nothing "
                "was loaded. Call load_state before you prepare the later one."
            )
        # What is loaded in another way is not to be reported as left out.
        custom = enumerate(self._accelerator.lists.custom)
        elsewhere = [
            *numbered("model", as_state_dicts),
            *(f"custom_{n}" for n, each in custom if self._is_prepared(each)),
        ]
        if parts:
            self._bridge.load(parts, folder, optional=elsewhere + ["the RNG state"] * has_rng_state)
        if as_state_dicts or has_rng_state:
            rank = self._accelerator.process_index
            found = load_accelerator_state(folder, as_state_dicts, [], [], [], rank, strict=strict)
            self._accelerator.step = self._comm.broadcast_object(found.get("step", 0))


def _names_of_parts(folder: str) -> list[str] | None:
    """None for Accelerate's own checkpoint."""
    return None if is_foreign(folder) else list(Reader.open(open_folder(folder)).manifest.parts)
