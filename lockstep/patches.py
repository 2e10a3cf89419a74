"""Changes that Lockstep makes to the user's own objects, and the stack that undoes them.

A copy or pickle of a patched object is plain again. With ordinary closures, a deep copy of a model would
silently go on calling the original.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from lockstep.errors import LockstepError

_ABSENT: Any = object()


def do_nothing(*_: Any, **__: Any) -> None:
    pass


def _same(value: Any) -> Any:
    return value


class Hook:
    """A function for a module's hook tables, which a copy of the module has as `copied_as`."""

    def __init__(self, function: Callable[..., Any], copied_as: Callable[..., Any] = do_nothing) -> None:
        self._function = function
        self._copied_as = copied_as

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._copied_as,)


class PatchedMethod:
    """One object's replacement for a method."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._owner, self.function = owner, function
        self._shadowed = vars(owner).get(name, _ABSENT)
        self._original = getattr(owner, name, function)
        self.__wrapped__ = self._original
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def undo(self) -> None:
        current = vars(self._owner).get(self.__name__)
        if current is self:
            _restore(self._owner, self.__name__, self._shadowed)
        elif isinstance(current, PatchedMethod) and current.covers(self):
            raise LockstepError(
                f"The patches of {type(self._owner).__name__}.{self.__name__} are undone out of order. Release "
                "models in the reverse of the order in which they were prepared, where they share a module."
            )
        # The user may have wrapped it or kept it, and must get the plain method from now on.
        self.function = self._original

    def covers(self, other: "PatchedMethod") -> bool:
        below = self._shadowed
        return below is other or (isinstance(below, PatchedMethod) and below.covers(other))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is not _ABSENT:
            return _same, (self._shadowed,)
        # This runs before the copy has its attributes, so it finds the class's method.
        return getattr, (self._owner, self.__name__)


class Patches:
    """An undo stack. Each prepared model has one, which holds all that `prepare` changed in it."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> PatchedMethod:
        """Make `function` the method `name` of this one object."""
        vars(owner)[name] = method = PatchedMethod(owner, name, function)
        self.on_undo(method.undo)
        return method

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], /, *first: Any) -> PatchedMethod:
        """Have calls of the method go to `around(*first, method, *args, **kwargs)`."""
        return self.replace(owner, name, functools.partial(around, *first, getattr(owner, name)))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of this one object."""
        self.on_undo(_restore, owner, name, vars(owner).get(name, _ABSENT))
        vars(owner)[name] = value

    def set_class(self, owner: Any, kind: type) -> None:
        """A module that changes its class keeps its parameters, its hooks and its place in the model."""
        self.on_undo(setattr, owner, "__class__", type(owner))
        owner.__class__ = kind

    def add_hook(self, handle: Any) -> None:
        """Takes what one of PyTorch's `register_..._hook` methods returns."""
        self.on_undo(handle.remove)

    def on_undo(self, function: Callable[..., Any], /, *args: Any) -> None:
        self._stack.callback(function, *args)

    def undo(self) -> None:
        """The last change first. After an error, the rest are still undone."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _restore(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module, a class or a config for the length of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
