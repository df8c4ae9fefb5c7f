"""The content parts and answer formats of chat completions and responses."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ovenbird.server.attachments import audio_part, file_part, image_part, text_part
from ovenbird.server.conversation import ANY_OBJECT, DataUrl, Schema, content_of
from ovenbird.server.request import Json, List, Shape

FormatType = Literal["text", "json_object", "json_schema"]
Verbosity = Literal["low", "medium", "high"]

_NOT_FOR_TEMPLATES = ("cache_control", "prompt_cache_breakpoint", "annotations", "citations", "id", "index")


class TextPart(Shape):
    """A piece of text. Some templates read its further keys, such as the languages of a translation."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


class RefusalPart(Shape):
    """The words with which an earlier reply declined to answer."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Shape):
    """A picture's bytes, as a data: URL."""

    url: DataUrl


class ImagePart(Shape):
    """A picture."""

    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | DataUrl


class InputAudio(Shape):
    """A sound file's bytes, in base64. Its content says what kind it is, whatever `format` does."""

    data: str
    format: str | None = None


class AudioPart(Shape):
    """A clip of sound."""

    type: Literal["input_audio"]
    input_audio: InputAudio


def _not_by_reference(reference: Any) -> None:
    if reference:
        raise ValueError("a file must come as file_data; the server keeps no files and fetches no address")


class File(Shape):
    """A PDF or a text file, as base64 or a data: URL."""

    file_id: Annotated[None, BeforeValidator(_not_by_reference)] = None
    file_url: Annotated[None, BeforeValidator(_not_by_reference)] = None
    file_data: str
    filename: str | None = None


class FilePart(Shape):
    """A file in a chat completion."""

    type: Literal["file"]
    file: File


class InputFilePart(File):
    """A file in a response's input."""

    type: Literal["input_file"]


Part = TextPart | RefusalPart | ImagePart | AudioPart | FilePart | InputFilePart
Content = str | List[Part]


class NamedSchema(Shape):
    """The wrapper around an answer's JSON Schema."""

    value: Schema | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """The format of the answer. llama-server also takes a schema right here, beside the type."""

    type: FormatType
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.value is None:
            raise ValueError("the type 'json_schema' needs the field json_schema")
        return self

    def settings(self) -> Json:
        return format_settings(self.type, (self.json_schema or self).value)


def parts_of(content: Content | None) -> list[Json]:
    if not isinstance(content, list):
        return [text_part(content)] if content else []
    return [neutral for part in content for neutral in _neutral_parts(part)]


def neutral_content(content: Content | None) -> str | list[Json]:
    return content_of(parts_of(content))


def _neutral_parts(part: Part) -> Iterator[Json]:
    match part:
        case TextPart(type="text"):
            yield text_part(part.text) | {key: value for key, value in part if key not in _NOT_FOR_TEMPLATES}
        case TextPart() | RefusalPart():
            yield text_part(part.text)
        case ImagePart(image_url=str(url)) | ImagePart(image_url=ImageUrl(url=url)):
            yield image_part(url)
        case AudioPart():
            yield audio_part(part.input_audio.data)
        case FilePart(file=File(file_data=data, filename=name)) | File(file_data=data, filename=name):
            if name:
                yield text_part(name)
            yield file_part(data, name)


def format_settings(kind: FormatType, schema: Any) -> Json:
    if kind == "text":
        return {}
    return {"json_schema": ANY_OBJECT if schema is None else schema}
