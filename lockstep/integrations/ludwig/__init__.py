"""Lockstep as Ludwig's distributed strategy. Every rank runs the same script.

lockstep.integrations.ludwig.register()
LudwigModel(config, backend={"type": "lockstep", "strategy": "fsdp"}).train(dataset)
"""

import importlib.util

from lockstep.errors import ConfigError

NAME = "lockstep"


def register() -> None:
    """Make "lockstep" the name of a Ludwig backend and strategy. Not collective, but every rank must call it.

    Raises:
        ConfigError: Ludwig is not installed.
    """
    if importlib.util.find_spec("ludwig") is None:
        raise ConfigError(
            "The Ludwig bridge needs the 'ludwig' package, which is not installed. On Python 3.12 or later, "
            'run: pip install "ludwig>=0.17.10,<0.18"'
        )
    from ludwig.backend import backend_registry
    from ludwig.distributed import STRATEGIES

    from lockstep.integrations.ludwig.backend import LockstepBackend
    from lockstep.integrations.ludwig.strategy import LockstepStrategy

    STRATEGIES[NAME] = lambda: LockstepStrategy
    backend_registry[NAME] = LockstepBackend
