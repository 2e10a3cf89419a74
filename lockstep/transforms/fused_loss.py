"""`fused_loss`: a language model's output layer and cross-entropy, in chunks of the labelled positions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.data.host_copies import host_copy
from lockstep.errors import warn
from lockstep.models.kinds import transformers_models
from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches
from lockstep.ranks.mesh import MeshDim
from lockstep.transforms.lazy_logits import LazyLogits
from lockstep.transforms.output_layer import check_output_layer

NO_LOGITS = (
    "With fused_loss=True, a training pass with labels has no logits, but they were used ({}). If that was your code, "
    "call the model without labels or in eval mode. If it was the model's, leave fused_loss out."
)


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
        self,
        sharded_blocks: Sequence[nn.Module],
        loss_factor: Callable[[], float],
        tensor_dim: MeshDim,
        *,
        compiles: bool,
    ) -> None:
        self._sharded_blocks = sharded_blocks
        self._lazy_logits = functools.partial(
            LazyLogits.of, dim=tensor_dim, compiles=compiles, loss_factor=loss_factor, complaint=NO_LOGITS
        )

    def check(self, model: nn.Module) -> None:
        heads = find_heads(model)
        if not heads:
            warn(
                f"fused_loss has no effect on {type(model).__name__}, which holds no transformers language model."
            )
        for head in heads:
            check_output_layer(head, self._sharded_blocks, "fused_loss")

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for head, owners in find_heads(model).items():
            fused = _FusedHead(head, self._lazy_logits)
            patches.replace(head, "forward", torch.compiler.disable(fused.forward))
            for owner in owners:
                position = list(inspect.signature(type(owner).forward).parameters).index("labels") - 1
                patches.wrap(owner, "forward", fused.around, position)


class _FusedHead:
    def __init__(self, head: nn.Module, lazy_logits: Callable[..., LazyLogits]) -> None:
        self._head, self._forward, self._lazy_logits = head, head.forward, lazy_logits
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
        return self._lazy_logits(self._head, self._forward, hidden, labels=host_copy(self._labels))
