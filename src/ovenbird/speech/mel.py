"""Whisper's input: a log-mel spectrogram with a frame every 10 ms."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_RATE = 16_000
HOP = 160
_FRAME = 400
_MIN_POWER = 1e-10
_DECADES_KEPT = 8

# Slaney's mel scale: linear up to 1 kHz, then logarithmic.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_GROWTH_PER_MEL = 6.4 ** (1 / 27)


def mel_power(samples: np.ndarray, frames: int, bins: int) -> np.ndarray:
    """[bins, frames], with silence after the samples end."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), _FRAME // 2, "reflect")
    sounding = min(frames, (len(samples) + _FRAME // 2) // HOP + 1)
    hann = np.hanning(_FRAME + 1)[:-1].astype(np.float32)
    spectrum = np.fft.rfft(sliding_window_view(padded, _FRAME)[::HOP][:sounding] * hann)
    energies = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    power = np.zeros((bins, frames), np.float32)
    # A filter is a few values wide. One matrix product would also wake BLAS threads, which then spin against ours.
    for row, weights in zip(power, filter_bank(bins), strict=True):
        band = np.flatnonzero(weights)
        row[:sounding] = (energies[band] * weights[band, None]).sum(axis=0)
    return power


def log_mel(power: np.ndarray) -> np.ndarray:
    decades = np.log10(np.maximum(power, _MIN_POWER))
    return (np.maximum(decades, decades.max() - _DECADES_KEPT) + 4) / 4


@cache
def filter_bank(bins: int) -> np.ndarray:
    """[bins, frequencies]: triangles of equal area, evenly spaced in mels."""
    top = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / np.log(_GROWTH_PER_MEL)
    mels = np.linspace(0, top, bins + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, _GROWTH_PER_MEL ** (mels - _KNEE_MELS))
    hertz = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE)
    corners = sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, three, [0, 2 / np.ptp(three), 0]) for three in corners], np.float32)
