"""The list of state dicts that Accelerate gives its save hooks, and what they make of it."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.pytree import DictLike


class LazyStateDict(DictLike):
    """Most hooks only pop it from the list, so the weights are gathered when it is first read."""

    def __new__(cls, source: Any = ()) -> Any:
        """Libraries rebuild a mapping as `type(mapping)(items)`."""
        return super().__new__(cls) if isinstance(source, nn.Module) else dict(source)

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.is_edited = False

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        return self.model.state_dict()

    def __getitem__(self, key: str) -> Any:
        return self._state[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.is_edited, self._state[key] = True, value

    def __delitem__(self, key: str) -> None:
        del self._state[key]
        self.is_edited = True

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def copy(self) -> dict[str, Any]:
        return self._state.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._state.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._state)


def models_left(weights: list[Any]) -> list[nn.Module] | None:
    """Those whose state dicts the hooks have left in the list. None where they have edited or added one."""
    if all(isinstance(each, LazyStateDict) and not each.is_edited for each in weights):
        return [each.model for each in weights]
    return None
