"""Running one script with the real class and with the bridge."""

import pytest

import lockstep
from lockstep.integrations.transformers import with_lockstep
from tests.integrations.jobs import assert_same
from tests.support.ranks import TIGHT


def build(kind, backend, **arguments):
    """The real class where `backend` is None."""
    if backend is None:
        return kind(**arguments)
    name, _, is_tight = backend.partition("-")
    return with_lockstep(kind)(
        strategy={"type": name, "timeout": 60} | (TIGHT[name] if is_tight else {}), **arguments
    )


def cases(scripts, *by_default, backends=("fsdp-tight", "zero3-tight")):
    """Parametrizes `script` and `backend`. Those whose id is not in `by_default` run in the full suite."""
    named = {f"{script.__name__}-{backend}": (script, backend) for script in scripts for backend in backends}
    assert named.keys() >= set(by_default)
    return pytest.mark.parametrize(
        ("script", "backend"),
        [
            pytest.param(*case, id=name, marks=() if name in by_default else pytest.mark.full)
            for name, case in named.items()
        ],
    )


def run(script, backend, folder, *args, ranks=2):
    return lockstep.launch(script, ranks, backend, folder, *args)[0]


def assert_matches_and_resumes(script, backend, folder):
    """The resumed run is compared with the real class's, since some trainers don't restore all that they depend on."""
    assert_same(run(script, backend, folder / "ours"), run(script, None, folder / "peer"))
    expected = run(script, None, folder / "peer again", str(folder / "peer" / "checkpoint-2"))
    assert_same(run(script, backend, folder / "again", str(folder / "ours" / "checkpoint-2")), expected)
