"""Audio files, through PyAV. FFmpeg plays whatever is left of a file that was cut short, so that is checked here."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer

from ovenbird.base.errors import InputError
from ovenbird.speech.mel import SAMPLE_RATE

log = logging.getLogger(__name__)

# No playlists or scripts, which would have FFmpeg open the files and addresses that they name.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,wv,avi,mpeg,mpegts",
    "protocol_whitelist": "none",
}
# Before version 19, which drops this option, PyAV refuses a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
_RATES = range(1000, 3_072_001)
_TOLERANCE_SECONDS = 0.25  # codecs pad both ends
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # a program that writes to a pipe claims about 2 or 4 GB
_RIFF_SLACK = 64  # some writers count the header twice
_FRAMES_COMPARED = 16
_OGG_HEADER = 27
_MAX_OGG_PAGE_BYTES = _OGG_HEADER + 255 + 255 * 255


def measure(file: BinaryIO, name: str) -> float:
    """The recording's length in seconds. It skims the whole file, so a cut is found before any work is done."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise InputError(f"{name} is empty; record or download it again")
    if _is_cut_wav(file, size) or _is_cut_ogg(file, size):
        raise InputError(f"{name} is cut short: it ends before its header says; copy or download it again")
    with _open(file, name) as (container, stream):
        tick = float(stream.time_base or 0)
        ticks, last_sizes = 0, deque[int](maxlen=_FRAMES_COMPARED)
        for packet in container.demux(stream):
            if packet.size:
                ticks += packet.duration or 0
                last_sizes.append(packet.size)
        seconds = tick * ticks
        if container.format.name == "mp3" and not stream.start_time and _ends_inside_a_frame(*last_sizes):
            log.warning("%s seems to be cut short after %.1f s, as a recorded stream may be", name, seconds)
        declared = tick * (stream.duration or 0) if _declares_length(container, stream) else 0
    if seconds < declared - _TOLERANCE_SECONDS:
        raise InputError(f"{name} is cut short: it has {seconds:.1f} s of {declared:.1f} s; copy or download it again")
    return seconds


def decode(file: BinaryIO, name: str) -> Generator[np.ndarray, None, None]:
    """Blocks of float32 samples at 16 kHz, the channels averaged."""
    count = 0
    with _open(file, name) as (container, stream):
        # Files that were joined end to end can change their format on the way.
        for (rate, *_), frames in groupby(_frames(container, stream, name), _format_of):
            if rate not in _RATES:
                raise InputError(f"{name} has a sample rate of {rate:,} Hz; it must be {_RATES[0]:,} to {_RATES[-1]:,}")
            resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
            for frame in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
                count += frame.samples
                yield frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)
    if not count:
        raise InputError(f"{name} holds no sound; record or download it again")


@contextmanager
def _open(file: BinaryIO, name: str) -> Iterator[tuple[InputContainer, av.AudioStream]]:
    file.seek(0)
    nameless = cast(BinaryIO, SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell))  # the content decides
    try:
        with av.open(nameless, "r", container_options=_OPTIONS, **_ANY_TAGS) as container:
            streams = [stream for stream in container.streams.audio if stream.codec_context]
            if not streams:
                raise InputError(f"{name} has no sound track that can be decoded; use WAV, FLAC, MP3, Ogg or M4A")
            yield container, streams[0]
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{name} is not audio, or is damaged or cut short ({error.strerror}); use WAV, FLAC, MP3, Ogg or M4A"
        ) from error


def _frames(container: InputContainer, stream: av.AudioStream, name: str) -> Iterator[av.AudioFrame]:
    """Tags in the middle of an MP3 do not decode, so a few bad packets are passed over."""
    lost = 0.0
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            lost += float((packet.duration or 0) * packet.time_base)
            if lost > _TOLERANCE_SECONDS:
                raise
            log.warning("%s: skipped %d bytes that are not sound", name, packet.size)


def _format_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _declares_length(container: InputContainer, stream: av.AudioStream) -> bool:
    """Otherwise FFmpeg guesses it from the bit rate. An MP3 whose header has the length also has a start time."""
    kind = container.format.name.partition(",")[0]
    return kind in ("flac", "mov", "aiff") or (kind == "mp3" and bool(stream.start_time))


def _ends_inside_a_frame(*sizes: int) -> bool:
    """At a constant bit rate, the frames of an MP3 differ by one byte at most."""
    return len(sizes) == _FRAMES_COMPARED and max(sizes) - 1 <= min(sizes[:-1]) and sizes[-1] < max(sizes) - 1


def _is_cut_wav(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    return file.read(4) == b"RIFF" and size + _RIFF_SLACK < int.from_bytes(file.read(4), "little") < _UNKNOWN_RIFF_SIZE


def _is_cut_ogg(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    if file.read(4) != b"OggS":
        return False
    file.seek(max(0, size - _MAX_OGG_PAGE_BYTES))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < _OGG_HEADER:
        return True
    body = _OGG_HEADER + page[_OGG_HEADER - 1]
    return len(page) < body + sum(page[_OGG_HEADER:body])
