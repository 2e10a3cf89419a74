"""What the marks `also_freed` and `default_cases` do. conftest.py loads this as a plugin."""

import fnmatch
import functools

import pytest

from lockstep.strategies.backends.base import ModelPlan
from tests.support.ranks import EVERY_WAY, SHARDED_WEIGHTS


@pytest.fixture(autouse=True)
def blocks_are_freed(request, monkeypatch):
    """A tiny model stays all-gathered. In a `[freed]` case its blocks are freed, as if memory were short."""
    is_freed = getattr(request, "param", False)
    if is_freed:
        monkeypatch.setattr(ModelPlan, "fits_whole", functools.partialmethod(ModelPlan.fits_whole, part=0))
    return is_freed


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_freed"):
        usual = pytest.param(False, id=pytest.HIDDEN_PARAM)
        freed = pytest.param(True, id="freed", marks=pytest.mark.full)
        metafunc.parametrize("blocks_are_freed", [usual, freed], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """This hook sees all cases of one function, whatever the command line selects."""
    cases = yield
    if not isinstance(cases, list) or not hasattr(cases[0], "callspec"):
        return cases
    if mark := cases[0].get_closest_marker("default_cases"):
        _leave_the_rest_to_full(cases, mark.args)
    return [case for case in cases if not _has_nothing_to_free(case.callspec.params)]


def _leave_the_rest_to_full(cases, patterns):
    ids = [case.callspec.id for case in cases if not case.get_closest_marker("full")]
    chosen = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(ids, pattern)):
            pytest.fail(f"{cases[0].originalname} has no case {pattern!r}, only {ids}.", pytrace=False)
        chosen.update(matches)
    for case in cases:
        if case.callspec.id not in chosen:
            case.add_marker(pytest.mark.full)


def _has_nothing_to_free(params):
    """Whether this is a `[freed]` case whose parameters name backends, and neither FSDP nor ZeRO-3."""
    backends = {value for value in params.values() if isinstance(value, str)} & {*EVERY_WAY, "zero0"}
    return params.get("blocks_are_freed") and backends and backends.isdisjoint(SHARDED_WEIGHTS)
