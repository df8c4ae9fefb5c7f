from contextlib import closing
from difflib import SequenceMatcher
from functools import cache

import numpy as np
import pytest

from ovenbird import Transcriber
from ovenbird.backends import Limits
from ovenbird.backends.standalone import run_graph
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import Options
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.loading.sources import locate
from ovenbird.models.mel import log_mel, mel_power
from ovenbird.models.whisper import build_whisper
from ovenbird.speech.loading import open_whisper
from ovenbird.speech.runner import Runner
from tests.speech.sounds import TINY, samples_of, words
from tests.speech.toy import BINS, POSITIONS, write_toy
from tests.support import fixture_path, relative_error

BASE = "openai/whisper-base"
MEL = np.random.default_rng(0).standard_normal((BINS, 2 * POSITIONS), np.float32)
TOKENS = [257, 258, 358, 400, 7, 99, 1000]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


def built(name):
    return build_whisper(open_whisper(locate(name), Options()))


def toy_results(toy, **options):
    """The encoder's output, and the logits after a prefix and each later token, in a window that is not the first."""
    model = built(toy)
    hidden = run_graph(model.encoder, {"mel": MEL[None]}, threads=1, **options)["hidden"]
    with closing(Runner(model, (), (), Options(threads=1, **options))) as runner:
        with runner.hear(-MEL) as window:
            window.read_out("logits", TOKENS[::-1], 1)
        with runner.hear(MEL) as window:
            return hidden, window.read_out("logits", TOKENS, len(TOKENS) - 2)


@pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, *({"device": "openvino", "mode": mode} for mode in ("dynamic", "static", "stateful"))],
    ids=lambda options: "-".join(options.values()),
)
def test_every_backend_agrees_with_the_reference(toy, options):
    for actual, expected in zip(toy_results(toy, **options), toy_results(toy, device="reference"), strict=True):
        assert relative_error(actual, expected) < 0.002


def test_openvino_runs_two_convolutions(toy, tmp_path):
    from ovenbird.backends.openvino.compiled import obtain
    from ovenbird.backends.openvino.devices import find_device
    from ovenbird.backends.openvino.dynamic import DynamicProgram

    encoder = built(toy).encoder
    assert [node.op.name for node in encoder.nodes].count("im2col") == 2
    device = find_device(Options(device="openvino"))
    [form] = DynamicProgram.forms(encoder, Limits(1, 1, 1), device)
    compiled = obtain(encoder, form, device, DiskCache(tmp_path))
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in compiled.model.get_runtime_model().get_ops()]
    assert kinds.count("Convolution") == 2


@pytest.mark.peers
def test_128_mel_bins_and_unequal_halves_match_transformers(toy):
    import torch
    from transformers import WhisperForConditionalGeneration

    with torch.no_grad():
        model = WhisperForConditionalGeneration.from_pretrained(toy)
        expected = model(torch.tensor(MEL)[None], decoder_input_ids=torch.tensor([TOKENS]))
    hidden, logits = toy_results(toy, device="reference")
    assert relative_error(hidden, expected.encoder_last_hidden_state[0].numpy()) < 0.001
    assert relative_error(logits, expected.logits[0, 2:].numpy()) < 0.001


@cache
def by_transformers(name, recording="jfk.flac", task="transcribe"):
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    samples = samples_of(fixture_path(f"audio/{recording}"))
    with torch.no_grad():
        encoded = model.model.encoder(processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features)
        greedy = {"task": task, "return_timestamps": True, "force_unique_generate_call": True}
        [tokens] = model.generate(encoder_outputs=encoded, **greedy)
    return samples, encoded.last_hidden_state[0].numpy(), processor.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.peers
@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("name", [TINY, BASE])
def test_real_models_match_transformers(name, device):
    samples, hidden, text = by_transformers(name)
    model = built(name)
    mel = log_mel(mel_power(samples, model.frames, model.mel_bins))
    error = relative_error(run_graph(model.encoder, {"mel": mel[None]}, device=device)["hidden"], hidden)
    print(f"{name} on {device}: the encoder's error is {error:.1e}")
    assert error < 0.005
    with Transcriber(name, device=device) as transcriber:
        assert transcriber.transcribe(fixture_path("audio/jfk.flac")).text == text


@pytest.mark.peers
def test_a_translation_matches_transformers():
    samples, _, text = by_transformers(BASE, "german.ogg", "translate")
    with Transcriber(BASE) as transcriber:
        transcript = transcriber.transcribe(samples, translate=True)
    assert (transcript.language, transcript.text) == ("de", text)
    assert text.startswith("Good morning")


@pytest.mark.peers
@pytest.mark.parametrize(("recording", "seconds"), [("jfk.flac", 11), ("story.ogg", 25), ("german.ogg", 30)])
def test_word_starts_match_transformers(recording, seconds):
    from transformers import pipeline

    samples = samples_of(fixture_path(f"audio/{recording}"))[: seconds * SAMPLE_RATE]
    recognise = pipeline("automatic-speech-recognition", BASE, device="cpu")
    expected = recognise(samples, return_timestamps="word", generate_kwargs={"num_beams": 1})["chunks"]
    with Transcriber(BASE) as transcriber:
        segments = transcriber.transcribe(samples, word_timestamps=True).segments
    found = [word for segment in segments for word in segment.words]
    matcher = SequenceMatcher(None, [words(w.word) for w in found], [words(w["text"]) for w in expected], False)
    pairs = [(a + index, b + index) for a, b, size in matcher.get_matching_blocks() for index in range(size)]
    near = sum(abs(found[ours].start - expected[theirs]["timestamp"][0]) <= 0.101 for ours, theirs in pairs)
    print(f"{recording}: {near} of {len(expected)} words start within 0.1 s")
    assert near >= 0.9 * len(expected)
