"""Taking padded batches apart into samples, and joining samples into other batches, without changing any one's loss."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.data import images
from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.layouts import IDS, Field, Layout, Path, beside, flatten, layout_of, refuse, unflatten

LABELS = ("labels", "shift_labels")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What is known of all the models that may get the batches. The defaults assume nothing."""

    # Moving a row to the left changes nothing, as with rotary positions.
    has_relative_positions: bool = False
    # The output at a position of left padding doesn't depend on other positions.
    isolates_padding: bool = False
    # Its layers compute on the tokens alone, so padding costs next to nothing.
    skips_padding: bool = False
    encodes_and_decodes: bool = False
    # The results depend on the padding of batches that are wider than this, so their rows keep it.
    trims_up_to: float = math.inf
    # Padding may be added up to this width, where that is known.
    most_positions: int | None = None
    pad_token: int = 0
    # By their names in the config, the tokens that stand for images and videos.
    media_tokens: Mapping[str, int | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Sample:
    # Tensors are arrays here, whose pickles are small.
    values: dict[Path, Any]
    media: dict[str, torch.Tensor]
    # That of its longest sequence.
    width: int
    tokens: int
    labels: int


class Span(NamedTuple):
    """Where one sequence of each sample lay in its padded batch."""

    starts: np.ndarray
    stops: np.ndarray
    is_real: np.ndarray

    @property
    def width(self) -> int:
        return self.is_real.shape[-1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitBatch:
    layout: Layout
    samples: list[Sample]
    spans: dict[Path, Span]
    # What each field has at padding, where the batch shows one value.
    fills: dict[Path, Any]
    is_left_padded: bool
    # Whether a label is predicted from left padding.
    reads_padding: bool


def split(batch: Any, traits: ModelTraits) -> SplitBatch:
    """The samples, without the padding that they can do without."""
    leaves = flatten(batch)
    layout = layout_of(leaves, encodes_and_decodes=traits.encodes_and_decodes)
    arrays = {
        path: to_array(leaves[path]) if field.dtype else leaves[path] for path, field in layout.fields.items()
    }
    is_real = {mask: arrays[mask] != 0 for mask in layout.masks}
    trimmed = {mask: _trim(mask, is_real[mask], arrays, traits) for mask in layout.masks}
    spans = {mask: span for mask, (span, _) in trimmed.items()}
    count = len(next(iter(is_real.values())))
    has_media = (IDS,) in leaves and not images.FIELDS.isdisjoint(batch)
    media = images.split(batch, traits.media_tokens) if has_media else [{}] * count
    labels = [arrays[path] for mask in spans if (path := _labels_of(mask, layout))]
    label_counts = sum((each != IGNORED_LABEL).reshape(count, -1).sum(1) for each in labels) + np.zeros(
        count, int
    )
    token_counts = sum(each.reshape(count, -1).sum(1) for each in is_real.values()) + np.zeros(count, int)
    widths = np.max([span.stops - span.starts for span in spans.values()], 0)

    def value(path: Path, field: Field, row: int) -> Any:
        if field.mask is None:
            return arrays[path][row]
        span = spans[field.mask]
        return arrays[path][row][_at(layout, field, span.starts[row], span.stops[row] - field.is_shifted)]

    samples = [
        Sample(
            {path: value(path, field, row) for path, field in layout.fields.items()},
            media[row],
            *(int(each[row]) for each in (widths, token_counts, label_counts)),
        )
        for row in range(count)
    ]
    return SplitBatch(
        layout=layout,
        samples=samples,
        spans=spans,
        fills=_fills(layout, arrays, is_real),
        is_left_padded=not all(each[..., 0].all() for each in is_real.values()),
        reads_padding=any(reads for _, reads in trimmed.values()),
    )


def _at(layout: Layout, field: Field, start: int, stop: int) -> tuple[slice, ...]:
    """The index of some positions in one sample's value."""
    return (*[slice(None)] * len(layout.masks[field.mask or ()]), slice(start, stop))


def _labels_of(mask: Path, layout: Layout) -> Path | None:
    paths = (beside(mask, name) for name in LABELS)
    return next((path for path in paths if layout.fields.get(path, Field()).mask), None)


def _trim(mask: Path, is_real: np.ndarray, arrays: dict[Path, Any], traits: ModelTraits) -> tuple[Span, bool]:
    width = is_real.shape[-1]
    is_needed, reads_padding = is_real.copy(), False
    for name in LABELS:
        labels: Any = arrays.get(beside(mask, name))
        if getattr(labels, "shape", None) != is_real.shape:
            continue
        is_labelled = labels != IGNORED_LABEL
        if (is_labelled & ~is_real).any():
            refuse(f"the padding has {name}, so the loss depends on how much there is. Set those to -100")
        if name == "labels":
            # Each label is predicted from the position before it.
            is_needed[..., :-1] |= is_labelled[..., 1:]
            reads_padding = bool((is_needed & ~is_real).any())
    is_used: Any = is_needed.reshape(len(is_needed), -1, width).any(1)
    starts, stops = is_used.argmax(1), width - is_used[:, ::-1].argmax(1)
    stops[~is_used.any(1)] = 1
    is_read_from_the_left = (is_needed & (is_real.cumsum(-1) == 0)).any()
    if is_read_from_the_left and not traits.isolates_padding and width <= traits.trims_up_to:
        refuse("a row's first token has a label, which would be predicted from left padding. Set it to -100")
    if not traits.has_relative_positions:
        starts[:] = 0
    if width > traits.trims_up_to:
        if traits.trims_up_to and beside(mask, "position_ids") in arrays:
            refuse("the model's rotary frequencies follow each batch's largest position_ids. Drop that field")
        starts[:], stops[:] = 0, width
    return Span(starts, stops, is_real), reads_padding


def _fills(layout: Layout, arrays: dict[Path, Any], is_real: dict[Path, np.ndarray]) -> dict[Path, Any]:
    fills = {}
    for path, field in layout.fields.items():
        if field.mask:
            at_padding = arrays[path][~is_real[field.mask][..., field.is_shifted :]]
            if at_padding.size and (at_padding == at_padding.flat[0]).all():
                fills[path] = at_padding.flat[0]
    return fills


def usual_fills(layout: Layout, pad_token: int) -> dict[Path, Any]:
    """For fields whose padding no batch shows. The others get 0."""
    classes = [
        path
        for path, field in layout.fields.items()
        if field.dtype == torch.int64 and "mask" not in str(path)
    ]
    fills = {
        path: IGNORED_LABEL for path in classes if any(word in str(path[-1]) for word in ("label", "target"))
    }
    return fills | {beside(mask, IDS): pad_token for mask in layout.masks}


def join(samples: Sequence[Sample], like: Any, layout: Layout, fills: Mapping[Path, Any], width: int) -> Any:
    """A batch in the containers of `like`, padded on the right, which moves no token."""
    leaves: dict[Path, Any] = {}
    for path, field in layout.fields.items():
        values = [sample.values[path] for sample in samples]
        if field.mask:
            rows = layout.masks[field.mask]
            shape = (len(samples), *rows, width - field.is_shifted, *field.shape)
            array = np.full(shape, fills.get(path, 0), values[0].dtype)
            for line, value in zip(array, values, strict=True):
                line[_at(layout, field, 0, value.shape[len(rows)])] = value
            leaves[path] = to_tensor(array, field.dtype)
        else:
            leaves[path] = to_tensor(np.array(values), field.dtype) if field.dtype else values
    media = images.join([sample.media for sample in samples])
    return unflatten(like, leaves | layout.constants | {(name,): each for name, each in media.items()})


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so that becomes fp32, which holds it exactly."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: np.ndarray, dtype: torch.dtype | None) -> torch.Tensor:
    return torch.from_numpy(array).to(dtype)
