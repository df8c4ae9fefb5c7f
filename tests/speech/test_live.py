"""Sound that is transcribed as it arrives."""

import difflib
import io
import json
import os
import statistics
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import av
import numpy as np
import pytest

from ovenbird import InputError, OptionError, Transcriber
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.pcm import RawDecoder
from ovenbird.formats.sound.streams import decoded_blocks
from ovenbird.speech.decoding import Reading, Task
from ovenbird.speech.live import Listener
from ovenbird.speech.passages import Doubt
from ovenbird.speech.phrases import Phrase
from ovenbird.speech.transcription import Transcription
from tests.cli.invoking import invoke
from tests.speech.sounds import BASE, JFK, TINY, at_rate, encoded, music, noise, samples_of, syllable, tone, words
from tests.support import fixture_path

GERMAN = fixture_path("audio/german.ogg")
READING = Reading([1], True, "en", 0, 0, 1, 0)
UNBROKEN = np.concatenate([syllable(0.3, hertz) for hertz in (130, 180, 150, 210, 170)])


@pytest.fixture(scope="module")
def tiny():
    with Transcriber(TINY, quantize="q8_0", threads=1) as transcriber:
        yield transcriber


def listen(transcriber, samples, rate=SAMPLE_RATE, **settings):
    """The segments, and how many seconds of sound past its end each took to become final."""
    fed = 0

    def pieces():
        nonlocal fed
        for fed in range(rate // 5, len(samples) + rate // 5, rate // 5):
            yield samples[fed - rate // 5 : fed]

    found = [(each, fed / rate - each.end) for each in transcriber.listen(pieces(), sample_rate=rate, **settings)]
    return [segment for segment, _ in found], [delay for _, delay in found]


def text_of(segments):
    return words("".join(segment.text for segment in segments))


def test_real_speech_at_48_khz_with_provisional_text_and_word_times(tiny):
    samples = at_rate(fixture_path("audio/jfk.flac"), 48_000)
    guesses = []
    segments, delays = listen(tiny, samples, 48_000, on_provisional=guesses.append, word_timestamps=True)
    assert text_of(segments) == JFK
    assert statistics.median(delays) < 1.5
    assert [segment.id for segment in segments] == list(range(len(segments)))
    starts = [word.start for segment in segments for word in segment.words]
    assert starts == sorted(starts)
    assert (starts[5], starts[7], starts[14]) == pytest.approx((3.3, 5.4, 8.2), abs=0.5)  # ask, what, ask
    assert any("my fellow" in guess for guess in guesses) and guesses[-1] == ""


@pytest.mark.peers
@pytest.mark.parametrize("name", ["jfk.flac", "story.ogg"])
def test_whisper_base_gives_the_words_of_the_whole_file(name):
    samples = at_rate(fixture_path(f"audio/{name}"), 48_000)
    with Transcriber(BASE, quantize="q8_0", threads=1) as base:
        whole = words(base.transcribe(samples, sample_rate=48_000).text).split()
        segments, delays = listen(base, samples, 48_000)
    blocks = difflib.SequenceMatcher(None, whole, text_of(segments).split(), autojunk=False).get_matching_blocks()
    assert sum(block.size for block in blocks) >= 0.95 * len(whole) > 20
    assert statistics.median(delays) < 1.5


def test_music_before_speech_decides_nothing(tiny):
    segments, _ = listen(tiny, np.concatenate([music(6), samples_of(GERMAN)]))
    assert text_of(segments).startswith("guten morgen")
    assert segments[0].start == pytest.approx(6, abs=0.5)


def listener_of(read, language):
    model = SimpleNamespace(window=30 * SAMPLE_RATE, has_timestamps=True, read=read)
    return Listener(Transcription(model, Task(language, False, [], 0)), SAMPLE_RATE)


def scripted_listener(phrase_seconds, language=None, least_seconds=0):
    """Its model ends a phrase at every multiple of so many seconds past what it has said, and notes each window.

    It finds no words in less sound than `least_seconds`.
    """
    windows = []

    def read(samples, task, said):
        windows.append(len(samples))
        step = phrase_seconds * SAMPLE_RATE
        starts = range(said[-1].end if said else 0, len(samples), step)
        phrases = [Phrase(start, min(start + step, len(samples)), [1], True, text=" word") for start in starts]
        return READING, phrases if len(samples) >= least_seconds * SAMPLE_RATE else []

    return listener_of(read, language), windows


@pytest.mark.parametrize("phrase_seconds", [2, pytest.param(60, marks=pytest.mark.peers)])
def test_speech_without_a_pause_is_covered_once_in_flat_memory(phrase_seconds):
    listener, windows = scripted_listener(phrase_seconds)
    times = []
    held = []
    tracemalloc.start()
    for _ in range(80):
        times += [(segment.start, segment.end) for segment in listener.feed(UNBROKEN)]
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    times += [(segment.start, segment.end) for segment in listener.finish()]
    assert max(held[40:]) < 1.1 * max(held[:40])
    assert max(windows) <= 30 * SAMPLE_RATE and len(windows) < 120 / 3
    assert [start for start, _ in times[1:]] == pytest.approx([end for _, end in times[:-1]], abs=0.3)
    assert times[-1][1] == pytest.approx(120, abs=0.3)


def test_speech_without_a_pause_is_soon_final():
    listener, _ = scripted_listener(3)
    pieces = np.split(np.tile(UNBROKEN, 20), 150)
    delays = [listener.seconds - segment.end for piece in pieces for segment in listener.feed(piece)]
    assert len(delays) > 7 and statistics.median(delays) < 2.5


@pytest.mark.parametrize(("language", "is_final"), [("en", True), (None, False)])
def test_the_language_is_not_detected_from_the_few_words_before_a_short_pause(language, is_final):
    listener, _ = scripted_listener(60, language)
    assert bool(listener.feed(np.pad(np.tile(UNBROKEN, 2), (0, SAMPLE_RATE // 2)))) == is_final
    assert bool(listener.feed(np.zeros(SAMPLE_RATE // 2, np.float32))) != is_final


def test_the_start_of_a_sentence_is_kept_until_the_model_believes_in_it():
    listener, _ = scripted_listener(3, least_seconds=7)
    segments = [segment for _ in range(6) for segment in listener.feed(UNBROKEN)]
    assert segments[0].start == 0


@pytest.mark.parametrize(
    ("is_sure", "phrase_seconds", "kept"),
    [(True, 1, True), (False, 1, False), (True, 0.1, False)],
    ids=["a word", "a note", "the tail of the last word"],
)
def test_sound_that_seemed_to_add_no_words_is_heard_again_alone(is_sure, phrase_seconds, kept):
    def read(samples, task, said):
        if len(samples) > 3 * SAMPLE_RATE:
            ends = [] if said else [len(samples)]
        else:
            ends = [int(phrase_seconds * SAMPLE_RATE)] if is_sure or task.doubt == Doubt.WORD else []
        return READING, [Phrase(0, end, [1], True, text=" word") for end in ends]

    listener = listener_of(read, "en")
    assert listener.feed(np.pad(np.tile(UNBROKEN, 3), (0, SAMPLE_RATE // 2)))
    assert bool(listener.feed(np.pad(syllable(), (0, SAMPLE_RATE)))) == kept


def test_silence_is_neither_kept_nor_heard():
    listener, windows = scripted_listener(2)
    assert not [segment for _ in range(30) for segment in listener.feed(noise(2, 0.01))]
    assert (windows, listener.seconds, listener.pending_speech) == ([], 60, None)
    assert len(listener._samples) < SAMPLE_RATE


def test_bad_input_is_refused_at_once(tiny):
    with pytest.raises(InputError, match="iterable of arrays"):
        tiny.listen(np.zeros(16_000))
    with pytest.raises(OptionError, match="sample_rate"):
        tiny.listen([], sample_rate=44.1)
    with pytest.raises(InputError, match="must be a NumPy array"):
        list(tiny.listen([b"bytes"]))
    assert list(tiny.listen([np.zeros(0), np.zeros((5, 1), np.int16)], sample_rate=8000)) == []


@pytest.mark.parametrize(("encoding", "codec"), [("pcmu", "pcm_mulaw"), ("pcma", "pcm_alaw")])
def test_g711_as_ffmpeg_decodes_it(encoding, codec):
    context = av.CodecContext.create(codec, "r")
    context.sample_rate, context.layout = 8000, "mono"
    [frame] = context.decode(av.Packet(bytes(range(256))))
    assert (RawDecoder(encoding).decode(bytes(range(256))) == frame.to_ndarray()[0]).all()


@pytest.mark.parametrize(
    ("kind", "rate"), [("wav", 48_000), ("wav", 8000), ("flac", 48_000), ("mp3", 48_000), ("ogg", 48_000)]
)
def test_a_stream_is_decoded_long_before_it_ends(kind, rate):
    data = encoded(tone(20, rate) + 0.01 * np.resize(noise(20, 1), 20 * rate), kind, rate)
    file = io.BytesIO(data)
    decoded = 0
    for block in decoded_blocks(lambda size: file.read(min(size, 501)), "the pipe"):
        decoded += len(block) / SAMPLE_RATE
        assert 20 * file.tell() / len(data) - decoded < 1.6
    assert decoded == pytest.approx(20, abs=0.1)


@pytest.mark.peers
def test_the_command_writes_words_while_the_pipe_is_still_open():
    command = [sys.executable, "-m", "ovenbird", "transcribe", TINY, "--live", "--quantize", "q8_0", "--threads", "1"]
    with subprocess.Popen([*command, "--format", "json"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(encoded(at_rate(GERMAN, 48_000), "wav", 48_000, "stereo"))
        process.stdin.flush()
        assert words(json.loads(process.stdout.readline())["text"]).startswith("guten morgen")
        process.stdin.close()
        assert process.wait() == 0


@pytest.mark.peers
def test_the_command_takes_bare_samples_and_writes_subtitles(tmp_path):
    bare = (samples_of(GERMAN).clip(-1, 1) * 32767).astype("<i2").tobytes()
    flags = ("transcribe", TINY, "--live", "--quantize", "q8_0")
    invoke(*flags, "--sample-rate", 16_000, "-o", tmp_path / "talk.srt", stdin=bare)
    number, _, text, *_ = (tmp_path / "talk.srt").read_text("utf-8").splitlines()
    assert (number, words(text)[:12]) == ("1", "guten morgen")
    assert os.name == "nt" or not (tmp_path / "talk.srt").stat().st_mode & 0o077
    assert "choose another name" in invoke(*flags, "-o", tmp_path / "talk.srt", stdin=bare, status=1).stderr
    assert "--sample-rate" in invoke(*flags, stdin=bare, status=1).stderr
