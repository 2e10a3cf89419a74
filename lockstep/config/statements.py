"""What several sources say about the options, and whether they agree."""

from collections.abc import Mapping
from typing import Any

from lockstep.errors import ConfigError


class Statements:
    """Options gathered from arguments, files and launchers. No source silently overrules another."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self.options = dict(given or {})
        self.notes: list[str] = []
        self._sources: dict[str, str] = {}

    def state(self, option: str, value: Any, source: str) -> None:
        if option not in self.options:
            self.options[option] = value
            self._sources[option] = source
        elif self.options[option] != value:
            earlier = f" (from {self._sources[option]})" if option in self._sources else ""
            raise ConfigError(
                f"{option}={self.options[option]!r}{earlier} conflicts with {source}, which makes it "
                f"{value!r}. Remove one of them, or make them agree."
            )

    def no_effect(self, setting: str, reason: str) -> None:
        self.notes.append(f"{setting} has no effect: {reason}.")


def refuse(setting: str, feature: str, advice: str = "Remove it, or switch it off.") -> ConfigError:
    return ConfigError(f"{setting} asks for {feature}, which Lockstep does not support. {advice}")
