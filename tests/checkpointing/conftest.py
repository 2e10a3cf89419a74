import pytest

from tests.support.checkpoints import Trainee


@pytest.fixture
def memory(tmp_path_factory, monkeypatch):
    """The folder that stands for shared memory."""
    folder = tmp_path_factory.mktemp("memory")
    monkeypatch.setenv("LOCKSTEP_SNAPSHOT_DIR", str(folder))
    return folder


@pytest.fixture
def trainee(strategy):
    """One update into its job, so that the optimizer has a state."""
    trainee = Trainee.of(strategy)
    trainee.train(1)
    return trainee
