"""Noticing that a prepared model has gained, lost or moved a parameter."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.internals.torch import own_modules, own_parameters, plain_name
from lockstep.models.parameters import ParamInfo
from lockstep.patches import Patches


class Structure:
    def __init__(self, model: nn.Module, params: Sequence[ParamInfo], patches: Patches) -> None:
        self._model = model
        self._owners = {id(module) for info in params for module, _ in info.places}
        self._registered = WeakIdKeyDictionary()
        patches.add_hook(register_module_parameter_registration_hook(self._on_registration))
        self._params = params
        self._note()

    def _on_registration(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and id(module) in self._owners:
            self._registered[parameter] = True

    def has_guests(self) -> bool:
        """Whether other tensors stand in for parameters for the length of a call, as `functional_call` puts them."""
        if list(map(id, self._current_members())) == self._ids:
            return False
        current = [info.current() for info in self._params]
        pairs = zip(self._params, current, strict=True)
        return any(
            now is not None and now is not info.parameter and now not in self._registered
            for info, now in pairs
        )

    def _note(self) -> None:
        # Holding the members keeps their ids from being used again.
        self._tables = [table for module in self._model.modules() for table in _tables_of(module)]
        self._members = list(self._current_members())
        self._ids = list(map(id, self._members))
        self._names = list(itertools.chain.from_iterable(self._tables))

    def _current_members(self) -> Any:
        return itertools.chain.from_iterable(map(dict.values, self._tables))

    def changes(self) -> list[str]:
        """The names of those parameters, outside a pass. Where there are none, it walks no module."""
        names = list(itertools.chain.from_iterable(self._tables))
        if names == self._names and list(map(id, self._current_members())) == self._ids:
            return []
        known = {
            name: (id(info.parameter), id(module))
            for info in self._params
            for name, (module, _) in zip(info.names, info.places, strict=True)
        }
        found = {
            plain_name(name): (id(parameter), id(module))
            for path, module in self._model.named_modules(remove_duplicate=False)
            for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False)
        }
        changed = [name for name in found | known if found.get(name) != known.get(name)]
        if not changed:
            self._note()
        return changed


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """A TorchScript module's are no dicts, and can't change."""
    return [table for table in (own_parameters(module), own_modules(module)) if isinstance(table, dict)]
