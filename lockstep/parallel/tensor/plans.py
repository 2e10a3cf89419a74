"""Reading a `tp_plan` in transformers' form: which layers are split, how, and whether their sizes allow it."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from lockstep.config.parallel_sizes import sizes_dividing
from lockstep.errors import ConfigError, abridge, suggest
from lockstep.internals.torch import forward_pre_hooks, plain_name
from lockstep.models.kinds import without_peft
from lockstep.models.linear import is_plain_linear, is_transposed

# For each style, the dimension of the weight that it splits.
LINEAR_STYLES = {
    "colwise": 0,
    "colwise_gather_output": 0,
    "packed_colwise": 0,
    "rowwise": 1,
    "rowwise_split_input": 1,
}
EMBEDDING_STYLES = {"embedding_rowwise": 0, "embedding_colwise": 1}
REPLICATED_ON_BOTH_SIDES = ("colwise_gather_output", "rowwise_split_input", *EMBEDDING_STYLES)
SUMS_GRADIENTS = "replicated_with_grad_allreduce"
# These ask for nothing, or for a sum that `PartialGradTracker` or a row-wise layer makes by itself.
REPLICATED_STYLES = ("replicate", "mla_kv_a_proj", "all_reduce")
STYLES = (*LINEAR_STYLES, *EMBEDDING_STYLES, SUMS_GRADIENTS, *REPLICATED_STYLES)
# transformers' other names for them. Lockstep never cuts a head, so its layers are "unit" ones anyway.
SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
}
# These mark a module of experts. It stays replicated, with all that a plan says of its parts.
EXPERT_STYLES = ("moe_tp_experts", "megamoe_experts")

OWN_PLAN = (
    "Pass a plan to prepare, such as tp_plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}, or "
    "tp_plan={} to keep all of this model on each rank."
)


class TensorPlanError(ConfigError):
    """The model needs another `tp_plan`."""


@dataclasses.dataclass(kw_only=True)
class Layer:
    name: str
    style: str
    module: Any
    # What the plan names, which may be an adapter around `module`, and the module that holds that.
    named: nn.Module
    parent: nn.Module

    @property
    def dims(self) -> dict[str, int]:
        """The dimension along which each of its parameters is split."""
        if self.style == SUMS_GRADIENTS:
            return {}
        if self.style in EMBEDDING_STYLES:
            return {"weight": EMBEDDING_STYLES[self.style]}
        dim = LINEAR_STYLES[self.style]
        bias = {"bias": 0} if dim == 0 and self.module.bias is not None else {}
        return {"weight": 1 - dim if is_transposed(self.module) else dim} | bias

    @property
    def width(self) -> int:
        """The full length of what is split. Ask before the weights are."""
        return self.module.weight.shape[self.dims["weight"]] if self.dims else 0

    @property
    def features_attribute(self) -> str | None:
        """Where a linear layer keeps that length, if its `forward` may read it. `nn.Linear`'s doesn't."""
        if self.style not in LINEAR_STYLES or type(self.module).forward is nn.Linear.forward:
            return None
        names = ("nf", "nx") if is_transposed(self.module) else ("out_features", "in_features")
        return names[LINEAR_STYLES[self.style]]


def find_layers(model: nn.Module, plan: Any, blocks: Sequence[nn.Module]) -> list[Layer]:
    """By `plan`, or where that is None, by those of the transformers models in `model`."""
    if plan != {} and _tunes_a_prefix(model):
        raise ConfigError(
            "Prefix tuning hands each attention layer keys and values for all heads, and under tensor parallelism a "
            "rank has only some. Use prompt tuning or LoRA, or leave out tensor_parallel_size."
        )
    if plan is None:
        named = [
            entry
            for part in _transformers_models(model)
            for entry in _matches(part, _in_own_styles(part.tp_plan or {}))
        ]
        inside = {module for block in blocks for module in block.modules()}
        if not any(module in inside and style != "replicate" for _, module, style, _ in named):
            raise TensorPlanError(f"{type(model).__name__} has no tp_plan for its layers. {OWN_PLAN}")
    else:
        named = _given_matches(model, plan)
    layers = [layer for entry in named for layer in _layers_within(*entry)]
    layers = list({layer.module: layer for layer in layers}.values())
    layers = list(map(_checked, layers))
    return layers + list(map(_checked, _tied_layers(model, layers)))


def _tunes_a_prefix(model: nn.Module) -> bool:
    return any(type(module).__name__ == "PrefixEncoder" for module in model.modules())


def _transformers_models(module: Any) -> Iterator[Any]:
    if hasattr(type(module), "tp_plan"):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def _given_matches(model: Any, plan: Any) -> list[tuple[str, nn.Module, str, nn.Module]]:
    if not isinstance(plan, Mapping) or not all(
        isinstance(each, str) for pair in plan.items() for each in pair
    ):
        raise TensorPlanError(
            f"tp_plan maps the names of layers to the names of styles, and {plan!r} doesn't. {OWN_PLAN}"
        )
    root = without_peft(model)
    names = {re.sub(r"\b\d+\b", "*", plain_name(name)) for name, _ in root.named_modules()}
    plan = _in_own_styles(plan)
    for pattern, style in plan.items():
        if not _matches(root, {pattern: style}):
            raise ConfigError(
                f"tp_plan names {pattern!r}, which is no layer of the model. {suggest(pattern, names)}"
            )
    return _matches(root, plan)


def _in_own_styles(plan: Mapping[str, str]) -> dict[str, str]:
    experts = tuple(f"{pattern}." for pattern, style in plan.items() if style in EXPERT_STYLES)
    return {
        pattern: "replicate" if style in EXPERT_STYLES else SYNONYMS.get(style, style)
        for pattern, style in plan.items()
        if not pattern.startswith(experts)
    }


def _matches(root: nn.Module, plan: Mapping[str, str]) -> list[tuple[str, nn.Module, str, nn.Module]]:
    """Each layer's name, the layer, its style and its parent. A `*` stands for one part of a name."""
    found = []
    modules = dict(root.named_modules())
    for pattern, style in plan.items():
        if style not in STYLES:
            raise TensorPlanError(
                f"The tp_plan has the style {style!r} for {pattern}, and Lockstep knows {', '.join(STYLES)}. {OWN_PLAN}"
            )
        matches = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+")).fullmatch
        found += [
            (name, module, style, modules[name.rpartition(".")[0]])
            for name, module in modules.items()
            if name and matches(plain_name(name))
        ]
    return found


def _layers_within(name: str, named: Any, style: str, parent: nn.Module) -> list[Layer]:
    """The layer itself, or what peft has put in its place."""
    modules = [named]
    if style in REPLICATED_STYLES or not any(True for _ in named.parameters()):
        modules = []
    elif style != SUMS_GRADIENTS and hasattr(named, "modules_to_save"):
        modules = [named.original_module, *named.modules_to_save.values()]
    elif style != SUMS_GRADIENTS and hasattr(named, "base_layer"):
        if not hasattr(named, "lora_A") or named.lora_variant:
            raise ConfigError(
                f"Tensor parallelism splits layers with plain LoRA adapters, and {name} has another kind, such as "
                "DoRA. Use LoRA, or leave out tensor_parallel_size."
            )
        # Between an input and an output that are both replicated, the adapter is too.
        outer = {"colwise": named.lora_B, "packed_colwise": named.lora_B, "rowwise": named.lora_A}.get(
            style, {}
        )
        modules = [named.base_layer, *outer.values()]
    return [Layer(name=name, style=style, module=module, named=named, parent=parent) for module in modules]


def _tied_layers(model: nn.Module, layers: list[Layer]) -> list[Layer]:
    """A layer that shares a split weight, and that the plan doesn't name, splits it in the same way."""
    dims: dict[int, int] = {}
    for layer in layers:
        for key, dim in layer.dims.items():
            if dims.setdefault(id(getattr(layer.module, key, layer)), dim) != dim:
                raise ConfigError(
                    f"The tp_plan splits the tied weight of {layer.name} in two ways. Make them agree."
                )
    planned = {(layer.module, key) for layer in layers for key in layer.dims}
    tied = []
    for name, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            if id(parameter) in dims and (module, key) not in planned:
                if key != "weight":
                    raise ConfigError(
                        f"The tp_plan splits {name}.{key} through a tied layer, but {name or 'the model'} uses it "
                        "in full. Leave that layer out of the plan."
                    )
                is_embedding = isinstance(module, nn.Embedding)
                styles = (
                    EMBEDDING_STYLES if is_embedding else ("colwise_gather_output", "rowwise_split_input")
                )
                style = list(styles)[dims[id(parameter)] ^ is_transposed(module)]
                tied.append(Layer(name=name, style=style, module=module, named=module, parent=module))
    return tied


def _checked(layer: Layer) -> Layer:
    module = layer.module
    if layer.style in EMBEDDING_STYLES:
        fits = isinstance(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq
    else:
        fits = is_plain_linear(module)
    has_own_weight = "weight" in dict(module.named_parameters(recurse=False)) and not forward_pre_hooks(
        module
    )
    if layer.style != SUMS_GRADIENTS and not (fits and has_own_weight):
        raise TensorPlanError(
            f"Tensor parallelism can't split {layer.name}, a {type(module).__name__}, as {layer.style!r}: it splits "
            f"plain linear layers and embeddings, which are not quantized or reparametrized. {OWN_PLAN}"
        )
    return layer


def check_sizes(layers: list[Layer], size: int, ranks: int) -> None:
    """No head is cut, and layers that hand on slices are cut evenly. The others need only a row for each rank."""
    counts: dict[str, int] = {}
    for layer in layers:
        if layer.style in ("colwise", "rowwise"):
            heads = _count_heads(layer)
            counts[f"{'heads' if heads else 'features'} of {layer.name}"] = heads or layer.width
        elif layer.style == "packed_colwise":
            counts[f"features in each half of {layer.name}"] = layer.width // 2
        elif layer.dims and layer.width < size:
            counts[f"features of {layer.name}"] = layer.width
    if odd := [f"the {count} {what}" for what, count in counts.items() if count % size]:
        raise ConfigError(
            f"tensor_parallel_size={size} does not divide {abridge(odd, 2)}. On these ranks, this model takes a "
            f"size of {sizes_dividing(ranks, *counts.values())}."
        )


def _count_heads(layer: Layer) -> int | None:
    """In the projection of an attention layer that says how many it has, or how wide they are."""
    facts = vars(layer.parent)
    width = facts.get("head_dim") or facts.get("head_size") or 0
    # A gate may have one feature for each head.
    is_divided = width and layer.width % width == 0 and layer.width != facts.get("num_heads")
    counts = [facts.get("num_heads"), layer.width // width if is_divided else None]
    return math.gcd(*filter(None, counts)) or None
