"""A recording of any length as windows, each of which starts where the last whole phrase ended."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import Recording
from ovenbird.models.mel import HOP, log_mel, mel_power
from ovenbird.models.whisper import FRAMES_PER_POSITION, Whisper
from ovenbird.speech.decoding import Reading
from ovenbird.speech.pauses import voice_activity
from ovenbird.speech.tokens import Tokens

_SECOND = SAMPLE_RATE
_MAX_TAIL_SAMPLES = 3 * _SECOND // 2  # more sound than this after the last phrase is read again
_OVERLAP = 2 * _SECOND  # speech may just have begun at the end of a window that seemed to have none
_TIMESTAMP_STEP = FRAMES_PER_POSITION * HOP


class Phrase(NamedTuple):
    """The words between two timestamps: the tokens of a reading from `first` on.

    `start` and `end` count samples from the start of the window. It is `closed` if a timestamp ended it.
    """

    start: int
    end: int
    tokens: list[int]
    closed: bool
    first: int = 0


class Stretch(NamedTuple):
    """A part of a recording that is done with, in samples. There is no `reading` of one that cannot hold speech."""

    start: int
    length: int
    reading: Reading | None = None
    phrases: tuple[Phrase, ...] = ()


def windows(
    recording: Recording, model: Whisper, tokens: Tokens, read: Callable[[np.ndarray, int], Reading]
) -> Iterator[Stretch]:
    """`read` decodes one log-mel spectrogram, of which so many frames have sound."""
    size = model.frames * HOP
    finished_at = 0  # the model has heard the sound up to this sample, and said that it had no more words for it
    while len(ahead := recording.peek(size + 1)):
        samples = ahead[:size]
        power = mel_power(samples, model.frames, model.mel_bins)
        voiced = voice_activity(power[:, : len(samples) // HOP]) * HOP
        if not len(voiced):
            stretch = Stretch(recording.position, len(samples))
        elif voiced[0] > _SECOND:  # the model starts its first phrase within a second, wherever the speech is
            stretch = Stretch(recording.position, int(voiced[0]))
        else:
            heard = len(samples)
            interrupted = len(ahead) > size
            if heard - voiced[-1] > _SECOND:
                heard = int(voiced[-1])
                interrupted = False
                power[:, heard // HOP :] = 0
            reading = read(log_mel(power), heard // HOP)
            is_speech = reading.is_speech if recording.position + heard > finished_at else reading.is_clearly_speech
            phrases = split_phrases(reading.tokens, tokens, heard) if is_speech else []
            phrases, done = settle(phrases, heard, interrupted=interrupted)
            if not interrupted and _is_complete(reading, tokens):
                finished_at = recording.position + len(samples)
            stretch = Stretch(recording.position, done if done < heard else len(samples), reading, tuple(phrases))
        recording.advance(stretch.length)
        yield stretch


def split_phrases(chosen: list[int], tokens: Tokens, heard: int) -> list[Phrase]:
    """The phrases that have text and start within the `heard` samples. One that was left open runs to their end."""
    marks = [index for index, token in enumerate(chosen) if token >= tokens.first_timestamp]
    times = [min(heard, (chosen[index] - tokens.first_timestamp) * _TIMESTAMP_STEP) for index in marks]
    phrases = [
        Phrase(start, end, chosen[first : last + 1], last < len(chosen), first)
        for first, last, start, end in zip(
            marks[::2], [*marks[1::2], len(chosen)], times[::2], [*times[1::2], heard], strict=False
        )
    ]
    return [phrase for phrase in phrases if phrase.start < heard and tokens.text(phrase.tokens).strip()]


def settle(phrases: list[Phrase], heard: int, *, interrupted: bool) -> tuple[list[Phrase], int]:
    """The phrases to keep, and how many samples are done with. The sound goes on past an `interrupted` window."""
    if not phrases:
        return [], max(heard - _OVERLAP, heard // 2) if interrupted else heard
    *earlier, last = phrases
    may_be_cut = not last.closed or (interrupted and last.end > heard - _SECOND)
    if may_be_cut and earlier and earlier[-1].end >= _SECOND:
        return earlier, earlier[-1].end
    if last.end >= _SECOND and (interrupted or heard - last.end > _MAX_TAIL_SAMPLES):
        return phrases, last.end
    return phrases, heard


def _is_complete(reading: Reading, tokens: Tokens) -> bool:
    """Whether the model stopped with no phrase open, which is how it says that there is no more speech."""
    return reading.ended and not sum(token >= tokens.first_timestamp for token in reading.tokens) % 2
