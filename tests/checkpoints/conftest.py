import pytest

from tests.checkpoints.jobs import Trainee
from tests.support.ranks import running


@pytest.fixture
def memory(tmp_path_factory, monkeypatch):
    """The folder that stands for shared memory."""
    folder = tmp_path_factory.mktemp("memory")
    monkeypatch.setenv("LOCKSTEP_SNAPSHOT_DIR", str(folder))
    return folder


@pytest.fixture
def strategy():
    with running("local", global_batch_size=12, micro_batch_size=2, seed=0) as strategy:
        yield strategy


@pytest.fixture
def trainee(strategy):
    """One update into its job, so that the optimizer has a state."""
    trainee = Trainee.of(strategy)
    trainee.train(1)
    return trainee
