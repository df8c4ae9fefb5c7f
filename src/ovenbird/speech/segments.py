"""Phrases, as a window's reading has them, to the segments and words of a transcript."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.models.mel import HOP
from ovenbird.speech.decoding import Reading
from ovenbird.speech.passages import tightened
from ovenbird.speech.pauses import Cuts
from ovenbird.speech.phrases import FADING, Phrase, Stretch, TimedWord
from ovenbird.speech.tokens import Tokens
from ovenbird.speech.transcript import Segment, Word

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")  # here a word is a token, or those of one character
_SHORT_PAUSE = SAMPLE_RATE


def segments_of(stretch: Stretch, first_id: int, cuts: Cuts, *, with_words: bool) -> list[Segment]:
    """With words, a segment starts and ends with them."""
    reading = stretch.reading
    assert reading

    def seconds(start: int, end: int) -> tuple[float, float]:
        # What lies past the stretch is read again with the next one, which must not start earlier.
        start, end = min(start, stretch.length), min(end, stretch.length)
        start, end = cuts.restored(stretch.start + start, stretch.start + end)
        return round(start / SAMPLE_RATE, 3), round(end / SAMPLE_RATE, 3)

    segments: list[Segment] = []
    for phrase, extent in zip(stretch.phrases, _extents(stretch), strict=True):
        timed = phrase.words if with_words else ()
        words = [Word(word.text, *seconds(word.start, word.end), word.probability) for word in timed]
        start, end = (words[0].start, words[-1].end) if words else seconds(*extent)
        segment = Segment(
            id=first_id + len(segments),
            seek=cuts.restored(stretch.start, stretch.start)[0] // HOP,
            start=start,
            end=end,
            text=phrase.text,
            tokens=phrase.tokens,
            temperature=reading.temperature,
            avg_logprob=reading.avg_logprob,
            compression_ratio=reading.compression_ratio,
            no_speech_prob=reading.no_speech_prob,
            words=words,
        )
        segments.append(segment)
    return segments


def _extents(stretch: Stretch) -> list[tuple[int, int]]:
    """The samples in which each phrase is spoken. Its timestamps also take in the pauses and other sound around it."""
    extents = []
    for phrase, following in zip_longest(stretch.phrases, stretch.phrases[1:]):
        if phrase.words:
            spoken = phrase.spoken_until
            latest = min(spoken + FADING, following.words[0].start if following else stretch.length)
            extents.append((phrase.words[0].start, max(spoken, min(phrase.end, latest))))
        else:
            first, last = tightened(stretch.speech, phrase.start // HOP, phrase.end // HOP)
            extents.append((first * HOP, last * HOP))
    return extents


def timed_words(phrase: Phrase, reading: Reading, tokens: Tokens) -> tuple[TimedWord, ...]:
    """Within a phrase, a short pause counts as part of the next word, as it does for OpenAI."""
    words: list[TimedWord] = []
    for text, spoken in group_words(phrase.tokens, tokens, reading.language):
        indices = [phrase.first + index for index in spoken]
        probability = min(1.0, fmean(math.exp(reading.logprobs[index]) for index in indices))
        start, end = reading.spans[indices[0]].start * HOP, reading.spans[indices[-1]].stop * HOP
        pause_start = reading.spans[indices[0] - 1].stop * HOP
        if words and start - pause_start < _SHORT_PAUSE:
            start = pause_start
        words.append(TimedWord(text, start, end, probability))
    return tuple(words)


class TokenGroup(NamedTuple):
    """The tokens of one word.

    `spoken` has the indices of those with letters or digits. Pauses fall on the punctuation around them.
    """

    text: str
    spoken: list[int]


def group_words(phrase: Sequence[int], tokens: Tokens, language: str) -> list[TokenGroup]:
    """Their texts join to the phrase's. Punctuation that stands alone joins the word before it, or else the next."""
    groups: list[TokenGroup] = []
    for text, indices in _whole_characters(phrase, tokens):
        spoken = indices if any(map(str.isalnum, text)) else []
        if not groups or text[:1].isspace() or (spoken and language in _UNSPACED):
            groups.append(TokenGroup(text, spoken))
        else:
            groups[-1] = _joined(groups[-1], TokenGroup(text, spoken))
    words = groups[:1]
    for group in groups[1:]:
        if group.spoken and words[-1].spoken:
            words.append(group)
        else:
            words[-1] = _joined(words[-1], group)
    text_tokens = [index for index, token in enumerate(phrase) if token < tokens.end]
    return [word if word.spoken else TokenGroup(word.text, text_tokens) for word in words]


def _joined(first: TokenGroup, second: TokenGroup) -> TokenGroup:
    return TokenGroup(first.text + second.text, first.spoken + second.spoken)


def _whole_characters(phrase: Sequence[int], tokens: Tokens) -> Iterator[tuple[str, list[int]]]:
    """The shortest runs of text tokens that do not end inside a character."""
    indices: list[int] = []
    text = ""
    for index, token in enumerate(phrase):
        if token < tokens.end:
            indices.append(index)
            text = tokens.text(phrase[each] for each in indices)
            if not text.endswith("\ufffd"):
                yield text, indices
                indices = []
    if indices:
        yield text, indices
