"""The code in the docs and in docstrings runs, and the links lead somewhere."""

import doctest
import importlib
import os
import re
from pathlib import Path

import pytest
import torch

import lockstep

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tutorial's script takes arguments, so test_tutorial.py runs it with the page's commands.
TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def runnable_blocks(page):
    return [code for skipped, code in BLOCK.findall(page.read_text()) if not skipped]


def as_a_script(function):
    """In a process of its own, which no launcher started."""

    def run():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        return function()

    return lockstep.launch(run, 1)[0]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable_blocks(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    def run():
        namespace = {"__name__": "__main__"}
        for index, code in enumerate(runnable_blocks(page)):
            exec(compile(code, f"{page.name}, block {index + 1}", "exec"), namespace)
        return index + 1

    monkeypatch.chdir(tmp_path)
    assert as_a_script(run) == len(runnable_blocks(page))


def test_the_examples_in_docstrings_run(tmp_path, monkeypatch):
    sources = [path for path in (ROOT / "lockstep").rglob("*.py") if ">>>" in path.read_text()]
    names = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in sources
    ]

    def run():
        results = {}
        for name in names:
            runner = doctest.DocTestRunner()
            for example in doctest.DocTestFinder().find(importlib.import_module(name)):
                if example.examples:
                    with lockstep.create_strategy("ddp", device="cpu") as strategy:
                        example.globs |= {"strategy": strategy, "torch": torch}
                        runner.run(example)
            results[name] = runner.failures, runner.tries
        return results

    monkeypatch.chdir(tmp_path)
    for name, (failed, attempted) in as_a_script(run).items():
        assert (failed, attempted > 0) == (0, True), name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_and_the_navigation_list_every_page():
    pages = {page.name for page in (ROOT / "docs").glob("*.md")}
    index = re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs" / "README.md").read_text())
    assert pages - set(index) == {"README.md", "development.md"}
    assert pages == set(re.findall(r" docs/(\S+\.md)", (ROOT / "mkdocs.yml").read_text()))
