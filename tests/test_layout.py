"""The test folders mirror the package, and what tests share lies in modules that hold no tests."""

import ast
from pathlib import Path

from tests.support import ROOT

TESTS = ROOT / "tests"
MODULES = sorted(path.relative_to(TESTS) for path in TESTS.rglob("*.py"))


def imports_from_tests(module):
    """What `module` imports from below tests/, as paths: `from tests.a import b` gives a/b."""
    for node in ast.walk(ast.parse((TESTS / module).read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = ["tests", *module.parts][: -node.level] if node.level else []
            source = package + (node.module.split(".") if node.module else [])
            names = [[*source, alias.name] for alias in node.names]
        else:
            continue
        yield from (Path(*name[1:]) for name in names if name[0] == "tests")


def test_each_folder_mirrors_one_of_the_package_or_of_the_repository():
    def is_in_place(folder):
        if folder.parts[:1] in [("support",), ("gpu",)]:
            return True
        mirrors_the_repository = folder.parts[:1] in [("benchmarks",), ("docs",), ("examples",)]
        return (ROOT / folder if mirrors_the_repository else ROOT / "lockstep" / folder).is_dir()

    assert {module.parent for module in MODULES if not is_in_place(module.parent)} == set()


def test_tests_import_only_from_support_and_from_helpers_in_their_folder_or_above_it():
    def is_allowed(module, imported):
        if any(part.startswith("test_") or part == "conftest" for part in imported.parts):
            return False
        folder = next(each for each in [imported, *imported.parents] if (TESTS / each).is_dir())
        return folder.is_relative_to("support") or module.is_relative_to(folder)

    found = [(module, imported) for module in MODULES for imported in imports_from_tests(module)]
    assert found
    assert [f"{module} imports {name}" for module, name in found if not is_allowed(module, name)] == []
