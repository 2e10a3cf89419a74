"""Reading a JSON or YAML file, however an editor saved it."""

import itertools
import json
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lockstep.config.values import is_comment
from lockstep.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NUMBER_LENGTH = 400
MAX_VALUES = 20_000
# Web pages indent with no-break spaces. A byte that is no UTF-8 is from a Windows code page, and mostly in a comment.
PLAIN_CHARACTERS = {0xDC00 + byte: chr(byte) if byte > 0xA0 else "\ufffd" for byte in range(0x80, 0x100)}
PLAIN_CHARACTERS |= {0xA0: " ", 0xDCA0: " "}

JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
JSON_COMMENT = re.compile(rf"({JSON_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
JSON_TRAILING_COMMA = re.compile(rf"({JSON_STRING})|,(?=\s*+[}}\]])")
# An object whose first key is in double quotes. `{type: fsdp}` is YAML.
JSON_START = re.compile(r'\s*+\{\s*+["}\u201c]')


class ConfigFile(dict[str, Any]):
    """A file's content, which remembers the file for messages and for paths that are relative to it."""

    def __init__(self, content: Mapping[str, Any], path: Path) -> None:
        super().__init__(content)
        self.path = path


def read_document(path: str | os.PathLike[str], *, beside: Path | None = None) -> ConfigFile:
    """Read a file of keys and values. A relative path starts at the working directory, else `beside`."""
    file = Path(os.path.expanduser(path))
    places = [file, beside.parent / file] if beside and not file.is_absolute() else [file]
    found = next((place for place in places if os.path.exists(place)), None)
    if found is None:
        raise ConfigError(f"There is no config file at {' or '.join(map(os.path.abspath, places))}.")
    with naming_file(found):
        content = _parse(_read_text(found))
        if content is None:
            raise ConfigError("the file is empty.")
        if not isinstance(content, dict):
            kind = "a list" if isinstance(content, list) else "a single value"
            raise ConfigError(f"line 1: expected keys and values, in JSON or YAML, but found {kind}.")
        return ConfigFile(plain_copy(content), found)


def path_of(settings: object) -> Path | None:
    return settings.path if isinstance(settings, ConfigFile) else None


@contextmanager
def naming_file(path: Path | str | None) -> Iterator[None]:
    """Put the file's name in front of an error about its content."""
    try:
        yield
    except ConfigError as error:
        if path is None or error.file == str(path):
            raise
        named = ConfigError(f"{path}: {error}")
        named.file = str(path)
        raise named from None


def plain_copy(value: Any, depth: int = 0) -> Any:
    """A deep copy in plain dicts and lists, whatever mapping type a framework handed over."""
    count = itertools.count(1)

    def copy(node: Any, level: int) -> Any:
        if level > MAX_DEPTH:
            raise _too_deep()
        if next(count) > MAX_VALUES:
            raise ConfigError(f"the settings are too large: they have more than {MAX_VALUES} values.")
        if isinstance(node, Mapping):
            return {key: copy(item, level + 1) for key, item in node.items()}
        return [copy(item, level + 1) for item in node] if isinstance(node, list | tuple) else node

    return copy(value, depth)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"can't read it as a config file: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(
            f"the file is too large for a config file, which has at most {MAX_BYTES >> 20} MiB."
        )
    try:
        text = raw.decode(json.detect_encoding(raw), errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise ConfigError(f"the file is damaged: byte {error.start} is not valid {error.encoding}.") from None
    # DOS tools end a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).translate(PLAIN_CHARACTERS).lstrip("\ufeff").rstrip("\x1a")
    if control := re.search(r"[\x00-\x08\x0e-\x1f]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise ConfigError(f"line {line}: found the control character {control[0]!r}. Is this a text file?")
    return text


def _parse(text: str) -> Any:
    bare = _blank(JSON_COMMENT, text)
    try:
        return _parse_json(_blank(JSON_TRAILING_COMMA, bare)) if JSON_START.match(bare) else _parse_yaml(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ConfigError(f"a value can't be read: {error}.") from None


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """Overwrite the matches outside strings with spaces, so that lines and columns stay right."""
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block and not is_comment(key):
                # The JSON parser doesn't tell where it is. The YAML one does, and JSON is YAML.
                _parse_yaml(text.replace("\t", " "))
                raise ConfigError(f"duplicate key {key!r}. Keep one.")
            block[key] = value
        return block

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        found = (
            repr(text[error.pos :].partition("\n")[0][:40]) if text[error.pos :] else "the end of the file"
        )
        raise ConfigError(
            f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg.removesuffix(' at')} "
            f"at {found}."
        ) from None


def _parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, Loader=_GuardedLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        advice = " Indent with spaces, not tabs." if mark and text.startswith("\t", mark.index) else ""
        raise ConfigError(f"{place}not valid YAML: {cause}.{advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: not valid YAML: {error.reason}.") from None


class _GuardedLoader(yaml.SafeLoader):
    """Refuses duplicate keys, deep nesting, and aliases that expand without bound."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._characters = 0
        # The values and the characters that an alias of each node stands for.
        self._sizes: dict[yaml.Node | None, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        line = self.peek_event().start_mark.line + 1
        if self._depth > MAX_DEPTH:
            raise _too_deep(f"line {line}: ")
        is_alias, before = self.check_event(yaml.AliasEvent), (self._values, self._characters)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias of a node that is not finished refers to itself, and is endless.
        own = 1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        values, characters = self._sizes.get(node, (MAX_VALUES, 0)) if is_alias else own
        self._values, self._characters = self._values + values, self._characters + characters
        self._sizes.setdefault(node, (self._values - before[0], self._characters - before[1]))
        if self._characters > MAX_BYTES:
            raise ConfigError(
                f"line {line}: the file is too large: its aliases expand to over {MAX_BYTES >> 20} MiB."
            )
        if self._values > MAX_VALUES:
            raise ConfigError(f"line {line}: the file is too large: it has more than {MAX_VALUES} values.")
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _refuse_duplicates(node)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        try:
            # YAML 1.1 reads 1:30:00 in base 60, in a time that grows with the square of its length.
            if kind in ("int", "float") and len(node.value) > MAX_NUMBER_LENGTH:
                raise ValueError
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            shown = reprlib.repr(node.value) if isinstance(node, yaml.ScalarNode) else "this"
            raise ConfigError(
                f"line {node.start_mark.line + 1}: a value can't be read: {shown} is no {kind}."
            ) from None


# YAML 1.1 takes 5e8 for a string.
_GuardedLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _refuse_duplicates(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and not is_comment(key.value):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ConfigError(
                    f"line {line}: duplicate key {key.value!r}, also on line {lines[key.value]}. Keep one."
                )
            lines[key.value] = line


def _too_deep(place: str = "") -> ConfigError:
    return ConfigError(f"{place}the settings are nested too deeply: more than {MAX_DEPTH} levels.")
