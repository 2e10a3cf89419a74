"""An exponential moving average of a model's trained weights, sharded over the ranks."""

import contextlib
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.errors import ConfigError, LockstepError, RankMismatchError
from lockstep.internals.torch import lerp_all
from lockstep.models.parameters import ParamInfo
from lockstep.shards import Shard
from lockstep.strategies.training.model import PreparedModel
from lockstep.transfers import wait_for_stream

Decay = float | Callable[[int], float]


class ExponentialAverage:
    """What `strategy.create_ema` returns. Give it to a checkpoint handle as a part. Building it is not collective.

    Attributes:
        decay: A number, or a function of `updates`.
        updates: How often `update` has been called.
    """

    def __init__(self, model: PreparedModel, decay: Decay) -> None:
        self.decay = decay if callable(decay) else _checked(decay)
        self.updates = 0
        self.model = model
        self._comm = model.mesh.comm
        model.require_writable()
        with model.unguarded():
            self.shards_by_param = {info: self._first_average(info) for info in model.trained}
        model.averages.add(self)
        follow = weakref.WeakMethod(self._follow)
        model.extensions.append(lambda again: (method := follow()) and method(again))

    def _follow(self, model: PreparedModel) -> None:
        """The model has been prepared again. What it newly trains starts from its weights. Collective."""
        earlier, self.model = {id(info.parameter): each for info, each in self.shards_by_param.items()}, model
        model.averages.add(self)
        with model.unguarded():
            self.shards_by_param = {info: self._first_average(info) for info in model.trained}
            for info, average in self.shards_by_param.items():
                if (old := earlier.pop(id(info.parameter), None)) and old.shape == average.shape:
                    average.fill_from(self._comm.gather_full(old))

    def _first_average(self, info: ParamInfo) -> Shard:
        """Master weights that all ranks hold whole are split here."""
        master, comm = self.model.engine.masters[info], self._comm
        if master.replicas < comm.size:
            return master.like(master.data.detach().clone())
        chunk = -(-info.numel // comm.size)
        start = min(comm.rank * chunk, info.numel)
        data = master.data.detach().reshape(-1)[start : start + chunk].clone()
        return Shard(shape=info.shape, data=data, start=start, chunk=chunk)

    def _weights(self, info: ParamInfo) -> torch.Tensor:
        """The master weights that this rank averages."""
        master, average = self.model.engine.masters[info], self.shards_by_param[info]
        return master.data.detach().reshape(-1)[average.start - master.start : average.stop - master.start]

    def update(self) -> None:
        """Set the average to `decay * average + (1 - decay) * weights`. Not collective, but all ranks must call it.

        Raises:
            ConfigError: The decay is not from 0 to 1.
            LockstepError: It is called inside `applied`.
        """
        self.model.require_writable()
        decay = _checked(self.decay(self.updates) if callable(self.decay) else self.decay)
        with self.model.unguarded():
            averages = [average.data.view(-1) for average in self.shards_by_param.values()]
            lerp_all(averages, [self._weights(info) for info in self.shards_by_param], 1 - decay)
        self.updates += 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which the model computes and exports with the average. Collective.

        Raises:
            LockstepError: It is entered between `backward` and `step`.
            RankMismatchError: The ranks have called `update` different numbers of times.
        """
        self.model.refresh()
        model = self.model
        model.require_writable()
        if model.guard.editing or model.guard.status.is_mid_update:
            raise LockstepError(
                "ema.applied() can't be used between backward and step, or inside strategy.edit. Move it after them."
            )
        self._comm.roll_call(f"ema.applied(), after {self.updates} calls of ema.update()")
        self._swap()
        model.guard.status.is_averaged = True
        try:
            yield
        except RankMismatchError:
            # The other ranks wait no more, and the model goes on refusing to be trained.
            raise
        except BaseException:
            with contextlib.suppress(RankMismatchError):
                self._take_off()
            raise
        self._take_off()

    def _take_off(self) -> None:
        self._comm.roll_call("the end of ema.applied()")
        self._swap()
        self.model.guard.status.is_averaged = False

    def _swap(self) -> None:
        """Its own inverse, to the bit, and with memory for one tensor."""
        comm, model = self._comm, self.model
        wait_for_stream(comm.device)
        with model.unguarded(), comm.inside("ema.applied()"):
            for info, average in self.shards_by_param.items():
                master, weights = model.engine.masters[info], self._weights(info).clone()
                if master.replicas < comm.size:
                    master.data.detach().copy_(average.data)
                else:
                    master.fill_from(comm.gather_full(average))
                average.data.view(-1).copy_(weights)
        model.publish_update()

    def shards(self) -> dict[str, Shard]:
        """This rank's shard of each average, by its parameter's name. Not collective."""
        self.model.guard.status.require_own_weights()
        return {info.name: average for info, average in self.shards_by_param.items()}


def _checked(decay: Any) -> float:
    is_number = isinstance(decay, numbers.Real) or (isinstance(decay, torch.Tensor) and decay.numel() == 1)
    if isinstance(decay, bool) or not is_number or not 0 <= float(decay) <= 1:
        raise ConfigError(
            f"An average's decay is a number from 0 to 1, not {decay!r}. Call create_ema(model, 0.999), or give a "
            "function from the count of earlier updates to such a number."
        )
    return float(decay)
