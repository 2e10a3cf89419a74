"""One forward and backward pass on fake tensors, recorded as the memory that it allocates and frees."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.errors import ConfigError, LockstepError
from lockstep.internals.fake_tensors import NEEDS_VALUES, FakeTensor, FakeTensorMode, tracing_as_on_a_gpu
from lockstep.internals.torch import (
    TorchDispatchMode,
    first_argument_is_written,
    is_in_backward_pass,
    own_buffers,
    put_buffer,
    put_parameter,
)
from lockstep.internals.transformers import replace_loss
from lockstep.models.blocks import ShardingUnit, repeated_blocks, split_into_units
from lockstep.models.parameters import COMPUTE_TYPES, ParamInfo, find_params
from lockstep.parallel.splits import Placement
from lockstep.patches import Patches, patched
from lockstep.plan.splitting import Parts, Traffic
from lockstep.plan.workload import JOB, Workload
from lockstep.pytree import tensors_in
from lockstep.rng import CPU
from lockstep.transforms.float8 import multiply_with
from lockstep.transforms.language_calls import LanguageModelCalls
from lockstep.transforms.output_layer import rows_in_chunk
from lockstep.transforms.precision import HalfPrecisionLayers, autocast, widen
from lockstep.transforms.recompute import ActivationCheckpointing

# A result that depends on no weight is really computed up to this size, since models branch on masks and positions.
LARGEST_REAL_BYTES = 2**24


class Event(NamedTuple):
    """A point of the pass at which an engine acts."""

    kind: Literal["block_forward", "backward", "block_backward", "gradient", "traffic", "end"]
    subject: ShardingUnit | ParamInfo | Traffic | None
    # The bytes of activations: the most since the event before, and now.
    peak: int
    live: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
    params: list[ParamInfo]
    # The blocks, and last the rest of the model.
    units: list[ShardingUnit]
    buffer_bytes: int
    events: list[Event]
    block_output_bytes: int
    # The parameters that other ranks hold than the backend's own: spread experts, and those that stages share.
    experts: frozenset[ParamInfo]
    tied: frozenset[ParamInfo] = frozenset()
    # The parameters of which the ranks of a tensor-parallel group hold different slices.
    tensor_parallel: frozenset[ParamInfo]
    # The micro-batches whose activations a pipeline's stage holds at once.
    depth: int = 1

    def without(self, others: Collection[ParamInfo]) -> "Trace":
        """As an engine sees it that doesn't hold `others`. Their gradients' events stay."""
        units = {
            unit: ShardingUnit(block=unit.block, params=[info for info in unit.params if info not in others])
            for unit in self.units
        }
        events = [
            event._replace(subject=units[event.subject]) if isinstance(event.subject, ShardingUnit) else event
            for event in self.events
        ]
        params = [info for info in self.params if info not in others]
        return dataclasses.replace(self, params=params, units=list(units.values()), events=events)


class Allocations(TorchDispatchMode):
    """Counts each storage that an operator creates until it is freed, and keeps large ones fake."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.events: list[Event] = []
        self._fake_mode = fake_mode
        self.block_output_bytes = self._live = self._peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def mark(self, kind: Any, subject: ShardingUnit | ParamInfo | Traffic | None = None) -> None:
        self.events.append(Event(kind, subject, self._peak, self._live))
        self._peak = self._live

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "prim":
            return function(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        if any(isinstance(tensor, FakeTensor) for tensor in inputs):
            result = function(*args, **kwargs)
        else:
            run = functools.partial(function, *args, **kwargs)
            result = (
                run() if inputs and first_argument_is_written(function) else self._real_if_small(run, inputs)
            )
        self._seen.update(tensor.untyped_storage() for tensor in inputs)
        for tensor in tensors_in(result):
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self._peak = max(self._peak, self._live)
        return result

    def _real_if_small(self, run: Callable[[], Any], inputs: list[torch.Tensor]) -> Any:
        largest = max([LARGEST_REAL_BYTES, *(tensor.untyped_storage().nbytes() for tensor in inputs)])
        # The rehearsal has a mode of its own, which takes its fake copies of the inputs with it.
        with contextlib.suppress(*NEEDS_VALUES), FakeTensorMode(allow_non_fake_inputs=True):
            rehearsed = run()
            if any(tensor.untyped_storage().nbytes() > largest for tensor in tensors_in(rehearsed)):
                with self._fake_mode:
                    return run()
        return run()

    def _free(self, size: int) -> None:
        self._live -= size


class Tracer:
    """Takes the workload's model over: its parameters become fake tensors in their compute type."""

    def __init__(
        self,
        workload: Workload,
        precision: str,
        *,
        fused_loss: bool,
        sizes: ParallelSizes,
        devices: int,
        memory: int,
    ) -> None:
        compute = COMPUTE_TYPES[precision]
        self._workload, self._compute, self._fused_loss = workload, compute, fused_loss
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        model = workload.model.train()
        self._blocks = repeated_blocks(model)
        self._buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self._patches = Patches()
        if precision == "fp8":
            multiply_with(_product_with_casts, model, self._patches)
        self.parts = Parts(model, self._blocks, sizes, devices, workload.splitting)
        # By the id of each fake parameter.
        self._placements: dict[int, Placement] = {}
        self._params = self._make_fake(model, workload.optimized)
        self._units = split_into_units(self._params, self._blocks)
        LanguageModelCalls(compiles=False).apply(model, self._patches)
        if compute != torch.float32:
            HalfPrecisionLayers(CPU).apply(model, self._patches)
        if fused_loss:
            _chunk_the_loss(model, self.parts, memory, self._patches)

    def _make_fake(self, model: nn.Module, optimized: set[int]) -> list[ParamInfo]:
        fakes: dict[int, nn.Parameter] = {}
        places = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        for module, name, parameter in places:
            if id(parameter) not in fakes and not nn.parameter.is_lazy(parameter):
                is_trained = parameter.requires_grad and id(parameter) in optimized
                where = self.parts.place(parameter)
                shape = [length for _, length in where.box] or parameter.shape
                fakes[id(parameter)] = fake = nn.Parameter(self._fake(shape, parameter.dtype), is_trained)
                self._placements[id(fake)] = where
            put_parameter(module, name, fakes.get(id(parameter), parameter))
        for module in model.modules():
            for name, buffer in list(own_buffers(module).items()):
                if buffer is not None and (buffer.is_meta or type(buffer) is not torch.Tensor):
                    put_buffer(module, name, self._fake(buffer.shape, buffer.dtype))
        params = find_params(model, {id(fake) for fake in fakes.values()}, self._compute)
        if not any(info.is_trained for info in params):
            raise ConfigError("The optimizer has none of the model's parameters. Build it on that model.")
        for info in params:
            info.put(nn.Parameter(self._fake(info.shape, info.compute_dtype), info.is_trained))
        return params

    def _fake(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._fake_mode:
            return torch.empty(shape, dtype=dtype, device=CPU)

    def trace(self, activation_checkpointing: bool | float | str) -> Trace:
        with Patches() as patches:
            if activation_checkpointing:
                ActivationCheckpointing(activation_checkpointing).apply(self._workload.model, patches)
            return self._trace()

    def _trace(self) -> Trace:
        allocations = Allocations(self._fake_mode)
        reporting = patched(self.parts, "report", functools.partial(allocations.mark, "traffic"))
        try:
            with (
                self._marking(allocations),
                reporting,
                tracing_as_on_a_gpu(),
                torch.enable_grad(),
                allocations,
            ):
                loss = self._workload.loss(self._workload.model, self._workload.batch)
                allocations.mark("backward")
                loss.backward()
                allocations.mark("end")
        except LockstepError:
            raise
        except NEEDS_VALUES as error:
            raise ConfigError(
                f"The model reads the values of its activations ({error}), and a plan has only their shapes. "
                "Give a function that builds it without that step, such as a router's `nonzero` or an `item()`."
            ) from error
        except Exception as error:
            raise ConfigError(
                f"A forward and backward pass without weights raised {type(error).__name__}: {error}. If the "
                f"model takes other inputs than token ids, give a function that returns {JOB}."
            ) from error
        placements = {info: self._placements[id(info.given)] for info in self._params}
        return Trace(
            params=self._params,
            units=self._units,
            buffer_bytes=self._buffer_bytes,
            events=allocations.events,
            block_output_bytes=allocations.block_output_bytes,
            experts=frozenset(info for info, where in placements.items() if where.serves_other_ranks),
            tensor_parallel=frozenset(info for info, where in placements.items() if where.is_tensor_parallel),
        )

    @contextlib.contextmanager
    def _marking(self, allocations: Allocations) -> Iterator[None]:
        # Reentrant checkpointing builds no graph, so the backward pass reaches a block by calling it again.
        without_graph: list[ShardingUnit] = []

        def before_block(unit: ShardingUnit, *_: object) -> None:
            if not is_in_backward_pass():
                allocations.mark("block_forward", unit)
                without_graph.extend([] if torch.is_grad_enabled() else [unit])
            elif unit in without_graph:
                without_graph.remove(unit)
                allocations.mark("block_backward", unit)

        def after_block(unit: ShardingUnit, _: nn.Module, args: Any, output: Any) -> None:
            if is_in_backward_pass():
                return
            for tensor in tensors_in(output):
                if tensor.grad_fn:
                    allocations.block_output_bytes = tensor.nbytes
                    tensor.register_hook(lambda _: allocations.mark("block_backward", unit))
                    break

        def take_gradient(info: ParamInfo, leaf: torch.Tensor) -> None:
            leaf.grad = None
            allocations.mark("gradient", info)

        model = self._workload.model
        patches = Patches()
        patches.wrap(model, "forward", self._forward)
        for unit in self._units:
            if unit.block is not None:
                patches.add_hook(unit.block.register_forward_pre_hook(functools.partial(before_block, unit)))
                patches.add_hook(unit.block.register_forward_hook(functools.partial(after_block, unit)))
        for info in self._params:
            if info.is_trained:
                take = functools.partial(take_gradient, info)
                patches.add_hook(info.current().register_post_accumulate_grad_hook(take))
        with patches:
            yield

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As a prepared model computes: under autocast, with fp32 outputs."""
        with autocast(CPU, self._compute):
            return widen(forward(*args, **kwargs))


def _product_with_casts(left: torch.Tensor, right: torch.Tensor, _: bool) -> torch.Tensor:
    """Allocates what a product in fp8 does: a copy of each operand, which is scaled in fp32 first."""
    copies = [(each.float() * 1).to(torch.float8_e4m3fn) for each in (left, right)]
    result = left @ right
    del copies
    return result


class ChunkedLoss(torch.autograd.Function):
    """Allocates what `fused_loss` does, and returns one logit for each token."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, memory: int) -> torch.Tensor:
        (vocabulary, width), count = weight.shape, hidden.shape[:-1].numel()
        rows = min(rows_in_chunk(vocabulary, width, count, memory), count)
        weight_gradient = torch.empty_like(weight, dtype=torch.float32) if weight.requires_grad else None
        ctx.save_for_backward(torch.empty_like(hidden), weight_gradient)
        ctx.dtype = weight.dtype
        # In half precision, a chunk's logits and their gradient lie beside a copy in fp32, or the weight's gradient.
        logits = weight.new_empty((1 + (weight.itemsize < 4), rows, vocabulary))
        if weight.itemsize < 4:
            logits.new_empty((max(2 * rows, width * weight.requires_grad), vocabulary))
        return hidden.new_empty((*hidden.shape[:-1], 1))

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        return hidden, None if weight is None else weight.to(ctx.dtype), None


def _chunked(head: Any, parts: Parts, memory: int, hidden: torch.Tensor) -> torch.Tensor:
    if len(head.weight) < head.out_features:
        parts.report_split_head(hidden.numel() * head.weight.itemsize)
    return ChunkedLoss.apply(hidden, head.weight, memory)


def _chunk_the_loss(model: nn.Module, parts: Parts, memory: int, patches: Patches) -> None:
    module: Any
    for module in model.modules():
        head = module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None
        if isinstance(head, nn.Linear) and type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")):
            patches.replace(head, "forward", functools.partial(_chunked, head, parts, memory))
            replace_loss(module, lambda logits, *_, **__: logits.float().sum(), patches)
            return
    raise ConfigError(
        f"--fused-loss needs a transformers causal language model, which {type(model).__name__} is not. Leave it out."
    )
