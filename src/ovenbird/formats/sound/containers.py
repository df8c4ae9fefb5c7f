"""Audio files, through PyAV. Samples keep the container's clock, and a warning names whatever sound is lost."""

import io
import logging
import os
import re
import wave
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from types import SimpleNamespace
from typing import BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import InputError
from ovenbird.formats.sound import SAMPLE_RATE, SAMPLE_RATES

log = logging.getLogger(__name__)

_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # a program that writes to a pipe claims about 2 or 4 GB
_RIFF_SLACK = 64  # some writers count the header twice
_TRAILER = re.compile(rb"\0?(?:ID3|TAG|APETAGEX|[A-Za-z_][\w ]{3}(....))", re.DOTALL)
_LEAST_UNREAD = 2048
_OGG_HEADER = 27
_MAX_OGG_PAGE_BYTES = _OGG_HEADER + 255 + 255 * 255
MAX_GAP_SECONDS = 12 * 3600  # of all the gaps in one file
# No playlists or scripts, which would have FFmpeg open the files and addresses that they name.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,wv,avi,mpeg,mpegts",
    "protocol_whitelist": "none",
}
# FFmpeg would first read seconds of a stream to learn about it, and would believe the length in a WAV's header.
_STREAM_OPTIONS = _OPTIONS | {
    "probesize": "4096",
    "analyzeduration": "1",
    "max_probe_packets": "1",
    "ignore_length": "1",
}
_WAV_HEADER_BYTES = 1024
_PCM_FORMATS = {1: "u8", 2: "s16le", 3: "s24le", 4: "s32le"}
_PADDING_SECONDS = 0.25  # codecs pad both ends
_JITTER_SECONDS = 0.1  # of timestamps, below which they mean no gap
_MAX_WARNINGS = 10
_INVERTED = -0.5  # the correlation of two channels


class SoundTrack:
    """A file's first track that can be decoded. `seconds` is its length, found by skimming the file."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._options = _OPTIONS
        self._warnings = 0
        if not (size := file.seek(0, os.SEEK_END)):
            raise InputError(f"{name} is empty; record or download it again")
        self.seconds, last_byte = self._skim()
        if understates_wav(file, last_byte, size):
            self._options = _OPTIONS | {"ignore_length": "1"}
            stated = self.seconds
            self.seconds, _ = self._skim()
            self._warn(f"has {self.seconds:.1f} s, though its header says {stated:.1f} s; all of it is used")
        elif is_cut_wav(file, size) or is_cut_ogg(file, size):
            self._warn(f"is cut short: whatever followed {self.seconds:.1f} s is lost")

    def blocks(self) -> Generator[np.ndarray, None, None]:
        """Float32 samples at 16 kHz, about a second at a time."""
        filled = 0
        with self._opened() as (container, stream):
            # Files that were joined end to end can change their format on the way.
            for (silence, rate, *_), timed in groupby(self._frames(container, stream), _stretch_of):
                for start in range(filled, silence, SAMPLE_RATE):
                    yield np.zeros(min(SAMPLE_RATE, silence - start), np.float32)
                filled = silence
                yield from _resampled((frame for _, frame in timed), rate, self._name, SAMPLE_RATE)

    def _frames(self, container: InputContainer, stream: av.AudioStream) -> Iterator[tuple[int, av.AudioFrame]]:
        """Each frame, after the number of samples that all the gaps before it come to."""
        origin = _start_of(container)
        sound = 0.0
        silence = 0.0
        for frame, follows_damage in _decoded(container, stream):
            now = sound + silence
            gap = 0.0 if frame.time is None else frame.time - origin - now
            if gap < -1:  # the clock has started again, as in streams that were joined
                origin += gap
            elif gap > _JITTER_SECONDS:
                silence += gap
                if silence > MAX_GAP_SECONDS:
                    raise InputError(f"{self._name} has over {MAX_GAP_SECONDS // 3600} hours of gaps in its sound")
                if sound or follows_damage:
                    self._warn(f"has a gap or is damaged: it has no sound from {now:.1f} s to {now + gap:.1f} s")
            elif follows_damage:
                self._warn(f"is damaged at {now:.1f} s, where some sound may be lost")
            sound += frame.samples / (frame.sample_rate or SAMPLE_RATE)
            yield round(silence * SAMPLE_RATE), frame
        if not sound:
            raise InputError(f"{self._name} holds no sound, or is damaged or cut short; record or download it again")
        expected = max(self.seconds, _stated_seconds(container, stream))
        if sound + silence < expected - _PADDING_SECONDS:
            self._warnings = 0
            self._warn(f"is damaged or cut short: its sound ends at {sound + silence:.1f} s, not {expected:.1f} s")

    def _skim(self) -> tuple[float, int]:
        """Where the last packet ends, in seconds and in the file."""
        seconds = 0.0
        last_byte = 0
        with self._opened() as (container, stream):
            self.format = _format_of(container)
            for packet in _packets(container, stream):
                if packet.size and packet.pts is not None:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    seconds = max(seconds, end - _start_of(container))
                    last_byte = (packet.pos or 0) + packet.size
        return seconds, last_byte

    @contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, av.AudioStream]]:
        file = self._file
        file.seek(0)
        nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)  # so the content decides
        advice = "use WAV, FLAC, MP3, Ogg or M4A"
        try:
            with av.open(
                cast(BinaryIO, nameless), "r", container_options=self._options, metadata_errors="replace"
            ) as container:
                streams = [stream for stream in container.streams.audio if stream.codec_context]
                if not streams:
                    raise InputError(f"{self._name} has no sound track that can be decoded; {advice}")
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            problem = f"is not audio, or is damaged or cut short ({error.strerror})"
            raise InputError(f"{self._name} {problem}; {advice}") from error

    def _warn(self, problem: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            more = "; more such places will not be named" if self._warnings == _MAX_WARNINGS else ""
            log.warning("%s %s%s", self._name, problem, more)


def stream_blocks(read: Callable[[int], bytes], name: str) -> Iterator[np.ndarray]:
    """The samples of a file that cannot be rewound, as soon as they can be decoded."""
    advice = "send WAV, FLAC, MP3 or Ogg, or give the --sample-rate of 16-bit mono samples with no header"
    start, format, options = _start_of_stream(read)
    pipe = cast(BinaryIO, SimpleNamespace(read=lambda size: start.read(size) or read(size)))
    try:
        with av.open(pipe, "r", format, container_options=options, metadata_errors="replace") as container:
            streams = [stream for stream in container.streams.audio if stream.codec_context]
            if not streams:
                raise InputError(f"{name} has no sound track that can be decoded; {advice}")
            timed = ((0, frame) for frame, _ in _decoded(container, streams[0]))
            for (_, rate, *_), frames in groupby(timed, _stretch_of):
                yield from _resampled((frame for _, frame in frames), rate, name, None)
    except av.FFmpegError as error:
        raise InputError(f"{name} is not audio that can be streamed ({error.strerror}); {advice}") from error


def _start_of_stream(read: Callable[[int], bytes]) -> tuple[BinaryIO, str | None, dict[str, str]]:
    """The bytes that were read ahead, and the format and options for FFmpeg to go on from them with.

    It would search the first 64 KiB of a plain WAV for S/PDIF, which takes seconds to arrive. So it gets bare samples.
    """
    ahead = b""
    while len(ahead) < _WAV_HEADER_BYTES and (more := read(_WAV_HEADER_BYTES)):
        ahead += more
    start = io.BytesIO(ahead)
    with suppress(wave.Error, EOFError, RuntimeError, KeyError), wave.open(start) as header:
        format = _PCM_FORMATS[header.getsampwidth()]
        layout = {"sample_rate": str(header.getframerate()), "ch_layout": f"{header.getnchannels()}c"}
        return start, format, _STREAM_OPTIONS | layout | {"format_whitelist": format}
    return io.BytesIO(ahead), None, _STREAM_OPTIONS


def _resampled(frames: Iterator[av.AudioFrame], rate: int, name: str, block: int | None) -> Iterator[np.ndarray]:
    """Frames of one format, as mono at 16 kHz."""
    if rate not in SAMPLE_RATES:
        rates = f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,}"
        raise InputError(f"{name} has a sample rate of {rate:,} Hz; it must be {rates}")
    resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=block)
    for converted in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
        yield mono(converted.to_ndarray().reshape(converted.samples, -1))


def mono(channels: np.ndarray) -> np.ndarray:
    """The mean of [samples, channels]. A channel that was wired backwards would cancel the others, so it is turned."""
    with np.errstate(all="ignore"):  # samples that are no numbers are refused later
        energies = np.square(channels).sum(axis=0)
        loudest = energies.argmax()
        agreement = (channels * channels[:, loudest, None]).sum(axis=0)
        signs = np.where(agreement < _INVERTED * np.sqrt(energies * energies[loudest]), -1, 1).astype(np.float32)
        return (channels * (signs * signs[0])).mean(axis=1)


def _packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
    """Damage that stops the demuxer ends the track."""
    with suppress(av.InvalidDataError):
        for packet in container.demux(stream):
            checkpoint()
            yield packet


def _decoded(container: InputContainer, stream: av.AudioStream) -> Iterator[tuple[av.AudioFrame, bool]]:
    """Each frame, and whether packets before it could not be decoded."""
    follows_damage = False
    for packet in _packets(container, stream):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            follows_damage = True
            continue
        for frame in frames:
            yield frame, follows_damage
            follows_damage = False


def _stretch_of(timed: tuple[int, av.AudioFrame]) -> tuple[int, int, str, str]:
    silence, frame = timed
    return silence, frame.sample_rate, frame.layout.name, frame.format.name


def _format_of(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def _start_of(container: InputContainer) -> float:
    """Players count from the earliest of its tracks."""
    return (container.start_time or 0) / av.time_base


def _stated_seconds(container: InputContainer, stream: av.AudioStream) -> float:
    """0 where FFmpeg only guesses it from the bit rate. An MP3 whose header has the length also has a start time."""
    kind = _format_of(container)
    is_stated = kind in ("flac", "mov", "aiff", "ogg") or (kind == "mp3" and stream.start_time)
    return float((stream.duration or 0) * (stream.time_base or 0)) if is_stated else 0.0


def understates_wav(file: BinaryIO, last_byte: int, size: int) -> bool:
    """Whether samples follow the last that the header owns to, as when a recorder has crashed."""
    if not last_byte or size - last_byte < _LEAST_UNREAD or _read(file, 0, 4) != b"RIFF":
        return False
    trailer = _TRAILER.match(_read(file, last_byte, 9))
    return not trailer or int.from_bytes(trailer[1] or b"", "little") > size - last_byte


def is_cut_wav(file: BinaryIO, size: int) -> bool:
    header = _read(file, 0, 8)
    return header[:4] == b"RIFF" and size + _RIFF_SLACK < int.from_bytes(header[4:], "little") < _UNKNOWN_RIFF_SIZE


def is_cut_ogg(file: BinaryIO, size: int) -> bool:
    if _read(file, 0, 4) != b"OggS":
        return False
    tail = _read(file, max(0, size - _MAX_OGG_PAGE_BYTES), _MAX_OGG_PAGE_BYTES)
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < _OGG_HEADER:
        return True
    body = _OGG_HEADER + page[_OGG_HEADER - 1]
    return len(page) < body + sum(page[_OGG_HEADER:body])


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)
