"""Cutting the pauses out of a recording, and the way back to its own clock."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import Recording
from ovenbird.models.mel import HOP
from ovenbird.speech.activity import SECOND, Detector, runs
from ovenbird.speech.passages import LONG_PAUSE

_BLOCK = 30 * SAMPLE_RATE
_LOOKAHEAD = 5 * SAMPLE_RATE
_BETWEEN_SPEECH = SAMPLE_RATE // 2  # of silence, so that Whisper ends its phrase there
_BETWEEN_OTHERS = (LONG_PAUSE + SECOND) * HOP  # which keeps other sound out of the speech's passage
_NEAR = SAMPLE_RATE  # a start or an end as near as this to a cut lies in the pause


class Cuts:
    """The pauses that were cut out of a recording, in samples. There are none until `shortened` is called."""

    def __init__(self) -> None:
        self._places: list[int] = []  # in the shortened recording
        self._removed = [0]  # before the first cut, and after each

    def shortened(self, recording: Recording) -> Recording:
        return Recording(recording.name, self._sounds(recording), recording.seconds)

    def restored(self, start: int, end: int) -> tuple[int, int]:
        """A word or a phrase never reaches over a long pause just for the silence at its edge."""
        for place in self._places[bisect_right(self._places, start) : bisect_left(self._places, end)]:
            if place - start < min(_NEAR, end - place):
                start = place
            elif end - place < _NEAR:
                end = place
                break
        start += self._removed[bisect_right(self._places, start)]
        return start, max(start, end + self._removed[bisect_left(self._places, end)])

    def _sounds(self, recording: Recording) -> Iterator[np.ndarray]:
        """The blocks overlap, so that speech near the end of one is known to be speech."""
        detector = Detector()
        done = 0  # samples of the recording that were given or cut
        spoke = False
        while len(samples := recording.peek(_BLOCK + _LOOKAHEAD)):
            position = recording.position
            activity = detector.scan(samples, position)
            for sound in runs(activity.sound, SECOND):
                start, stop = position + sound.start * HOP, position + sound.stop * HOP
                if stop <= done:
                    continue
                speaks = activity.speech[sound.start : sound.start + SECOND].any()
                silence = min(max(0, start - done), _BETWEEN_SPEECH if spoke and speaks else _BETWEEN_OTHERS)
                yield np.zeros(silence, np.float32)
                if start - done > silence:
                    self._places.append(done + silence - self._removed[-1])
                    self._removed.append(self._removed[-1] + start - done - silence)
                yield samples[max(start, done) - position : stop - position]
                done = stop
                spoke = bool(activity.speech[max(sound.start, sound.stop - SECOND) : sound.stop].any())
            recording.advance(_BLOCK if len(samples) == _BLOCK + _LOOKAHEAD else len(samples))
