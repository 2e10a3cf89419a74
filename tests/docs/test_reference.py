"""The API reference has every public name, and each docstring says what a caller needs."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import lockstep

PAGE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
# Their members are the other library's, which documents them. The page leaves them out.
BRIDGES = re.findall(r"^::: \S+\.(\w+)\n +options:\n +members: false", PAGE, re.M)


def listed():
    for path in re.findall(r"^::: (\S+)", PAGE, re.M):
        module, _, name = path.rpartition(".")
        found = getattr(importlib.import_module(module), name, None) or pkgutil.resolve_name(path)
        yield from [getattr(found, each) for each in found.__all__] if inspect.ismodule(found) else [found]


def callables():
    """Functions, classes and their public members, by name. Errors have nothing to call."""
    for each in filter(callable, listed()):
        if not (isinstance(each, type) and issubclass(each, Exception)):
            yield each.__qualname__, each
            for name, member in (
                vars(each).items() if isinstance(each, type) and each.__name__ not in BRIDGES else ()
            ):
                is_alias = getattr(getattr(member, "fget", member), "__module__", "") == "lockstep.aliases"
                if not name.startswith("_") and hasattr(member, "__get__") and not is_alias:
                    yield f"{each.__name__}.{name}", getattr(each, name)


def test_the_reference_has_every_public_name():
    assert not {getattr(lockstep, name) for name in lockstep.__all__} - set(filter(callable, listed()))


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
