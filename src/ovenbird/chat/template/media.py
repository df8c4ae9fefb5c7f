"""Media in one rendering. The template writes a mark for each, which is then replaced by the medium's tokens."""

import re
from collections import defaultdict
from typing import Any, Protocol

from ovenbird.base.errors import InputError, TemplateError
from ovenbird.base.tokens import MediaSpan
from ovenbird.chat.messages import MediaPart
from ovenbird.chat.template.probe import Probe, Turn
from ovenbird.chat.template.quoting import Quoter
from ovenbird.formats.medium import Medium, Modality, modality_of

_PART_TYPES = {"vision": "image", "audio": "audio"}  # by which templates know them
_PLURALS = {"vision": "pictures", "audio": "clips"}


class MediaFormat(Protocol):
    """How a model wants pictures and sound in its prompt."""

    def mark(self, modality: Modality) -> str: ...

    def pieces(self, medium: Medium) -> list[str | MediaSpan]: ...


class Marks:
    """The media of one rendering, in the order of their marks."""

    def __init__(self, format: MediaFormat | None, probe: Probe) -> None:
        self._given_format = format
        self._probe = probe
        self._numbered: list[Medium] = []
        self._placed: dict[Modality, list[Medium]] = defaultdict(list)  # in the order that the template meets them

    def numbered(self, part: MediaPart) -> dict[str, Any]:
        """A part that stands for the medium while the conversation is fitted to the template."""
        self._numbered.append(part.medium)
        return {"type": "medium", "number": len(self._numbered) - 1}

    def placed(self, turn: Turn) -> Turn:
        """The turn as the template is to see it. Where that does not know a modality, its marks are given as text."""
        if isinstance(turn["content"], str):
            return turn
        parts = []
        for part in turn["content"]:
            if part["type"] == "medium":
                medium = self._numbered[part["number"]]
                modality = modality_of(medium)
                self._placed[modality].append(medium)
                mark = self._format.mark(modality)
                kind = _PART_TYPES[modality]
                is_known = self._probe.takes_media(turn["role"], kind, mark)
                part = {"type": kind} if is_known else {"type": "text", "text": mark}
            parts.append(part)
        return turn | {"content": parts}

    def encode(self, rendered: str, quoter: Quoter) -> list[int]:
        """A mark that a user typed has been quoted, so every one here is a medium's."""
        if not self._placed:
            return quoter.encode(rendered)
        waiting = {}
        for modality, media in self._placed.items():
            mark = self._format.mark(modality)
            if (places := rendered.count(mark)) != len(media):
                raise TemplateError(f"has a place for {places} of the {len(media)} {_PLURALS[modality]}")
            waiting[mark] = iter(media)
        text, *rest = re.split(f"({'|'.join(map(re.escape, waiting))})", rendered)
        tokens: list[int] = []
        for mark, after in zip(rest[::2], rest[1::2], strict=True):
            for piece in self._format.pieces(next(waiting[mark])):
                if isinstance(piece, str):
                    text += piece  # its line ends may merge with the template's into one token
                else:
                    tokens += quoter.encode(text, continues=bool(tokens)) + piece.placeholders()
                    text = ""
            text += after
        return tokens + quoter.encode(text, continues=True)

    @property
    def _format(self) -> MediaFormat:
        if self._given_format is None:
            raise InputError("pictures and sound need a model that can see or hear")
        return self._given_format
