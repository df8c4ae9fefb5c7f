"""Tokens to text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Collection, Sequence

from ovenbird.vocabulary.vocabulary import Vocabulary


class Detokenizer:
    """An incremental decoder from tokens to text.

    The bytes of an unfinished character wait for the rest of it. A control token gives text only if its spelling is
    among `shown`, or its id among `shown_ids`.
    """

    def __init__(self, vocabulary: Vocabulary, shown: Collection[str] = (), shown_ids: Collection[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._shown = shown
        self._shown_ids = shown_ids
        self._unfinished = b""

    @property
    def is_within_character(self) -> bool:
        return bool(self._unfinished)

    def push(self, token: int) -> str:
        return self._decode(self._bytes_of(token))

    def push_all(self, tokens: Sequence[int]) -> str:
        known = {token: self._bytes_of(token) for token in set(tokens)}
        return self._decode(b"".join(map(known.__getitem__, tokens)))

    def _bytes_of(self, token: int) -> bytes:
        vocabulary = self._vocabulary
        may_be_hidden = token in vocabulary.control_ids and token not in self._shown_ids
        if may_be_hidden and vocabulary.spellings[token] not in self._shown:
            return b""
        return vocabulary.token_bytes(token)

    def _decode(self, added: bytes) -> str:
        data = self._unfinished + added
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text
