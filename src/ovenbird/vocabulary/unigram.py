"""The Unigram tokenizer of XLM-RoBERTa and most other multilingual encoders, which GGUF calls "t5".

Each piece has a log-probability. A word is cut into the pieces with the highest sum, found by the Viterbi algorithm.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ovenbird.formats.fields import Fields
from ovenbird.vocabulary.encoders import Encoder, word_by_word
from ovenbird.vocabulary.spelling import SPACE_MARK

MAX_PIECE_LENGTH = 512  # SentencePiece's own limit

# The flags under `tokenizer.ggml.normalizer`, in the order in which they apply, with their names in tokenizer.json.
NORMALIZERS = {
    "nmt": "Nmt",
    "nfc": "NFC",
    "nfkc": "NFKC",
    "nfd": "NFD",
    "nfkd": "NFKD",
    "strip_accents": "StripAccents",
    "lowercase": "Lowercase",
}

_UNKNOWN_PENALTY = 10.0  # below the rarest piece, as in SentencePiece
_BETWEEN_SPACES = re.compile(r"[\S\x1c-\x1f]+")  # Python counts four separators as white space, and Unicode does not
_WORD = re.compile(f"{SPACE_MARK}[^{SPACE_MARK}]*|[^{SPACE_MARK}]+")


class Unigram:
    """A Unigram language model, which cuts a word into its likeliest pieces, none of them in `excluded`."""

    def __init__(self, spellings: Sequence[str], scores: np.ndarray, excluded: Collection[int], unknown: int) -> None:
        self._ids = {spelling: token for token, spelling in enumerate(spellings) if token not in excluded}
        self._scores = scores.astype(np.float64).data
        self._unknown = unknown
        self._unknown_score = float(np.delete(scores, list(excluded)).min(initial=0)) - _UNKNOWN_PENALTY
        self._longest = min(max(map(len, self._ids), default=1), MAX_PIECE_LENGTH)

    def encode(self, word: str) -> list[int]:
        # For each prefix of the word: the score of its best cut, and where that cut's last piece starts, with its id.
        best = [0.0] + [-math.inf] * len(word)
        last = [(end - 1, self._unknown) for end in range(len(word) + 1)]
        for start in range(len(word)):
            for end, token, score in self._pieces_at(word, start):
                if best[start] + score > best[end]:
                    best[end] = best[start] + score
                    last[end] = (start, token)

        tokens: list[int] = []
        end = len(word)
        while end:
            end, token = last[end]
            if token != self._unknown or tokens[-1:] != [token]:  # a run of unknown characters is one token
                tokens.append(token)
        return tokens[::-1]

    def _pieces_at(self, word: str, start: int) -> Iterator[tuple[int, int, float]]:
        """The end, id and score of each piece that could start here."""
        if word[start] not in self._ids:
            yield start + 1, self._unknown, self._unknown_score
        for end in range(start + 1, min(start + self._longest, len(word)) + 1):
            token = self._ids.get(word[start:end])
            if token is not None:
                yield end, token, self._scores[token]


def unigram_encoder(unigram: Unigram, fields: Fields, character_map: bytes) -> Encoder:
    """`character_map` is SentencePiece's compiled table of replacements, usually NFKC with a few additions."""
    normalize = _normalizer(fields, character_map)
    collapses_spaces = fields.flag("remove_extra_whitespaces", False)
    adds_space = fields.flag("add_space_prefix", True)

    def split(text: str) -> Iterator[str]:
        text = normalize(text)
        for part in _BETWEEN_SPACES.findall(text) if collapses_spaces else [text]:
            part = part.replace(" ", SPACE_MARK)
            if adds_space and part and not part.startswith(SPACE_MARK):
                part = SPACE_MARK + part
            yield from _WORD.findall(part)

    return word_by_word(split, unigram.encode)


def _normalizer(fields: Fields, character_map: bytes) -> Callable[[str], str]:
    from tokenizers import normalizers

    steps = [
        getattr(normalizers, name)() for key, name in NORMALIZERS.items() if fields.flag(f"normalizer.{key}", False)
    ]
    if character_map:
        if not _is_sound(character_map):
            raise fields.damaged(f"the field {fields.prefix}precompiled_charsmap is not a SentencePiece character map")
        steps.append(normalizers.Precompiled(character_map))
    return normalizers.Sequence(steps).normalize_str


def _is_sound(character_map: bytes) -> bool:
    """Whether every look-up stays inside the map. The library does not check, and panics in the middle of a text.

    The map is the size of a double-array trie, the trie's 32-bit units, and the replacements, each ended by a zero.
    """
    size = int.from_bytes(character_map[:4], "little")
    if not 0 < size <= len(character_map) - 4 or size % 4:
        return False
    units = np.frombuffer(character_map, "<u4", size // 4, offset=4).astype(np.int64)
    replacements = character_map[4 + size :]
    if replacements.decode(errors="ignore").encode() != replacements:
        return False

    is_node = units >> 31 == 0  # the others hold a place among the replacements
    is_node[0] = True
    offsets = (units >> 10) << ((units & 1 << 9) >> 6)
    children = np.arange(len(units)) ^ offsets  # a node's child for byte b is at `children ^ b`, and its value at b = 0
    if (children[is_node] | 0xFF).max() >= len(units):
        return False
    has_value = is_node & (units & 1 << 8 != 0)
    places = units[children[has_value]] & 0x7FFFFFFF
    if places.max(initial=-1) >= len(replacements):
        return False
    return not np.any(np.frombuffer(replacements, np.uint8)[places] & 0xC0 == 0x80)  # none starts inside a character
