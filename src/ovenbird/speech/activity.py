"""Where a window could hold speech. Whisper invents words for silence, so it is not asked about the rest."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BANDS = 8
_BLOCK = 10  # frames
_REACH = 3  # blocks on each side
_MIN_CHANGE_DB = 6.0
_INAUDIBLE_POWER = 1e-9  # the rounding noise of 16-bit samples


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
