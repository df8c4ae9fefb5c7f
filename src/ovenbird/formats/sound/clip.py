"""A clip: the sound in a message, kept as the file that it came in."""

import base64
import hashlib
import io
import os
import struct
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ovenbird.base.errors import InputError
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import open_recording
from ovenbird.formats.sound.samples import as_floats, checked_rate, one_channel

MAX_BYTES = 128 << 20
MAX_SECONDS = 20 * 60

_IEEE_FLOAT = 3  # WAV's number for the encoding


@dataclass(frozen=True)
class Clip:
    """A sound file. Its samples are decoded only when they are needed, and are not kept."""

    data: bytes = field(repr=False, compare=False)
    digest: str
    name: str = field(compare=False)  # for errors

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "a clip") -> "Clip":
        _check_bytes(len(data), name)
        digest = hashlib.sha256(b"sound")  # so that it is never a picture's, whatever the file
        digest.update(data)
        return cls(data, digest.hexdigest(), name)

    @classmethod
    def from_base64(cls, encoded: object) -> "Clip":
        """Some clients send a `data:` URL instead."""
        if not isinstance(encoded, str):
            raise InputError('an input_audio must be like {"data": BASE64, "format": "wav"}')
        content = encoded.partition(",")[2] if encoded.startswith("data:") else encoded
        _check_bytes(len(content) * 3 // 4, "a clip")
        letters = "".join(content.split())
        try:
            data = base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
        except ValueError:
            raise InputError("a clip's data must be a sound file in Base64; no path or address is read") from None
        return cls.from_bytes(data)

    @classmethod
    def of(cls, source: object, sample_rate: object = SAMPLE_RATE) -> "Clip":
        """From a path, a file's bytes, or an array of samples at `sample_rate`."""
        if isinstance(source, str) and source.startswith("data:"):
            return cls.from_base64(source)
        if isinstance(source, str | os.PathLike):
            return cls._from_path(Path(source).expanduser())
        if isinstance(source, bytes | bytearray | memoryview):
            return cls.from_bytes(bytes(source))
        if not isinstance(source, np.ndarray):
            raise InputError(f"audio must be a path, bytes or a NumPy array, not {type(source).__name__}")
        name = "the audio array"
        _check_bytes(4 * source.size, name)
        return cls.from_bytes(_wav(as_floats(one_channel(source), name), checked_rate(sample_rate)), name)

    @classmethod
    def _from_path(cls, path: Path) -> "Clip":
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the clip {path!s:.200}: {getattr(error, 'strerror', error)}") from None
        return cls.from_bytes(data, str(path))

    @property
    def length(self) -> int:
        """The number of its samples at 16 kHz."""
        return self._measured[0]

    @property
    def format(self) -> str:
        """FFmpeg's name for the kind of file, such as "wav" or "mp3"."""
        return self._measured[1]

    def verify(self) -> None:
        """Raise now if the sound is damaged, and not in a step that others share."""
        self._measured  # noqa: B018

    def decode(self) -> np.ndarray:
        """Mono float32 at 16 kHz."""
        return self._read()[0]

    @cached_property
    def _measured(self) -> tuple[int, str]:
        """A header may lie about the length, so this decodes the whole file."""
        samples, format = self._read()
        return len(samples), format

    def _read(self) -> tuple[np.ndarray, str]:
        with open_recording(io.BytesIO(self.data), name=self.name) as recording:
            samples = recording.peek(MAX_SECONDS * SAMPLE_RATE + 1)
        if not len(samples):
            raise InputError(f"{self.name} is too short to hold any sound")
        if len(samples) > MAX_SECONDS * SAMPLE_RATE:
            raise InputError(f"{self.name} is over the limit of {MAX_SECONDS // 60} minutes; cut it, or transcribe it")
        return samples, recording.format


def _check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_BYTES:,} bytes; compress it, or cut it")


def _wav(samples: np.ndarray, rate: int) -> bytes:
    """A file of floats, which the `wave` module cannot write."""
    data = samples.astype("<f4").tobytes()
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, _IEEE_FLOAT, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + layout + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body
