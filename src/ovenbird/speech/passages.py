"""Passages: the parts of a recording that are put to the model one at a time, and how far each is in doubt.

Whisper invents words for silence and for music, and may then lose the speech beside them or mistake its language.
So speech is heard without what lies around it. Other sound is heard on its own too, in case it is speech after all.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ovenbird.speech.activity import SECOND, Activity, runs

LONG_PAUSE = 2 * SECOND  # which ends a passage
MARGIN = SECOND // 2  # of whatever is around speech, for the soft sounds at its edges
_NEARBY = 5 * SECOND // 2  # sound that adjoins speech, and ends this near to it, is taken for more of it
_SOFT_WORDS = SECOND  # that the detector may miss at either end of speech
_BRIEF_QUIET = SECOND // 10
_LONGEST_WORD = 5 * SECOND // 2
_SHORTEST_VOICE = SECOND // 5  # amid other sound; music has briefer glides
_LONG_VOICE = 3 * SECOND
_DENSE_VOICE = 0.7  # of the frames from its start to its end
_CONSONANT = SECOND // 4
_SMEAR = 2  # a frame's level takes in its neighbours
_PAUSE_DB = 12  # below the speech


class Doubt(Enum):
    """What a passage seems to be."""

    WORD = auto()  # a brief voice amid quiet; Whisper doubts that even when it is real
    SPEECH = auto()  # seconds of a voice with few breaks, which music seldom has
    VOICE = auto()
    SOUND = auto()  # with next to no voice in it


class Passage(NamedTuple):
    """The frames from `start` to `stop`. It is `open` if it may go on past those that were scanned."""

    start: int
    stop: int
    doubt: Doubt
    open: bool


def first_passage(activity: Activity) -> Passage | None:
    length = len(activity.sound)
    sounds = runs(activity.sound)
    if not sounds:
        return None
    voices = runs(activity.speech, LONG_PAUSE)
    if not voices:
        return Passage(sounds[0].start, sounds[-1].stop, Doubt.SOUND, length - sounds[-1].stop < SECOND)
    voice = voices[0]
    start, stop = _extent(activity, voice, sounds)
    if before := [sound for sound in sounds if sound.start < start]:
        return Passage(before[0].start, min(before[-1].stop, start), Doubt.SOUND, False)
    return Passage(start, stop, _doubt(activity, voice, start, stop), length - voice.stop < LONG_PAUSE)


def _doubt(activity: Activity, voice: range, start: int, stop: int) -> Doubt:
    """Of the passage from `start` to `stop`, around this stretch of speech."""
    if stop - start < _LONGEST_WORD and not activity.sound[stop : stop + 1].any():
        return Doubt.WORD
    if activity.speech[start:stop].sum() > max(_LONG_VOICE, _DENSE_VOICE * len(voice)):
        return Doubt.SPEECH
    return Doubt.VOICE if len(voice) >= _SHORTEST_VOICE else Doubt.SOUND


def _extent(activity: Activity, voice: range, sounds: list[range]) -> tuple[int, int]:
    """The frames to hear for a stretch of speech. `sounds` are the runs of any sound."""
    length = len(activity.sound)
    first, last = (next(sound for sound in sounds if frame in sound) for frame in (voice[0], voice[-1]))
    start = first.start if voice.start - first.start < _NEARBY else voice.start - _SOFT_WORDS
    stop = last.stop if last.stop - voice.stop < LONG_PAUSE else voice.stop + _SOFT_WORDS
    quiet = _is_quiet(activity)
    if start > 0:
        start += max(0, _other_sound(quiet[start : min(voice.start, start + _SOFT_WORDS) + 1]) - _SMEAR)
    if stop < length:
        stop -= _other_sound(quiet[max(voice.stop, stop - _SOFT_WORDS) - 1 : stop][::-1])
    return start, stop


def _other_sound(quiet: np.ndarray) -> int:
    """Of frames that lead up to speech, how many are another sound's, which would be heard as a part of the first word.

    It ends at the longest quiet. A brief one may lie between two words.
    """
    longest = max(runs(quiet), key=len, default=range(0))
    return longest.start if len(longest) >= _BRIEF_QUIET else 0


def _is_quiet(activity: Activity) -> np.ndarray:
    return activity.level < np.median(activity.level[activity.speech]) - _PAUSE_DB


def pauses(activity: Activity) -> list[range]:
    """The stretches after the first speech in which it is safe to cut, because no word is being said."""
    speech = activity.speech
    if not speech.any():
        return []
    # Runs of speech bridge their short pauses, and a soft word may have been missed, so the level decides.
    quiet = _is_quiet(activity)
    for gap in runs(~speech):
        quiet[gap.start + _CONSONANT : gap.stop - _CONSONANT] |= len(gap) > SECOND + _CONSONANT
    return [pause for pause in runs(quiet) if pause.start > speech.argmax()]


def tightened(speech: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """These frames without the long pause or other sound at either end, for a model that does not time its words."""
    if speech[start:stop].any():
        for gap in runs(~speech):
            is_long = len(gap) > SECOND or gap.start == 0 or gap.stop == len(speech)
            if is_long and start in gap:
                start = max(start, gap.stop - _CONSONANT)
            if is_long and min(stop, len(speech)) - 1 in gap:
                stop = min(stop, gap.start + _CONSONANT)
    return start, stop
