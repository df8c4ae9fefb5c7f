"""The record of how a model lays out its turn. The reader, the grammar and the writer all follow from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ovenbird.chat.formats.markers import COUNT, NAME, TAG, WORD, first_phrase


class Tags(NamedTuple):
    """The markers before and after a part of a turn."""

    opener: str
    closer: str


CDATA = Tags("<![CDATA[", "]]>")


@dataclass(frozen=True)
class JsonArguments:
    """Arguments as JSON: `{"city": "Oslo", "days": 3}`."""

    indented: bool = False


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments between tags: `<parameter=city>Oslo</parameter>`.

    Strings stand as they are, and the tool's schema says which values are such. White space at the inner side of
    `value_opener` and `value_closer` is padding, and no part of the value.
    """

    key_opener: str
    value_opener: str
    value_closer: str
    other_opener: str = ""  # in place of `value_opener`, if the format marks the values that are not strings
    cdata: bool = False  # a string may be wrapped as in XML


@dataclass(frozen=True)
class PythonArguments:
    """Arguments as in a Python call: `(city="Oslo", days=3)`."""


@dataclass(frozen=True)
class GemmaArguments:
    """Arguments as Gemma 4 writes them: `{city:<|"|>Oslo<|"|>,days:3}`.

    Keys are bare, and a string stands as it is between two `quote`s.
    """

    quote: str = '<|"|>'


Arguments = JsonArguments | TaggedArguments | PythonArguments | GemmaArguments


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """One spelling of tool calls.

    A run of calls is `opener call (separator call)* closer`, and one call is `head arguments tail`.

    If a call is one JSON object, `keys` are those of its name and its arguments, and it is read in any order.
    """

    opener: str = ""
    head: str = NAME
    arguments: Arguments = field(default_factory=JsonArguments)
    tail: str = ""
    separator: str | None = None  # None if a turn has room for one call only
    closer: str = ""
    keys: tuple[str, str] | None = None

    @cached_property
    def trigger(self) -> str:
        """The text that announces calls in the middle of an answer. Without one they can only begin an answer."""
        phrase = first_phrase(re.split(f"{WORD}|{COUNT}", self.opener)[0])
        if tags := list(TAG.finditer(phrase)):
            return phrase[: tags[-1].end()]
        return phrase if re.search(r'[^\s\[{("]', phrase) else ""


@dataclass(frozen=True, kw_only=True)
class Format:
    """The layout of an assistant's turn.

    A turn is reasoning, then content and calls; each is optional. Of several spellings, the first is written.

    Some formats make each part a message of its own, and have `joint` between two. `ending` is the markup between the
    last part and the end token.
    """

    reasoning: Tags | None = None
    content: tuple[Tags, ...] = ()
    calls: tuple[CallFormat, ...] = ()
    joint: str = ""
    ending: str = ""

    @cached_property
    def markers(self) -> str:
        """All of its text, in which to look for a token's spelling."""
        return "\n".join(_strings(self))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
    elif is_dataclass(value):
        for each in fields(Format if isinstance(value, Format) else value):
            yield from _strings(getattr(value, each.name))
