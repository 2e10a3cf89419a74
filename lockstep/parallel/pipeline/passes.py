"""One micro-batch on one stage: its input from the stage before, its output to the next, and their gradients."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd.function import once_differentiable

from lockstep.errors import LockstepError, abridge
from lockstep.parallel.pipeline import p2p
from lockstep.parallel.pipeline.placeholders import PLACEMENT, WEIGHT, Source
from lockstep.ranks.mesh import ParallelMesh
from lockstep.rng import RngState, capture_rng_state, fingerprints, restore_rng_state


class StageDone(BaseException):
    """Ends the user's function on a stage whose blocks have run. No `except Exception` of theirs may catch it."""


@dataclasses.dataclass
class Handover:
    """What a stage knows of the calls so far, its own and those of earlier stages."""

    # The header of each block's output, from which a placeholder is made.
    layouts: dict[Source, Any] = dataclasses.field(default_factory=dict)
    # The outputs that later stages read.
    outputs: dict[Source, p2p.StageMessage] = dataclasses.field(default_factory=dict)
    side_effects: dict[Source, p2p.StageMessage] = dataclasses.field(default_factory=dict)
    # Of the RNGs that the stages so far have drawn from.
    rng_state: RngState = dataclasses.field(default_factory=dict)


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: "StagePass", anchor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
        ctx.owner = owner
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        # At once, so that the stage before need not wait for this one's gradient reduction.
        ctx.owner.return_gradients(list(gradients))
        return None, None, None


class _Sent(torch.autograd.Function):
    """A loss of zero, whose gradients are those that the next stage returns."""

    @staticmethod
    def forward(
        ctx: Any, gradients: list[torch.Tensor], anchor: torch.Tensor, *_: torch.Tensor
    ) -> torch.Tensor:
        ctx.gradients = gradients
        return anchor.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradients, ctx.gradients[:] = list(ctx.gradients), []
        return None, None, *gradients


class StagePass:
    def __init__(
        self, mesh: ParallelMesh, link: p2p.ActivationLink, *, trains: bool, can_be_trial: bool = True
    ) -> None:
        self._onward, self._back = mesh.pipeline_links()
        self._link = link
        self._stage = mesh.pipeline.rank
        self.trains = trains
        # The model that it runs through, and the last of its blocks that was called.
        self.model: object = None
        self.block = -1
        # On all stages but the last, what stands for the loss once the output is sent.
        self.loss: torch.Tensor | None = None
        self.has_received = False
        # The key-value cache that its blocks were given.
        self.cache: Any = None
        # The outputs beside the last block's that later stages are known to read. The model sets it.
        self.wanted: set[Source] = set()
        # In a layer of another stage, whose own result is what counts.
        self.is_in_absent_layer = False
        self.calls: collections.Counter[str] = collections.Counter()
        # Whether all stages meet after it, so that it can be given up and run again with more outputs sent.
        self.is_trial, self.can_be_trial = False, can_be_trial
        self.is_given_up = False
        # What to call before it runs again, last first.
        self.undo: list[Callable[[], object]] = []
        # In training, all stages begin a micro-batch with this one RNG state.
        self._first_rng_state = capture_rng_state(self._onward.device)
        if can_be_trial:
            self.undo.append(functools.partial(restore_rng_state, self._first_rng_state, self._onward.device))
        self._missing: set[Source] = set()
        self._handover = None if self._stage else Handover()
        self._input: Any = None
        # The shape, dtype and device of each gradient for the stage before, and of each from the next.
        self._owed: list[tuple[Any, ...]] = []
        self._due: list[tuple[Any, ...]] = []
        self._gradients: list[torch.Tensor] = []
        self._arriving: p2p.Arrival | None = None
        self._is_in_backward = False
        self._sends: list[Any] = []

    def _anchor(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device=self._onward.device, requires_grad=True)

    def handover(self) -> Handover:
        """On later stages, the first call waits for the stage before."""
        if self._handover is None:
            message, needs_gradient = self._link.receive()
            pairs = list(zip(message.tensors, needs_gradient, strict=True))
            wanted = [tensor for tensor, needs in pairs if needs]
            self._owed = [(each.shape, each.dtype, each.device) for each in wanted]
            # Also where the model's code has turned gradients off around a layer that is not a block.
            with torch.set_grad_enabled(self.trains):
                attached = iter(_Received.apply(self, self._anchor(), wanted) if wanted else ())
            arrived = message.unpack([next(attached) if needs else tensor for tensor, needs in pairs], None)
            self._handover, self._input = arrived or (Handover(), None)
            if arrived is None:
                self.give_up(frozenset())
        return self._handover

    def give_up(self, missing: frozenset[Source]) -> NoReturn:
        """End this pass here and on the later stages, for lack of these outputs."""
        if not self.is_trial:
            raise LockstepError(
                f"This stage of the pipeline now reads {_name(missing)}, which it didn't in the model's "
                "first micro-batch, and so is not sent. Read it in every pass, or have the blocks hand it on."
            )
        self._missing |= missing
        if self._handover is None:
            self._handover = Handover()
            self._link.receive()
        if not self.is_given_up and self._stage < self._onward.size - 1:
            self._sends += self._link.send(p2p.StageMessage.pack(None))
        self.is_given_up = True
        raise StageDone

    def must_run_again(self) -> bool:
        """After a trial, have what any stage missed sent from now on. Collective."""
        if not any(
            theirs for (theirs,) in self._onward.roll_call("a pass through the stages", [self.is_given_up])
        ):
            return False
        self.finish_sending()
        missing = set().union(*self._onward.allgather_object(self._missing))
        if missing <= self.wanted:
            raise LockstepError(
                f"A stage of the pipeline reads {_name(missing)}, which no earlier stage computes in "
                f"the same pass. {PLACEMENT}"
            )
        self.wanted |= missing
        for undo in reversed(self.undo):
            undo()
        return True

    def receive(self) -> Any:
        """What the stage before gave to `send`."""
        drawn = self.handover().rng_state
        value = self._input.open(self.cache)
        self._input, self.has_received = None, True
        if self.trains:
            # This stage draws on from where the one before stopped, as one process would.
            restore_rng_state(self._first_rng_state | drawn, self._onward.device)
        return value

    def send(self, value: Any) -> None:
        if self.trains:
            now = capture_rng_state(self._onward.device)
            before, after = fingerprints(self._first_rng_state), fingerprints(now)
            self.handover().rng_state = {name: now[name] for name in now if before[name] != after[name]}
        message = p2p.StageMessage.pack((self.handover(), p2p.StageMessage.pack(value)))
        self._sends += self._link.send(message)
        outputs = [tensor for tensor in message.tensors if tensor.requires_grad]
        self._due = [(each.shape, each.dtype, each.device) for each in outputs]
        self.loss = _Sent.apply(self._gradients, self._anchor(), *outputs)

    def end_forward(self) -> None:
        """The backward pass holds this object, and needs none of these."""
        self._handover, self.undo = Handover(), []

    def post_receive(self) -> None:
        """For its gradients, which the next stage sends in the order of the micro-batches."""
        blanks = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self._due]
        self._arriving = p2p.Arrival(self._back, blanks, self._stage + 1)

    def before_backward(self) -> None:
        if self._arriving:
            self._gradients += self._arriving.wait()
            self._arriving = None
        self.finish_sending()
        self._is_in_backward = True

    def return_gradients(self, gradients: list[torch.Tensor]) -> None:
        if not self._is_in_backward:
            raise LockstepError(
                "Under a pipeline, only forward_backward's own backward pass can cross from one stage to another. "
                "Return the loss from the function, and take no gradients inside it."
            )
        self._sends += p2p.send_tensors(self._back, gradients, self._stage - 1)
        self._owed = []

    def after_backward(self) -> None:
        """A loss need not depend on the stage's input."""
        self.return_gradients(
            [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in self._owed]
        )
        self.loss = None

    def finish_sending(self) -> None:
        while self._sends:
            self._sends.pop().wait()


def _name(sources: frozenset[Source] | set[Source]) -> str:
    return abridge(
        sorted({f"the {'weight' if n == WEIGHT else 'output of'} {name}" for name, n in sources}), 4
    )
