"""One micro-batch on one stage: its input from the stage before, its output to the next, and their gradients."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from lockstep.errors import LockstepError
from lockstep.parallel import rng
from lockstep.parallel.pipeline import parcels, stand_ins
from lockstep.randomness import derive_seed
from lockstep.ranks.mesh import ParallelMesh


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
    def __init__(self, mesh: ParallelMesh, *, trains: bool) -> None:
        assert mesh.pipeline_comm is not None
        assert mesh.pipeline_return_comm is not None
        self._onward, self._back = mesh.pipeline_comm, mesh.pipeline_return_comm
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
        self._parcel: parcels.Parcel | None = None
        self._unknown: Any = None
        self._needs_gradient: list[bool] = []
        # The shape, dtype and device of each gradient for the stage before, and of each from the next.
        self._owed: list[tuple[Any, ...]] = []
        self._due: list[tuple[Any, ...]] = []
        self._gradients: list[torch.Tensor] = []
        self._is_in_backward = False
        self._sends: list[Any] = []

    def _anchor(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device=self._onward.device, requires_grad=True)

    def _arrived(self) -> parcels.Parcel:
        if self._parcel is None:
            self._parcel, self._needs_gradient = parcels.receive(self._onward, self._stage - 1)
        return self._parcel

    def unknown_output(self) -> Any:
        """For an earlier block than the last one before this stage. It is taken to be built like that one's."""
        parcel = self._arrived()
        if self._unknown is None:
            self._unknown = [stand_ins.unknown(t, "the output of an earlier block") for t in parcel.tensors]
        return parcel.unpack(self._unknown, self.cache)

    def receive(self) -> Any:
        parcel = self._arrived()
        wanted = [t for t, needs in zip(parcel.tensors, self._needs_gradient, strict=True) if needs]
        self._owed = [(each.shape, each.dtype, each.device) for each in wanted]
        attached = iter(_Received.apply(self, self._anchor(), wanted) if wanted else ())
        pairs = zip(parcel.tensors, self._needs_gradient, strict=True)
        value = parcel.unpack([next(attached) if needs else tensor for tensor, needs in pairs], self.cache)
        self._parcel, self._unknown, self.has_received = None, None, True
        if self.trains:
            # Or else every stage would drop out the same features.
            rng.reseed(derive_seed(rng.draw_seed(), self._stage), self._onward.device)
        return value

    def send(self, value: Any) -> None:
        parcel = parcels.Parcel.pack(value)
        self._sends += parcels.send(self._onward, parcel, self._stage + 1)
        outputs = [tensor for tensor in parcel.tensors if tensor.requires_grad]
        self._due = [(each.shape, each.dtype, each.device) for each in outputs]
        self.loss = _Sent.apply(self._gradients, self._anchor(), *outputs)

    def before_backward(self) -> None:
        blanks = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self._due]
        self._gradients += parcels.receive_tensors(self._back, blanks, self._stage + 1)
        self.finish_sending()
        self._is_in_backward = True

    def return_gradients(self, gradients: list[torch.Tensor]) -> None:
        if not self._is_in_backward:
            raise LockstepError(
                "Under a pipeline, only forward_backward's own backward pass can cross from one stage to another. "
                "Return the loss from the function, and take no gradients inside it."
            )
        self._sends += parcels.send_tensors(self._back, gradients, self._stage - 1)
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
