"""A session's pictures in its file: each one once, as a record, and referred to by its number."""

from collections.abc import Mapping
from typing import Any

from ovenbird.base.errors import StateError
from ovenbird.base.tokens import MediaSpan, spans_in
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.messages import ImagePart, Message
from ovenbird.formats.picture import MAX_BYTES, Picture
from ovenbird.media.vision import VisionEncoder
from ovenbird.sessions.file.records import RecordReader


class SavedPictures:
    """The pictures of a saved session, numbered so that its messages and spans can name them."""

    def __init__(self, pictures: list[Picture]) -> None:
        self.pictures = pictures
        self._numbers = {picture.digest: number for number, picture in enumerate(pictures)}

    @classmethod
    def of(cls, conversation: Conversation) -> "SavedPictures":
        return cls(list(dict.fromkeys(conversation.pictures)))

    @classmethod
    def read(cls, reader: RecordReader, count: int) -> "SavedPictures":
        pictures = [Picture.from_bytes(reader.read(MAX_BYTES)) for _ in range(count)]
        for picture in pictures:
            picture.verify()
        return cls(pictures)

    def write_message(self, message: Message) -> dict[str, Any]:
        return message.as_dict(lambda part: {"type": "picture", "number": self._numbers[part.picture.digest]})

    def read_message(self, saved: Mapping[str, Any]) -> Message:
        """A file never names a picture by its path."""
        if not isinstance(saved.get("content"), list):
            return Message.parse(saved)
        parts = [
            part if part["type"] == "text" else ImagePart(self.pictures[part["number"]]) for part in saved["content"]
        ]
        return Message.parse({**saved, "content": parts})

    def write_spans(self, tokens: list[int]) -> list[list[int]]:
        return [
            [start, length, self._numbers[span.digest], span.part, span.length // span.columns, span.columns]
            for start, length, span in spans_in(tokens)
        ]

    def restore_spans(self, tokens: list[int], saved: list[list[int]], vision: VisionEncoder, name: str) -> None:
        """Put the placeholders back among `tokens`."""
        end = 0
        for start, length, number, tile, rows, columns in saved:
            spans = [piece for piece in vision.pieces(self.pictures[number]) if isinstance(piece, MediaSpan)]
            if [(span.length, span.columns) for span in spans[tile : tile + 1]] != [(rows * columns, columns)]:
                raise StateError(
                    f"{name} has pictures of other sizes than this engine makes; use the same image_tokens"
                )
            span = spans[tile]
            if (
                not end <= start < start + length <= len(tokens)
                or not span.two_way * span.length <= length <= span.length
            ):
                raise ValueError("a picture is outside the tokens")
            end = start + length
            tokens[start:end] = span.placeholders()[:length]
