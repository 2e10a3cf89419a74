"""A language model's output layer and softmax, a chunk of positions at a time, so that no whole logits are held."""

import contextlib
import dataclasses
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from lockstep.errors import ConfigError
from lockstep.internals.torch import forward_pre_hooks, keeps_graph, own_parameters
from lockstep.parallel.splits import LAYER_WEIGHTS
from lockstep.patches import Hook, patched
from lockstep.ranks.functional import all_reduce_grad
from lockstep.ranks.mesh import MeshDim
from lockstep.rng import capture_torch_rng_state, restore_torch_rng_state, restoring_rng_state
from lockstep.shards import split_sizes
from lockstep.transforms.softmax import Scores, Vocabulary, score_chunk, score_in_cache

# What the model does to the logits after its output layer, such as soft-capping. Each is elementwise.
Step = Callable[[torch.Tensor], torch.Tensor]

CHUNK_ELEMENTS = 2**23
# A chunk takes about ten bytes for each element, and so at most a fiftieth of a GPU.
GPU_BYTES_FOR_ELEMENT = 512
# The rows of a tile in a GPU's matrix product.
GPU_TILE = 128

# The output layers that have been computed in chunks, for telling whether `fused_loss` has had an effect.
chunked_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def rows_in_chunk(vocabulary: int, width: int, rows: int = 0, gpu_memory: int = 0) -> int:
    """With fewer rows than about the width, adding up the weight's gradient would take most of the time.

    A CPU is fastest with small chunks. A GPU takes up to a quarter of the `rows` at once, as its memory allows.
    """
    usual = max(CHUNK_ELEMENTS // vocabulary, width // 2)
    # Ranks that split the vocabulary must agree, and their GPUs may differ a little.
    memory = gpu_memory and 2 ** int(math.log2(gpu_memory))
    on_gpu = min(memory // GPU_BYTES_FOR_ELEMENT // vocabulary, math.ceil(rows / 4))
    return math.ceil(on_gpu / GPU_TILE) * GPU_TILE if on_gpu > max(usual, GPU_TILE) else usual


def check_output_layer(head: nn.Module, sharded_blocks: Sequence[nn.Module], feature: str) -> None:
    if any(head in block.modules() for block in sharded_blocks):
        raise ConfigError(
            f"{feature} needs the output layer until the pass ends, but fsdp_config shards it by itself. Wrap by "
            "transformer_layer_cls_to_wrap."
        )
    if any(not isinstance(hook, Hook) for module in head.modules() for hook in forward_pre_hooks(module)):
        raise ConfigError(f"{feature} can't run the output layer's forward pre-hooks. Remove them.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputLayer:
    """`module` in one call of its model. `forward` is what computes its logits."""

    module: nn.Module
    forward: Callable[[torch.Tensor], torch.Tensor]
    # One position's logits, for their count and type.
    sample: torch.Tensor
    tensor_dim: MeshDim
    compiles: bool

    def score(
        self,
        hidden: torch.Tensor,
        target: torch.Tensor,
        steps: Sequence[Step],
        *,
        names: Collection[str] = (),
        temperature: float = 1.0,
    ) -> Scores:
        """For each row of `hidden`, the log-probability of its `target`, and the scores in `names`."""
        sweep = _Sweep(self, steps, ("log_probs", *names), temperature)
        return dict(zip(sweep.names, sweep.apply(_Recomputed, target, hidden), strict=True))

    def summed_loss(
        self,
        hidden: torch.Tensor,
        target: torch.Tensor,
        steps: Sequence[Step],
        *,
        weight: torch.Tensor,
        factor: float,
        smoothing: float = 0.0,
        names: Collection[str] = (),
    ) -> tuple[torch.Tensor, Scores]:
        """The cross-entropy, summed by each row's `weight`, and the scores in `names` without gradients.

        `factor` is about the gradient that the sum will get, which keeps those of the chunks within fp16's range.
        """
        terms = {"log_probs": (smoothing - 1) * weight}
        if smoothing:
            terms["mean_log_probs"] = -smoothing * weight
        sweep = _Sweep(self, steps, (*terms, *names), 1.0)
        factor = factor if torch.is_grad_enabled() else 0.0
        total, *scores = sweep.apply(_Summed, terms, factor, target, hidden)
        return total, dict(zip(sweep.names, scores, strict=True))


class _Sweep:
    """The chunks of one call. It keeps what a backward pass needs to compute the same logits again."""

    def __init__(
        self, layer: OutputLayer, steps: Sequence[Step], names: Sequence[str], temperature: float
    ) -> None:
        module, self._device = layer.module, layer.sample.device
        self.names = tuple(dict.fromkeys(names))
        # The softmax is in fp32 anyway, and autograd would keep a second copy for the cast.
        steps = steps[:-1] if steps and steps[-1] is torch.Tensor.float else steps
        self._layer, self._steps, self._temperature = layer, tuple(steps), temperature
        self._places = [
            (table, name)
            for table in map(own_parameters, module.modules())
            for name, weight in table.items()
            if weight is not None
        ]
        self._is_linear = _is_plain_linear(module, layer.forward)
        self._vocabulary = Vocabulary(size := layer.sample.shape[-1])
        if self._is_linear and len(own_parameters(module)["weight"]) < size:
            dim = layer.tensor_dim
            self._vocabulary = Vocabulary(size, dim, sum(split_sizes(size, dim.size)[: dim.rank]))
        kind = self._device.type
        self._autocast = functools.partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        # An adapter may have dropout.
        self._rng_state = None if self._is_linear else capture_torch_rng_state(self._device)
        self._score_chunk = _compiled(score_chunk) if layer.compiles else score_chunk
        if kind == "cpu" and not layer.compiles and not self._vocabulary.dim:
            self._score_chunk = score_in_cache
        self._run_steps = _compiled(_run_steps) if layer.compiles and steps else _run_steps

    def apply(self, function: Any, *args: Any) -> tuple[torch.Tensor, ...]:
        """The last of `args` is the hidden states."""
        *others, hidden = args
        if self._vocabulary.dim:
            hidden = all_reduce_grad(hidden, self._vocabulary.dim)
        weights = [table[name] for table, name in self._places]
        outputs = function.apply(self, *others, hidden, *weights)
        if outputs[0].grad_fn is not None:
            outputs[0].grad_fn.metadata[LAYER_WEIGHTS] = len(weights)
        chunked_layers.add(self._layer.module)
        return outputs

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with restoring_rng_state(self._device) if self._rng_state else contextlib.nullcontext():
            if self._rng_state:
                restore_torch_rng_state(self._rng_state, self._device)
            yield

    def run(
        self, target: torch.Tensor, inputs: Sequence[torch.Tensor], seeds: Scores, needs: Sequence[bool]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """The scores. From their gradients `seeds`, also those of `inputs`: the hidden states and the weights."""
        hidden, *weights = inputs
        # Leaves of their own, out of the sight of the engine's gradient hooks. A quantized weight needs its class.
        leaves = [w.detach().requires_grad_() if n else w for w, n in zip(weights, needs[1:], strict=True)]
        if self._is_linear:
            leaves = [leaf.detach().to(self._layer.sample.dtype) for leaf in leaves]
        memory = torch.cuda.get_device_properties(self._device).total_memory if hidden.is_cuda else 0
        slices = self._vocabulary.dim.size if self._vocabulary.dim else 1
        size = rows_in_chunk(-(-self._vocabulary.size // slices), hidden.shape[1], len(hidden), memory)
        found, for_rows = [], []
        for_weights: list[Any] = [None] * len(weights)
        # Nothing here is kept, so it is hidden from any checkpointing or offloading around the model.
        with (
            saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
            torch.autocast(self._device.type, enabled=False),
        ):
            for start in range(0, max(len(hidden), 1), size):
                own = slice(start, start + size)
                rows, own_seeds = hidden[own].detach(), {name: seed[own] for name, seed in seeds.items()}
                with torch.set_grad_enabled(bool(seeds)):
                    raw = self._logits(rows, leaves)
                    logits = self._run_steps(raw.requires_grad_(), self._steps) if self._steps else raw
                # They are overwritten, and autograd may need them.
                spare = logits.detach() if logits.grad_fn is None else logits.detach().clone()
                scores, gradient = self._score_chunk(
                    spare, target[own], self._vocabulary, self._temperature, self.names, own_seeds
                )
                found.append(scores)
                if gradient is not None:
                    if self._steps:
                        (gradient,) = torch.autograd.grad(logits, raw, gradient)
                    for_rows.append(self._differentiate(raw, gradient, rows, leaves, needs[1:], for_weights))
                del raw, logits, spare, gradient
        joined = [torch.cat([scores[name] for scores in found]) for name in self.names]
        return joined, [torch.cat(for_rows) if seeds else None, *for_weights]

    def _logits(self, rows: torch.Tensor, leaves: list[torch.Tensor]) -> torch.Tensor:
        if self._is_linear:
            return F.linear(rows.to(leaves[0].dtype), *leaves)
        before = [table[name] for table, name in self._places]
        try:
            self._put(leaves)
            with self._autocast():
                return self._layer.forward(rows.requires_grad_())
        finally:
            self._put(before)

    def _put(self, weights: list[torch.Tensor]) -> None:
        for (table, name), weight in zip(self._places, weights, strict=True):
            table[name] = weight

    def _differentiate(
        self,
        logits: torch.Tensor,
        gradient: torch.Tensor,
        rows: torch.Tensor,
        leaves: list[torch.Tensor],
        needs: Sequence[bool],
        totals: list[Any],
    ) -> torch.Tensor:
        """Adds the weights' gradients to `totals`, in fp32, and returns that of `rows`."""
        trained = [index for index, is_needed in enumerate(needs) if is_needed]
        if self._is_linear:
            for_rows = gradient @ leaves[0]
            if needs[0] and totals[0] is not None and gradient.dtype == torch.float32:
                # A second copy of the weight's gradient would be larger than the chunk.
                totals[trained.pop(0)].addmm_(gradient.T, rows.float())
            parts = [gradient.sum(0) if index else gradient.T @ rows.to(gradient.dtype) for index in trained]
        else:
            wanted = [rows, *(leaves[index] for index in trained)]
            for_rows, *parts = torch.autograd.grad(logits, wanted, gradient, allow_unused=True)
        for index, part in zip(trained, parts, strict=True):
            if part is not None:
                totals[index] = part.float() if totals[index] is None else totals[index].add_(part)
        return for_rows


def _is_plain_linear(module: Any, forward: Callable[..., Any]) -> bool:
    """Tensor parallelism may have cut its rows."""
    weight = own_parameters(module).get("weight")
    return (
        getattr(inspect.unwrap(forward), "__func__", None) is nn.Linear.forward
        and all(type(each) in (torch.Tensor, nn.Parameter) for each in module.parameters())
        and list(own_parameters(module)) == ["weight", "bias"]
        and weight is not None
        and weight.shape[1] == module.in_features
    )


def _run_steps(logits: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    for step in steps:
        logits = step(logits)
    return logits


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=True)


class _Summed(torch.autograd.Function):
    """The gradient of a sum is known but for one factor, so each chunk is differentiated at once."""

    @staticmethod
    def forward(
        ctx: Any, sweep: _Sweep, terms: Scores, factor: float, target: torch.Tensor, *inputs: torch.Tensor
    ) -> Any:
        needs = ctx.needs_input_grad[4:]
        seeds = {name: term * factor for name, term in terms.items() if factor and any(needs)}
        scores, gradients = sweep.run(target, inputs, seeds, needs)
        ctx.factor = factor
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(*scores)
        return sum((term * score).sum() for term, score in zip(terms.values(), scores, strict=False)), *scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor, *_: object) -> Any:
        # The weight's gradient is as large as the output layer, so it is copied only where it may be needed again.
        scale = torch.mul if keeps_graph() else torch.Tensor.mul_
        factor = gradient / ctx.factor
        scaled = [each if each is None else scale(each.float(), factor) for each in ctx.saved_tensors]
        return None, None, None, None, *scaled


class _Recomputed(torch.autograd.Function):
    """Each score has a gradient of its own, so the backward pass computes each chunk again."""

    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, target: torch.Tensor, *inputs: torch.Tensor) -> Any:
        scores, _ = sweep.run(target, inputs, {}, [False] * len(inputs))
        ctx.sweep = sweep
        ctx.save_for_backward(target, *inputs)
        ctx.set_materialize_grads(False)
        named = zip(sweep.names, scores, strict=True)
        ctx.mark_non_differentiable(*(score for name, score in named if name not in ("log_probs", "entropy")))
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        sweep, (target, *inputs) = ctx.sweep, ctx.saved_tensors
        seeds = {"log_probs": torch.zeros_like(target, dtype=torch.float32)}
        seeds |= {name: each for name, each in zip(sweep.names, gradients, strict=True) if each is not None}
        # Scores without a gradient are not computed again.
        with sweep.again(), patched(sweep, "names", tuple(seeds)):
            return None, None, *sweep.run(target, inputs, seeds, ctx.needs_input_grad[2:])[1]
