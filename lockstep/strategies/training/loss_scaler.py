"""Dynamic loss scaling for fp16."""

from typing import Any

from lockstep.config import LossScaling


class LossScaler:
    """One rule on every backend."""

    def __init__(self, settings: LossScaling, *, enabled: bool) -> None:
        self._settings = settings
        self._enabled = enabled
        self.scale = settings.initial if enabled else 1.0
        self._good_updates = 0
        self._overflows = 0

    def record(self, used_scale: float, *, overflowed: bool) -> None:
        """Learn from an update whose gradients carried `used_scale`, which may be older than `scale`."""
        settings = self._settings
        if not self._enabled or not settings.dynamic:
            return
        if overflowed:
            self._good_updates = 0
            self._overflows += 1
            if self._overflows >= settings.hysteresis:
                self.scale = max(min(self.scale, used_scale / 2), settings.minimum)
        else:
            self._good_updates += 1
            if self._good_updates >= settings.growth_interval:
                self.scale *= 2
                self._good_updates = self._overflows = 0

    def can_fall_below(self, used_scale: float) -> bool:
        """Whether an overflow at `used_scale` may be part of the search for a scale that fits."""
        return self._enabled and self._settings.dynamic and used_scale > self._settings.minimum

    def state_dict(self) -> dict[str, Any]:
        state = {"scale": self.scale, "good_updates": self._good_updates, "overflows": self._overflows}
        return state if self._enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._enabled and self._settings.dynamic and state:
            self.scale = state["scale"]
            self._good_updates, self._overflows = state["good_updates"], state["overflows"]
