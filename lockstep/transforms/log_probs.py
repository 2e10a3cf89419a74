"""Each token's log-probability under a causal language model, by the fused loss's mechanism."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from lockstep.data.batches import IGNORED_LABEL, PACKING_FIELDS, to_device
from lockstep.data.host_copies import read_on_host
from lockstep.errors import ConfigError
from lockstep.models.kinds import outermost_transformers_models
from lockstep.patches import Patches
from lockstep.pytree import children
from lockstep.ranks.mesh import MeshDim
from lockstep.transforms.lazy_logits import LazyLogits
from lockstep.transforms.read_positions import Reads, reading
from lockstep.transforms.softmax import Scores

NO_LOGITS = (
    "log_probs holds no whole logits, but the model uses them for more than scaling ({}). If its last linear layer "
    "is not its output layer, give it a get_output_embeddings method."
)
# What a batch may have for the loss or for sampling, and the model is not to see.
WITHHELD = ("labels", "shift_labels", "logits_to_keep", "use_cache", "return_dict")
# transformers takes these through its keyword arguments.
ROW_BOUNDS = (*PACKING_FIELDS, "seq_idx")


def find_output_layer(model: nn.Module) -> nn.Module:
    """That of a transformers model, or else the last linear layer."""
    owner: Any = next(outermost_transformers_models(model), model)
    if getattr(getattr(owner, "config", None), "is_encoder_decoder", False):
        head = None
    elif hasattr(owner, "get_output_embeddings"):
        head = owner.get_output_embeddings()
    else:
        head = next((each for each in reversed(list(model.modules())) if isinstance(each, nn.Linear)), None)
    if head is None:
        raise ConfigError(
            f"log_probs takes a causal language model with an output layer, and {type(model).__name__} is none. "
            "Load it with AutoModelForCausalLM."
        )
    return head


def model_arguments(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `batch` that the model takes beside `input_ids`, such as its mask, positions and images."""
    owner: Any = next(outermost_transformers_models(model), None)
    own = inspect.signature(type(model).forward).parameters
    passes_on = owner is not None and any(each.kind is each.VAR_KEYWORD for each in own.values())
    names = {*own, *inspect.signature(type(owner).forward).parameters, *ROW_BOUNDS} if passes_on else {*own}
    mask = batch.get("attention_mask")
    if mask is not None and "attention_mask" not in names and (read_on_host(mask).long().diff() > 0).any():
        raise ConfigError(
            f"These rows have padding before a token, and {type(model).__name__} takes no attention_mask. Pad them on "
            "the right."
        )
    taken = {name: value for name, value in batch.items() if name in names - {"input_ids", *WITHHELD}}
    return taken | ({"use_cache": False} if "use_cache" in names else {})


def scored_positions(batch: Mapping[str, Any]) -> torch.Tensor:
    """On the host: whether each position predicts a token that is scored."""
    mask, positions, labels = (batch.get(name) for name in ("attention_mask", "position_ids", "labels"))
    is_scored = torch.ones_like(batch["input_ids"][:, 1:], dtype=torch.bool, device="cpu")
    if mask is not None:
        is_real = read_on_host(mask) != 0
        is_scored &= is_real[:, 1:] & is_real[:, :-1]
    elif positions is not None and positions.ndim == 2:
        # Packed rows begin where the positions don't count on.
        is_scored &= read_on_host(positions).diff() == 1
    if labels is not None:
        is_scored &= read_on_host(labels)[:, 1:] != IGNORED_LABEL
    return F.pad(is_scored, (0, 1))


@contextmanager
def without_logits(
    head: nn.Module, dim: MeshDim, is_scored: torch.Tensor, *, compiles: bool
) -> Iterator[None]:
    """Inside, `head` returns `LazyLogits`, which are read only where `is_scored`."""
    lazy = functools.partial(
        LazyLogits.of, head, head.forward, dim=dim, compiles=compiles, complaint=NO_LOGITS
    )
    with Patches() as patches, reading(Reads(positions=is_scored, are_all=True)):
        patches.replace(head, "forward", torch.compiler.disable(lazy))
        yield


@dataclasses.dataclass(frozen=True)
class Targets:
    """The positions that are scored in a batch of `shape`, as flat indices, and the tokens that they predict."""

    shape: torch.Size
    places: torch.Tensor
    tokens: torch.Tensor

    @classmethod
    def of(cls, is_scored: torch.Tensor, predicted: torch.Tensor) -> "Targets":
        """`is_scored` lies on the host."""
        places = to_device(is_scored.flatten().nonzero()[:, 0], predicted.device)
        return cls(is_scored.shape, places, predicted.flatten()[places].long())

    def select(self, output: Any) -> LazyLogits:
        """The model's logits at these positions. A learned prompt may come before them."""
        members = [getattr(output, "logits", output), *(children(output) or {}).values()]
        logits = next((each for each in members if isinstance(each, LazyLogits)), None)
        if logits is None or len(logits.shape) != 3:
            raise ConfigError(NO_LOGITS.format("it returns something else"))
        hidden = logits.hidden[:, -self.shape[1] :].flatten(0, 1).index_select(0, self.places)
        return dataclasses.replace(logits, hidden=hidden)

    def score(self, output: Any, names: Sequence[str], temperature: float) -> Scores:
        logits = self.select(output)
        return self.spread(
            logits.layer.score(logits.hidden, self.tokens, logits.steps, names=names, temperature=temperature)
        )

    def spread(self, scores: Scores) -> Scores:
        """In the batch's shape, with 0 elsewhere."""
        return {
            name: each.new_zeros(self.shape.numel()).index_copy(0, self.places, each).view(self.shape)
            for name, each in scores.items()
        }
