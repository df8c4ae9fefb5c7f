"""A session's pictures and clips in its file: each one once, as a record, and referred to by its number."""

from collections.abc import Mapping
from typing import Any

from ovenbird.base.errors import StateError
from ovenbird.base.tokens import MediaSpan, spans_in
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.messages import MediaPart, Message
from ovenbird.formats import picture
from ovenbird.formats.medium import Medium
from ovenbird.formats.picture import Picture
from ovenbird.formats.sound import clip
from ovenbird.formats.sound.clip import Clip
from ovenbird.media.encoders import MediaEncoders
from ovenbird.sessions.file.records import RecordReader


class SavedMedia:
    """The media of a saved session, numbered so that its messages and spans can name them. Pictures come first."""

    def __init__(self, pictures: list[Picture], clips: list[Clip]) -> None:
        self.media: list[Medium] = [*pictures, *clips]
        self.counts = {"pictures": len(pictures), "clips": len(clips)}
        self._numbers = {medium.digest: number for number, medium in enumerate(self.media)}

    @classmethod
    def of(cls, conversation: Conversation) -> "SavedMedia":
        media = dict.fromkeys(conversation.media)
        pictures = [medium for medium in media if isinstance(medium, Picture)]
        return cls(pictures, [medium for medium in media if isinstance(medium, Clip)])

    @classmethod
    def read(cls, reader: RecordReader, pictures: int, clips: int) -> "SavedMedia":
        saved = cls(
            [Picture.from_bytes(reader.read(picture.MAX_BYTES)) for _ in range(pictures)],
            [Clip.from_bytes(reader.read(clip.MAX_BYTES)) for _ in range(clips)],
        )
        for medium in saved.media:
            medium.verify()
        return saved

    def write_message(self, message: Message) -> dict[str, Any]:
        return message.as_dict(self._write_part)

    def read_message(self, saved: Mapping[str, Any]) -> Message:
        """A file never names a medium by its path."""
        if not isinstance(saved.get("content"), list):
            return Message.parse(saved)
        parts = [part if part["type"] == "text" else MediaPart(self.media[part["number"]]) for part in saved["content"]]
        return Message.parse({**saved, "content": parts})

    def write_spans(self, tokens: list[int]) -> list[list[int]]:
        return [
            [start, length, self._numbers[span.digest], span.part, *_shape(span)]
            for start, length, span in spans_in(tokens)
        ]

    def restore_spans(self, tokens: list[int], saved: list[list[int]], encoders: MediaEncoders, name: str) -> None:
        """Put the placeholders back among `tokens`."""
        end = 0
        for start, length, number, part, rows, columns in saved:
            medium = self.media[number]
            spans = [piece for piece in encoders.pieces(medium) if isinstance(piece, MediaSpan)]
            if [_shape(span) for span in spans[part : part + 1]] != [(rows, columns)]:
                if isinstance(medium, Clip):
                    raise StateError(f"{name} has clips of other lengths than this engine makes; use the same mmproj")
                raise StateError(
                    f"{name} has pictures of other sizes than this engine makes; use the same image_tokens"
                )
            span = spans[part]
            if (
                not end <= start < start + length <= len(tokens)
                or not span.two_way * span.length <= length <= span.length
            ):
                raise ValueError("a picture or a clip is outside the tokens")
            end = start + length
            tokens[start:end] = span.placeholders()[:length]

    def _write_part(self, part: MediaPart) -> dict[str, Any]:
        kind = "picture" if isinstance(part.medium, Picture) else "clip"
        return {"type": kind, "number": self._numbers[part.medium.digest]}


def _shape(span: MediaSpan) -> tuple[int, int]:
    """Its rows and columns of tokens. One that is no grid has no columns."""
    return span.length // (span.columns or 1), span.columns
