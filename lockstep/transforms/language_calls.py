"""Calls of transformers models: no needless cache, no look at the device's masks, and a loss that knows its divisor."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep.data.batches import IGNORED_LABEL, to_device
from lockstep.data.counts import count_targets
from lockstep.data.host_copies import host_copy
from lockstep.data.origins import is_as_added, origin_of
from lockstep.internals.torch import swap_compiler
from lockstep.internals.transformers import CACHE_ARGUMENTS, replace_loss, uses_the_standard_loss
from lockstep.models.divisors import Count, find_terms, mark_divisor
from lockstep.models.kinds import (
    transformers_models,
)
from lockstep.models.language_models import has_shifted_labels, has_unshifted_labels
from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches


class LanguageModelCalls(ModelTransform):
    def __init__(self, compiles: bool, *, fuses_loss: bool = False, separates_documents: bool = True) -> None:
        self._compiles = compiles
        self._compiles_loss = compiles and not fuses_loss
        self._separates_documents = separates_documents
        self._is_inside = False

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for module in transformers_models(model):
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            patches.wrap(
                module, "forward", torch.compiler.disable(self._call, recursive=False), module, names
            )
            if self._compiles_loss and module.can_generate() and uses_the_standard_loss(module):
                # Compiled, it never holds the logits or their softmax in fp32.
                replace_loss(module, torch.compile(module.loss_function), patches)

    def _call(
        self, module: Any, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # Under `torch.compile(model)`, only `forward` is to be compiled.
        compiler, was_inside = swap_compiler(None), self._is_inside
        try:
            given = dict(zip(names, args, strict=False)) | kwargs
            with contextlib.ExitStack() as stack:
                if not was_inside and all(given.get(name) is None for name in CACHE_ARGUMENTS):
                    self._is_inside = True
                    changed = stack.enter_context(self._without_waste(module, names, given, bool(compiler)))
                    args = (
                        tuple(changed.pop(n, a) for n, a in zip(names, args, strict=False))
                        + args[len(names) :]
                    )
                    kwargs |= changed
                swap_compiler(compiler)
                try:
                    output = forward(*args, **kwargs)
                finally:
                    swap_compiler(None)
            if given.get("labels") is not None and given.get("num_items_in_batch") is None:
                _mark_own_loss(module, given, output)
            return output
        finally:
            self._is_inside = was_inside
            swap_compiler(compiler)

    @contextlib.contextmanager
    def _without_waste(
        self, module: Any, names: list[str], given: dict[str, Any], is_traced: bool
    ) -> Iterator[dict[str, Any]]:
        """Yields the arguments to change."""
        from lockstep.internals import transformers_attention as internals

        mask, positions = given.get("attention_mask"), _unsliced(given.get("position_ids"))
        has_documents = mask is None and isinstance(positions, torch.Tensor) and positions.ndim == 2
        on_host = host_copy(positions) if has_documents else None
        if has_documents and on_host is None and self._separates_documents:
            on_host = positions.cpu()
        is_packed = None if on_host is None else bool((on_host.diff() != 1).any())
        if positions is None:
            is_packed = False
        changed: dict[str, Any] = {}
        # By default a training pass fills a key-value cache that nobody reads.
        is_unread = module.training and torch.is_grad_enabled() and given.get("use_cache") is None
        is_unread &= module.can_generate() and (self._compiles or given.get("labels") is not None)
        # Only without a cache does transformers keep packed documents apart.
        is_free_to_drop = is_unread and (is_packed is not None or not has_documents)
        if "use_cache" in names and (self._separates_documents if is_packed else is_free_to_drop):
            changed["use_cache"] = False
        is_flash = internals.plain_name(module.config).startswith("flash_attention")
        if (
            is_flash
            and on_host is not None
            and is_packed
            and len(on_host) == 1
            and "cu_seq_lens_q" not in given
        ):
            changed |= to_device(document_lengths(on_host[0]), positions.device)
        if is_traced or not any(getattr(value, "is_cuda", False) for value in given.values()):
            yield changed
            return
        known = host_copy(mask)
        has_padding = None if known is None or known.ndim != 2 else not known.all()
        with internals.told_by_the_host(mask, has_padding=has_padding, is_packed=is_packed):
            yield changed


def document_lengths(positions: torch.Tensor) -> dict[str, Any]:
    """FlashAttention's arguments for one packed row. Without them, each layer reads the positions from the device."""
    (starts,) = (positions.diff() != 1).nonzero(as_tuple=True)
    bounds = torch.tensor([0, *(starts + 1).tolist(), len(positions)], dtype=torch.int32, device="cpu")
    longest = int(bounds.diff().max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _unsliced(tensor: Any) -> Any:
    """Under sequence parallelism, of the whole sequence. None for a field that slicing has added."""
    origin = origin_of(tensor)
    return tensor if origin is None else None if is_as_added(tensor) else origin.full


def _mark_own_loss(module: nn.Module, given: dict[str, Any], output: Any) -> None:
    """It counts for its labels, also where it is compiled or has further terms, such as a router's."""
    loss = output.get("loss") if isinstance(output, Mapping) else output[0] if type(output) is tuple else None
    if not isinstance(loss, torch.Tensor) or loss.ndim or loss.grad_fn is None:
        return
    terms = find_terms(loss)
    labels, shifted = _unsliced(given["labels"]), _unsliced(given.get("shift_labels"))
    is_countable = isinstance(labels, torch.Tensor) and not labels.is_floating_point()
    if terms.divisors:
        mark_divisor(loss, terms.divisors[0])
    elif is_countable and has_shifted_labels(module):
        ignored = given.get("ignore_index", IGNORED_LABEL)
        targets = labels if shifted is None else shifted
        mark_divisor(loss, _count_on_host(targets, shifts=shifted is None, ignore_index=ignored))
    elif is_countable and has_unshifted_labels(module):
        mark_divisor(loss, _count_on_host(labels))


def _count_on_host(labels: torch.Tensor, **options: Any) -> Count:
    """Where only the device has the labels, the count stays there."""
    on_host = host_copy(labels)
    count = count_targets(labels if on_host is None else on_host, **options)
    return int(count) if count.is_cpu else count
