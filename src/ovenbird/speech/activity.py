"""Voice activity: which frames of a recording hold speech, which some other sound, and which nothing that changes.

A voice is a series of harmonics whose pitch glides. Tones and notes hold their pitch, and noise has none. So all that
lasts is taken out of the spectrum, and the pitch of the rest is tracked. A whisper has no pitch either, and some
instruments glide too, so the speech model has the last word: see `passages`.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.models.mel import HOP, mel_power, power_spectra

SECOND = SAMPLE_RATE // HOP  # in frames, as all lengths of time here are

_FRAME = 640  # samples: long enough to tell a low voice's harmonics apart
_FFT_SIZE = 1024
_BAND = slice(4, 193)  # the bins from 60 Hz to 3 kHz
_BACKGROUND_REACH = 20  # on each side
_BACKGROUND_STEP = 4
_HELD = 9  # a peak that stays in one bin for this long is a tone's
_PERIODS = range(18, 119)  # at 8 kHz: pitches from 444 Hz down to 68
_RUN = 6  # over which a pitch is followed
_MIN_PERIODICITY = 0.2
_MIN_SHARE = 0.3  # of the spectrum that does not last
_MIN_BINS = 12  # that it spreads over; a siren has fewer
_MAX_STEP = 0.07  # of the pitch from frame to frame, as a share of it
_MIN_GLIDE = 0.004
_VIBRATO_PERIODS = range(13, 24)
_VIBRATO_LIKENESS = 0.48
_VIBRATO_REACH = 10
_LONGEST_CONSONANTS = 45

_BINS = 80
_BANDS = 8
_BLOCK = 10
_REACH = 3  # blocks on each side
_MIN_CHANGE_DB = 6.0
_INAUDIBLE_POWER = 1e-9  # the rounding noise of 16-bit samples
_CONTEXT = (_REACH + 1) * _BLOCK  # on each side, beyond which nothing bears on a frame

_MEASURES = np.dtype([("changes", bool), ("pitched", bool), ("glides", bool), ("level", np.float32)])


class Activity(NamedTuple):
    """For each frame: whether any `sound` changes near it, whether it is `speech`, and its `level` in decibels."""

    sound: np.ndarray
    speech: np.ndarray
    level: np.ndarray


class Detector:
    """The voice activity of one recording, in a window that moves forward over it. It measures little twice."""

    def __init__(self) -> None:
        self._first = 0  # the frame that the measures start at
        self._measures = np.empty(0, _MEASURES)

    def scan(self, samples: np.ndarray, position: int) -> Activity:
        """Of `samples`, which start at this `position` of the recording. The last frames may yet turn out otherwise."""
        first = position // HOP
        known = self._measures[: max(0, len(self._measures) - _CONTEXT)][first - self._first :]
        start = max(0, len(known) - _CONTEXT) // _BLOCK * _BLOCK
        fresh = _measure(samples[start * HOP :])[len(known) - start :]
        self._first = first
        self._measures = measures = np.concatenate([known, fresh])

        speech = np.zeros(len(measures), bool)
        for run in runs(measures["pitched"] & measures["changes"], _LONGEST_CONSONANTS):
            speech[run.start : run.stop] = measures["glides"][run.start : run.stop].any()
        return Activity(measures["changes"] | speech, speech, measures["level"])


def runs(flags: np.ndarray, longest_gap: int = 0) -> list[range]:
    """The stretches of frames that are flagged, with gaps of up to so many frames bridged."""
    flagged = np.flatnonzero(flags)
    groups = np.split(flagged, np.flatnonzero(np.diff(flagged) > longest_gap + 1) + 1)
    return [range(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def _measure(samples: np.ndarray) -> np.ndarray:
    measures = np.zeros(len(samples) // HOP, _MEASURES)
    if len(measures) < _RUN:
        return measures
    power = mel_power(samples, len(measures), _BINS)
    measures["level"] = 10 * np.log10(power.sum(axis=0) + _INAUDIBLE_POWER)
    measures["changes"] = _changes(power)
    if measures["changes"].any():
        spectra = power_spectra(np.pad(samples, _FRAME // 2), len(measures), _FRAME, _FFT_SIZE)
        measures["pitched"], measures["glides"] = _follow_pitch(np.sqrt(spectra[_BAND]))
    return measures


def _changes(power: np.ndarray) -> np.ndarray:
    """Whether some band's level changes near each frame of a mel spectrogram.

    Speech changes several times a second, however faint it is. Silence, hiss and hum do not, however loud.
    """
    blocks = power.shape[1] // _BLOCK
    if blocks <= _REACH:
        return np.full(power.shape[1], power.max() > _INAUDIBLE_POWER)
    typical = np.sort(power[:, : blocks * _BLOCK].reshape(-1, blocks, _BLOCK))[..., _BLOCK // 2]  # not a click's
    levels = 10 * np.log10(typical + _INAUDIBLE_POWER)
    bands = levels.reshape(_BANDS, -1, blocks).mean(axis=1)
    nearby = sliding_window_view(np.pad(bands, [(0, 0), (_REACH, _REACH)], "edge"), 2 * _REACH + 1, axis=1)
    changes = np.ptp(nearby, axis=-1).max(axis=0) > _MIN_CHANGE_DB
    return np.pad(changes.repeat(_BLOCK), (0, power.shape[1] % _BLOCK), "edge")


def _follow_pitch(magnitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each frame of [bins, frames]: whether what does not last has a pitch, and whether that glides."""
    passing = np.maximum(magnitudes - _background(magnitudes), 0) * ~_held_peaks(magnitudes)
    total = passing.sum(axis=0)
    share = total / (magnitudes.sum(axis=0) + _INAUDIBLE_POWER)
    bins = total**2 / (np.square(passing).sum(axis=0) + _INAUDIBLE_POWER**2)
    period, periodicity = _periods(passing)

    steps = sliding_window_view(np.diff(np.log(period)), _RUN - 1)
    pitched = sliding_window_view(periodicity, _RUN).min(axis=1) > _MIN_PERIODICITY
    pitched &= ~_is_vibrato(magnitudes)[_RUN // 2 :][: len(pitched)]
    pitched &= np.abs(steps).max(axis=1) < _MAX_STEP
    pitched &= sliding_window_view(bins, _RUN).mean(axis=1) > _MIN_BINS
    glides = pitched & (np.abs(np.median(steps, axis=1)) > _MIN_GLIDE)
    glides &= sliding_window_view(share, _RUN).mean(axis=1) > _MIN_SHARE
    return _spread(pitched, _RUN), _spread(glides, _RUN)


def _background(magnitudes: np.ndarray) -> np.ndarray:
    """Each bin's running median."""
    reach = _BACKGROUND_REACH // _BACKGROUND_STEP
    sampled = np.pad(magnitudes[:, ::_BACKGROUND_STEP], [(0, 0), (reach, reach)], "edge")
    median = np.sort(sliding_window_view(sampled, 2 * reach + 1, axis=1))[..., reach]
    return median.repeat(_BACKGROUND_STEP, axis=1)[:, : magnitudes.shape[1]]


def _held_peaks(magnitudes: np.ndarray) -> np.ndarray:
    """The peaks that stay where they are, with the bins and frames that the window smears them over."""
    padded = np.pad(magnitudes, [(1, 1), (_HELD, _HELD)])
    peaks = (padded[1:-1] > padded[:-2]) & (padded[1:-1] >= padded[2:])
    held = ~_spread(~peaks, _HELD)[:, _HELD - 1 : 1 - _HELD]  # from each frame on
    near = _spread(held, _HELD + 4)[:, _HELD + 2 : -_HELD - 2]
    return _spread(near.T, 7).T[3:-3]


def _is_vibrato(magnitudes: np.ndarray) -> np.ndarray:
    """The frames near which the harmonics move just as they do one period of a vibrato earlier or later."""
    roots = np.sqrt(magnitudes)
    change = np.diff(roots, prepend=roots[:, :1])
    ripple = change[3:-3] - (change[:-6] + change[6:]) / 2  # without the change of the spectrum's overall shape
    ripple /= np.linalg.norm(ripple, axis=0) + _INAUDIBLE_POWER
    frames = ripple.shape[1]
    recurs = np.zeros(frames, bool)
    for period in (period for period in _VIBRATO_PERIODS if period + _HELD <= frames):
        likeness = np.einsum("bf,bf->f", ripple[:, period:], ripple[:, :-period])
        is_alike = np.convolve(likeness, np.ones(_HELD) / _HELD, "same") > _VIBRATO_LIKENESS
        recurs[period:] |= is_alike
        recurs[:-period] |= is_alike
    return _spread(recurs, 2 * _VIBRATO_REACH + 1)[_VIBRATO_REACH:-_VIBRATO_REACH]


def _periods(magnitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lag at which each frame's autocorrelation peaks, between samples, and the height of that peak up to 1."""
    correlation = np.fft.irfft(np.pad(magnitudes.T, [(0, 0), (_BAND.start, 0)]), _FFT_SIZE // 2)
    lags = correlation[:, _PERIODS.start : _PERIODS.stop].argmax(axis=1) + _PERIODS.start
    nearby = np.take_along_axis(correlation, lags[:, None] + [-1, 0, 1], axis=1)
    before, peak, after = (nearby / (correlation[:, :1] + _INAUDIBLE_POWER)).T
    vertex = (after - before) / (2 * np.maximum(2 * peak - before - after, 1e-6))
    return lags + vertex.clip(-0.5, 0.5), peak


def _spread(flags: np.ndarray, width: int) -> np.ndarray:
    """Each flag also sets the `width - 1` after it, along the last axis, which grows by as many."""
    length = flags.shape[-1]
    spread = np.zeros((*flags.shape[:-1], length + width - 1), bool)
    for shift in range(width):
        spread[..., shift : shift + length] |= flags
    return spread
