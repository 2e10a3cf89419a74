"""The forward pass of each style of layer, on plain slices of its weights: DeepSpeed takes no DTensors."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import base_of, own_parameters, trained_places
from lockstep.internals.transformers import place_of_wanted_attentions
from lockstep.models.linear import LinearProducts
from lockstep.parallel.splits import box_along
from lockstep.parallel.tensor.overlap import first_column
from lockstep.parallel.tensor.partial_grads import PartialGradTracker
from lockstep.parallel.tensor.plans import Layer
from lockstep.patches import patched
from lockstep.ranks.functional import all_gather, all_reduce, all_reduce_grad, scatter
from lockstep.ranks.mesh import MeshDim
from lockstep.rng import torch_rng_of_rank
from lockstep.shards import split_sizes


class Region:
    """A module with split layers as its children, such as one attention layer."""

    def __init__(
        self,
        module: nn.Module,
        layers: list[Layer],
        tracker: PartialGradTracker,
        dim: MeshDim,
        device: torch.device,
    ) -> None:
        self._module, self._tracker, self._dim, self._device = module, tracker, dim, device
        self._columns = sum(layer.style == "colwise" for layer in layers)
        planned = {id(parameter) for layer in layers for parameter in layer.named.parameters()}
        self.has_other_trained = any(p.requires_grad and id(p) not in planned for p in module.parameters())
        rates = [
            value for name, value in vars(module).items() if "dropout" in name and isinstance(value, float)
        ]
        rates += [child.p for child in module.children() if isinstance(child, nn.Dropout)]
        self._drops_out = any(rates) and any(layer.style == "rowwise" for layer in layers)
        self._entered: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._columns_done = 0
        self._fork = contextlib.ExitStack()

    def forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._entered, self._columns_done = [], 0
        try:
            output = forward(*args, **kwargs)
        finally:
            self._entered = None
            self.leave()
        if self._columns and (place := place_of_wanted_attentions(output, kwargs)):
            return (*output[:place], self._all_heads(output[place]), *output[place + 1 :])
        return output

    def _all_heads(self, own: torch.Tensor) -> torch.Tensor:
        full = all_gather(own, self._dim, 1, [own.shape[1]] * self._dim.size)
        return self._tracker.mark(full, is_split=False)

    def column(
        self, x: torch.Tensor, forward: Callable[[torch.Tensor], Any], products: LinearProducts | None
    ) -> torch.Tensor:
        """Queries, keys and values have one input, whose gradient then takes one all-reduce."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return forward(x)
        for given, entered in self._entered or ():
            if given is x:
                return forward(entered)
        if products and not torch.compiler.is_compiling():
            output, entered = first_column(products, x, self._dim)
        else:
            output = forward(entered := all_reduce_grad(x, self._dim))
        if self._entered is not None:
            self._entered.append((x, entered))
        return output

    def after_column(self) -> None:
        """From the last column-wise layer on, dropout is on each rank's own heads, and must differ."""
        self._columns_done += 1
        is_last = self._entered is not None and self._columns_done == self._columns
        if self._drops_out and self._module.training and is_last:
            self._begin_fork()

    def leave(self) -> None:
        if self._drops_out:
            self._end_fork()

    @torch.compiler.disable
    def _begin_fork(self) -> None:
        self._fork.enter_context(torch_rng_of_rank(self._dim.rank, self._device))

    @torch.compiler.disable
    def _end_fork(self) -> None:
        self._fork.close()


class SplitLayer:
    """Each style is a method, which replaces the layer's `forward` and calls it on this rank's slice."""

    def __init__(self, layer: Layer, region: Region, tracker: PartialGradTracker, dim: MeshDim) -> None:
        self._module: Any = layer.module
        self._name, self._width = layer.name, layer.width
        self._forward = layer.module.forward
        self._products = LinearProducts.of(layer.module)
        self._sizes = split_sizes(layer.width, dim.size)
        self._split_keys, self._features_attribute = list(layer.dims), layer.features_attribute
        self._region, self._tracker, self._dim = region, tracker, dim

    def _linear(self, x: torch.Tensor) -> torch.Tensor:
        """The layer's own matmul, which a transform may have replaced with another kernel."""
        module = self._module
        if self._features_attribute is None:
            output = self._forward(x)
        else:
            with patched(module, self._features_attribute, self._sizes[self._dim.rank]):
                output = self._forward(x)
        self._mark_weights()
        return output

    def _mark_weights(self) -> None:
        self._tracker.mark_weights([getattr(self._module, key) for key in self._split_keys])

    def _linear_without_bias(self, x: torch.Tensor) -> torch.Tensor:
        """Each rank has one term of a sum, to which the bias is added once. Not every layer's class takes None."""
        if self._module.bias is None:
            return self._linear(x)
        parameters = own_parameters(self._module)
        bias, parameters["bias"] = parameters["bias"], torch.zeros_like(self._module.bias)
        try:
            return self._linear(x)
        finally:
            parameters["bias"] = bias

    def _lookup(self, ids: torch.Tensor) -> torch.Tensor:
        found = self._forward(ids)
        self._tracker.mark_weights([self._module.weight])
        return found

    def _require_replicated(self, x: torch.Tensor) -> None:
        # Dynamo would guard on the name, and so compile each block by itself.
        if self._tracker.are_watched:
            self._tracker.require_replicated(x, f"the input of {self._name}")

    def _columns(self, x: torch.Tensor) -> torch.Tensor:
        self._require_replicated(x)
        output = self._region.column(x, self._linear, self._products)
        self._mark_weights()
        return output

    def _begin_split(self, output: torch.Tensor) -> torch.Tensor:
        if not output.requires_grad and torch.is_grad_enabled() and self._region.has_other_trained:
            # Without a node, `PartialGradTracker` could not tell that what follows a frozen layer is split.
            output = output.requires_grad_().clone()
        if self._tracker.are_watched:
            # An in-place operation on a view replaces the view's node, and keeps only its base's.
            self._tracker.mark(base_of(output), is_split=True)
        return self._tracker.mark(output, is_split=True)

    def _rows(self, x: torch.Tensor) -> torch.Tensor:
        # A layer of another kind may have saved its output for the backward pass.
        total = all_reduce(self._linear_without_bias(x), self._dim, overwrite=self._products is not None)
        output = self._tracker.mark(total, is_split=False)
        return output if self._module.bias is None else output + self._module.bias.to(output.dtype)

    def _gathered(self, own: torch.Tensor) -> torch.Tensor:
        return self._tracker.mark(all_gather(own, self._dim, -1, self._sizes), is_split=False)

    def colwise(self, x: torch.Tensor) -> torch.Tensor:
        output = self._begin_split(self._columns(x))
        self._region.after_column()
        return output

    def colwise_gather_output(self, x: torch.Tensor) -> torch.Tensor:
        return self._gathered(self._columns(x))

    def packed_colwise(self, x: torch.Tensor) -> torch.Tensor:
        """A slice of each half. The weights' own slice is one box, as a checkpoint needs, so outputs are exchanged."""
        halves = self.colwise_gather_output(x).unflatten(-1, (2, -1))
        return self._begin_split(scatter(halves, self._dim, -1).flatten(-2))

    def rowwise(self, x: torch.Tensor) -> torch.Tensor:
        self._region.leave()
        self._tracker.sum_entries(x, self._name)
        return self._rows(x)

    def rowwise_split_input(self, x: torch.Tensor) -> torch.Tensor:
        self._require_replicated(x)
        return self._rows(scatter(x, self._dim, -1))

    def embedding_rowwise(self, ids: torch.Tensor) -> torch.Tensor:
        ((start, count),) = box_along((self._width,), 0, self._dim.rank, self._dim.size)
        # An id outside the vocabulary stays out of range, and fails as in plain PyTorch.
        is_foreign = ((ids < start) | (ids >= start + count)) & (ids >= 0) & (ids < self._width)
        padding = self._module.padding_idx
        own_padding = padding - start if padding is not None and 0 <= padding - start < count else None
        with patched(self._module, "padding_idx", own_padding):
            found = self._lookup((ids - start).masked_fill(is_foreign, 0))
        total = all_reduce(found.masked_fill(is_foreign.unsqueeze(-1), 0), self._dim, overwrite=True)
        return self._tracker.mark(total, is_split=False)

    def embedding_colwise(self, ids: torch.Tensor) -> torch.Tensor:
        return self._gathered(self._lookup(ids))

    def replicated_with_grad_allreduce(self, *args: Any, **kwargs: Any) -> Any:
        """A layer inside a split region, such as a norm over each head."""
        places = [(table, name, table[name]) for table, name in trained_places(self._module)]
        for table, name, weight in places:
            table[name] = self._tracker.mark(all_reduce_grad(weight, self._dim), is_split=True)
        try:
            return self._forward(*args, **kwargs)
        finally:
            for table, name, weight in places:
                table[name] = weight
