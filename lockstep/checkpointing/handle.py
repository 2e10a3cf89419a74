"""The handle through which a job saves and loads its parts."""

import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from torch import nn

from lockstep import spans
from lockstep.checkpointing.background import AfterCommit, PendingSave
from lockstep.checkpointing.capture import capture
from lockstep.checkpointing.export import Export, ExportOption, ExportOptions
from lockstep.checkpointing.fencing import Fence, PathFence, continuing, find_series_position
from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.checkpointing.foreign.loading import load_foreign
from lockstep.checkpointing.foreign.paths import opened
from lockstep.checkpointing.format.manifest import Manifest
from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.format.rereading import read_consistently
from lockstep.checkpointing.history import Position
from lockstep.checkpointing.parts import AveragePart, ModelPart, ObjectPart, Part, RngStatePart, classify
from lockstep.checkpointing.parts.base import LoadOptions
from lockstep.checkpointing.parts.live import LiveJob, LiveModel
from lockstep.checkpointing.parts.objects import LOSS_SCALER, RNG_STATE
from lockstep.checkpointing.parts.optimizer import OptimizerPart
from lockstep.checkpointing.restore import open_together, restore
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.staging import Staging
from lockstep.checkpointing.storage import Folder, Location, open_folder
from lockstep.checkpointing.writer import Save
from lockstep.errors import CheckpointError, ConfigError, suggest
from lockstep.patches import do_nothing
from lockstep.ranks.agreement import on_coordinator, together
from lockstep.transfers import wait_for_stream


class CheckpointHandle:
    """Named parts of a job, saved and loaded as one. Get it from `strategy.create_checkpoint_handle`.

    Its collective calls fail on all ranks or on none.
    """

    def __init__(self, job: LiveJob, parts: dict[str, object]) -> None:
        self.comm = job.comm
        self.job = job
        self._objects = parts
        self._parts = classify(job, parts)
        models = [part.model.module for part in self._parts.values() if isinstance(part, ModelPart)]
        self.history = job.history.of(models[0] if models else job)
        # By its root, each series that is used through functions, with no manager to keep it.
        self.runs: dict[str, Any] = {}
        self._staging = Staging()
        self._pending: PendingSave | None = None
        # The job must not keep a dropped handle's buffers alive.
        release = weakref.WeakMethod(self._staging.release)
        job.on_shutdown(lambda: (release() or do_nothing)())

    @property
    def names(self) -> list[str]:
        """The names of the parts. Not collective."""
        return list(self._parts)

    def save(
        self,
        path: Location,
        step: int = 0,
        *,
        wait: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        export: ExportOption = None,
    ) -> Future[str]:
        """Save all parts, replacing any checkpoint at `path` in one atomic step. Collective.

        Args:
            path: A folder or an fsspec URL.
            step: What `load` will return.
            wait: With False, return once the state is copied to host memory. An error then surfaces at the next
                `save`, `wait`, `load` or `shutdown`.
            storage_options: For the URL's fsspec file system.
            export: True, or a dict of `strategy.export`'s options, to put an export inside the checkpoint.

        Returns:
            A future that gets the location after the commit.

        Raises:
            CheckpointError: The files can't be written, a part differs between ranks, an update is under way, or
                another job has saved a newer checkpoint there since this one began or loaded.
            ConfigError: An argument is malformed.

        Examples:
            >>> handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(4, 2)))
            >>> committed = handle.save("latest", step=3, wait=False)
            >>> handle.wait()
            >>> handle.load(committed.result(), only=["model"])
            3
        """
        return self.save_then(None, path, step, wait=wait, storage_options=storage_options, export=export)

    @spans.CHECKPOINT
    def save_then(
        self,
        after_commit: AfterCommit | None,
        path: Location,
        step: int,
        *,
        wait: bool,
        storage_options: Mapping[str, Any] | None = None,
        export: ExportOption = None,
        fence: Fence | None = None,
        score: float | None = None,
    ) -> Future[str]:
        """`save`, and after its commit `after_commit(comm)` on every rank, on the thread that committed. Collective.

        `path`, `step`, `wait`, `storage_options`, `export` and each `CheckpointError` are those of `save`. A series
        gives its own `fence`, and a `score`.
        """
        comm = self.comm
        comm.roll_call("save")
        self._finish_saves()
        folder, options = together(
            comm, "save", lambda: (open_folder(path, storage_options), ExportOptions.parse(export))
        )
        snapshot = self.capture("save", step, {"wait": bool(wait), "export": options is not None})
        snapshot.header.id, snapshot.header.score = comm.broadcast_object(snapshot.header.id), score
        exporter = (
            Export.of_live_model(comm, "save", self._model_to_export(options), options) if options else None
        )

        def fix_content() -> Save:
            save = Save(
                folder, snapshot, comm.rank, fence or PathFence(folder, self.job.history, self.history)
            )
            if wait:
                # The writing threads don't wait for the caller's stream.
                wait_for_stream(comm.device)
            else:
                snapshot.stage(self._staging.buffers_for(snapshot.files))
            return save

        save = together(comm, "save", fix_content)
        if exporter:
            save.write_export(comm, exporter)
        pending = PendingSave(save, comm, after_commit)
        if wait:
            pending.finish()
        else:
            self.job.background_saves.start(pending)
            self._pending = pending
        return pending.committed

    def capture(self, call: str, step: int, arguments: Mapping[str, Any]) -> Snapshot:
        """This rank's shards, once all ranks are in `call` with the same `step` and `arguments`. Collective.

        Raises:
            CheckpointError: A part can't be stored or differs between ranks, or an update is under way.
        """
        self.refresh()
        for model in self._models():
            model.require_agreed_weights(call)
        parts = {part.name: part for part in self._all_parts()}
        return capture(self.job, parts, call, step, {**arguments, "parts": sorted(self._parts)})

    @spans.CHECKPOINT
    def wait(self) -> None:
        """Wait until a background save is committed. Collective.

        Raises:
            CheckpointError: On every rank, where it failed.
        """
        self.comm.roll_call("wait")
        self._finish_saves()

    def load(
        self,
        path: Location,
        *,
        only: Iterable[str] | None = None,
        strict: bool = True,
        hyperparameters: str = "saved",
        storage_options: Mapping[str, Any] | None = None,
    ) -> int:
        """Restore the parts, the RNG state and the loss scaler, and return the saved step. Collective.

        A failure changes nothing, unless its message says otherwise.

        Args:
            path: A folder or an fsspec URL, saved by any backend at any world size.
            only: Load these parts and nothing else, as in `only=["model"]`.
            strict: With False, load the weights whose names and shapes fit, with their optimizer state, and log
                the rest.
            hyperparameters: With "current", keep the rates, decays and schedules that this job was built with. A
                schedule goes on from the saved step.
            storage_options: For the URL's fsspec file system.

        Raises:
            CheckpointNotFoundError: There is no checkpoint at `path`.
            CheckpointError: It is damaged, or doesn't fit the parts.
        """
        comm = self.comm
        comm.roll_call("load")
        self._finish_saves()
        folder, options = together(
            comm,
            "load",
            lambda: (
                open_folder(path, storage_options),
                LoadOptions(strict=strict, hyperparameters=hyperparameters),
            ),
        )
        in_series = on_coordinator(comm, "load", lambda: find_series_position(folder, loads_all=only is None))
        try:
            loaded = self.load_holding(folder, 0, options, only)
        except CheckpointError as error:
            if not is_foreign(folder):
                raise
            raise type(error)(
                f"{error} It looks like another library's: call handle.load_foreign(path)."
            ) from None
        if only is None:
            self.job.history.paths[folder.identity] = continuing(Position(step=loaded.step), loaded)
        if in_series and in_series.position:
            earlier = self.history.positions.get(in_series.root)
            in_series.position.went_back_to = earlier.went_back_to if earlier else None
            self.history.positions[in_series.root] = continuing(in_series.position, loaded)
        elif in_series:
            self.history.sources.add(in_series.root)
        return loaded.step

    def load_foreign(
        self,
        path: Location,
        *,
        only: Iterable[str] | Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        optional: Container[str] = (),
    ) -> int:
        """Load another library's checkpoint into the parts, and return its step, or 0 where it has none. Collective.

        It reads DeepSpeed's, `torch.distributed.checkpoint`'s, torchtitan's, Accelerate's, `Trainer`'s and
        Lightning's. A failure changes nothing, unless its message says otherwise.

        Args:
            path: Its folder or file, on a disk that all ranks see or at an fsspec URL.
            only: As for `load`. A dict also names each part's entry in the files, as in `only={"model": "ema"}`.
            storage_options: For the URL's fsspec file system.
            optional: The parts that stay as they are where the files lack them.

        Raises:
            CheckpointNotFoundError: There is no such checkpoint at `path`.
            CheckpointError: A file is missing or damaged, a pickle names code, or it lacks or doesn't fit a part.
        """
        self.comm.roll_call("load_foreign")
        self.refresh()
        self._finish_saves()
        folder, parts = together(
            self.comm,
            "load_foreign",
            lambda: (open_folder(path, storage_options), self._select(self.names if only is None else only)),
        )
        with opened(self.comm, folder) as source:
            return load_foreign(self.job, source, parts, only, optional)

    def load_holding(
        self, folder: Folder, seconds: float, options: LoadOptions, only: Iterable[str] | None = None
    ) -> Manifest:
        """`load` from `folder`, whose files other jobs leave in place for up to `seconds`. Collective.

        `options`, `only` and each `CheckpointError` are those of `load`.
        """
        only = list(only) if isinstance(only, Iterator) else only

        def read() -> Manifest:
            return self.load_from(open_together(self.comm, "load", folder), options, only)

        return read_consistently(self.comm, folder, read, seconds)

    def load_from(self, reader: Reader, options: LoadOptions, only: Iterable[str] | None = None) -> Manifest:
        """`load` through the `reader` of a checkpoint or a snapshot. Collective.

        `options`, `only` and each `CheckpointError` are those of `load`.
        """
        self.refresh(reader)
        parts = together(self.comm, "load", lambda: self._select(only))
        names = str([part.name for part in parts])
        self.comm.require_equal("load", "parts", {"parts": names, "options": str(options)})
        for part in parts:
            part.exchange_facts(loads=True)
        loaded = restore(self.job, reader, parts, options)
        if only is None:
            self.history.parent = loaded.id
        if only is None and loaded.lineage:
            self.history.run = loaded.lineage.run
            self.job.history.latest_time = max(self.job.history.latest_time, loaded.lineage.time)
        return loaded

    def refresh(self, reader: Reader | None = None) -> None:
        """Follow changes to the models' parameters, and those that the checkpoint of `reader` shows. Collective."""
        models = self._models() + [
            p.optimizer.model for p in self._parts.values() if isinstance(p, OptimizerPart)
        ]
        for model in models:
            self.job.refresh(model.module)
        if reader:
            unfrozen: dict[nn.Module, set[str]] = {}
            for name, part in self._parts.items():
                if name in reader.manifest.parts and isinstance(part, ModelPart | OptimizerPart):
                    model = part.model if isinstance(part, ModelPart) else part.optimizer.model
                    unfrozen.setdefault(model.module, set()).update(part.trained_since(reader))
            for module, names in unfrozen.items():
                self.job.refresh(module, names)
        if any(self.job.live_model(model.module) not in (model, None) for model in models):
            self._parts = classify(self.job, self._objects)

    def _models(self) -> list[LiveModel]:
        return list(dict.fromkeys(part.model for part in self._parts.values() if isinstance(part, ModelPart)))

    def _finish_saves(self) -> None:
        pending, self._pending = self._pending, None
        self.job.background_saves.finish_one(pending)

    def _all_parts(self) -> list[Part]:
        scaler = ObjectPart(LOSS_SCALER, self.comm, self.job.loss_scaler)
        return [
            *self._parts.values(),
            scaler,
            RngStatePart(RNG_STATE, self.comm, self.job),
        ]

    def _select(self, only: Iterable[str] | None) -> list[Part]:
        if only is None:
            return self._all_parts()
        names = [] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
        if not names:
            raise ConfigError(f"only= takes a list of parts, such as only=['model'], but got {only!r}.")
        for name in names:
            if name not in self._parts:
                raise CheckpointError(f"This handle has no part {name!r}. {suggest(name, self._parts)}")
        return [part for name, part in self._parts.items() if name in names]

    def _model_to_export(self, options: ExportOptions) -> Any:
        part = self._parts.get(options.part)
        if not isinstance(part, ModelPart) or isinstance(part, AveragePart):
            raise ConfigError(
                f"export= needs a prepared model, and this handle has none named {options.part!r}. "
                "Name one with export={'part': NAME}."
            )
        return part.model
