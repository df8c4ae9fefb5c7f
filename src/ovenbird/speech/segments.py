"""Phrases, as a window's reading has them, to the segments and words of a transcript."""

import math
from statistics import fmean

from ovenbird.speech.decoding import Reading
from ovenbird.speech.mel import HOP, SAMPLE_RATE
from ovenbird.speech.pauses import Cuts
from ovenbird.speech.seeking import Phrase, Stretch
from ovenbird.speech.tokens import Tokens
from ovenbird.speech.transcript import Segment, Word
from ovenbird.speech.words import group_words


def segment_of(number: int, stretch: Stretch, phrase: Phrase, tokens: Tokens, cuts: Cuts) -> Segment:
    """With words, it starts and ends with them, since their times are the more exact."""
    reading = stretch.reading
    assert reading

    def seconds(start: int, end: int) -> tuple[float, float]:
        # What lies past the stretch is read again with the next one, which must not start earlier.
        start, end = cuts.restored(stretch.start + min(start, stretch.length), stretch.start + min(end, stretch.length))
        return round(start / SAMPLE_RATE, 3), round(end / SAMPLE_RATE, 3)

    words = []
    for text, spoken in group_words(phrase.tokens, tokens, reading.language) if reading.ends else ():
        indices = [phrase.first + index for index in spoken]
        times = seconds(reading.ends[indices[0] - 1] * HOP, reading.ends[indices[-1]] * HOP)
        words.append(Word(text, *times, _probability(reading, indices)))
    start, end = (words[0].start, words[-1].end) if words else seconds(phrase.start, phrase.end)
    return Segment(
        id=number,
        seek=cuts.restored(stretch.start, stretch.start)[0] // HOP,
        start=start,
        end=end,
        text=tokens.text(phrase.tokens),
        tokens=phrase.tokens,
        temperature=reading.temperature,
        avg_logprob=reading.avg_logprob,
        compression_ratio=reading.compression_ratio,
        no_speech_prob=reading.no_speech_prob,
        words=words,
    )


def _probability(reading: Reading, indices: list[int]) -> float:
    return min(1.0, fmean(math.exp(reading.logprobs[index]) for index in indices))
