"""The user's TOML file: reading it, finding the line of a key, and changing one table without losing a comment."""

import bisect
import functools
import os
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from ovenbird.base.errors import InputError, OptionError
from ovenbird.base.files import PRIVATE, atomic_path
from ovenbird.formats.document import plain_text

VERSION = 1
MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class ConfigFile:
    """The file as it was at one moment. `models` has each name's table, unchecked."""

    path: Path
    text: str
    models: Mapping[str, Any]

    def mistake(self, keys: Sequence[str], problem: str) -> OptionError:
        dotted = ".".join(key if key.replace("-", "_").isidentifier() else f'"{key}"' for key in keys)
        return OptionError(f"{self.path}, line {_line_of(self.text, tuple(keys))}: {dotted:.200}: {problem}")


def config_path() -> Path:
    chosen = os.environ.get("OVENBIRD_CONFIG")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_config_path("ovenbird") / "config.toml"


def read_config() -> ConfigFile:
    path = config_path()
    return _parsed(path, _content(path))


def write_model(name: str, keys: Mapping[str, Any] | None) -> None:
    """Make these the keys of `[models.NAME]`, or with None remove it. All else in the file stays as it is."""
    from filelock import FileLock

    path = config_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        content = _content(path)
        old = _parsed(path, content)
        text = _edited(old.text, name, keys)
        content = (text.replace("\n", "\r\n") if b"\r\n" in content else text).encode()
        wanted = {other: table for other, table in {**old.models, name: keys}.items() if table is not None}
        if _parsed(path, content).models != wanted:
            raise OptionError(f"{path} is laid out so that {name} cannot be changed safely; edit it by hand")
        with atomic_path(path, PRIVATE) as partial:
            partial.write_bytes(content)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error


@functools.lru_cache(1)
def _parsed(path: Path, content: bytes) -> ConfigFile:
    if len(content) > MAX_BYTES:
        raise OptionError(f"{path} is limited to {MAX_BYTES >> 20} MiB")
    try:
        text = plain_text(content, str(path))
        values = tomllib.loads(text)
    except InputError as error:
        raise OptionError(str(error)) from None
    except (ValueError, RecursionError) as error:
        advice = "; a path with backslashes goes in single quotes" if "\\" in str(error) or "hex" in str(error) else ""
        raise OptionError(f"{path} is not valid TOML: {error}{advice}") from None
    file = ConfigFile(path, text, values.get("models", {}))
    if values.get("version", VERSION) != VERSION:
        raise file.mistake(["version"], f"this release reads version {VERSION}; upgrade Ovenbird")
    if unknown := [key for key in values if key not in ("version", "models")]:
        raise file.mistake(unknown[:1], "there is no such key; a model's keys go under [models.NAME]")
    if not isinstance(file.models, dict):
        raise file.mistake(["models"], "each model is a table of its own, [models.NAME]")
    return file


@functools.lru_cache(256)
def _line_of(text: str, keys: tuple[str, ...]) -> int:
    """Parsers keep no positions, so this looks for the shortest start of the file that has the key."""
    lines = text.split("\n")

    def whole_statements(count: int) -> tuple[int, Any]:
        """How many of the first `count` lines parse, and what they hold."""
        while True:
            with suppress(tomllib.TOMLDecodeError):
                return count, tomllib.loads("\n".join(lines[:count]))
            count -= 1

    def has_key(count: int) -> bool:
        _, value = whole_statements(count)
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value is not None

    last_line = bisect.bisect_left(range(len(lines)), True, key=has_key)
    return whole_statements(last_line - 1)[0] + 1


def _edited(text: str, name: str, keys: Mapping[str, Any] | None) -> str:
    import tomlkit
    from tomlkit.items import InlineTable, Table

    if text and not text.endswith("\n"):
        text += "\n"
    if keys is None:
        return _without(text, name)
    earlier = tomllib.loads(text).get("models", {}).get(name)
    if not isinstance(earlier, dict):
        text = text if earlier is None else _without(text, name)
        document: Any = tomlkit.parse(text)
        if isinstance(document.get("models"), InlineTable):
            document["models"][name] = _inline(keys)
            return document.as_string()
        table: Any = {key: _item(value) for key, value in keys.items()}
        return text + ("\n" if text.strip() else "") + tomlkit.dumps({"models": {name: table}})

    changed = {key: value for key, value in keys.items() if earlier.get(key) != value}
    for key, value in earlier.items():
        if key not in keys or (key in changed and isinstance(value, dict | list)):
            text = _without(text, name, key)
    document = tomlkit.parse(text)
    table = document["models"][name]
    # To tomlkit, the comments above a table end the table before it. New keys must not come between.
    body = table.value.body if isinstance(table, Table) else []
    ending: list[Any] = []
    while body and body[-1][0] is None:
        ending.insert(0, body.pop())
    for key, value in changed.items():
        table[key] = _item(value)
    body.extend(ending)
    return document.as_string()


def _without(text: str, *keys: str) -> str:
    """The text without a model or one of its keys. The comments that follow are about what comes next, and stay."""
    import tomlkit

    document: Any = tomlkit.parse(text)
    parent = document["models"]
    for key in keys[:-1]:
        parent = parent[key]
    del parent[keys[-1]]
    remaining = document.as_string().split("\n")[::-1]
    lines: list[str] = []
    comments: list[str] = []
    for line in text.split("\n"):
        if remaining and line == remaining[-1]:
            lines += [*comments, remaining.pop()]
            comments = []
        elif line.lstrip().startswith("#") or (comments and not line.strip()):
            comments.append(line)
        else:
            comments = []
    # If lines were changed and not only dropped, the table was inline, and no comment was in it.
    return document.as_string() if any(remaining) else "\n".join([*lines, *comments])


def _item(value: Any) -> Any:
    """A value on the key's own line, or a text on as many lines as it has."""
    import tomlkit

    if isinstance(value, str) and "\n" in value and value[0] != "\n" and value.replace("\n", "").isprintable():
        return tomlkit.string(value, multiline=True, literal="'''" not in value and value[-1] != "'")
    item = _inline(value)
    return item.multiline(True) if isinstance(value, list) and value and isinstance(value[0], dict) else item


def _inline(value: Any) -> Any:
    import tomlkit

    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value
