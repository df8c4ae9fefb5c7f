import struct

import pytest

from benchmarks.whisper_models import write_whisper_cpp
from ovenbird import Engine, ModelError, OptionError, Transcriber
from ovenbird.formats.checkpoint import read_checkpoint
from ovenbird.formats.whisper_cpp import read_whisper_cpp
from tests.speech.sounds import JFK, TINY, samples_of, words
from tests.speech.toy import BINS, VOCABULARY, write_toy
from tests.support import fixture_path, relative_error

FILTERS_END = 4 * (14 + BINS * 201)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def content(toy):
    write_whisper_cpp(toy, toy / "whole.bin", "q5_1")
    return (toy / "whole.bin").read_bytes()


def opened(folder, content):
    path = folder / "ggml-toy.bin"
    path.unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(content)
    return Transcriber(path, device="reference")


def changed(content, place, value):
    return content[:place] + struct.pack("<i", value) + content[place + 4 :]


@pytest.mark.parametrize(("kind", "error"), [("f16", 0.001), ("q8_0", 0.01), ("q5_0", 0.06), ("q4_1", 0.1)])
def test_sizes_tokens_and_tensors(toy, tmp_path, kind, error):
    write_whisper_cpp(toy, tmp_path / "ggml.bin", kind)
    file = read_whisper_cpp(tmp_path / "ggml.bin")
    assert (file.metadata["whisper.vocab_size"], file.metadata["whisper.mel_bins"]) == (VOCABULARY, BINS)
    assert file.metadata["whisper.tokens"] == [bytes([byte]) for byte in range(256)]
    tensor, source = file.tensors["decoder.blocks.0.mlp.2.weight"], "model.decoder.layers.0.fc2.weight"
    assert tensor.type.name == kind.upper()
    assert relative_error(tensor.to_array(), read_checkpoint(toy)[source].to_array()) < error


@pytest.mark.peers
def test_a_file_that_whisper_cpp_runs_gives_the_same_words(tmp_path):
    from pywhispercpp.model import Model

    samples, path = samples_of(fixture_path("audio/jfk.flac")), tmp_path / "ggml-tiny-q5_1.bin"
    write_whisper_cpp(TINY, path, "q5_1")
    theirs = Model(str(path), n_threads=1).transcribe(samples, language="en")
    with Transcriber(path) as transcriber:
        assert words(transcriber.transcribe(samples).text) == words(" ".join(part.text for part in theirs)) == JFK


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (4, 0, "vocab_size is 0"),
        (4, 60_000, "tokens do not fit"),
        (16, 7, "head_count does not divide"),
        (20, 3, r"encoder\.blocks\.2.* is missing"),
        (44, 9, "quantised in format 0"),
        (FILTERS_END, 2**31 - 1, "number of tokens"),
        (FILTERS_END + 4, -1, "token length"),
    ],
)
def test_a_wrong_field_is_named(content, tmp_path, place, value, cause):
    with pytest.raises(ModelError, match=rf"ggml-toy\.bin.*{cause}"):
        opened(tmp_path, changed(content, place, value))


def test_a_file_that_is_cut_anywhere_is_refused(content, toy, tmp_path):
    tensors = list(read_whisper_cpp(toy / "whole.bin").tensors.values())
    between_tensors = [tensor.stored.stop for tensor in tensors[:-1]]
    for length in [4, 30, 500, FILTERS_END + 99, len(content) // 2, len(content) - 1, *between_tensors]:
        with pytest.raises(ModelError, match=r"ggml-toy\.bin.* (cut short|missing)"):
            opened(tmp_path, content[:length])


def test_a_quantised_file_is_not_quantised_again_or_taken_for_a_language_model(content, toy):
    with pytest.raises(OptionError, match="quantised already"):
        Transcriber(toy / "whole.bin", quantize="q8_0")
    with pytest.raises(ModelError, match=r"Whisper .*ovenbird transcribe"):
        Engine(toy / "whole.bin")
