"""The handle through which a job saves and loads its parts."""

import datetime
import operator
import secrets
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from lockstep.checkpointing.background import Afterwards, PendingSave, join_writer
from lockstep.checkpointing.export import Export, ExportOption, ExportOptions
from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.checkpointing.foreign.loading import load_foreign
from lockstep.checkpointing.format.faults import together
from lockstep.checkpointing.format.manifest import BLOCK_BYTES, Manifest
from lockstep.checkpointing.format.rereading import read_whole_save
from lockstep.checkpointing.parts import AveragePart, ModelPart, ObjectPart, Part, RngStatePart, classify
from lockstep.checkpointing.parts.live import LiveJob
from lockstep.checkpointing.parts.objects import LOSS_SCALER, RNG_STATE
from lockstep.checkpointing.restore import restore
from lockstep.checkpointing.storage import Location, open_folder
from lockstep.checkpointing.writer import Save, Staging
from lockstep.errors import CheckpointError, ConfigError, RankMismatchError, suggest
from lockstep.ranks.communicator import describe_by_rank, name_ranks
from lockstep.transfers import wait_for_stream
from lockstep.version import __version__


class CheckpointHandle:
    """Named parts of a job, saved and loaded as one. Get it from `strategy.create_checkpoint_handle`.

    Its collective calls fail on all ranks or on none.
    """

    def __init__(self, job: LiveJob, parts: dict[str, object]) -> None:
        self.comm = job.comm
        self.job = job
        self._parts = classify(job, parts)
        self._staging = Staging()
        self._pending: list[PendingSave] = []
        # The job keeps the pending save alive, but not a dropped handle with its model and buffers.
        pending, staging = self._pending, weakref.ref(self._staging)
        job.on_shutdown(lambda: _close(pending, staging()))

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
            CheckpointError: The files can't be written, a part differs between ranks, or an update is under way.
            ConfigError: An argument is malformed.

        Examples:
            >>> handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(4, 2)))
            >>> committed = handle.save("latest", step=3, wait=False)
            >>> handle.wait()
            >>> handle.load(committed.result(), only=["model"])
            3
        """
        return self.save_then(None, path, step, wait=wait, storage_options=storage_options, export=export)

    def save_then(
        self,
        afterwards: Afterwards | None,
        path: Location,
        step: int,
        *,
        wait: bool,
        storage_options: Mapping[str, Any] | None = None,
        export: ExportOption = None,
    ) -> Future[str]:
        """`save`, and after its commit `afterwards(comm)` on every rank, on the thread that committed. Collective.

        `path`, `step`, `wait`, `storage_options`, `export` and each `CheckpointError` are those of `save`.
        """
        comm = self.comm
        rows = comm.roll_call("save", [self.job.is_mid_update()])
        self._settle()
        if busy := [rank for rank, (is_busy,) in enumerate(rows) if is_busy]:
            raise CheckpointError(
                f"save was called between backward and step on {name_ranks(busy)}, and a checkpoint holds no "
                "gradients. Save after strategy.step, or drop them with strategy.zero_grad."
            )
        folder, step, options = together(
            comm,
            "save",
            lambda: (open_folder(path, storage_options), check_step(step), ExportOptions.parse(export)),
        )
        parts = self._all_parts()
        for part in parts:
            part.survey()
        captures = together(comm, "save", lambda: {part.name: part.capture() for part in parts})
        save_id = self._agree(
            {"step": step, "wait": bool(wait), "export": options is not None, "parts": sorted(self._parts)},
            {name: capture.fingerprint for name, capture in captures.items()},
        )
        exporter = (
            Export.of_live_model(comm, "save", self._model_to_export(options), options) if options else None
        )
        items = [item for capture in captures.values() for item in capture.items]
        kinds = {part.name: part.kind for part in parts}

        def fix_content() -> Save:
            save = Save(folder, self._header(save_id, step), kinds, items, comm.rank)
            if not wait:
                save.stage(self._staging)
            else:
                # The writing threads don't wait for the caller's stream.
                wait_for_stream(comm.device)
            return save

        save = together(comm, "save", fix_content)
        if exporter:
            save.begin(comm)
            save.write_export(comm, exporter)
        pending = PendingSave(save, comm, afterwards)
        if wait:
            pending.finish()
        else:
            pending.start()
            self._pending.append(pending)
        return pending.committed

    def wait(self) -> None:
        """Wait until a background save is committed. Collective.

        Raises:
            CheckpointError: On every rank, where it failed.
        """
        self.comm.roll_call("wait")
        self._settle()

    def load(
        self,
        path: Location,
        *,
        only: Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> int:
        """Restore the parts, the RNG state and the loss scaler, and return the saved step. Collective.

        A failure changes nothing, unless its message says otherwise.

        Args:
            path: A folder or an fsspec URL, saved by any backend at any world size.
            only: Load these parts and nothing else, as in `only=["model"]`.
            storage_options: For the URL's fsspec file system.

        Raises:
            CheckpointNotFoundError: There is no checkpoint at `path`.
            CheckpointError: It is damaged, or doesn't fit the parts.
        """
        try:
            return self.load_holding(path, 0, only=only, storage_options=storage_options)
        except CheckpointError as error:
            if not is_foreign(path):
                raise
            raise type(error)(
                f"{error} It looks like another library's: call handle.load_foreign(path)."
            ) from None

    def load_foreign(self, path: Location, *, only: Iterable[str] | None = None) -> int:
        """Load another library's checkpoint into the parts, and return its step, or 0 where it has none. Collective.

        It reads DeepSpeed's, `torch.distributed.checkpoint`'s, Accelerate's, `Trainer`'s and Lightning's, and warns
        of each part that the files lack. A failure changes nothing, unless its message says otherwise.

        Args:
            path: Its folder or file, on a disk that all ranks see.
            only: As for `load`.

        Raises:
            CheckpointNotFoundError: There is no such checkpoint at `path`.
            CheckpointError: A file is missing or damaged, a pickle names code, or it doesn't fit the parts.
        """
        self.comm.roll_call("load_foreign")
        self._settle()
        parts = together(
            self.comm, "load_foreign", lambda: self._select(self.names if only is None else only)
        )
        return load_foreign(self.job, path, parts, wants_all=only is None)

    def load_holding(
        self,
        path: Location,
        seconds: float,
        *,
        only: Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> int:
        """`load`, during which other jobs leave the files in place for up to `seconds`. Collective.

        `path`, `only`, `storage_options` and each `CheckpointError` are those of `load`.
        """
        self.comm.roll_call("load")
        self._settle()
        folder, parts = together(
            self.comm, "load", lambda: (open_folder(path, storage_options), self._select(only))
        )
        self.comm.require_equal("load", "parts", {"parts": str([part.name for part in parts])})
        for part in parts:
            part.survey()
        return read_whole_save(self.comm, folder, lambda: restore(self.job, folder, parts), seconds)

    def _settle(self) -> None:
        join_writer(self.comm)
        _close(self._pending, None)

    def _all_parts(self) -> list[Part]:
        scaler = ObjectPart(LOSS_SCALER, self.comm, self.job.loss_scaler)
        return [
            *self._parts.values(),
            scaler,
            RngStatePart(RNG_STATE, self.comm, self.job.mesh, self.job.seed),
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

    def _agree(self, arguments: dict[str, Any], fingerprints: dict[str, str]) -> str:
        """Check that the ranks save the same thing, and return a fresh name for it."""
        everyone = self.comm.allgather_object((arguments, fingerprints, secrets.token_hex(8)))
        for key in arguments:
            seen = [repr(theirs[key]) for theirs, _, _ in everyone]
            if len(set(seen)) > 1:
                raise RankMismatchError(
                    f"The ranks differ in save's {key} ({describe_by_rank(seen)}). Give every rank the same."
                )
        for name, first in sorted(everyone[0][1].items()):
            if odd := [rank for rank, (_, theirs, _) in enumerate(everyone) if theirs[name] != first]:
                advice = "Give it the same settings on every rank"
                if isinstance(self._parts.get(name), ObjectPart):
                    advice = f"If each rank has its own, pass {name}=lockstep.per_rank(...)"
                raise CheckpointError(
                    f"The state of {name!r} on {name_ranks(odd)} differs from rank 0's, "
                    f"so nothing was saved. {advice}."
                )
        return everyone[0][2]

    def _header(self, save_id: str, step: int) -> Manifest:
        return Manifest(
            id=save_id,
            step=step,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            written_by=f"lockstep {__version__}, torch {torch.__version__}",
            world_size=self.comm.size,
            data_parallel_size=self.job.mesh.data.size,
            seed=torch.initial_seed() if self.job.seed is None else self.job.seed,
            export=None,
            block_size=BLOCK_BYTES,
        )


def check_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= operator.index(step) <= 2**62:
            return operator.index(step)
    except TypeError:
        pass
    raise ConfigError(
        f"A step is a whole number from 0 up, but got {step!r}. Call handle.save(path, "
        "step) or manager.save(step)."
    )


def _close(pending: list[PendingSave], staging: Staging | None) -> None:
    try:
        while pending:
            pending.pop().finish()
    finally:
        if staging:
            staging.release()
