"""Finding a model's repeated blocks: the units of sharding, compiling and activation checkpointing."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from lockstep.config import FsdpSettings
from lockstep.errors import ConfigError, suggest
from lockstep.internals.transformers import no_split_classes
from lockstep.models.parameters import ParamInfo

# These have no forward pass of their own.
HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# A bare layer of a stack is worth a collective of its own from this many elements.
LARGE_LAYER = 2**20


@dataclasses.dataclass(kw_only=True, eq=False)
class ShardingUnit:
    """Parameters that are needed together: one block's, or with `block` None, all the rest."""

    block: nn.Module | None
    params: list[ParamInfo]

    @property
    def numel(self) -> int:
        return sum(info.numel for info in self.params)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of lists and stacks that are alike, or that transformers names as layers."""
    named = {name for module in model.modules() for name in no_split_classes(module)}

    def blocks_among_children(parent: nn.Module) -> list[nn.Module]:
        if not isinstance(parent, nn.ModuleList | nn.Sequential):
            return []
        members = [child for child in parent.children() if count_parameters(child)]
        kinds = Counter(type(child) for child in members)
        return [
            child
            for child in members
            if type(child).__name__ in named or (kinds[type(child)] > 1 and _is_substantial(child))
        ]

    return list(dict.fromkeys(_outermost(model, blocks_among_children)))


def _is_substantial(module: nn.Module) -> bool:
    return any(True for _ in module.children()) or count_parameters(module) >= LARGE_LAYER


def _outermost(parent: nn.Module, choose: Callable[[nn.Module], list[nn.Module]]) -> Iterator[nn.Module]:
    chosen = set(choose(parent))
    for child in parent.children():
        if child in chosen and not isinstance(child, HOLDERS):
            yield child
        else:
            yield from _outermost(child, choose)


def blocks_to_shard(model: nn.Module, settings: FsdpSettings) -> list[nn.Module]:
    """The blocks that an `fsdp_config` asks for. None contains another."""
    if not settings.wrap:
        return []
    if settings.wrap_classes:
        present = {type(module).__name__ for module in model.modules()}
        for name in settings.wrap_classes:
            if name not in present:
                raise ConfigError(
                    f"fsdp_config names the layer class {name!r}, which the model doesn't have. "
                    f"{suggest(name, present)} Without a list of classes, the repeated blocks are found."
                )
        wanted = settings.wrap_classes
        found = _outermost(model, lambda parent: [c for c in parent.children() if type(c).__name__ in wanted])
        return list(dict.fromkeys(found))
    if settings.min_num_params is not None:
        return list(dict.fromkeys(_smallest_of_size(model, settings.min_num_params)))
    return repeated_blocks(model)


def _smallest_of_size(parent: nn.Module, size: int) -> Iterator[nn.Module]:
    for child in parent.children():
        # Attention reads its output layer's weights without calling it.
        inner = [] if isinstance(child, nn.MultiheadAttention) else list(_smallest_of_size(child, size))
        yield from inner
        if not inner and not isinstance(child, HOLDERS) and count_parameters(child) >= max(size, 1):
            yield child


def split_into_units(params: list[ParamInfo], blocks: list[nn.Module]) -> list[ShardingUnit]:
    """One unit for each block, and last one for the rest. Blocks that share a parameter count as the rest."""
    homes: dict[nn.Module, set[nn.Module]] = {}
    for block in blocks:
        for module in block.modules():
            homes.setdefault(module, set()).add(block)
    owners = {
        info: {block for module, _ in info.places for block in homes.get(module) or [None]} for info in params
    }
    sharing = {block for shared in owners.values() if len(shared) > 1 for block in shared}
    units: dict[nn.Module | None, ShardingUnit] = {
        block: ShardingUnit(block=block, params=[]) for block in [*blocks, None]
    }
    for info in params:
        units[None if owners[info] & sharing else owners[info].pop()].params.append(info)
    return [unit for unit in units.values() if unit.params or unit.block is None]


def model_width(params: list[ParamInfo]) -> int:
    """The hidden size, as the commonest shorter side of the model's matrices."""
    sides = Counter(min(info.shape[:2]) for info in params if len(info.shape) > 1)
    return sides.most_common(1)[0][0] if sides else 1
