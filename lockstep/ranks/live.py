"""The strategies that are running in this process. All other state of a job belongs to its strategy."""

import os
from typing import Any, Protocol


class LiveStrategy(Protocol):
    """What the layers below `strategies/` may ask of a strategy."""

    @property
    def training(self) -> Any: ...

    def finish_background_work(self) -> None: ...

    def shutdown(self) -> None: ...


# Oldest first. A strategy adds itself once it is built, and `shutdown` removes it.
strategies: list[LiveStrategy] = []
# A forked child shares none of its parent's process groups.
os.register_at_fork(after_in_child=strategies.clear)


def newest() -> Any:
    """The current strategy, or None."""
    return strategies[-1] if strategies else None
