"""Named models: a source with a system prompt, options and settings of its own, from the user's TOML file."""

import difflib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovenbird.base.declaration import PATH
from ovenbird.base.errors import OptionError
from ovenbird.base.options import OPTIONS, Options
from ovenbird.base.sizes import parse_size
from ovenbird.loading.config_file import ConfigFile, read_config, write_model
from ovenbird.loading.ollama.modelfile import ROLES
from ovenbird.loading.ollama.name import plain
from ovenbird.settings import SETTINGS

_TEXTS = (
    "source",
    "system",
    "chat_template",
    "draft",
    "license",
    "ollama_template",
    "ollama_renderer",
    "ollama_parser",
)
_DECLARED = OPTIONS | SETTINGS
_KEYS = (*_TEXTS, "messages", *_DECLARED)
_SIZES = ("cache_memory", "disk_cache")


@dataclass(frozen=True)
class NamedModel:
    """A model in the file. `keys` are checked and have absolute paths; they include those of a named source."""

    name: str
    keys: Mapping[str, Any]

    @property
    def source(self) -> str:
        """An absolute path, or a name that is not one of the file's."""
        return self.keys["source"]

    @property
    def options(self) -> dict[str, Any]:
        """Those that decide how the weights are loaded and run."""
        return {key: value for key, value in self.keys.items() if key in OPTIONS or key == "draft"}

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.keys.items() if key in SETTINGS}


def names() -> list[str]:
    return list(read_config().models)


def mentions() -> Iterator[tuple[str, str]]:
    """Each model's name with each path or name that it needs, even if its table has a mistake."""
    file = read_config()
    for name, table in file.models.items():
        for key in ("source", "draft", "mmproj", "lora"):
            if isinstance(table, dict) and isinstance(text := table.get(key), str):
                yield name, path_or_name(text, file.path.parent)


def find_named(name: str) -> NamedModel | None:
    """Only this model's table is checked, so a mistake in another's does not stop it."""
    file = read_config()
    chain: dict[str, dict[str, Any]] = {}
    # A name that has come up already stands for the model that it hides, as in a `llama3.2` over `llama3.2`.
    while (spelled := _spelling(file, name)) and spelled not in chain:
        chain[spelled] = dict(_checked(file, spelled))
        name = chain[spelled]["source"]
    if not chain:
        return None
    keys: dict[str, Any] = {}
    for own in reversed(chain.values()):
        keys = layered(keys, own)
    named = NamedModel(next(iter(chain)), keys | {"source": name})
    try:
        Options(**{key: value for key, value in keys.items() if key in OPTIONS})
    except OptionError as error:
        owner = next(name for name, own in chain.items() if error.field in own)
        raise file.mistake(["models", owner, error.field or ""], str(error)) from None
    return named


def layered(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A model's own keys over those of its source. Either kind of template replaces the other."""
    replaced = {"chat_template"} if {"ollama_template", "ollama_renderer"} & own.keys() else set()
    return {key: value for key, value in inherited.items() if key not in replaced} | dict(own)


def save_named(name: str, keys: Mapping[str, Any]) -> None:
    """Add a model to the file, or replace the one of that name."""
    spelled = _spelling(read_config(), name) or name.removesuffix(":latest")
    write_model(spelled, json.loads(json.dumps(keys)))  # as TOML has them: lists for tuples, and texts as keys


def is_named(name: str) -> bool:
    return _spelling(read_config(), name) is not None


def delete_named(name: str) -> None:
    """Those whose source it is must go first."""
    file = read_config()
    spelled = _spelling(file, name) or name
    for other, table in file.models.items():
        if other != spelled and isinstance(table, dict) and plain(str(table.get("source"))) == plain(spelled):
            raise file.mistake(["models", other, "source"], f"this needs {spelled}; change or remove it first")
    write_model(spelled, None)


def _spelling(file: ConfigFile, name: str) -> str | None:
    found = [spelled for spelled in file.models if plain(spelled) == plain(name)]
    if len(found) > 1:
        raise file.mistake(["models", found[1]], f"this is the name {found[0]} again; case and :latest do not count")
    if not found and "." in name:
        _check_dots(file, name)
    return found[0] if found else None


def _check_dots(file: ConfigFile, name: str) -> None:
    """TOML reads [models.llama3.2] as a table `2` inside a model `llama3`."""
    table: Any = file.models
    for part in name.split("."):
        table = table.get(part) if isinstance(table, dict) else None
    if isinstance(table, dict):
        raise file.mistake(["models", *name.split(".")], f'a name with a dot needs quotes: [models."{name}"]')


def _checked(file: ConfigFile, name: str) -> Iterator[tuple[str, Any]]:
    table = file.models[name]
    if not isinstance(table, dict):
        raise file.mistake(["models", name], f"a model is a table, [models.{name}], with its source in it")
    for key, value in table.items():
        if key not in _KEYS:
            _check_dots(file, f"{name}.{key}")
            near = difflib.get_close_matches(key, _KEYS, n=1)
            advice = f"did you mean {near[0]}?" if near else "it is no option or setting"
            raise file.mistake(["models", name, key], f"there is no such key; {advice}")
        try:
            yield key, _value(key, value, file.path.parent)
        except ValueError as error:
            raise file.mistake(["models", name, key], str(error)) from None
    if not table.get("source"):
        raise file.mistake(["models", name], "it needs a source, which is the model that it runs")


def _value(key: str, value: Any, folder: Path) -> Any:
    """Relative paths start at the file's folder, so that a name means the same wherever it is used."""
    if key == "messages":
        if not isinstance(value, list) or not all(map(_is_message, value)):
            raise ValueError(f"it must be a list of tables, each with a content and a role: {', '.join(ROLES)}")
        return value
    if key in _TEXTS:
        if not isinstance(value, str):
            raise ValueError(f"it must be a text in quotes, not {value!r:.80}")
        if key == "source" or (key == "draft" and value not in ("auto", "off", "lookup")):
            return path_or_name(value, folder)
        return value
    declared = _DECLARED[key]
    if declared.domain.type is bool and not isinstance(value, bool):
        raise ValueError(f"it must be true or false, not {value!r:.80}")
    checked = declared.check(parse_size(value) if key in _SIZES and isinstance(value, str) else value)
    return _absolute(checked, folder) if declared.domain is PATH else checked


def path_or_name(text: str, folder: Path) -> str:
    """An absolute path, if the text is a path from this folder."""
    path = _absolute(text, folder)
    return path if text and (os.path.lexists(path) or text.startswith((".", "~"))) else text


def _absolute(text: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _is_message(message: object) -> bool:
    match message:
        case {"role": role, "content": str(), **others}:
            return role in ROLES and not others
    return False
