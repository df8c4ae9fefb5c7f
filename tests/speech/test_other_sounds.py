"""Ring tones, music and noise change neither the language, nor the words, nor the times."""

from functools import partial

import numpy as np
import pytest

from ovenbird import Transcriber
from ovenbird.formats.sound import SAMPLE_RATE
from tests.speech.sounds import BASE, JFK, TINY, clatter, music, noise, ringing, samples_of, words
from tests.speech.test_activity import OTHER_SOUNDS
from tests.support import fixture_path

SOUNDS = OTHER_SOUNDS | {"hiss": partial(noise, level=0.1)}
GERMAN = samples_of(fixture_path("audio/german.ogg"))


@pytest.fixture(scope="module")
def model(request):
    with Transcriber(request.param, quantize="q8_0", threads=1) as transcriber:
        yield transcriber, transcriber.transcribe(GERMAN)


def check(alone, segments, start):
    assert words("".join(segment.text for segment in segments)) == words(alone.text)
    assert segments[0].start == pytest.approx(start + alone.segments[0].start, abs=0.5)
    assert segments[-1].end == pytest.approx(start + alone.segments[-1].end, abs=0.5)


@pytest.mark.parametrize("vad_filter", [False, True])
@pytest.mark.parametrize("model", [TINY, pytest.param(BASE, marks=pytest.mark.peers)], indirect=True)
def test_german_after_forty_seconds_of_ringing(model, vad_filter):
    transcriber, alone = model
    transcript = transcriber.transcribe(np.concatenate([ringing(40), GERMAN]), vad_filter=vad_filter)
    assert transcript.language == "de"
    check(alone, transcript.segments, 40)


def check_before_and_between(transcriber, speech, before, between):
    alone = transcriber.transcribe(speech)
    transcript = transcriber.transcribe(np.concatenate([before, speech, between, speech]))
    again = (len(before) + len(speech) + len(between)) / SAMPLE_RATE
    assert transcript.language == alone.language
    check(alone, [segment for segment in transcript.segments if segment.start < again - 2], len(before) / SAMPLE_RATE)
    check(alone, [segment for segment in transcript.segments if segment.start >= again - 2], again)


@pytest.mark.peers
@pytest.mark.parametrize("name", SOUNDS)
@pytest.mark.parametrize("model", [BASE], indirect=True)
def test_before_and_between_speech(model, name):
    check_before_and_between(model[0], GERMAN, SOUNDS[name](8), SOUNDS[name](5))


@pytest.mark.peers
@pytest.mark.parametrize("recording", ["german.ogg", "jfk.flac"])
@pytest.mark.parametrize("model", [BASE], indirect=True)
def test_music_that_passes_for_a_voice(model, recording):
    speech = samples_of(fixture_path(f"audio/{recording}"))
    singing = music(15, beat=0.5, vibrato=0.03)
    check_before_and_between(model[0], speech, singing[: 10 * SAMPLE_RATE], singing[-7 * SAMPLE_RATE :])


@pytest.mark.peers
@pytest.mark.parametrize("model", [BASE], indirect=True)
def test_a_timestamp_in_whole_seconds_does_not_cut_off_the_last_word(model):
    transcriber, _ = model
    speech = samples_of(fixture_path("audio/jfk.flac"))
    transcript = transcriber.transcribe(np.concatenate([clatter(15)[:160_000], speech, clatter(15)[-112_000:]]))
    assert words(transcript.text) == JFK
    assert transcript.segments[-1].end == pytest.approx(20.6, abs=0.3)


@pytest.mark.parametrize("model", [TINY], indirect=True)
def test_a_whisper_has_no_voice_but_is_speech(model):
    """Each frame keeps its spectrum's outline, and gets the fine structure of noise."""
    speech = samples_of(fixture_path("audio/jfk.flac"))[5 * SAMPLE_RATE :]
    whispered = np.zeros_like(speech)
    random = np.random.default_rng(0)
    for start in range(0, len(speech) - 96, 24):
        magnitudes = np.abs(np.fft.rfft(speech[start : start + 96] * np.hanning(96)))
        whispered[start : start + 96] += np.fft.irfft(magnitudes * np.exp(2j * np.pi * random.random(49))) * np.hanning(
            96
        )
    transcriber, _ = model
    assert "your country" in words(transcriber.transcribe(whispered).text)
    assert not transcriber.transcribe(whispered, vad_filter=True).text
