"""PyTorch's private names for the code by which a module builds and loads its own state dict."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.patches import Hook, patched

PRE_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")
# Their hooks rename keys or gather shards, and keep no state.
STATELESS = ("torch.distributed.", "torch.nn.utils.")


def builds_own_state_dict(module: nn.Module) -> bool:
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return False
    overrides = any(
        getattr(kind, name) is not getattr(nn.Module, name) for name in ("state_dict", "_save_to_state_dict")
    )
    return overrides or any(map(_is_users, module._state_dict_hooks.values()))


def _is_users(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)
    return not isinstance(hook, Hook) and not str(getattr(hook, "__module__", "")).startswith(STATELESS)


def persistent_buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, each in module.named_modules(remove_duplicate=False):
        for name, buffer in each._buffers.items():
            if buffer is not None and name not in each._non_persistent_buffers_set:
                yield f"{path}.{name}", buffer


@contextlib.contextmanager
def without_weights(module: nn.Module, blank: Callable[[torch.Tensor], nn.Parameter]) -> Iterator[None]:
    """Inside, `blank` stands in for each parameter, and no hook of Lockstep's or an engine's runs."""
    with contextlib.ExitStack() as changes:
        for each in module.modules():
            if isinstance(each, torch.jit.ScriptModule):
                continue
            own = {name: None if p is None else blank(p) for name, p in dict.items(each._parameters)}
            changes.enter_context(patched(each, "_parameters", own))
            for name in PRE_HOOKS:
                hooks = [(key, hook) for key, hook in getattr(each, name).items() if _is_users(hook)]
                changes.enter_context(patched(each, name, collections.OrderedDict(hooks)))
        yield
