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
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.samples import Resampler, as_floats, one_channel

Audio = str | os.PathLike[str] | BinaryIO | np.ndarray


class Recording:
    """A window that moves forward over blocks of samples, and keeps nothing that is behind it."""

    def __init__(self, name: str, blocks: Iterator[np.ndarray], seconds: float, format: str = "") -> None:
        self.name = name
        self.format = format  # of its file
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
            parts.append(as_floats(block, self.name))
            held += len(block)
        if len(parts) > 1:
            self._ahead = np.concatenate(parts)
        return self._ahead[:count]

    def advance(self, count: int) -> None:
        """Move past `count` of the samples last peeked at."""
        self._ahead = self._ahead[count:]
        self.position += count


@contextmanager
def open_recording(audio: Audio, sample_rate: int = SAMPLE_RATE, name: str = "") -> Iterator[Recording]:
    """`sample_rate` is an array's; a file has its own. `name` is for the errors of a file that has none."""
    resampler = Resampler(sample_rate)
    if isinstance(audio, np.ndarray):
        yield _from_samples(one_channel(audio), resampler)
        return
    with needing_extra("audio", "reading audio files", InputError):
        from ovenbird.formats.sound import containers
    with ExitStack() as stack:
        name = name or _name_of(audio)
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
        yield Recording(name, stack.enter_context(closing(track.blocks())), track.seconds, track.format)


def _from_samples(samples: np.ndarray, resampler: Resampler) -> Recording:
    if not samples.size:
        raise InputError(f"the audio array has the shape {samples.shape}; give one channel of samples")

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, len(samples), resampler.rate):
            yield resampler.convert(samples[start : start + resampler.rate])
        yield resampler.flush()

    return Recording("the audio array", blocks(), len(samples) / resampler.rate)


def _name_of(audio: object) -> str:
    if isinstance(audio, str | os.PathLike):
        return os.fspath(audio)
    if not hasattr(audio, "read") or isinstance(audio, io.TextIOBase):
        raise InputError(f"audio must be a path, a binary file object or a NumPy array, not {type(audio).__name__}")
    name = getattr(audio, "name", None)
    return name if isinstance(name, str) else "the audio file"
