"""Pictures in one rendering. The template writes a mark for each, which is then replaced by the picture's tokens."""

from typing import Any, Protocol

from ovenbird.base.errors import InputError, TemplateError
from ovenbird.base.tokens import MediaSpan
from ovenbird.chat.messages import ImagePart
from ovenbird.chat.template.probe import Probe, Turn
from ovenbird.chat.template.quoting import Quoter
from ovenbird.formats.picture import Picture


class PictureFormat(Protocol):
    """How a model wants pictures in its prompt."""

    @property
    def mark(self) -> str: ...

    def pieces(self, picture: Picture) -> list[str | MediaSpan]: ...


class Pictures:
    """The pictures of one rendering, in the order of their marks."""

    def __init__(self, format: PictureFormat | None, probe: Probe) -> None:
        self._given_format = format
        self._probe = probe
        self._numbered: list[Picture] = []
        self._placed: list[Picture] = []  # in the order that the template meets them

    def numbered(self, part: ImagePart) -> dict[str, Any]:
        """A part that stands for the picture while the conversation is fitted to the template."""
        self._numbered.append(part.picture)
        return {"type": "image", "number": len(self._numbered) - 1}

    def placed(self, turn: Turn) -> Turn:
        """The turn as the template is to see it. Where that knows no pictures, their marks are given as text."""
        if isinstance(turn["content"], str):
            return turn
        parts = []
        for part in turn["content"]:
            if part["type"] == "image":
                self._placed.append(self._numbered[part["number"]])
                mark = self._format.mark
                is_known = self._probe.takes_pictures(turn["role"], mark)
                part = {"type": "image"} if is_known else {"type": "text", "text": mark}
            parts.append(part)
        return turn | {"content": parts}

    def encode(self, rendered: str, quoter: Quoter) -> list[int]:
        """A mark that a user typed has been quoted, so every one here is a picture's."""
        if not self._placed:
            return quoter.encode(rendered)
        text, *texts_after = rendered.split(self._format.mark)
        if len(texts_after) != len(self._placed):
            raise TemplateError(f"has a place for {len(texts_after)} of the {len(self._placed)} pictures")
        tokens: list[int] = []
        for picture, after in zip(self._placed, texts_after, strict=True):
            for piece in self._format.pieces(picture):
                if isinstance(piece, str):
                    text += piece  # its line ends may merge with the template's into one token
                else:
                    tokens += quoter.encode(text, continues=bool(tokens)) + piece.placeholders()
                    text = ""
            text += after
        return tokens + quoter.encode(text, continues=True)

    @property
    def _format(self) -> PictureFormat:
        if self._given_format is None:
            raise InputError("pictures need a model that can see")
        return self._given_format
