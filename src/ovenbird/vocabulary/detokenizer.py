"""Tokens to text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Collection

from ovenbird.vocabulary.vocabulary import Vocabulary


class Detokenizer:
    """The bytes of an unfinished character wait for the rest of it. Control tokens give no text unless `shown`."""

    def __init__(self, vocabulary: Vocabulary, shown: Collection[str] = ()) -> None:
        self._vocabulary = vocabulary
        self._shown = shown
        self._unfinished = b""

    def push(self, token: int) -> str:
        vocabulary = self._vocabulary
        if token in vocabulary.control_ids and vocabulary.spellings[token] not in self._shown:
            return ""
        data = self._unfinished + vocabulary.token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text
