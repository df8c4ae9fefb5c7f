import numpy as np
import pytest

from ovenbird.models.mel import HOP, mel_power
from ovenbird.speech.pauses import voice_activity
from tests.speech.sounds import noise, samples_of, tone
from tests.support import fixture_path


def lively_seconds(samples, bins=80):
    return voice_activity(mel_power(samples, 3000, bins)[:, : len(samples) // HOP]) / 100


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("level", [0, 1e-5, 1e-3, 0.3])
@pytest.mark.parametrize("seconds", [0.5, 7.77, 30])
def test_silence_and_hiss_hold_no_speech(seconds, level, bins):
    assert not len(lively_seconds(noise(seconds, level), bins))


def test_hum_holds_no_speech():
    assert not len(lively_seconds(0.1 * tone(10, hertz=50) + noise(10, 1e-3)))


@pytest.mark.parametrize(("gain", "hiss"), [(1, 0), (0.003, 0), (1, 0.1)], ids=["clean", "faint", "noisy"])
def test_speech_is_found_however_faint(gain, hiss):
    speech = samples_of(fixture_path("audio/jfk.flac"))
    found = lively_seconds(np.pad(gain * speech, 5 * 16000) + noise(21, hiss))
    assert 4.5 < found[0] < 5.3
    assert 15.3 < found[-1] < 16.5
