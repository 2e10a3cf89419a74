"""Running Ludwig through Lockstep, and comparing its results."""

import lockstep
from tests.support.parity import TOLERANCE, distance
from tests.support.ranks import backend_of


def lockstep_backend(strategy, **options):
    return {"type": "lockstep", "strategy": strategy, "timeout": 120, **options}


def assert_same(found, expected):
    for name in expected:
        assert distance(found[name], expected[name]) <= TOLERANCE, name


def run_folder(folder):
    return folder / "api_experiment_run"


def engine_watcher(engines):
    from ludwig.callbacks import Callback

    class Watcher(Callback):
        def on_trainer_train_setup(self, trainer, *_, **__):
            engines.append(backend_of(lockstep.current_strategy(), trainer.dist_model))

    return Watcher()
