"""What a block changes beside its output: a list that the blocks share, an attribute, a tensor in place.

The stage that runs the block finds the changes, and later stages make them at the same point of the model's code.
"""

import collections
import contextlib
import itertools
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError
from lockstep.internals.torch import own_buffers, version
from lockstep.internals.transformers import is_cache
from lockstep.parallel.pipeline.placeholders import Placeholder

# How far to look: levels of containers, and members of each.
DEPTH, WIDTH = 4, 256
# Their objects keep caches of weights in their attributes, and nothing that another block reads.
LIBRARIES = ("abc", "bitsandbytes", "builtins", "lockstep", "logging", "peft", "torch", "torchao", "typing")
MODULE_INTERNALS = frozenset(vars(nn.Module()))
SEQUENCES = list | collections.deque
CONTAINERS = SEQUENCES | dict | set
LEAVES = frozenset({bool, float, int, str, type(None)})

# From a block to something that it can reach, by names and keys that are equal on all stages.
Path = tuple[Any, ...]
# How much of a sequence was kept and what followed, a dict's new and deleted keys, or a new value.
Change = tuple[Any, ...]


def _is_users(node: Any) -> bool:
    """By any of its bases, since FSDP gives a block a class of its own."""
    return any(kind.__module__.partition(".")[0] not in LIBRARIES for kind in type(node).__mro__)


def _roots(block: nn.Module, shared: Collection[nn.Module]) -> Iterator[tuple[Path, Any]]:
    for name, module in block.named_modules():
        if module in shared:
            yield from (((name, "buffers", key), buffer) for key, buffer in own_buffers(module).items())
        if _is_users(module):
            yield (name,), module
            if isinstance(forward := type(module).forward, types.FunctionType):
                named = {key: forward.__globals__.get(key) for key in forward.__code__.co_names}
                for key, cell in zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True):
                    with contextlib.suppress(ValueError):
                        named[key] = cell.cell_contents
                yield from (
                    ((name, "globals", key), v) for key, v in named.items() if isinstance(v, CONTAINERS)
                )


class ReachableState:
    """The mutable things that a call of `block` can reach. `shared` are the modules that several stages hold."""

    def __init__(self, block: nn.Module, args: Any, kwargs: Any, shared: Collection[nn.Module]) -> None:
        self._nodes: dict[Path, tuple[Any, Any]] = {}
        self._seen: set[int] = set()
        for key, node in itertools.chain(enumerate(args), kwargs.items()):
            self._visit(("arguments", key), node, DEPTH)
        for path, node in _roots(block, shared):
            self._visit(path, node, DEPTH)

    def _visit(self, path: Path, node: Any, depth: int) -> None:
        if id(node) in self._seen or isinstance(node, nn.Parameter) or is_cache(node):
            return
        self._seen.add(id(node))
        if isinstance(node, torch.Tensor):
            self._nodes[path] = node, _mark_of(node)
            return
        members: Any = ()
        if isinstance(node, SEQUENCES | tuple):
            members = enumerate(node)
        elif not isinstance(node, CONTAINERS):
            is_code = callable(node) and not isinstance(node, nn.Module)
            if (
                is_code
                or isinstance(node, types.ModuleType)
                or not (_is_users(node) and hasattr(node, "__dict__"))
            ):
                return
            node = vars(node)
        if isinstance(node, dict):
            members = (pair for pair in node.items() if pair[0] not in MODULE_INTERNALS)
        if not isinstance(node, tuple):
            self._nodes[path] = node, dict(node) if isinstance(node, dict) else list(node)
        if not depth:
            return
        for key, member in itertools.islice(members, WIDTH):
            if type(member) not in LEAVES:
                self._visit((*path, key), member, depth - 1)

    def take_changes(self) -> dict[Path, Change]:
        """Since this snapshot was taken. It drops all that `restore` doesn't need."""
        found = {path: _change_of(node, before) for path, (node, before) in self._nodes.items()}
        changes = {path: change for path, change in found.items() if change is not None}
        self._keep_containers(changes)
        return changes

    def _keep_containers(self, paths: Collection[Path]) -> None:
        self._nodes = {path: self._nodes[path] for path in paths if not torch.is_tensor(self._nodes[path][0])}

    def apply(self, changes: dict[Path, Change], block: str) -> None:
        """Make the changes that another stage found."""
        for path, change in changes.items():
            node, before = self._nodes.get(path, (None, None))
            if node is None or (isinstance(node, SEQUENCES) and len(before) != change[0]):
                raise LockstepError(
                    f"{block} changes {'.'.join(map(str, path)).strip('.')}, which holds other things on this stage "
                    "of the pipeline than on the stage that runs it. A stage doesn't see what later blocks, or the "
                    "code after them, did in an earlier pass. Create or clear it at the start of the model's forward."
                )
            if isinstance(node, torch.Tensor):
                if not isinstance(node, Placeholder):
                    node.copy_(*change)
            elif isinstance(node, dict):
                node.update(change[0])
                for key in change[1]:
                    node.pop(key, None)
            else:
                _fill(node, [*before[: change[1]], *change[2]])
        self._keep_containers(changes)

    def restore(self) -> None:
        """Put the containers back as they were."""
        for node, before in self._nodes.values():
            if not isinstance(node, torch.Tensor) and _change_of(node, before) is not None:
                _fill(node, before)


def _mark_of(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, Placeholder):
        return None
    # Under inference mode, nothing counts the writes.
    return tensor.clone() if tensor.is_inference() else version(tensor)


def _change_of(node: Any, before: Any) -> Change | None:
    if isinstance(node, torch.Tensor):
        if isinstance(before, torch.Tensor):
            return None if torch.equal(node, before) else (node,)
        return None if before in (None, version(node)) else (node,)
    if isinstance(node, dict):
        new = {key: value for key, value in node.items() if before.get(key, before) is not value}
        # What Lockstep or a library binds to a module stays on its stage.
        new = {
            key: value for key, value in new.items() if not callable(value) and key not in MODULE_INTERNALS
        }
        gone = [key for key in before if key not in node]
        return (new, gone) if new or gone else None
    now = list(node)
    kept = next((n for n, pair in enumerate(zip(before, now, strict=False)) if pair[0] is not pair[1]), None)
    kept = min(len(before), len(now)) if kept is None else kept
    if kept == len(before) == len(now):
        return None
    # A set's order differs between processes.
    kept = 0 if isinstance(node, set) else kept
    return len(before), kept, now[kept:]


def _fill(container: Any, members: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, SEQUENCES) else container.update)(members)
