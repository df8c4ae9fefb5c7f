"""What a bundle says about text, whichever of Google's two messages it uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import FileRange
from ovenbird.litert.formats import messages

Marker = str | tuple[int, ...]  # a start or stop, spelled out or as token ids

_GREEDY = 3
_TOP_K = 1
_GPT2_BYTES = 1
_USUAL_POOLING = 3


class Affixes(NamedTuple):
    """The text before and after a role's message."""

    prefix: str = ""
    suffix: str = ""


class MediaSettings(NamedTuple):
    """What a Gemma's metadata says of media. It may leave out the token before a picture, and a picture's budget."""

    family: str
    image_start: str
    image_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """What a bundle says of its markers, chat format and sampling.

    `roles` and `preamble` describe the chat format where there is no Jinja `template`.

    With `byte_mapped`, the SentencePiece model knows each byte by the character that GPT-2 gives it.
    """

    start: Marker = ()
    stops: tuple[Marker, ...] = ()
    suppressed: tuple[int, ...] = ()
    template: str = ""
    roles: Mapping[str, Affixes] = field(default_factory=dict)
    preamble: str = ""
    sampling: Mapping[str, float] = field(default_factory=dict)
    byte_mapped: bool = False
    context: int = 0
    media: MediaSettings | None = None


def from_metadata(metadata: Any) -> TextSettings:
    """From LiteRT-LM's LlmMetadata."""
    sampler = metadata.sampler
    sampling = {"top_k": sampler.top_k, "top_p": sampler.top_p * (sampler.kind != _TOP_K)}
    sampling = {name: value for name, value in sampling.items() if value}
    if sampler.kind == _GREEDY or sampler.HasField("temperature"):
        sampling["temperature"] = 0.0 if sampler.kind == _GREEDY else sampler.temperature
    return TextSettings(
        start=_marker(metadata.start),
        stops=tuple(map(_marker, metadata.stops)),
        suppressed=tuple(metadata.suppressed.ids),
        template=metadata.template,
        roles=_roles(metadata.roles),
        sampling=sampling,
        context=metadata.context,
        media=_media(metadata.family),
    )


def from_parameters(parameters: Any) -> TextSettings:
    """From MediaPipe's LlmParameters."""
    return TextSettings(
        start=(parameters.start_id,) if parameters.HasField("start_id") else parameters.start_text,
        stops=(*parameters.stop_texts, *((token,) for token in parameters.stop_ids)),
        roles=_roles(parameters.roles) or _roles_of_one_prompt(parameters.prompt),
        preamble=parameters.prompt.preamble,
        byte_mapped=_GPT2_BYTES in parameters.normalizations,
    )


def from_either(data: FileRange, source: object) -> TextSettings:
    """From the METADATA of a `.task`, which does not say which of the two it is."""
    try:
        metadata = messages.parse("LlmMetadata", data, source)
    except ModelError:
        metadata = None
    # In LlmParameters these numbers have other wire types, so they would not have been read.
    if metadata is not None and (metadata.stops or any(map(metadata.HasField, ("roles", "sampler", "context")))):
        return from_metadata(metadata)
    return from_parameters(messages.parse("LlmParameters", data, source))


def _media(family: Any) -> MediaSettings | None:
    if family.HasField("gemma4"):
        given = family.gemma4
        tokens = max(0, given.most_patches) // (given.pooling or _USUAL_POOLING) ** 2
        return MediaSettings("gemma4", given.image_start.text, tokens)
    return next((MediaSettings("gemma3", given.image_start.text) for _, given in family.ListFields()), None)


def _marker(token: Any) -> Marker:
    return token.text or tuple(token.sequence.ids)


def _roles(roles: Any) -> dict[str, Affixes]:
    return {role.name: Affixes(text.prefix, text.suffix) for role, text in roles.ListFields() if text.ByteSize()}


def _roles_of_one_prompt(prompt: Any) -> dict[str, Affixes]:
    """The oldest form has one suffix, whose first line closes the user's turn and whose rest opens the model's."""
    if not (prompt.prefix or prompt.suffix):
        return {}
    cut = prompt.suffix.find("\n") + 1
    closing = prompt.suffix[:cut]
    opening = prompt.suffix[cut:]
    return {"user": Affixes(prompt.prefix, closing), "assistant": Affixes(opening, closing)}
