"""Arrays of samples from a caller: checked, and brought to 16 kHz."""

from numbers import Integral

import numpy as np

from ovenbird.base.errors import InputError, OptionError, needing_extra
from ovenbird.formats.sound import SAMPLE_RATE, SAMPLE_RATES

_LOUDEST = 100.0  # full scale is 1, which filters and lossy codecs overshoot a little


def checked_rate(rate: object) -> int:
    """A whole float is taken too, since that is how sound devices report their rate."""
    is_whole = isinstance(rate, Integral) or (isinstance(rate, float) and rate.is_integer())
    if not is_whole or (whole := int(rate)) not in SAMPLE_RATES:  # type: ignore[call-overload]
        message = f"sample_rate must be from {SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,} Hz, not {rate!r:.40}"
        raise OptionError(message, field="sample_rate")
    return int(whole)


def one_channel(samples: object) -> np.ndarray:
    """The array as a vector, in its own type."""
    if not isinstance(samples, np.ndarray):
        raise InputError(f"samples must be a NumPy array, not {type(samples).__name__}")
    if samples.squeeze().ndim > 1:
        raise InputError(f"the audio array has the shape {samples.shape}; give one channel of samples")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise InputError(f"the audio array holds {samples.dtype}; give floats from -1 to 1, or int16")
    return samples.reshape(-1)


def as_floats(samples: np.ndarray, name: str) -> np.ndarray:
    """Float32, with a full scale of 1."""
    if samples.dtype == np.int16:
        return samples.astype(np.float32) / (1 << 15)
    if not (np.abs(samples) <= _LOUDEST).all():
        raise InputError(f"{name} has samples that are NaN or far outside -1 to 1; scale them to that range")
    return samples.astype(np.float32, copy=False)


class Resampler:
    """A converter of one stream's pieces to 16 kHz. It holds a few samples back until the stream ends."""

    def __init__(self, rate: object) -> None:
        self.rate = checked_rate(rate)
        if self.rate != SAMPLE_RATE:
            with needing_extra("audio", f"sound at {self.rate:,} Hz", InputError):
                import av
            self._converter = av.AudioResampler("flt", "mono", SAMPLE_RATE)

    def convert(self, piece: object) -> np.ndarray:
        samples = as_floats(one_channel(piece), "the audio array")
        if self.rate == SAMPLE_RATE or not len(samples):
            return samples
        import av

        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate = self.rate
        return _joined(self._converter.resample(frame))

    def flush(self) -> np.ndarray:
        return _joined([] if self.rate == SAMPLE_RATE else self._converter.resample(None))


def _joined(frames: list) -> np.ndarray:
    return np.concatenate([np.empty(0, np.float32), *(frame.to_ndarray()[0] for frame in frames)])
