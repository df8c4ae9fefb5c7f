import numpy as np
import pytest

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.models.mel import log_mel, mel_power
from tests.speech.sounds import noise, tone


@pytest.mark.parametrize(("bins", "loudest"), [(80, 26), (128, 42)])
def test_a_tone_lands_in_its_bin(bins, loudest):
    """1 kHz is 15 of Slaney's 45.2 mels."""
    mel = log_mel(mel_power(tone(1, hertz=1000), 3000, bins))
    assert mel.shape == (bins, 3000)
    assert mel[:, 50].argmax() == loudest
    assert np.all(mel[:, 102:] == mel.min())
    assert np.ptp(mel) == pytest.approx(2)


@pytest.mark.peers
@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("seconds", [0.005, 3.21, 30])
def test_the_spectrogram_is_transformers(bins, seconds):
    from transformers import WhisperFeatureExtractor

    samples = tone(seconds) + noise(seconds, 0.01)
    expected = WhisperFeatureExtractor(feature_size=bins)(samples, sampling_rate=SAMPLE_RATE).input_features[0]
    np.testing.assert_allclose(log_mel(mel_power(samples, 3000, bins)), expected, atol=1e-3)
