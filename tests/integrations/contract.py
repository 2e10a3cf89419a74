"""For the tests that class each public name of a bridged library, and fail when a release adds one."""

import collections
import inspect


def members(owner):
    """The public methods, properties and other attributes of a class or a module."""
    return {name for name in dir(owner) if not name.startswith("_")}


def arguments(function):
    """The named arguments of a function or of a class's constructor."""
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name for each in named} - {"self"}


def subclasses(module, base):
    """The names of the public subclasses of `base` that `module` offers."""
    found = {name: getattr(module, name, None) for name in members(module)}
    return {
        name
        for name, kind in found.items()
        if inspect.isclass(kind) and issubclass(kind, base) and kind is not base
    }


def assert_classed(found, **classes):
    """Each name in `found` is in exactly one class, as in `works="fit test", raises={"tune": ...}`.

    A class is a string of words or a collection. It may have names that the installed version lacks.
    """
    assert found, "No names were discovered."
    counts = collections.Counter(
        name for names in classes.values() for name in (names.split() if isinstance(names, str) else names)
    )
    twice = sorted(name for name, count in counts.items() if count > 1)
    assert not twice, f"These are classed twice: {' '.join(twice)}"
    new = sorted(set(found) - counts.keys())
    assert not new, f"Try these under the bridge, and add each to one of {list(classes)}: {' '.join(new)}"
