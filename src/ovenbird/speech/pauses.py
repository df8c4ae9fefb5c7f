"""Pauses: where a recording has no speech, how long ones are cut out, and the way back to its own clock.

Whisper invents words for silence, so it is not asked about that.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import Recording
from ovenbird.models.mel import HOP, mel_power

_BANDS = 8
_BLOCK = 10  # frames
_REACH = 3  # blocks on each side
_MIN_CHANGE_DB = 6.0
_INAUDIBLE_POWER = 1e-9  # the rounding noise of 16-bit samples
_BLOCK_FRAMES = 3000
_BINS = 80
_KEPT = SAMPLE_RATE // 5  # on each side of a cut
_SHORTEST = SAMPLE_RATE  # pause that is cut
_NEAR = 4 * SAMPLE_RATE // 5  # a start or an end as near as this to a cut lies in the pause


class Cuts:
    """The pauses that were cut out of a recording, in samples. There are none until `shortened` is called."""

    def __init__(self) -> None:
        self._places: list[int] = []  # in the shortened recording
        self._removed = [0]  # before the first cut, and after each

    def shortened(self, recording: Recording) -> Recording:
        return Recording(recording.name, self._speech(recording), recording.seconds)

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

    def _speech(self, recording: Recording) -> Iterator[np.ndarray]:
        while len(samples := recording.peek(_BLOCK_FRAMES * HOP)):
            voiced = voice_activity(mel_power(samples, _BLOCK_FRAMES, _BINS)[:, : len(samples) // HOP]) * HOP
            edges = np.concatenate([[-_KEPT], voiced, [len(samples) + _KEPT]])
            done = 0
            for index in np.flatnonzero(np.diff(edges) > _SHORTEST):
                start = int(edges[index]) + _KEPT
                yield samples[done:start]
                done = int(edges[index + 1]) - _KEPT
                self._places.append(recording.position + start - self._removed[-1])
                self._removed.append(self._removed[-1] + done - start)
            yield samples[done:]
            recording.advance(len(samples))


def voice_activity(power: np.ndarray) -> np.ndarray:
    """The numbers of the frames of a mel spectrogram near which some band's level changes.

    Speech changes several times a second, however faint it is. Silence, hiss and hum do not, however loud.
    """
    blocks = power.shape[1] // _BLOCK
    if blocks <= _REACH:
        return np.arange(power.shape[1] if power.max(initial=0) > _INAUDIBLE_POWER else 0)
    typical = np.median(power[:, : blocks * _BLOCK].reshape(-1, blocks, _BLOCK), axis=-1)  # a click does not count
    levels = 10 * np.log10(typical + _INAUDIBLE_POWER)
    bands = np.array([band.mean(axis=0) for band in np.array_split(levels, _BANDS)])
    nearby = sliding_window_view(np.pad(bands, [(0, 0), (_REACH, _REACH)], "edge"), 2 * _REACH + 1, axis=1)
    voiced = np.ptp(nearby, axis=-1).max(axis=0) > _MIN_CHANGE_DB
    return np.flatnonzero(np.pad(voiced.repeat(_BLOCK), (0, power.shape[1] % _BLOCK), "edge"))
