"""Chat messages: parsed once from OpenAI's form, and written in that form again for templates, files and callers."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ovenbird.base.errors import InputError
from ovenbird.formats.medium import Medium, Modality, modality_of
from ovenbird.formats.picture import Picture
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.clip import Clip
from ovenbird.results import ToolCall
from ovenbird.vocabulary.vocabulary import check_text

MAX_MESSAGES = 1 << 16
MAX_PARTS = 1 << 16  # and tool calls, in all the messages that are added at once
MAX_PICTURES = 256
MAX_CLIPS = 256
MAX_SOUND_HOURS = 4  # which is more than 256K tokens hold

Role = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_MODALITIES: dict[str, Modality] = {"image_url": "vision", "image": "vision", "input_audio": "audio", "audio": "audio"}
_PART_TYPES = ("text", *_MODALITIES)


@dataclass(frozen=True)
class TextPart:
    """A piece of text in a message. `extra` holds the part's other keys, which some templates read."""

    text: str
    extra: Mapping[str, Any] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text, **self.extra}


@dataclass(frozen=True)
class MediaPart:
    """A picture or a clip in a message."""

    medium: Medium

    def as_dict(self) -> dict[str, Any]:
        medium = self.medium
        if isinstance(medium, Picture):
            return {"type": "image_url", "image_url": {"url": medium.url}}
        data = base64.b64encode(medium.data).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": medium.format}}


Part = TextPart | MediaPart


@dataclass(frozen=True)
class Message:
    """One message of a conversation.

    With `prefix`, an assistant's message that comes last is the start of the reply.
    """

    role: Role
    content: str | tuple[Part, ...] = ""
    reasoning: str = ""
    name: str = ""
    tool_call_id: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    prefix: bool = False

    @classmethod
    def parse(cls, given: Any) -> "Message":
        if isinstance(given, Message):
            return given
        if not isinstance(given, Mapping):
            raise InputError(f"a message must be a mapping with a role and content, not {given!r:.80}")
        role = given.get("role")
        if not isinstance(role, str) or role not in _ROLES:
            raise InputError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.80}")
        content = given.get("content")
        calls = given.get("tool_calls") or ()
        if calls and (role != "assistant" or not isinstance(calls, list | tuple)):
            raise InputError("tool_calls must be a list, and only an assistant's message can have it")
        return cls(
            role=_ROLES[role],
            content="" if content is None and role == "assistant" else _content(content),
            reasoning=_optional(given.get("reasoning_content") or given.get("reasoning"), "reasoning_content"),
            name=_optional(given.get("name"), "name"),
            tool_call_id=_optional(given.get("tool_call_id"), "tool_call_id"),
            tool_calls=tuple(_call(call, index) for index, call in enumerate(calls)),
            prefix=role == "assistant" and given.get("prefix") is True,
        )

    @property
    def text(self) -> str:
        """The content as one string, with a line for each text part."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def media(self) -> list[Medium]:
        parts = () if isinstance(self.content, str) else self.content
        return [part.medium for part in parts if isinstance(part, MediaPart)]

    @property
    def is_plain(self) -> bool:
        """Whether `text` says all that the content does."""
        return isinstance(self.content, str) or all(
            isinstance(part, TextPart) and not part.extra for part in self.content
        )

    def as_dict(self, write: Callable[[MediaPart], dict[str, Any]] = MediaPart.as_dict) -> dict[str, Any]:
        """With `role`, `content`, and whichever of the other fields have a value. `write` makes a medium's part."""
        content: str | list[dict[str, Any]] = self.text
        if not isinstance(self.content, str):
            content = [write(part) if isinstance(part, MediaPart) else part.as_dict() for part in self.content]
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {
            "reasoning_content": self.reasoning,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": calls,
            "prefix": self.prefix,
        }
        return {"role": self.role, "content": content} | {key: value for key, value in optional.items() if value}

    def for_caller(self) -> dict[str, Any]:
        """`as_dict`, with a string as the content wherever that says it all."""
        return (replace(self, content=self.text) if self.is_plain else self).as_dict()


def parse_messages(given: Sequence[Any]) -> list[Message]:
    """Their parts are counted first, as reading one may mean decoding a picture or a clip."""
    _check_count(len(given), MAX_MESSAGES, "messages")
    mappings = [message for message in given if isinstance(message, Mapping)]
    contents = [_listed(message.get("content")) for message in mappings]
    calls = sum(len(_listed(message.get("tool_calls"))) for message in mappings)
    _check_count(sum(map(len, contents)) + calls, MAX_PARTS, "parts and tool calls")
    modalities = [_modality(part) for parts in contents for part in parts]
    _check_count(modalities.count("vision"), MAX_PICTURES, "pictures")
    _check_count(modalities.count("audio"), MAX_CLIPS, "clips")
    messages = [Message.parse(message) for message in given]
    check_total_sound(medium for message in messages for medium in message.media)
    return messages


def check_total_sound(media: Iterable[Medium]) -> None:
    """Small files can hold long silences, so the clips are measured one by one, and only up to the limit."""
    samples = 0
    for medium in media:
        samples += medium.length if isinstance(medium, Clip) else 0
        if samples > MAX_SOUND_HOURS * 3600 * SAMPLE_RATE:
            raise InputError(f"the clips together are over the limit of {MAX_SOUND_HOURS} hours at a time")


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"{count:,} {what} are over the limit of {most:,} at a time")


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _modality(part: Any) -> Modality | None:
    if isinstance(part, MediaPart):
        return modality_of(part.medium)
    return _MODALITIES.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"a message's {field} must be a string, not {value!r:.80}")
    check_text(value)
    return value


def _optional(value: Any, field: str) -> str:
    return "" if value is None else _text(value, field)


def _content(content: Any) -> str | tuple[Part, ...]:
    if not isinstance(content, list | tuple):
        return _text(content, "content")
    return tuple(map(_part, content)) or ""


def _part(part: Any) -> Part:
    if isinstance(part, MediaPart):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else part
    if not isinstance(part, Mapping) or kind not in _PART_TYPES:
        known = ", ".join(map(repr, _PART_TYPES))
        raise InputError(f"a part of a message must have one of the types {known}, not {kind!r:.80}")
    if kind != "text":
        return MediaPart(_medium(part))
    extra = {key: value for key, value in part.items() if key not in ("type", "text")}
    return TextPart(_text(part.get("text"), "text part"), json.loads(_json(extra, "the keys of a text part")))


def _medium(part: Mapping[str, Any]) -> Medium:
    """What a file is goes by its content, so a clip's `format` is passed over."""
    given = part.get(part["type"])
    match part["type"]:
        case "image":
            return Picture.of(given)
        case "image_url":
            return Picture.from_url(given.get("url") if isinstance(given, Mapping) else given)
        case "audio":
            return Clip.of(given, part.get("sample_rate", SAMPLE_RATE))
        case _:
            return Clip.from_base64(given.get("data") if isinstance(given, Mapping) else given)


def _json(value: Mapping[str, Any], what: str) -> str:
    try:
        return json.dumps(dict(value), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be JSON ({error})") from None


def _call(call: Any, index: int) -> ToolCall:
    call = vars(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(
            f'tool_calls[{index}] must be like {{"id": ..., "function": {{"name": ..., "arguments": ...}}}}'
        )
    arguments = function.get("arguments") or "{}"
    if isinstance(arguments, Mapping):
        arguments = _json(arguments, f"the arguments of tool_calls[{index}]")
    return ToolCall(
        id=_text(call.get("id") or f"call_{index}", "tool call id"),
        name=_text(function.get("name"), "tool name"),
        arguments=_text(arguments, "tool arguments"),
    )
