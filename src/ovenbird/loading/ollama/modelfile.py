"""Ollama's Modelfile: what a model is made from, and how it is to answer."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ovenbird.base.errors import InputError, OptionError
from ovenbird.base.options import OPTIONS
from ovenbird.loading.ollama.store import Manifest
from ovenbird.settings import SETTINGS

log = logging.getLogger(__name__)

ROLES = ("system", "user", "assistant")

# Each parameter's name here, as an option or a setting.
_SAME = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
_KEYS = {name: name for name in _SAME} | {
    "num_ctx": "context_length",
    "num_predict": "max_tokens",
    "num_thread": "threads",
    "num_batch": "chunk_size",
}
_UNSET = {"num_ctx": (0,), "num_predict": (0, -1, -2), "num_thread": (0,), "num_batch": (0,), "seed": (-1,)}
# These steer Ollama's own runner, or are ones that it no longer uses either.
_IGNORED = (
    *("num_gpu", "main_gpu", "num_keep", "use_mmap", "use_mlock", "numa", "low_vram", "f16_kv", "draft_num_predict"),
    *("logits_all", "vocab_only", "penalize_newline", "mirostat", "mirostat_tau", "mirostat_eta", "tfs_z"),
)
# The key of a named model that holds each text.
_TEXT_KEYS = {
    "system": "system",
    "template": "ollama_template",
    "renderer": "ollama_renderer",
    "parser": "ollama_parser",
    "license": "license",
}
_INSTRUCTIONS = ("from", "adapter", "draft", "parameter", "message", "requires", *_TEXT_KEYS)
_WORD = re.compile(r"[ \t]*(\S*)[ \t]*")
_BLANK = re.compile(r"(?:\s+|#[^\n]*)*+")
# A quoted value goes on until a line ends with its closing quote.
_VALUE = re.compile(r'"""(.*?)"""[ \t]*(?:\n|\Z)|"(?!"")(.*?)"[ \t]*(?:\n|\Z)|(?!")([^\n]*)', re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Modelfile:
    """A Modelfile's instructions. `sources` are its FROM lines: a model, and perhaps its projector."""

    sources: tuple[str, ...] = ()
    adapter: str = ""
    draft: str = ""
    system: str = ""
    template: str = ""  # in Go's syntax
    renderer: str = ""
    parser: str = ""
    license: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    messages: tuple[dict[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str, where: object) -> Self:
        values: dict[str, Any] = {"sources": (), "messages": (), "parameters": {}}
        for line, instruction, word, value in _instructions(text, where):
            match instruction:
                case "from":
                    values["sources"] += (value,)
                case "message" if word not in ROLES:
                    raise InputError(f"{where}, line {line}: a MESSAGE's role is one of {', '.join(ROLES)}")
                case "message":
                    values["messages"] += ({"role": word, "content": value},)
                case "parameter":
                    typed = [*values["parameters"].get(word, []), value] if word == "stop" else _number(value)
                    try:
                        _translated(word, typed)
                    except OptionError as error:
                        raise InputError(f"{where}, line {line}: {error}") from None
                    values["parameters"][word] = typed
                case "license":
                    values["license"] = f"{values['license']}\n{value}" if "license" in values else value
                case "requires":  # a version of Ollama
                    pass
                case _:
                    values[instruction] = value
        if not values["sources"]:
            raise InputError(f"{where} has no FROM line to say which model it is made from")
        return cls(**values)

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> Self:
        """Without its licence, which a model can run without."""
        config = manifest.json("config")
        messages = [
            {"role": message["role"], "content": message["content"]}
            for message in manifest.json("messages", list)
            if isinstance(message, dict) and message.get("role") in ROLES and isinstance(message.get("content"), str)
        ]
        return cls(
            system=manifest.text("system"),
            template=manifest.text("template"),
            renderer=str(config.get("renderer") or ""),
            parser=str(config.get("parser") or ""),
            parameters=manifest.json("params"),
            messages=tuple(messages),
        )

    def under(self, keys: Mapping[str, Any]) -> Self:
        """With what a named model's keys say in place of its own."""
        texts = {name: keys[key] for name, key in _TEXT_KEYS.items() if key in keys}
        parameters = {**self.parameters, **{name: keys[key] for name, key in _KEYS.items() if key in keys}}
        return replace(self, **texts, parameters=parameters, messages=tuple(keys.get("messages", self.messages)))

    def as_keys(self) -> dict[str, Any]:
        """The keys of a named model that say the same, but for those that name files."""
        keys: dict[str, Any] = {key: text for name, key in _TEXT_KEYS.items() if (text := getattr(self, name))}
        for name, value in self.parameters.items():
            if name in _IGNORED:
                log.warning("the parameter %s has no effect in Ovenbird, and is left out", name)
            keys |= _translated(name, value)
        return keys | ({"messages": list(self.messages)} if self.messages else {})

    @property
    def preamble(self) -> tuple[dict[str, str], ...]:
        """The SYSTEM and MESSAGE lines, which open every conversation."""
        return ({"role": "system", "content": self.system}, *self.messages) if self.system else self.messages

    def context_length(self, trained: object) -> int | None:
        """Its `num_ctx`. As in Ollama, that is never more than the model was `trained` for."""
        asked = self.parameters.get("num_ctx")
        if not isinstance(asked, int | float) or not 1 <= asked < math.inf:
            return None
        return min(int(asked), trained) if type(trained) is int and trained > 0 else int(asked)

    def parameter_pairs(self) -> Iterator[tuple[str, Any]]:
        """One for each PARAMETER line."""
        for name, value in self.parameters.items():
            yield from ((name, one) for one in (value if isinstance(value, list | tuple) else [value]))

    def __str__(self) -> str:
        lines = [f"FROM {source}" for source in self.sources]
        lines += [f"{name.upper()} {_quoted(text)}" for name in _TEXT_KEYS if (text := getattr(self, name))]
        lines += [f"PARAMETER {name} {_quoted(str(value))}" for name, value in self.parameter_pairs()]
        lines += [f"MESSAGE {message['role']} {_quoted(message['content'])}" for message in self.messages]
        return "\n".join(lines) + "\n"


def _instructions(text: str, where: object) -> Iterator[tuple[int, str, str, str]]:
    """Each one's line, its name, the parameter or role that it is about, and its value."""
    position = 0
    line = 1

    def take(pattern: re.Pattern[str]) -> str:
        nonlocal position, line
        if not (found := pattern.match(text, position)):
            raise InputError(f"{where}, line {line}: the quote that opens here is never closed at the end of a line")
        position = found.end()
        line += found[0].count("\n")
        return found[3].strip() if found.lastindex == 3 else found[found.lastindex or 0]

    take(_BLANK)
    while position < len(text):
        first_line = line
        instruction = take(_WORD).lower()
        if instruction not in _INSTRUCTIONS:
            known = ", ".join(_INSTRUCTIONS).upper()
            raise InputError(f"{where}, line {line}: {instruction.upper()!r:.40} is not one of {known}")
        word = take(_WORD) if instruction in ("parameter", "message") else ""
        yield first_line, instruction, word, take(_VALUE)
        take(_BLANK)


def _number(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _translated(name: str, value: Any) -> dict[str, Any]:
    """A parameter as a checked option or setting, unless it has no effect."""
    if name in _IGNORED or value is None or value in _UNSET.get(name, ()) or (name, value) == ("typical_p", 1):
        return {}
    if name not in _KEYS:
        raise OptionError(f"the parameter {name!r:.40} is not supported; these are: {', '.join(_KEYS)}")
    key = _KEYS[name]
    domain = (OPTIONS | SETTINGS)[key].domain
    if isinstance(value, float) and value.is_integer() and domain.type is int:
        value = int(value)
    try:
        return {key: domain.convert(value)}
    except ValueError:
        raise OptionError(f"the parameter {name} must be {domain.description}, not {value!r:.80}") from None


def _quoted(text: str) -> str:
    return text if re.fullmatch(r'[^\s"]+', text) else f'"""{text}"""'
