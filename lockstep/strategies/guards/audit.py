"""Passing one model's unintercepted writes on to its master weights, and keeping what the ranks must compare."""

import contextlib
from collections.abc import Container, Iterator, Mapping

import torch

from lockstep.errors import LockstepError, abridge
from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import outside_torch_functions, storage_id
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import Holding, ParamRecord
from lockstep.strategies.backends.base import Engine
from lockstep.strategies.guards.writes import DataAlias, FormerMemory, WriteWatch, adopt_values, fingerprint


class WriteAudit:
    def __init__(
        self,
        engine: Engine,
        records: Mapping[ParamInfo, ParamRecord],
        former: FormerMemory,
        *,
        may_move: bool,
        on_host: Mapping[ParamInfo, torch.Tensor],
    ) -> None:
        self._engine, self._records, self._on_host = engine, records, on_host
        self.former = former
        # Since the last update: a fingerprint of each weight that was written to, and those whose write was lost.
        self.written: dict[str, torch.Tensor] = {}
        self.lost: dict[str, None] = {}
        # Those that a release left without values, and that nothing has been loaded into.
        self.blank: set[ParamInfo] = set()
        params = engine.plan.params
        self.at_rest = WriteWatch(params, [info.parameter for info in params], may_move=may_move)
        # Aliases that were taken in a pass, of memory that has since been freed or replaced.
        self._outlived: list[DataAlias] = []

    def take_over_aliases(self, earlier: "WriteAudit", params: Mapping[ParamInfo, ParamInfo]) -> None:
        """`params` has this model's parameter for each of the earlier one's."""
        self.former.add(earlier.former)
        for each in (*earlier.at_rest.aliases, *earlier._outlived):
            if (alias := each.alias()) is not None and each.info in params:
                each.info = params[each.info]
                with outside_torch_functions():
                    is_live = storage_id(alias) == storage_id(each.info.parameter)
                (self.at_rest.aliases if is_live else self._outlived).append(each)

    def watch(self, params: list[ParamInfo]) -> WriteWatch:
        """For the tensors that the model holds for `params` until `finish`."""
        return WriteWatch(params, [info.current() for info in params])

    def finish(self, watch: WriteWatch) -> None:
        watch.close()
        for info in watch.take():
            if info in watch.reshaped:
                self.lost[info.name] = None
            else:
                self._absorb(info, watch.tensors[watch.params.index(info)])
        if watch.aliases:
            self._outlived += watch.aliases

    @contextlib.contextmanager
    def watching_compute_copies(self) -> Iterator[None]:
        weights = self._engine.compute_weights
        if not (weights and weights.params):
            yield
            return
        watch = self.watch(weights.params)
        try:
            yield
        finally:
            self.finish(watch)

    def _absorb(self, info: ParamInfo, tensor: torch.Tensor) -> None:
        """`tensor` is what the model computed with. Elements that are unchanged there keep their precision."""
        record, master = self._records[info], self._engine.masters[info]
        if record.box:
            self.lost[info.name] = None
            return
        with outside_torch_functions(), torch.inference_mode(False), torch.no_grad():
            own, values = raw_data(master.data), raw_data(tensor)
            new = master.cut(values).to(own.device)
            own.copy_(torch.where(new == own.to(new.dtype), own, new))
            if record.holding is not Holding.MASTER and tensor is not info.parameter:
                raw_data(info.parameter).copy_(values)
            self.written[info.name] = fingerprint(values)
            if record.holding is not Holding.MASTER:
                record.after_write()
        self.at_rest.forget(info)

    def collect(self, *, through_data_only: bool = False) -> None:
        """Deal with the writes to the model's own parameters."""
        for info in self.at_rest.take_through_data() if through_data_only else self.at_rest.take():
            record = self._records[info]
            self.blank.discard(info)
            if info in self.at_rest.reshaped or (
                record.holding is Holding.SHARD and info.name in self.written
            ):
                continue
            if record.holding is Holding.SHARD or record.box or not record.is_on_this_rank:
                self.lost[info.name] = None
            elif record.holding is Holding.COPY:
                self._absorb(info, info.parameter)
            else:
                with outside_torch_functions():
                    self.written[info.name] = fingerprint(info.parameter)
                if through_data_only:
                    record.after_write()
        if self._outlived:
            self.lost |= {each.info.name: None for each in self._outlived if each.was_written()}
            self._outlived = [each for each in self._outlived if each.alias() is not None]

    def require_values(self) -> None:
        if self.blank:
            self.collect()
        if self.blank:
            raise blank_weights_error(self.blank)

    def replicas(self, *, trained_only: bool) -> dict[str, torch.Tensor]:
        """A fingerprint of each weight that every rank holds whole, and so might change by itself."""
        with outside_torch_functions():
            return {
                info.name: fingerprint(self._values_of(info).to(raw_data(info.parameter).device))
                for info, record in self._records.items()
                if record.is_master and (info.is_trained or not trained_only)
            }

    def even_out(self, names: Container[str]) -> list[str]:
        """Make these replicas equal, and return those that differ by more than rounding. Collective."""
        comm = self._engine.plan.comm
        chosen = [info for info, record in self._records.items() if record.is_master and info.name in names]
        with outside_torch_functions():
            return [info.name for info in chosen if not adopt_values(comm, self._values_of(info), 0)]

    def _values_of(self, info: ParamInfo) -> torch.Tensor:
        return raw_data(self._on_host.get(info, info.parameter))

    def after_update(self) -> None:
        """Lockstep's own writes don't count."""
        self.at_rest.take()
        self.written = {}

    def note_new_values(self, params: list[ParamInfo]) -> None:
        """All ranks have been given the same, which replace whatever was written or lost before."""
        for info in params:
            self.lost.pop(info.name, None)
            self.blank.discard(info)
        self.former.forget(info.name for info in params)


def blank_weights_error(params: set[ParamInfo]) -> LockstepError:
    return LockstepError(
        "This model was released while it was sharded, and has had no weights since "
        f"({abridge(sorted(info.name for info in params))}). Load a checkpoint or a state dict into it."
    )
