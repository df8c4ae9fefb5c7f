"""Keeping the text of messages from turning into control tokens.

While the template runs, each "<" and "[" of that text is replaced by a stand-in that occurs nowhere else. Afterwards a
token counts only if the rendered text spells it without stand-ins. So it does not matter how the template cuts, joins
or trims the strings that it is given.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ovenbird.base.errors import InputError
from ovenbird.chat.formats.reply_format import MARKUP
from ovenbird.vocabulary.special_tokens import looks_like_control
from ovenbird.vocabulary.vocabulary import Vocabulary

_BRACKETS = "<["
_PICTURE_TAG = re.compile(r"<[|\w]*(image|vision_|img_|global-img|row_\d)[|\w]*>")
_STAND_INS = range(0x20000, 0x2A6D7)  # rare ideographs: they have no case, and `repr` does not escape them


class Guard:
    """The tokens that only a template may write: control tokens, and the added tags that its source mentions."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self.vocabulary = vocabulary
        added = ((token, vocabulary.spellings[token]) for token in vocabulary.added_ids)
        tags = {token: tag for token, tag in added if tag.startswith(tuple(_BRACKETS)) and tag in template}
        of_pictures = {token for token in vocabulary.added_ids if _PICTURE_TAG.fullmatch(vocabulary.spellings[token])}
        self.tokens = vocabulary.control_ids.union(tags, of_pictures)
        controls = (vocabulary.spellings[token] for token in vocabulary.control_ids)
        self.unbracketed = [name for name in controls if name and not any(bracket in name for bracket in _BRACKETS)]
        # An assistant's own markup is left alone: the model wrote it as tokens, and templates look for it.
        own = sorted(
            MARKUP.union(tag for token, tag in tags.items() if not (token in of_pictures or looks_like_control(tag)))
        )
        self.assistant_markup = re.compile(f"({'|'.join(map(re.escape, own))})")


class Quoter:
    """An escaper of the caller's strings, for one rendering.

    `inputs` is everything that the rendered text may be made of.
    """

    def __init__(self, guard: Guard, inputs: Any) -> None:
        self._guard = guard
        used = set(json.dumps(inputs, ensure_ascii=False))
        hidden = {*_BRACKETS, *(name[0] for name in guard.unbracketed)}
        self._stand_in = dict(zip(hidden, (chr(code) for code in _STAND_INS if chr(code) not in used), strict=False))
        if len(self._stand_in) < len(hidden):
            raise InputError("the conversation has every one of the 42,711 ideographs from U+20000; leave some out")
        self.stand_ins = "".join(self._stand_in.values())

    def quote(self, value: Any) -> Any:
        """A copy of a JSON value, with stand-ins in its strings."""
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item) for item in value]
        if isinstance(value, str):
            for bracket in _BRACKETS:
                value = value.replace(bracket, self._stand_in[bracket])
            for name in self._guard.unbracketed:
                value = value.replace(name, self._stand_in[name[0]] + name[1:])
        return value

    def quote_message(self, message: dict[str, Any]) -> dict[str, Any]:
        quoted: dict[str, Any] = self.quote(message)
        if message["role"] == "assistant" and isinstance(message["content"], str):
            parts = self._guard.assistant_markup.split(message["content"])
            parts[::2] = self.quote(parts[::2])
            quoted["content"] = "".join(parts)
        return quoted

    def restore(self, text: str) -> str:
        for character, stand_in in self._stand_in.items():
            text = text.replace(stand_in, character)
        return text

    def encode(self, rendered: str, continues: bool = False) -> list[int]:
        vocabulary = self._guard.vocabulary
        guarded = self._guard.tokens

        def is_meant(token: int, start: int) -> bool:
            return token not in guarded or rendered.startswith(vocabulary.spellings[token], start)

        return vocabulary.encode_where(self.restore(rendered), is_meant, continues)
