import io
import re
import struct
import tracemalloc
import wave
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import InputError
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import open_recording
from tests.speech.sounds import CODECS, encoded, noise, samples_of, tone, video


def assert_is_the_tone(samples, seconds):
    assert len(samples) / SAMPLE_RATE == pytest.approx(seconds, abs=0.072)  # one MP3 frame at 8 kHz
    middle = samples[SAMPLE_RATE // 2 :][:SAMPLE_RATE]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.1)


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (48000, "stereo")])
def test_every_format_gives_mono_at_16_khz(kind, rate, layout, tmp_path):
    path = tmp_path / "named: wrongly.m3u"
    path.write_bytes(encoded(tone(2, rate), kind, rate, layout))
    assert_is_the_tone(samples_of(path), 2)


@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (11025, 3), (96000, 6), (22050, 16)])
def test_any_rate_and_channel_count(rate, channels):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes((tone(2, rate) * 32767).astype("<i2").repeat(channels))
    assert_is_the_tone(samples_of(file), 2)


def test_a_wav_that_was_written_to_a_pipe_and_is_read_from_one():
    content = bytearray(encoded(tone(2), "wav"))
    data = content.index(b"data")
    content[4:8] = content[data + 4 : data + 8] = b"\xff" * 4
    assert_is_the_tone(samples_of(SimpleNamespace(read=io.BytesIO(content).read)), 2)


def test_mp3s_of_different_formats_joined_end_to_end():
    joined = encoded(tone(2, 44100), "mp3", 44100, "stereo") + encoded(tone(2, 44100), "mp3", 44100)
    assert len(samples_of(io.BytesIO(joined))) / SAMPLE_RATE == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize("share", [0.0001, 0.5, 0.9])
def test_a_file_that_is_cut_short_gives_what_is_left_with_a_warning(kind, share, tmp_path, caplog):
    content, path = encoded(noise(6, 0.1), kind), tmp_path / f"talk.{kind}"
    path.write_bytes(content[: int(len(content) * share)])
    if share < 0.01 or kind == "m4a":  # whose index is at its end
        with pytest.raises(InputError, match=rf"talk\.{kind} .*cut short"):
            samples_of(path)
    else:
        assert len(samples_of(path)) / SAMPLE_RATE == pytest.approx(6 * share - 0.5, abs=0.6)
        assert re.search(rf"talk\.{kind} .*cut short", caplog.text)


@pytest.mark.parametrize("kind", ["mp3", "m4a", "flac", "ogg"])
@pytest.mark.parametrize("start", [0.4, 0.8])
def test_a_damaged_second_costs_little_more_than_that_second(kind, start, caplog):
    content = bytearray(encoded(noise(12, 0.1), kind))
    damaged = slice(int(len(content) * (start + 0.1)), int(len(content) * (start + 0.17)))
    content[damaged] = np.random.default_rng(0).bytes(damaged.stop - damaged.start)
    assert np.count_nonzero(samples_of(io.BytesIO(content))) > 9.5 * SAMPLE_RATE
    assert re.search(r"damaged.* \d+\.\d s", caplog.text)


@pytest.mark.parametrize("kind", CODECS)
def test_a_sound_file_gets_no_warning(kind, caplog):
    samples_of(io.BytesIO(encoded(noise(6, 0.1), kind)))
    assert not caplog.text


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("matroska", "libopus"), ("mpegts", "mp2")])
def test_a_video_keeps_its_clock_when_the_sound_starts_late_and_has_a_gap(container, codec):
    samples = samples_of(io.BytesIO(video(container, codec, sounds_at=(8, 30))))
    loud = np.flatnonzero(abs(samples) > 0.2) / SAMPLE_RATE
    assert [loud[0], loud[loud > 20][0]] == pytest.approx([8, 30], abs=0.1)


def test_an_inverted_channel_does_not_cancel_the_other():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes((tone(2)[:, None] * [32767, -32767]).astype("<i2"))
    assert_is_the_tone(samples_of(file), 2)


def test_a_wav_whose_header_says_one_second_of_eleven(caplog):
    content = bytearray(encoded(tone(11), "wav"))
    data = content.index(b"data")
    content[data + 4 : data + 8] = struct.pack("<I", 2 * SAMPLE_RATE)
    assert_is_the_tone(samples_of(io.BytesIO(content)), 11)
    assert "its header says 1.0 s" in caplog.text


def test_a_picture_after_the_samples_of_a_wav_is_not_sound():
    content = encoded(tone(2), "wav") + b"id3 " + struct.pack("<I", 50_000) + bytes(range(250)) * 200
    assert_is_the_tone(samples_of(io.BytesIO(content)), 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"Minutes of the meeting\n" * 99, "is not audio"), (None, "No such file")],
    ids=["empty", "text", "missing"],
)
def test_a_file_that_is_not_audio_is_named(content, cause, tmp_path):
    path = tmp_path / "talk.mp3"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=rf"talk\.mp3.* {cause}"):
        samples_of(path)


def test_a_header_without_samples():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
    with pytest.raises(InputError, match="holds no sound"):
        samples_of(file)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(tone(1), "wav"))
    with pytest.raises(InputError, match="not audio"):
        samples_of(io.BytesIO(b"ffconcat version 1.0\nfile private.wav\n"))


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (np.zeros(0), "shape"),
        (np.zeros((100, 2)), "one channel"),
        (np.zeros(100, np.int64), "int64"),
        (np.full(100, np.nan), "NaN"),
        (np.full(100, 20000.0), "scale them"),
        (b"RIFF", "not bytes"),
        (io.StringIO(), "binary file"),
    ],
)
def test_unusable_values(audio, cause):
    with pytest.raises(InputError, match=cause):
        samples_of(audio)


def test_arrays_of_other_types_and_one_column():
    for array in (tone(2).astype(float), (tone(2) * 32767).astype(np.int16), tone(2)[:, None]):
        assert_is_the_tone(samples_of(array), 2)


def test_a_long_file_is_never_in_memory(tmp_path):
    path = tmp_path / "long.flac"
    path.write_bytes(encoded(np.zeros(300 * SAMPLE_RATE, np.float32), "flac"))
    tracemalloc.start()
    with open_recording(path) as recording:
        while len(samples := recording.peek(SAMPLE_RATE)):
            recording.advance(len(samples))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording.position == 300 * SAMPLE_RATE == recording.seconds * SAMPLE_RATE
    assert peak < 4 * recording.position / 10


SHORT_FILES = [encoded(tone(0.3), kind) for kind in CODECS]


@settings(max_examples=200)
@given(st.sampled_from(SHORT_FILES), st.lists(st.tuples(st.integers(-900, 200), st.integers(0, 255)), max_size=6))
def test_damaged_files_give_samples_or_an_input_error(content, changes):
    damaged = bytearray(content)
    for place, value in changes:
        damaged[place % len(damaged)] = value
    with suppress(InputError):
        assert np.isfinite(samples_of(io.BytesIO(damaged))).all()


def test_tags_that_are_not_utf_8_do_no_harm():
    with wave.open(plain := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(bytes(2 * SAMPLE_RATE))
    title = b"INFOINAM" + struct.pack("<I", 6) + "Cafés\0".encode("latin-1")
    chunks = plain.getvalue()[8:] + b"LIST" + struct.pack("<I", len(title)) + title
    with open_recording(io.BytesIO(b"RIFF" + struct.pack("<I", len(chunks)) + chunks)) as recording:
        assert len(recording.peek(2 * SAMPLE_RATE)) == SAMPLE_RATE
