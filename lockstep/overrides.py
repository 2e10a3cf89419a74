"""Hooks and methods that Lockstep puts on the user's own objects.

A copy or pickle of such an object is plain again. With ordinary closures, a deep copy of a model would
silently go on calling the original.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


def do_nothing(*_: Any, **__: Any) -> None:
    pass


def _same(value: Any) -> Any:
    return value


class Hook:
    def __init__(self, function: Callable[..., Any], copied_as: Callable[..., Any] = do_nothing) -> None:
        self._function = function
        self._copied_as = copied_as

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._copied_as,)


class Override:
    """One object's replacement for a method."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any], signature_of: Any) -> None:
        self._owner = owner
        self._name = name
        self._function = function
        self._shadowed = vars(owner).get(name)
        self.__wrapped__ = signature_of
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]
            if self._shadowed is not None:
                vars(self._owner)[self._name] = self._shadowed

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is not None:
            return _same, (self._shadowed,)
        # This runs before the copy has its attributes, so it finds the class's method.
        return getattr, (self._owner, self._name)


def override(owner: Any, name: str, function: Callable[..., Any], *, signature_of: Any = None) -> Override:
    replacement = Override(owner, name, function, signature_of or getattr(owner, name))
    vars(owner)[name] = replacement
    return replacement


class Attribute:
    """An attribute that is set until `remove`."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name = owner, name
        self._before = {key: old for key, old in vars(owner).items() if key == name}
        vars(owner)[name] = value

    def remove(self) -> None:
        vars(self._owner).pop(self._name, None)
        vars(self._owner).update(self._before)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module, a class or a config for the length of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
