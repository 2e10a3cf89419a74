"""One model along the mesh's `pipeline` dimension.

The model's code is unchanged. On each stage the earlier blocks hand on what the stage before has sent, and the
call ends where the later blocks would begin. A stage that turns out to read more of an earlier one gives the pass
up, and it runs again with that sent too.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.errors import ConfigError, LockstepError
from lockstep.internals.torch import is_in_backward_pass, own_parameters
from lockstep.internals.transformers import captured_outputs, is_cache
from lockstep.parallel.pipeline import p2p, placeholders
from lockstep.parallel.pipeline.caches import StageCaches
from lockstep.parallel.pipeline.calls import Calls
from lockstep.parallel.pipeline.passes import StageDone, StagePass
from lockstep.parallel.pipeline.schedule import Pipeline
from lockstep.parallel.pipeline.stages import lay_out
from lockstep.parallel.splits import Function, ModelSplit, Placement
from lockstep.patches import Hook, Patches
from lockstep.ranks.agreement import sync_torch_rng_state

ONE_CALL = (
    "Under a pipeline, forward_backward's function makes one call of one model, with gradients, in which each block "
    "runs once and in order. Join several inputs into one batch, compute a reference model's outputs beforehand, "
    "and recompute with activation_checkpointing=True."
)


class PipelineSplit(ModelSplit):
    joins_every_pass = True

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, *, blocks: Sequence[nn.Module], blocks_per_stage: Any
    ) -> None:
        self._model, self._pipeline, self._mesh = model, pipeline, pipeline.mesh
        dim = self._mesh.pipeline
        self._layout = lay_out(model, blocks, dim.size, blocks_per_stage, self._mesh.comm.size)
        self._start, self._stop = self._layout.starts[dim.rank : dim.rank + 2]
        self._caches = StageCaches(self._layout.blocks, range(self._start, self._stop))
        self._stages: dict[int, set[int]] = {}
        for module, stages in self._layout.stages_of.items():
            for parameter in module.parameters(recurse=False):
                self._stages.setdefault(id(parameter), set()).update(stages)
        for name, parameter in model.named_parameters():
            if len(stages := self._stages[id(parameter)]) > 1 and stages != {0, dim.size - 1}:
                raise ConfigError(
                    f"The stages {sorted(stages)} of the pipeline would share {name}, and only the first and the "
                    "last can share a weight. Leave out pipeline_parallel_size."
                )
        self._around_blocks = {m for m in model.modules() if self._layout.blocks[0] in m.modules()}
        self._around_blocks.remove(self._layout.blocks[0])
        # Quantized weights stay, since their layers need their class.
        self._absent = [
            (module, key)
            for module in model.modules()
            for key, parameter in module.named_parameters(recurse=False)
            if dim.rank not in self._stages[id(parameter)] and type(parameter) is nn.Parameter
        ]
        shared = {module for module, stages in self._layout.stages_of.items() if len(stages) > 1}
        self._calls = Calls(model, pipeline, shared, self._start)
        # By whether a pass trains: an evaluation may read more, such as every block's hidden states.
        self._wanted: dict[bool, set[placeholders.Source]] = {True: set(), False: set()}

    def place(self, parameter: torch.Tensor, placement: Placement) -> Placement:
        stages = self._stages[id(parameter)]
        holders = self._mesh.pipeline_ends.comm if len(stages) > 1 else placement.holders
        return dataclasses.replace(placement, is_held=self._mesh.pipeline.rank in stages, holders=holders)

    def buffer_sources(self) -> dict[nn.Module, int]:
        stage_size = self._mesh.comm.size // self._mesh.pipeline.size
        return {module: min(stages) * stage_size for module, stages in self._layout.stages_of.items()}

    def allows_cache(self, module: nn.Module) -> bool:
        return self._caches.serves_generate(module)

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for number, block in enumerate(self._layout.blocks):
            before = _eager_hook(self._before_block, number)
            patches.add_hook(block.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            if number < self._start:
                placeholder = torch.compiler.disable(functools.partial(self._earlier_block, number))
                patches.replace(block, "forward", placeholder)
            elif number < self._stop:
                snapshot = _eager_hook(self._calls.before_own_block)
                patches.add_hook(block.register_forward_pre_hook(snapshot, with_kwargs=True))
                patches.add_hook(
                    block.register_forward_hook(_eager_hook(self._after_block, number), prepend=True)
                )
        for layer in self._layers_within(self._model):
            is_held = all(self._mesh.pipeline.rank in self._stages[id(p)] for p in layer.parameters())
            patches.add_hook(
                layer.register_forward_hook(_eager_hook(self._calls.after_layer, is_held), prepend=True)
            )
            if not is_held:
                patches.add_hook(
                    layer.register_forward_pre_hook(_eager_hook(self._calls.before_absent_layer))
                )
        for module in self._model.modules():
            absent = [
                p for p in module.parameters(False) if self._mesh.pipeline.rank not in self._stages[id(p)]
            ]
            if absent and isinstance(module, nn.Embedding):
                patches.wrap(module, "forward", placeholders.absent_embedding)

    def _layers_within(self, parent: nn.Module) -> dict[nn.Module, None]:
        """The outermost modules with weights of their own, outside the blocks."""
        found: dict[nn.Module, None] = {}
        for child in parent.children():
            if (
                child not in self._around_blocks
                and child not in self._layout.blocks
                and own_parameters(child)
            ):
                found[child] = None
            elif child not in self._layout.blocks:
                found |= self._layers_within(child)
        return found

    def call(self, module: nn.Module, function: Function, enter: Callable[[Function], Any]) -> Any:
        current = self._pipeline.current
        if is_in_backward_pass():
            return enter(function)
        if current is None:
            return self._evaluate(module, function, enter)
        self._begin(current, is_trial=self not in self._pipeline.tried)
        # The engine must see the call end, to follow it in the backward pass.
        output = enter(functools.partial(self._until_done, function, current))
        if current.is_given_up or (current.loss is not None and module in self._around_blocks):
            raise StageDone
        return output

    def _begin(self, current: StagePass, *, is_trial: bool) -> None:
        current.wanted = self._wanted[current.trains]
        if is_trial and current.can_be_trial and not current.is_trial:
            current.is_trial = True
            if self._model.training:
                # Running statistics would count the batch twice.
                for buffer in self._model.buffers():
                    current.undo.append(functools.partial(buffer.data.copy_, buffer.detach().clone()))

    def _evaluate(self, module: nn.Module, function: Function, enter: Callable[[Function], Any]) -> Any:
        """Outside `forward_backward`, the stages take turns and all get the output."""
        comm = self._mesh.pipeline.comm
        sync_torch_rng_state(comm, f"a call of {type(module).__name__}")
        with torch.no_grad():
            if module not in self._around_blocks:
                source = min(self._layout.stages_of[module])
                return p2p.broadcast(comm, enter(function) if comm.rank == source else None, source)
            current = StagePass(self._mesh, self._pipeline.link, trains=False)
            self._begin(current, is_trial=True)
            with self._pipeline.running(current), contextlib.suppress(StageDone):
                output = enter(functools.partial(self._until_done, function, current))
                placeholders.require_values(p2p.StageMessage.pack(output).tensors)
            if current.must_run_again():
                return self._evaluate(module, function, enter)
            if not (current.has_received if self._pipeline.is_last_stage else current.loss is not None):
                raise LockstepError(
                    f"Under a pipeline, a call of {type(module).__name__} must run all of its blocks."
                )
            current.finish_sending()
            return p2p.broadcast(comm, output, comm.size - 1, current.cache)

    def _until_done(self, function: Function, current: StagePass) -> Any:
        try:
            with self._calls.without_weights(self._absent):
                return function()
        except StageDone:
            return current.loss

    def _before_block(self, number: int, block: nn.Module, args: Any, kwargs: Any) -> None:
        current = self._pipeline.current
        if current is None:
            return
        is_new = current.model in (None, self) and number > current.block
        lacks_input = 0 < self._start <= number and not current.has_received
        lacks_output = number >= self._stop and current.loss is None
        if not is_new or lacks_input or lacks_output or (current.trains and not torch.is_grad_enabled()):
            raise LockstepError(ONE_CALL)
        if current.model is None and not current.trains:
            given = [*args, *kwargs.values()]
            current.cache = next(filter(is_cache, given), None)
            if current.cache is not None:
                current.undo.append(self._caches.rewinder(current.cache))
                self._caches.advance(current.cache, next(filter(torch.is_tensor, given)))
        current.model, current.block = self, number
        if number >= self._stop:
            raise StageDone

    def _earlier_block(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        current = self._pipeline.current
        if current is None:
            raise LockstepError(ONE_CALL)
        block = self._layout.blocks[number]
        self._calls.replay_side_effects(current, block, args, kwargs)
        if number < self._start - 1:
            return self._calls.output_of(current, block)
        output, captured = current.receive()
        captured_outputs().update(captured)
        return output

    def _after_block(self, number: int, block: nn.Module, args: Any, output: Any) -> None:
        self._calls.after_own_block(block, args, output)
        current = self._pipeline.current
        if current is not None and number == self._stop - 1 and not self._pipeline.is_last_stage:
            # What transformers records in each block goes along: a balancing loss needs all routers' logits.
            current.send((output, captured_outputs()))


def _eager_hook(function: Callable[..., Any], *first: Any) -> Hook:
    return Hook(torch.compiler.disable(functools.partial(function, *first)))
