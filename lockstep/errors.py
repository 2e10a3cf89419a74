"""The errors that Lockstep raises, and the wording they share."""

import difflib
import importlib.util
import inspect
import re
import traceback
import warnings
from collections.abc import Iterable

LONGEST_MESSAGE = 2000
# Control characters, those that reverse the direction of text, and halves of surrogate pairs.
UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
URL_PASSWORD = re.compile(r"(://[^\s/:]*:)(?!\d+/)(?:(?!://)\S)+@")
URL_SECRET = re.compile(r"(?i)([?&][\w-]*(?:password|secret|token|key|sig|signature|credential)=)[^\s&'\"]+")


def without_secrets(text: str) -> str:
    """With stars for the password, token or signature of each URL in it."""
    return URL_SECRET.sub(r"\1***", URL_PASSWORD.sub(r"\1***@", text))


def unless_secret(cause: BaseException) -> BaseException | None:
    """For `raise ... from`. A traceback shows the whole chain, in which another library may quote a URL."""
    text = "".join(traceback.format_exception(cause))
    return cause if without_secrets(text) == text else None


def printable(text: str) -> str:
    """One line that a terminal shows and doesn't obey, and that gives no password away. Names come from files."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], without_secrets(text))


class LockstepError(Exception):
    """Base of every error that Lockstep raises on purpose."""

    # Whether Lockstep may go on after it, as `resume` does with an older checkpoint.
    is_recoverable = False

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class ConfigError(LockstepError):
    """An option, file or argument is unknown, conflicting or can't be honoured."""

    # The config file whose name the message begins with, if any.
    file: str | None = None

    def __str__(self) -> str:
        # It may quote any part of a file. The cause comes first, and the fix last.
        text, half = super().__str__(), LONGEST_MESSAGE // 2
        return text if len(text) <= LONGEST_MESSAGE else f"{text[:half]} [...] {text[-half:]}"


class CheckpointError(LockstepError):
    """A checkpoint can't be written, or can't be read whole."""


class CheckpointNotFoundError(CheckpointError):
    """There is no checkpoint at the given path."""

    is_recoverable = True


class RankMismatchError(LockstepError):
    """The ranks disagree: they are in different calls, hold different set-ups, or one is gone."""


class LockstepWarning(UserWarning):
    """Something goes on that the user would want to know about."""


def warn(message: str) -> None:
    """Issue a `LockstepWarning` at the nearest line of the caller's own code."""
    names = [
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    outside = [not name.startswith(("lockstep.", "torch.", "contextlib")) for name in names]
    warnings.warn(printable(message), LockstepWarning, stacklevel=[*outside, True].index(True) + 1)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them all where none is near."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(str(word)[:80].lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Valid names: {', '.join(names)}."


def abridge(names: Iterable[object], limit: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise, with the install command, unless an optional dependency is there."""
    try:
        found = importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        found = False
    if not found:
        raise ConfigError(
            f"{purpose} needs the {module!r} package, which is not installed. In Lockstep's source folder "
            f'run: pip install ".[{extra}]" (from git: pip install "torch-lockstep[{extra}] @ git+<URL>").'
        )
