"""Mel spectrograms, with a frame every 10 ms: Whisper's, and the parts that other models' are made of."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ovenbird.formats.sound import SAMPLE_RATE

HOP = 160
_FRAME = 400
_MIN_POWER = 1e-10
_DECADES_KEPT = 8
_FRAMES_AT_ONCE = 3000

# Slaney's mel scale: linear up to 1 kHz, then logarithmic.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_GROWTH_PER_MEL = 6.4 ** (1 / 27)


def mel_power(samples: np.ndarray, frames: int, bins: int) -> np.ndarray:
    """Whisper's [bins, frames], with silence after the samples end."""
    padded = np.pad(np.pad(samples, (0, max(0, frames * HOP - len(samples)))), _FRAME // 2, "reflect")
    sounding = min(frames, (len(samples) + _FRAME // 2) // HOP + 1)
    power = np.zeros((bins, frames), np.float32)
    for start in range(0, sounding, _FRAMES_AT_ONCE):
        stop = min(sounding, start + _FRAMES_AT_ONCE)
        energies = power_spectra(padded[start * HOP :], stop - start, _FRAME, _FRAME)
        power[:, start:stop] = filtered(energies, filter_bank(bins))
    return power


def log_mel(power: np.ndarray) -> np.ndarray:
    decades = np.log10(np.maximum(power, _MIN_POWER))
    return (np.maximum(decades, decades.max() - _DECADES_KEPT) + 4) / 4


def power_spectra(samples: np.ndarray, frames: int, frame: int, fft_size: int) -> np.ndarray:
    """[frequencies, frames], of so many stretches of `frame` samples under a Hann window."""
    # Without a norm NumPy works in double precision, which takes twice as long or more. The window undoes the norm.
    hann = (fft_size * np.hanning(frame + 1)[:-1]).astype(np.float32)
    spectrum = np.fft.rfft(sliding_window_view(samples, frame)[::HOP][:frames] * hann, fft_size, norm="forward")
    return np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)


def filtered(spectra: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """`filters @ spectra`. A filter is a few values wide, and one product would wake BLAS threads that then spin."""
    bands = map(np.flatnonzero, filters)
    return np.array([(spectra[band] * row[band, None]).sum(axis=0) for row, band in zip(filters, bands, strict=True)])


def triangles(edges: np.ndarray, fft_size: int) -> np.ndarray:
    """[filters, frequencies]. Each rises from one of the `edges`, in hertz, to 1 at the next, and falls again."""
    hertz = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    return np.array([np.interp(hertz, three, [0, 1, 0]) for three in sliding_window_view(edges, 3)])


@cache
def filter_bank(bins: int) -> np.ndarray:
    """Whisper's filters: triangles of equal area, evenly spaced in mels."""
    top = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / np.log(_GROWTH_PER_MEL)
    mels = np.linspace(0, top, bins + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, _GROWTH_PER_MEL ** (mels - _KNEE_MELS))
    return (triangles(edges, _FRAME) * 2 / (edges[2:] - edges[:-2])[:, None]).astype(np.float32)
