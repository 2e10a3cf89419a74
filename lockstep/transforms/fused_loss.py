"""`fused_loss`: a language model's output layer and cross-entropy, in chunks of the labelled positions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from lockstep.data.host_copies import host_copy
from lockstep.errors import ConfigError, warn
from lockstep.internals.torch import forward_pre_hooks, keeps_graph, trained_places
from lockstep.models.kinds import (
    transformers_models,
)
from lockstep.models.transform import ModelTransform
from lockstep.parallel.splits import LAYER_WEIGHTS
from lockstep.patches import Patches
from lockstep.transforms.lazy_logits import LazyLogits, Step

CHUNK_ELEMENTS = 2**23


def rows_in_chunk(vocabulary: int, width: int) -> int:
    """With fewer rows than about the width, adding up the weight's gradient would take most of the time."""
    return max(CHUNK_ELEMENTS // vocabulary, width // 2)


def find_heads(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Each output layer, with the transformers models around it that take labels."""
    heads: dict[nn.Module, list[nn.Module]] = {}
    for module in transformers_models(model):
        head = module.get_output_embeddings()
        if head is not None and "labels" in inspect.signature(type(module).forward).parameters:
            heads.setdefault(head, []).append(module)
    return heads


class FusedLoss(ModelTransform):
    """`loss_factor` is what `backward` will multiply the current batch's mean loss by, at least roughly."""

    def __init__(
        self, sharded_blocks: Sequence[nn.Module], loss_factor: Callable[[], float], *, compiles: bool
    ) -> None:
        self._sharded_blocks, self._loss_factor, self._compiles = sharded_blocks, loss_factor, compiles

    def check(self, model: nn.Module) -> None:
        heads = find_heads(model)
        if not heads:
            warn(
                f"fused_loss has no effect on {type(model).__name__}, which holds no transformers language model."
            )
        if any(module in heads for block in self._sharded_blocks for module in block.modules()):
            raise ConfigError(
                "fused_loss needs the output layer until the pass ends, but fsdp_config shards it by itself. Wrap by "
                "transformer_layer_cls_to_wrap, or leave fused_loss out."
            )
        if any(forward_pre_hooks(module) for head in heads for module in head.modules()):
            raise ConfigError(
                "fused_loss can't run the output layer's forward pre-hooks. Remove them, or leave it out."
            )

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for head, owners in find_heads(model).items():
            fused = _FusedHead(head, self._compiles, self._loss_factor)
            patches.replace(head, "forward", torch.compiler.disable(fused.forward))
            for owner in owners:
                position = list(inspect.signature(type(owner).forward).parameters).index("labels") - 1
                patches.wrap(owner, "forward", fused.around, position)


class _FusedHead:
    def __init__(self, head: nn.Module, compiles: bool, loss_factor: Callable[[], float]) -> None:
        self._head, self._forward, self._loss_factor = head, head.forward, loss_factor
        self._is_linear = type(head) is nn.Linear and "forward" not in vars(head)
        self._loss = torch.compile(_summed_cross_entropy, dynamic=True) if compiles else _summed_cross_entropy
        self._labels: torch.Tensor | None = None

    def around(self, position: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        before = self._labels
        if labels is not None:
            self._labels = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
        try:
            return forward(*args, **kwargs)
        finally:
            self._labels = before

    def forward(self, hidden: torch.Tensor) -> Any:
        if self._labels is None or not self._head.training:
            return self._forward(hidden)
        with torch.no_grad():
            sample = self._forward(hidden.new_zeros(1, hidden.shape[-1]))
        summed = functools.partial(self._summed, sample.shape[-1])
        return LazyLogits(hidden=hidden, sample=sample, summed_loss=summed, labels=host_copy(self._labels))

    def _summed(
        self,
        vocabulary: int,
        hidden: torch.Tensor,
        target: torch.Tensor,
        steps: tuple[Step, ...],
        smoothing: float,
    ) -> torch.Tensor:
        head: Any = self._head
        size = rows_in_chunk(vocabulary, hidden.shape[1])
        is_plain = self._is_linear and head.bias is None and not steps and not smoothing and len(target)
        is_fp32 = hidden.dtype == torch.float32 and not torch.is_autocast_enabled(hidden.device.type)
        chunking = None
        if is_plain and is_fp32 and (options := getattr(nn, "LinearCrossEntropyOptions", None)):
            # PyTorch makes the chunks. By itself, it would either copy the weight's gradient or refuse retain_graph.
            chunking = options(batch_chunk_size=min(size, len(target)), chunking_method=None)
            size = len(target)

        def loss_of(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            if chunking:
                return F.linear_cross_entropy(rows, head.weight, labels, reduction="sum", options=chunking)
            return self._loss(self._forward(rows), labels, steps, smoothing)

        if not torch.is_grad_enabled():
            return torch.stack(list(map(loss_of, hidden.split(size), target.split(size)))).sum()
        places = trained_places(head)
        weights = [table[name] for table, name in places]
        seed = self._loss_factor() / max(len(target), 1)
        total = _InChunks.apply(loss_of, size, seed, places, target, hidden, *weights)
        if total.grad_fn is not None:
            total.grad_fn.metadata[LAYER_WEIGHTS] = len(weights)
        return total


def _summed_cross_entropy(
    logits: torch.Tensor, target: torch.Tensor, steps: tuple[Step, ...], smoothing: float
) -> torch.Tensor:
    for step in steps:
        logits = step(logits)
    return F.cross_entropy(logits.float(), target, reduction="sum", label_smoothing=smoothing)


class _InChunks(torch.autograd.Function):
    """Each chunk is differentiated at once, so that its logits are neither kept nor computed again.

    `seed` is about the gradient that the sum will get, which keeps those of the chunks within fp16's range.
    """

    @staticmethod
    def forward(
        ctx: Any,
        loss_of: Any,
        size: int,
        seed: float,
        places: Any,
        target: torch.Tensor,
        hidden: torch.Tensor,
        *weights: Any,
    ) -> torch.Tensor:
        # Leaves of their own, out of the sight of the engine's gradient hooks.
        leaves = [weight.detach().requires_grad_() for weight in weights]
        total, for_rows = hidden.new_zeros((), dtype=torch.float32), []
        for_weights: list[Any] = [None] * len(weights)
        try:
            for (table, name), leaf in zip(places, leaves, strict=True):
                table[name] = leaf
            for chunk, labels in zip(hidden.split(size), target.split(size), strict=True):
                rows = chunk.detach().requires_grad_()
                # Nothing here is kept, so it is hidden from any checkpointing or offloading around the model.
                with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
                    loss = loss_of(rows, labels)
                own, *others = torch.autograd.grad(
                    loss, [rows, *leaves], torch.full_like(loss, seed), allow_unused=True
                )
                total += loss
                for_rows.append(own)
                for_weights = list(map(_added, for_weights, others))
                del others
        finally:
            for (table, name), weight in zip(places, weights, strict=True):
                table[name] = weight
        ctx.seed = seed
        ctx.save_for_backward(torch.cat(for_rows), *for_weights)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: torch.Tensor) -> Any:
        # The weight's gradient is as large as the output layer, so it is copied only where it may be needed again.
        scale = torch.mul if keeps_graph() else torch.Tensor.mul_
        factor = factor / ctx.seed
        gradients = [each if each is None else scale(each.float(), factor) for each in ctx.saved_tensors]
        return None, None, None, None, None, *gradients


def _added(total: torch.Tensor | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return total
    return gradient.float() if total is None else total.add_(gradient)
