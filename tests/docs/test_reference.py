"""The API reference has every public name, and each docstring says what a caller needs."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import yaml

import lockstep
from lockstep.strategies.backends.base import Backend, Engine

PAGE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()


def listed():
    """Each function or class of the page, with the options that follow its line."""
    entries = {}
    for path, settings in re.findall(r"^::: (\S+)\n((?: .*\n)*)", PAGE, re.M):
        module, _, name = path.rpartition(".")
        found = getattr(importlib.import_module(module), name, None) or pkgutil.resolve_name(path)
        options = yaml.safe_load(settings)["options"] if settings else {}
        for each in [getattr(found, name) for name in found.__all__] if inspect.ismodule(found) else [found]:
            if callable(each):
                entries[each] = options
    return entries


def members(kind, options):
    """The names that the page shows of a class: its list, or all that no filter hides."""
    if "members" in options:
        return options["members"] or []
    hidden = [pattern.removeprefix("!") for pattern in options.get("filters", ["!^_"])]
    return [name for name in vars(kind) if not any(re.search(pattern, name) for pattern in hidden)]


def callables():
    """Functions, classes and their listed methods and properties, by name. Errors have nothing to call."""
    for each, options in listed().items():
        if not (isinstance(each, type) and issubclass(each, Exception)):
            yield each.__qualname__, each
            for name in members(each, options) if isinstance(each, type) else ():
                if hasattr(inspect.getattr_static(each, name, None), "__get__"):
                    yield f"{each.__name__}.{name}", getattr(each, name)


def test_the_reference_has_every_public_name():
    assert not {getattr(lockstep, name) for name in lockstep.__all__} - listed().keys()


def test_every_listed_member_exists():
    missing = [
        f"{each.__name__}.{name}"
        for each, options in listed().items()
        for name in options.get("members") or ()
        if not hasattr(each, name) and name not in inspect.get_annotations(each)
    ]
    assert missing == []


@pytest.mark.parametrize("kind", [lockstep.DistributedStrategy, lockstep.Communicator, Backend, Engine])
def test_the_reference_has_every_method_that_a_subclass_must_write(kind):
    assert kind.__abstractmethods__ <= set(members(kind, listed()[kind]))


@pytest.mark.parametrize("question", ["is it collective", "what are its arguments", "what does it raise"])
def test_every_docstring_answers(question):
    def answers(target, text):
        if question == "is it collective":
            return "collective" in text.lower()
        if not inspect.isfunction(target):
            return True
        if question == "what does it raise":
            return all(error in text for error in re.findall(r"raise (\w+Error)", inspect.getsource(target)))
        names = inspect.signature(target).parameters.keys() - {"self"}
        return all(re.search(rf"[`(*]{name}\b|\b{name}:", text) for name in names)

    assert [name for name, target in callables() if not answers(target, inspect.getdoc(target) or "")] == []
