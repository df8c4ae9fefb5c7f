"""Keeping the text of messages from turning into control tokens.

While the template runs, each "<" and "[" of that text is replaced by a stand-in that occurs nowhere else. Afterwards a
token counts only if the rendered text spells it without stand-ins. So it does not matter how the template cuts, joins
or trims the strings that it is given.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ovenbird.base.errors import InputError
from ovenbird.chat.formats.reply_format import MARKUP
from ovenbird.chat.template.framing import MEDIA_TAG
from ovenbird.vocabulary.special_tokens import looks_like_control
from ovenbird.vocabulary.vocabulary import Vocabulary

_BRACKETS = "<["
_STAND_INS = range(0x20000, 0x2A6D7)  # rare ideographs: they have no case, and `repr` does not escape them


class Guard:
    """The tokens that a user's text never becomes: control tokens, and the added tags that the template mentions.

    An assistant's message may have the model's `own_tokens`.
    """

    def __init__(self, vocabulary: Vocabulary, template: str, own_tokens: frozenset[int]) -> None:
        self.own_tokens = own_tokens
        self.vocabulary = vocabulary
        added = ((token, vocabulary.spellings[token]) for token in vocabulary.added_ids)
        tags = {token: tag for token, tag in added if tag.startswith(tuple(_BRACKETS)) and tag in template}
        of_media = {token for token in vocabulary.added_ids if MEDIA_TAG.fullmatch(vocabulary.spellings[token])}
        self.tokens = vocabulary.control_ids.union(tags, of_media)
        controls = (vocabulary.spellings[token] for token in vocabulary.control_ids)
        self.unbracketed = [name for name in controls if name and not any(bracket in name for bracket in _BRACKETS)]
        # An assistant's own markup is left alone: the model wrote it as tokens, and templates look for it.
        own = sorted(
            MARKUP.union(tag for token, tag in tags.items() if not (token in of_media or looks_like_control(tag)))
        )
        self.assistant_markup = re.compile(f"({'|'.join(map(re.escape, own))})")


class Quoter:
    """An escaper of the caller's strings, for one rendering.

    `inputs` is everything that the rendered text may be made of. With `parse_special`, messages are left alone.
    """

    def __init__(self, guard: Guard, inputs: Any, parse_special: bool = False) -> None:
        self._parse_special = parse_special
        self._guard = guard
        used = set(json.dumps(inputs, ensure_ascii=False))
        hidden = {*_BRACKETS, *(name[0] for name in guard.unbracketed)}
        self._stand_in = dict(zip(hidden, (chr(code) for code in _STAND_INS if chr(code) not in used), strict=False))
        if len(self._stand_in) < len(hidden):
            raise InputError("the conversation has every one of the 42,711 ideographs from U+20000; leave some out")
        self.stand_ins = "".join(self._stand_in.values())

    def quote(self, value: Any) -> Any:
        """A copy of a JSON value, with stand-ins in its strings."""
        return _with_strings(value, self._quote_text)

    def quote_message(self, message: dict[str, Any]) -> Any:
        if self._parse_special:
            return message
        if message["role"] != "assistant":
            return self.quote(message)
        content = _with_strings(message["content"], self._quote_answer)
        return _with_strings(message, self._quote_around_own_tokens) | {"content": content}

    def _quote_text(self, text: str) -> str:
        for bracket in _BRACKETS:
            text = text.replace(bracket, self._stand_in[bracket])
        for name in self._guard.unbracketed:
            text = text.replace(name, self._stand_in[name[0]] + name[1:])
        return text

    def _quote_around_own_tokens(self, text: str) -> str:
        pieces = []
        position = 0
        for start, end, token in self._guard.vocabulary.find_special(text):
            if token in self._guard.own_tokens:
                pieces += [self._quote_text(text[position:start]), text[start:end]]
                position = end
        return "".join(pieces) + self._quote_text(text[position:])

    def _quote_answer(self, text: str) -> str:
        parts = self._guard.assistant_markup.split(text)
        parts[::2] = map(self._quote_around_own_tokens, parts[::2])
        return "".join(parts)

    def restore(self, text: str) -> str:
        for character, stand_in in self._stand_in.items():
            text = text.replace(stand_in, character)
        return text

    def encode(self, rendered: str, continues: bool = False) -> list[int]:
        vocabulary = self._guard.vocabulary
        guarded = self._guard.tokens

        def is_meant(token: int, start: int) -> bool:
            return token not in guarded or rendered.startswith(vocabulary.spellings[token], start)

        verbatim = frozenset() if self._parse_special else self._guard.own_tokens
        return vocabulary.encode_where(self.restore(rendered), is_meant, continues, verbatim)


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_with_strings(key, change): _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
