"""What several sources say about the options, and whether they agree."""

from collections.abc import Mapping
from typing import Any

from lockstep.config.files import read_document
from lockstep.config.values import is_auto, same
from lockstep.errors import ConfigError


def refines(option: str, chosen: Any, general: Any) -> bool:
    """Whether `chosen` is a kind of `general`, which is all that another library's setting can say."""
    if option == "activation_checkpointing":
        return general is True and bool(chosen)
    return (option, chosen, general) == ("mixed_precision", "fp8", "bf16")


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
        elif self.options[option] != value and not refines(option, self.options[option], value):
            earlier = f" (from {self._sources[option]})" if option in self._sources else ""
            raise ConfigError(
                f"{option}={self.options[option]!r}{earlier} conflicts with {source}, which makes it "
                f"{value!r}. Remove one of them, or make them agree."
            )

    def add_settings(self, option: str, block: Mapping[str, Any], source: str) -> None:
        """Add to `fsdp_config` or `deepspeed_config`. Two sources may each give some of the keys."""
        earlier = self.options.get(option)
        if not earlier:
            self.options[option] = block
            return
        earlier = earlier if isinstance(earlier, Mapping) else read_document(earlier)
        merged = {**block, **earlier}
        for key in sorted(earlier.keys() & block.keys()):
            if is_auto(earlier[key]):
                merged[key] = block[key]
            elif not is_auto(block[key]) and not same(earlier[key], block[key]):
                raise ConfigError(
                    f"{option} has {key}={earlier[key]!r}, which conflicts with {block[key]!r} in {source}. "
                    "Remove one of them, or make them agree."
                )
        self.options[option] = merged

    def no_effect(self, setting: str, reason: str) -> None:
        self.notes.append(f"{setting} has no effect: {reason}.")


def refuse(setting: str, feature: str, advice: str = "Remove it, or switch it off.") -> ConfigError:
    return ConfigError(f"{setting} asks for {feature}, which Lockstep does not support. {advice}")
