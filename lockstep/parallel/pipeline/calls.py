"""The calls of one model's blocks and other layers: recorded where they run, and replayed on later stages."""

import contextlib
import pickle
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError, abridge
from lockstep.internals.torch import is_in_backward_pass, outside_subclasses, own_parameters, put_parameter
from lockstep.parallel.pipeline import placeholders
from lockstep.parallel.pipeline.p2p import StageMessage, TensorSpec
from lockstep.parallel.pipeline.passes import StagePass
from lockstep.parallel.pipeline.placeholders import Source
from lockstep.parallel.pipeline.schedule import Pipeline
from lockstep.parallel.pipeline.side_effects import ReachableState


class Calls:
    """`shared` are the modules inside blocks that several stages hold. `first` is this stage's first block."""

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, shared: Collection[nn.Module], first: int
    ) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._pipeline, self._shared, self._first = pipeline, shared, first
        self._snapshot: ReachableState | None = None
        self._weights: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def before_own_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        current = self._pipeline.current
        if current is not None and (current.is_trial or not self._pipeline.is_last_stage):
            self._snapshot = self._take_snapshot(current, block, args, kwargs)

    def after_own_block(self, block: nn.Module, args: Any, output: Any) -> None:
        current, snapshot, self._snapshot = self._pipeline.current, self._snapshot, None
        changes = snapshot.take_changes() if snapshot else {}
        if current is None or self._pipeline.is_last_stage:
            return
        source, handover = (self._names[block], 0), current.handover()
        message = _pack(output, source)
        handover.layouts[source] = message.header()
        if source in current.wanted:
            handover.outputs[source] = message.copy()
        if changes:
            handover.side_effects[source] = _pack(changes, source).copy()

    def replay_side_effects(self, current: StagePass, block: nn.Module, args: Any, kwargs: Any) -> None:
        name = self._names[block]
        if changes := current.handover().side_effects.get((name, 0)):
            self._take_snapshot(current, block, args, kwargs).apply(changes.copy().open(current.cache), name)

    def output_of(self, current: StagePass, block: nn.Module) -> Any:
        """Of an earlier stage's block: what was sent, or else a placeholder."""
        source, handover = (self._names[block], 0), current.handover()
        if source in handover.outputs:
            return handover.outputs[source].copy().open(current.cache)
        outline, facts = handover.layouts[source]
        device, what = self._pipeline.mesh.comm.device, f"the output of {source[0]}"
        blanks = [
            placeholders.unknown(spec.shape, spec.dtype, "cpu" if spec.is_on_host else device, what)
            for spec in (TensorSpec(*each) for each in facts)
        ]
        return StageMessage(outline, placeholders.mark(blanks, frozenset([source]), self._read)).open(
            current.cache
        )

    def before_absent_layer(self, *_: object) -> None:
        if self._pipeline.current is not None:
            self._pipeline.current.is_in_absent_layer = True

    @contextlib.contextmanager
    def without_weights(self, absent: Sequence[tuple[nn.Module, str]]) -> Iterator[None]:
        """Placeholders for these weights of other stages, so that code which reads one directly is found out."""
        weights = [own_parameters(module)[key] for module, key in absent]
        for (module, key), weight in zip(absent, weights, strict=True):
            if (module, key) not in self._weights:
                source = f"{self._names[module]}.{key}".lstrip("."), placeholders.WEIGHT
                with outside_subclasses(), torch.inference_mode(False):
                    blank = placeholders.mark(weight.detach(), frozenset([source]), self._read)
                self._weights[module, key] = blank
            put_parameter(module, key, self._weights[module, key])
        try:
            yield
        finally:
            for (module, key), weight in zip(absent, weights, strict=True):
                put_parameter(module, key, weight)

    def after_layer(self, is_held: bool, layer: nn.Module, args: Any, output: Any) -> Any:
        """For a layer with weights outside the blocks, such as an embedding."""
        current = self._pipeline.current
        if current is None:
            return None
        name, current.is_in_absent_layer = self._names[layer], False
        source = name, current.calls[name]
        current.calls[name] += 1
        if source in current.wanted:
            outputs = current.handover().outputs
            if source in outputs and not is_held:
                return outputs[source].copy().open(current.cache)
            if source not in outputs and is_held and not self._pipeline.is_last_stage:
                outputs[source] = _pack(output, source).copy()
        return None if is_held else placeholders.mark(output, frozenset([source]), self._read)

    def _take_snapshot(self, current: StagePass, block: nn.Module, args: Any, kwargs: Any) -> ReachableState:
        snapshot = ReachableState(block, args, kwargs, self._shared)
        if current.is_trial:
            current.undo.append(snapshot.restore)
        return snapshot

    def _read(self, sources: frozenset[Source], is_final: bool) -> None:
        """Until this stage's input has arrived, most of what the model computes is thrown away."""
        current = self._pipeline.current
        if current is None:
            if is_final and not is_in_backward_pass():
                raise LockstepError(
                    f"This comes from {abridge(sorted({name for name, _ in sources}), 4)}, which another stage of the "
                    "pipeline ran. Have the model return it, or read it inside forward_backward's function."
                )
        elif current.is_in_absent_layer:
            return
        elif current.loss is None and (is_final or current.has_received or current.block >= self._first):
            current.give_up(sources)


def _pack(value: Any, source: Source) -> StageMessage:
    try:
        return StageMessage.pack(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise LockstepError(
            f"What {source[0]} returns or stores must be sent to the next stage of the pipeline, and can't be "
            f"pickled: {error}"
        ) from error
