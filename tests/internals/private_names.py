"""Finding the private names of other libraries in source code, without running it."""

import ast
import re
from pathlib import Path

PRIVATE = re.compile(r"\b_+[a-zA-Z]\w*(?<!__)\b")
# The standard library documents these.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_replace"}
# The second argument of each is the name of an attribute of its first.
BY_NAME = {"delattr", "getattr", "hasattr", "patched", "replace", "set", "setattr", "wrap"}


def private_words(text):
    return set(PRIVATE.findall(text)) - DOCUMENTED


def defined_in(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node.value):
            names.add(node.attr)
    return names


def _is_self(node):
    return getattr(getattr(node, "func", node), "id", None) in ("self", "cls", "super")


def _is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _uses(tree, with_strings):
    """Pairs of some words and the object that they are looked up on, which is None for imports and strings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr, node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            if not (source := getattr(node, "module", "")).startswith("lockstep"):
                yield " ".join([source, *(alias.name for alias in node.names)]), None
        elif isinstance(node, ast.Call) and len(node.args) > 1 and _is_text(node.args[1]):
            if getattr(node.func, "attr", getattr(node.func, "id", None)) in BY_NAME:
                yield node.args[1].value, node.args[0]
        elif with_strings and _is_text(node) and node not in docstrings:
            yield node.value, None
        elif with_strings and isinstance(node, ast.keyword):
            yield node.arg or "", None


def foreign_names(sources):
    """For each path in `sources`, the private names that its text uses and the package doesn't define.

    A name on `self` may come from a base class in any file. On another object, it is the package's own only if the
    same file defines it. In `internals/`, each private name on another object counts, and each in a string.
    """
    trees = {path: ast.parse(text) for path, text in sources.items()}
    defined = {path: defined_in(tree) for path, tree in trees.items()}
    anywhere = set().union(*defined.values())
    found = {}
    for path, tree in trees.items():
        is_internal, names = "internals" in Path(path).parts, set()
        uses = [(words, owner) for text, owner in _uses(tree, is_internal) if (words := private_words(text))]
        on_self = {word for words, owner in uses if owner and _is_self(owner) for word in words}
        # Such as an attribute that is set through `vars(self)`.
        own = on_self.intersection(word for words, owner in uses if owner is None for word in words)
        for words, owner in uses:
            if owner is None:
                names |= words - own
            elif _is_self(owner):
                names |= words - anywhere - own
            else:
                names |= words if is_internal else words - defined[path]
        found[path] = {name for name in names if not name.startswith("_lockstep")}
    return found


def mentioned_in(text):
    """The private names in the code and strings of a module, without its comments."""
    return {word for words, _ in _uses(ast.parse(text), with_strings=True) for word in private_words(words)}
