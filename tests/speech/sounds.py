"""Recordings for the tests."""

import io
import re

import av
import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import open_recording

TINY = "openai/whisper-tiny"
BASE = "openai/whisper-base"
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


def syllable(seconds=0.3, hertz=150):
    """Harmonics whose pitch falls, as a voice's do."""
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    turns = hertz * (time - time**2 / 6 / seconds)
    return (0.05 * sum(np.sin(2 * np.pi * number * turns) for number in range(1, 13))).astype(np.float32)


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


def ringing(seconds, pitches=(440, 480), on=2, period=6):
    """What a caller hears: by default as in North America."""
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    return (0.2 * sum(np.sin(2 * np.pi * pitch * time) for pitch in pitches) * (time % period < on)).astype(np.float32)


def music(seconds, beat=0.25, vibrato=0.0, drums=0.0, seed=0):
    """A random tune of plucked notes over chords."""
    random = np.random.default_rng(seed)

    def note(semitone, length, wobble=0.0):
        time = np.arange(round(length * SAMPLE_RATE)) / SAMPLE_RATE
        turns = 220 * 2 ** (semitone / 12) * (time + wobble / 35 * np.sin(35 * time))
        return sum(np.sin(2 * np.pi * k * turns) / k for k in range(1, 7)) * np.exp(-2 * time / length)

    scale = [0, 2, 4, 5, 7, 9, 11, 12]
    bars = []
    for root in random.choice([-12, -7, -5], int(seconds / beat / 4) + 1):
        tune = np.concatenate([note(semitone, beat, vibrato) for semitone in random.choice(scale, 4)])
        chord = sum(note(root + third, 4 * beat) for third in (0, 4, 7))
        hits = random.standard_normal(len(tune)) * np.exp(-40 * (np.arange(len(tune)) / SAMPLE_RATE % (2 * beat)))
        bars.append(0.15 * tune + 0.05 * np.resize(chord, len(tune)) + drums * hits)
    return np.concatenate(bars)[: round(seconds * SAMPLE_RATE)].astype(np.float32)


def clatter(seconds):
    """Bursts of noise, about as quick as syllables."""
    gate = np.random.default_rng(1).random(round(seconds * 8) + 1).repeat(SAMPLE_RATE // 8) ** 4
    return noise(seconds, 0.3) * gate[: round(seconds * SAMPLE_RATE)].astype(np.float32)


def at_rate(path, rate):
    """A file's samples, as one channel at another rate."""
    resampler = av.AudioResampler("fltp", rate=rate)
    with av.open(path) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([block.to_ndarray().mean(axis=0) for frame in frames for block in resampler.resample(frame)])
