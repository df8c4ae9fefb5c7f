from functools import partial

import numpy as np
import pytest

from ovenbird.speech.activity import Activity, Detector
from ovenbird.speech.passages import Doubt, first_passage
from tests.speech.sounds import clatter, music, noise, ringing, samples_of, tone
from tests.support import fixture_path

OTHER_SOUNDS = {
    "ringing": ringing,
    "british ringing": partial(ringing, pitches=(400, 450), on=0.4, period=0.6),
    "a tune": music,
    "a quick tune": partial(music, beat=0.125, seed=1),
    "drums": partial(music, drums=0.3, seed=2),
    "vibrato": partial(music, beat=0.8, vibrato=0.01, seed=4),
    "clatter": clatter,
}


def scan(samples):
    return Detector().scan(samples, 0)


@pytest.mark.parametrize("level", [0, 1e-5, 1e-3, 0.3])
@pytest.mark.parametrize("seconds", [0.001, 0.5, 7.77])
def test_silence_and_hiss_are_no_sound(seconds, level):
    assert first_passage(scan(noise(seconds, level))) is None


def test_hum_is_no_sound():
    assert first_passage(scan(0.1 * tone(10, hertz=50) + noise(10, 1e-3))) is None


@pytest.mark.parametrize("name", OTHER_SOUNDS)
def test_tones_music_and_noise_have_no_voice(name):
    assert first_passage(scan(OTHER_SOUNDS[name](8))).doubt == Doubt.SOUND


@pytest.mark.parametrize(
    ("gain", "background"),
    [(1, 0), (0.003, 0), (1, noise(21, 0.1)), (1, 0.5 * music(21))],
    ids=["clean", "faint", "noisy", "over music"],
)
def test_speech_is_found_however_faint(gain, background):
    speech = samples_of(fixture_path("audio/jfk.flac"))
    found = np.flatnonzero(scan(np.pad(gain * speech, 5 * 16000) + background).speech) / 100
    assert 5 < found[0] < 5.5
    assert 15 < found[-1] < 16
    assert np.diff(found).max() < 2


def activity_of(*parts):
    """Each part is a kind and a number of frames. The detector finds no voice in a `soft` word."""
    kinds = np.concatenate([[kind] * frames for kind, frames in parts])
    return Activity(np.ones(len(kinds), bool), kinds == "voice", np.where(kinds == "quiet", -40.0, 0.0))


def test_a_soft_first_word_after_music_is_heard_with_the_speech():
    activity = activity_of(("music", 500), ("quiet", 20), ("soft", 30), ("quiet", 6), ("soft", 20), ("voice", 300))
    before = first_passage(activity)
    assert (before.doubt, before.stop) == (Doubt.SOUND, pytest.approx(500, abs=5))


@pytest.mark.parametrize(("frames", "doubt"), [(11, Doubt.SOUND), (40, Doubt.VOICE), (350, Doubt.SPEECH)])
def test_the_longer_a_voice_amid_music_the_less_it_is_doubted(frames, doubt):
    assert first_passage(activity_of(("music", 50), ("voice", frames), ("music", 500))).doubt == doubt


def test_a_window_that_grows_and_moves_finds_what_one_scan_does():
    samples = samples_of(fixture_path("audio/story.ogg"))[: 8 * 16000]
    detector = Detector()
    for stop in range(3200, len(samples) + 1, 3200):
        start = max(0, stop - 5 * 16000)
        pieced = detector.scan(samples[start:stop], start)
    assert (pieced.speech == scan(samples).speech[-500:]).mean() > 0.95
