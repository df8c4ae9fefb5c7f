"""Plain text to token ids, for each kind of vocabulary.

The merging is done here because the `tokenizers` library needs half a second and over 100 MB to take in a large list
of merges, at every start, while a prompt is encoded far faster than any model can read it either way.
"""

import heapq
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from itertools import chain

import numpy as np

from ovenbird.vocabulary.pretokenizers import PreTokenizer
from ovenbird.vocabulary.spelling import SPACE_MARK, byte_token, spell_bytes
from ovenbird.vocabulary.string_index import StringIndex

Encoder = Callable[[str], Iterable[int]]
Find = Callable[[str], int | None]  # the token of a spelling
Rank = Callable[[str, str], float | None]  # of two neighbours: the lowest are joined first, and None never

_BEFORE_SPACE = re.compile(f"{SPACE_MARK}(?<=([^\0]){SPACE_MARK})")
_REMEMBERED_WORDS = 1 << 14
_MAX_CACHED_WORD_LENGTH = 64


def rank_by_merges(merges: StringIndex) -> Rank:
    return lambda left, right: merges.find(f"{left} {right}")


def rank_by_scores(find: Find, scores: np.ndarray) -> Rank:
    ranks = (-scores.astype(np.float64)).data
    return lambda left, right: None if (token := find(left + right)) is None else ranks[token]


def merge(word: str, rank: Rank) -> list[str]:
    """Start from single characters and keep joining the best pair of neighbours, the leftmost of equals."""
    parts = [*word, ""]  # each at the offset of its first character; one that was absorbed is empty
    before = list(range(-1, len(word)))
    rank = cache(rank) if len(word) > _MAX_CACHED_WORD_LENGTH else rank  # long words are mostly runs of one character
    pairs: list[tuple[float, int, int]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and parts[right] and (found := rank(parts[left], parts[right])) is not None:
            heapq.heappush(pairs, (found, left, right + len(parts[right])))

    for left in range(len(word) - 1):
        offer(left, left + 1)
    while pairs:
        _, left, end = heapq.heappop(pairs)
        right = left + len(parts[left])
        if left < right < end == right + len(parts[right]):  # neither has changed since the offer
            parts[left] = word[left:end]
            parts[right] = ""
            before[end] = left
            offer(before[left], left)
            offer(left, end)
    return [part for part in parts if part]


def byte_level_encoder(find: Find, rank: Rank, pre: PreTokenizer) -> Encoder:
    def encode_word(word: str) -> list[int]:
        spelled = spell_bytes(word.encode(errors="surrogateescape"))
        if pre.whole_words and (token := find(spelled)) is not None:
            return [token]
        parts = ((part, find(part)) for part in merge(spelled, rank))
        tokens = chain.from_iterable(map(find, part) if token is None else [token] for part, token in parts)
        return [token for token in tokens if token is not None]  # some vocabularies lack, and skip, a few rare bytes

    return word_by_word(pre.split, encode_word)


def character_encoder(
    find: Find, rank: Rank, pre: PreTokenizer | None, spellings: StringIndex, unknown: int | None
) -> Encoder:
    """SentencePiece and its relatives: merges of characters, and byte tokens for a character that has no token."""
    # Merges may cross spaces, but not after a character that precedes a space in no token, so the text is cut there.
    bridges = set(_BEFORE_SPACE.findall(spellings.data.decode(errors="replace")))
    boundary = re.compile(f"(?<=[^\0{re.escape(''.join(bridges))}])(?={SPACE_MARK})")

    def split(text: str) -> Iterable[str]:
        lines = pre.split(text) if pre else [text]
        return (word for line in lines for word in boundary.split(line.replace(" ", SPACE_MARK)))

    def encode_part(part: str) -> list[int]:
        if (token := find(part)) is not None:
            return [token]
        tokens = [token for byte in part.encode() if (token := find(byte_token(byte))) is not None]
        return tokens if len(tokens) == len(part.encode()) or unknown is None else [unknown]

    def encode_word(word: str) -> list[int]:
        if pre and pre.whole_newlines and word.startswith("\n") and (token := find(word)) is not None:
            return [token]
        return [token for part in merge(word, rank) for token in encode_part(part)]

    return word_by_word(split, encode_word)


def wordpiece_encoder(ids: Mapping[str, int], unknown: str, lowercase: bool, strip_accents: bool) -> Encoder:
    """GGUF marks the pieces that start a word, where BERT marks those that continue one."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    pieces = {name[1:] if name.startswith(SPACE_MARK) else "##" + name: token for name, token in ids.items()}
    tokenizer = Tokenizer(models.WordPiece({**pieces, unknown: ids[unknown]}, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return lambda text: tokenizer.encode(text).ids


def word_by_word(split: Callable[[str], Iterable[str]], encode_word: Callable[[str], list[int]]) -> Encoder:
    remembered = lru_cache(_REMEMBERED_WORDS)(encode_word)
    return lambda text: chain.from_iterable(
        remembered(word) if len(word) <= _MAX_CACHED_WORD_LENGTH else encode_word(word) for word in split(text)
    )
