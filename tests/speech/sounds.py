"""Recordings for the tests."""

import io
import re

import av
import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import open_recording

TINY = "openai/whisper-tiny"
JFK = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
CODECS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
}


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def tone(seconds, rate=SAMPLE_RATE, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def noise(seconds, level):
    return level * np.random.default_rng(0).standard_normal(round(seconds * SAMPLE_RATE), np.float32)


def encoded(samples, kind, rate=SAMPLE_RATE, layout="mono"):
    """The bytes of a file that has `samples` on every channel."""
    file = io.BytesIO()
    container_format, codec = CODECS[kind]
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        interleaved = samples.repeat(stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def video(container_format, codec, sounds_at):
    """The bytes of a video that starts at 0, with two seconds of a tone at each of these times and no sound between."""
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        pictures = container.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = container.add_stream(codec, rate=48000, layout="mono")
        blank = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
        for blank.pts in range(sounds_at[-1] + 2):
            container.mux(pictures.encode(blank))
        container.mux(pictures.encode(None))
        frame = av.AudioFrame.from_ndarray(tone(2 * len(sounds_at), 48000)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        for packet in sound.encode(frame) + sound.encode(None):
            part = min(max(0, int(packet.pts * packet.time_base / 2)), len(sounds_at) - 1)
            packet.pts = packet.dts = packet.pts + int((sounds_at[part] - 2 * part) / packet.time_base)
            container.mux(packet)
    return file.getvalue()


def samples_of(audio):
    with open_recording(audio) as recording:
        return recording.peek(1 << 30)
