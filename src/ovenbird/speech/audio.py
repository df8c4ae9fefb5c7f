"""Recordings as a stream of mono samples at 16 kHz."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import InputError, needing_extra
from ovenbird.speech.mel import SAMPLE_RATE

Audio = str | os.PathLike[str] | BinaryIO | np.ndarray

_LOUDEST = 100.0  # full scale is 1, which filters and lossy codecs overshoot a little


class Recording:
    """A window that moves forward over blocks of samples, and keeps nothing that is behind it."""

    def __init__(self, name: str, blocks: Iterator[np.ndarray], seconds: float) -> None:
        self.name = name
        self.seconds = seconds  # as the container has it, before decoding
        self.position = 0
        self._blocks = blocks
        self._ahead = np.empty(0, np.float32)

    def peek(self, count: int) -> np.ndarray:
        """The next `count` samples, or all that are left."""
        checkpoint()
        parts = [self._ahead]
        held = len(self._ahead)
        while held < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        self._ahead = np.concatenate(parts, dtype=np.float32)
        if not (np.abs(self._ahead) <= _LOUDEST).all():
            raise InputError(f"{self.name} has samples that are NaN or far outside -1 to 1; scale them to that range")
        return self._ahead[:count]

    def advance(self, count: int) -> None:
        """Move past `count` of the samples last peeked at."""
        self._ahead = self._ahead[count:]
        self.position += count


@contextmanager
def open_recording(audio: Audio) -> Iterator[Recording]:
    if isinstance(audio, np.ndarray):
        yield _from_samples(audio)
        return
    with needing_extra("audio", "reading audio files", InputError):
        from ovenbird.speech import containers
    with ExitStack() as stack:
        name = _name_of(audio)
        try:
            # FFmpeg is never given a path, which it might take for a URL.
            file = (
                stack.enter_context(Path(audio).expanduser().open("rb"))
                if isinstance(audio, str | os.PathLike)
                else audio
            )
            if not (hasattr(file, "seekable") and file.seekable()):
                pipe = file
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
        track = containers.SoundTrack(file, name)
        yield Recording(name, stack.enter_context(closing(track.blocks())), track.seconds)


def _from_samples(samples: np.ndarray) -> Recording:
    if samples.squeeze().ndim > 1 or not samples.size:
        raise InputError(f"the audio array has the shape {samples.shape}; give one channel of samples at 16 kHz")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise InputError(f"the audio array holds {samples.dtype}; give floats from -1 to 1, or int16")
    samples = samples.reshape(-1)
    full_scale = 1 if samples.dtype.kind == "f" else 1 << 15
    blocks = (samples[start : start + SAMPLE_RATE] / full_scale for start in range(0, len(samples), SAMPLE_RATE))
    return Recording("the audio array", blocks, len(samples) / SAMPLE_RATE)


def _name_of(audio: object) -> str:
    if isinstance(audio, str | os.PathLike):
        return os.fspath(audio)
    if not hasattr(audio, "read") or isinstance(audio, io.TextIOBase):
        raise InputError(f"audio must be a path, a binary file object or a NumPy array, not {type(audio).__name__}")
    name = getattr(audio, "name", None)
    return name if isinstance(name, str) else "the audio file"
