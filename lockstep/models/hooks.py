"""Hooks that watch a model: its gradients, and the order of its passes."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lockstep.errors import LockstepError


def accumulation_node(leaf: torch.Tensor) -> Any:
    """Autograd makes a new one whenever nobody holds the old. It remembers the shape that the leaf had then."""
    return torch.autograd.graph.get_gradient_edge(leaf).node


def forget_accumulation_node(leaf: torch.Tensor) -> None:
    """For a leaf that changes its shape. Autograd drops the node when the type changes, whoever holds it."""
    if leaf.is_floating_point():
        values = leaf.data
        leaf.data = values.new_empty(
            0, dtype=torch.float16 if values.dtype == torch.float64 else torch.float64
        )
        leaf.data = values


class GradientHooks:
    """Sees each gradient just before autograd accumulates it into a parameter, and scales or drops it."""

    def __init__(self, leaves: Sequence[torch.Tensor]) -> None:
        self.leaves = list(leaves)
        # Whether each leaf got a gradient since `forget`, and whether the current pass came by it.
        self.used = [False] * len(leaves)
        self.reached = [False] * len(leaves)
        # The leaves that may get sparse gradients.
        self.sparse: set[int] = set()
        self._factor: float | None = None
        self._has_weight = True
        # Whether other ranks' batches add to the gradients here, as they do to an expert's.
        self.serves_other_ranks = False
        # Called before a leaf gets its second gradient in one pass.
        self.before_repeat: Callable[[], None] | None = None
        self._nodes = [accumulation_node(leaf) for leaf in leaves]
        self._handles = [
            node.register_prehook(functools.partial(self._before_accumulation, index))
            for index, node in enumerate(self._nodes)
        ]

    def after_each(self, callback: Callable[[int], None]) -> None:
        """Call `callback(index)` once a leaf's gradient has been added, or dropped."""
        for index, node in enumerate(self._nodes):
            self._handles.append(node.register_hook(lambda *_, index=index: callback(index)))

    @contextlib.contextmanager
    def open(self, factor: float, has_weight: bool = True) -> Iterator[None]:
        """Let gradients in, times `factor`. At 0, or with no weight, they are dropped: NaN times 0 would be NaN."""
        self.reached = [False] * len(self.leaves)
        before = self._factor, self._has_weight
        self._factor, self._has_weight = factor if has_weight or self.serves_other_ranks else 0.0, has_weight
        try:
            yield
        finally:
            self._factor, self._has_weight = before

    def visit(self, indices: Sequence[int], *others: torch.Tensor) -> None:
        """Run the hooks that an engine has on these leaves and `others`, and add nothing to their gradients."""
        leaves = [*(self.leaves[index] for index in indices), *others]
        frozen = [leaf for leaf in leaves if not leaf.requires_grad]
        for leaf in frozen:
            leaf.requires_grad_(True)
        reached = self.reached
        with self.open(0.0):
            torch.autograd.backward(leaves, [leaf.new_zeros(()).expand(leaf.shape) for leaf in leaves])
        self.reached = reached
        for leaf in frozen:
            leaf.requires_grad_(False)

    def forget(self) -> None:
        self.used = [False] * len(self.used)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._nodes.clear()

    def _before_accumulation(self, index: int, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._factor is None:
            raise LockstepError(
                "A gradient reached a prepared model outside strategy.backward, so it would be neither "
                "weighted nor reduced over ranks. Replace loss.backward() with strategy.backward(loss, model)."
            )
        if self.reached[index] and self.before_repeat:
            self.before_repeat()
        self.reached[index] = True
        if self._factor == 0 or gradients[0] is None:
            return (None,)
        if gradients[0].is_sparse and index not in self.sparse:
            raise LockstepError(
                "Only an nn.Embedding or nn.EmbeddingBag that had sparse=True at prepare may get sparse gradients. "
                "Use such a layer, or sparse=False."
            )
        self.used[index] |= self._has_weight
        return None if self._factor == 1 else (gradients[0] * self._factor,)


class JointHooks(GradientHooks):
    """Those of several engines as one model's. Each member has the places of its leaves among `count` parameters."""

    def __init__(self, count: int, members: dict[GradientHooks, list[int]]) -> None:
        super().__init__([])
        self.leaves = [leaf for member in members for leaf in member.leaves]
        self.used, self.reached = [False] * count, [False] * count
        self._members = members

    @contextlib.contextmanager
    def open(self, factor: float, has_weight: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as opened:
            for member in self._members:
                member.forget()
                opened.enter_context(member.open(factor, has_weight))
            yield
        for member, places in self._members.items():
            for place, used, reached in zip(places, member.used, member.reached, strict=True):
                self.used[place] |= used
                self.reached[place] = reached


class CallOrderChecksum:
    """A checksum of events. Ranks at different blocks of one size would all-gather the wrong weights with no error."""

    def __init__(self) -> None:
        self._checksum = 0

    def note(self, event: str, block: int) -> None:
        self._checksum = zlib.crc32(f"{event} {block}".encode(), self._checksum)

    def take(self) -> int:
        checksum, self._checksum = self._checksum, 0
        return checksum
