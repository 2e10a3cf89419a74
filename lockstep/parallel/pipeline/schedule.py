"""The one-forward-one-backward schedule.

`torch.distributed.pipelining` needs micro-batches of one shape and a model that is cut into stage modules.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.errors import ConfigError
from lockstep.parallel.pipeline import placeholders
from lockstep.parallel.pipeline.p2p import ActivationLink
from lockstep.parallel.pipeline.passes import StageDone, StagePass
from lockstep.patches import patched
from lockstep.ranks.mesh import ParallelMesh
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.rng import ForkedRng, derive_seed, draw_seed

NO_COLLECTIVES = (
    "can't be called inside forward_backward's function under a pipeline: the stages are at different "
    "micro-batches, and only the last gets past the model's call. Call it before or after."
)


class MicroBatch(NamedTuple):
    forward: Callable[[], torch.Tensor]
    # Makes a context in which it is the current batch, with its own RNG state if it has one.
    current: Callable[[], contextlib.AbstractContextManager[None]]
    has_own_rng: bool


class Pipeline:
    """One for each strategy."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self.mesh = mesh
        self.link = ActivationLink(mesh.pipeline_links()[0])
        self.current: StagePass | None = None
        # The models that have been through a training pass, which showed what their stages read.
        self.tried: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_last_stage = mesh.pipeline.rank == mesh.pipeline.size - 1

    def running(self, stage_pass: StagePass) -> contextlib.AbstractContextManager[None]:
        return patched(self, "current", stage_pass)

    def run(
        self,
        batches: Sequence[MicroBatch],
        backward: Callable[[torch.Tensor], None],
    ) -> None:
        """Take the micro-batches through all stages. Collective.

        A stage holds the activations of as many as there are stages from it to the last.
        """
        mesh, comm, count = self.mesh, self.mesh.pipeline.comm, len(batches)
        assert isinstance(mesh.comm, ProcessGroupCommunicator)
        # What the function draws before it calls the model must be the same on all stages.
        is_seeded = all(batch.has_own_rng for batch in batches)
        ((seed,), *_) = comm.roll_call(
            f"forward_backward of {count} micro-batches", [is_seeded or draw_seed()]
        )
        ahead = mesh.pipeline.size - mesh.pipeline.rank - 1
        in_flight: collections.deque[StagePass] = collections.deque()
        done = StagePass(mesh, self.link, trains=True)
        with mesh.comm.inside("forward_backward"), mesh.comm.refusing_roll_calls(NO_COLLECTIVES):
            for turn in range(count + ahead):
                if turn < count:
                    shared = ForkedRng(derive_seed(seed, turn), comm.device)
                    with contextlib.nullcontext() if is_seeded else shared.active(), batches[turn].current():
                        in_flight.append(self._forward(batches[turn].forward, turn))
                # The next turn's receives. Any earlier, their senders could still need a pass of this stage, which
                # NCCL may hold up behind them.
                if mesh.pipeline.rank and turn + 1 < count:
                    self.link.post_receive()
                if ahead and 0 <= turn + 1 - ahead < count:
                    in_flight[turn >= ahead].post_receive()
                if turn >= ahead:
                    earlier, done = done, in_flight.popleft()
                    done.before_backward()
                    with batches[turn - ahead].current():
                        backward(done.loss)  # type: ignore[arg-type]
                    done.after_backward()
                    earlier.finish_sending()
            done.finish_sending()

    def _forward(self, forward: Callable[[], torch.Tensor], number: int) -> StagePass:
        # After the first, the stages are at different micro-batches and can't meet.
        stage_pass = StagePass(self.mesh, self.link, trains=True, can_be_trial=number == 0)
        with self.running(stage_pass), contextlib.suppress(StageDone):
            stage_pass.loss = forward()
            if not (self.is_last_stage and stage_pass.has_received):
                raise ConfigError(
                    "Under a pipeline, forward_backward's function must call the model so that all of its blocks "
                    "run, and return the loss. This one returned without that."
                )
            placeholders.require_values(stage_pass.loss)
        if stage_pass.is_trial and stage_pass.must_run_again():
            return self._forward(forward, number)
        stage_pass.end_forward()
        self.tried.add(stage_pass.model)
        return stage_pass
