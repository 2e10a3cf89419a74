"""Changes to a library that several strategies or models may need at once."""

from collections.abc import Callable

from lockstep.patches import Patches, do_nothing


class SharedPatches(Patches):
    """They are undone when their last user releases them, in whatever order the users end."""

    def __init__(self) -> None:
        super().__init__()
        self._users: set[object] = set()

    def acquire(self, apply: Callable[[], object] = do_nothing) -> Callable[[], None]:
        """Returns the function that releases them. Only the first user's `apply` is called."""
        if not self._users:
            apply()
        self._users.add(user := object())

        def release() -> None:
            self._users.discard(user)
            if not self._users:
                self.undo()

        return release
