import json
import shutil
import tracemalloc

import numpy as np
import pytest

from ovenbird import ContextOverflowError, Engine, InputError, ModelError, OptionError
from tests.engines import record_steps
from tests.retrieval.cases import EMBEDDERS, LONG_TEXT, SHORT_TEXTS, TEXTS, WITH_GGUF, expected, retrieval_engine
from tests.support import DEVICES, fixture_path, relative_error


def worst_error(vectors, truth):
    return max(relative_error(vector, right) for vector, right in zip(vectors, truth, strict=True))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def encoder():
    with retrieval_engine("xlm-roberta") as engine:
        yield engine


@pytest.fixture
def changed(tmp_path):
    """Opens a copy of a checkpoint, with new values in one of its JSON files."""

    def changed(kind, name, **values):
        folder = shutil.copytree(fixture_path(f"retrieval/{kind}/checkpoint"), tmp_path / kind)
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text("utf-8")) | values))
        return Engine(folder, device="reference", cache_dir=tmp_path)

    return changed


@pytest.mark.parametrize("kind", EMBEDDERS)
def test_a_checkpoint_matches_sentence_transformers(kind):
    with retrieval_engine(kind) as engine:
        vectors = engine.embed(TEXTS, truncate=True)
        assert (vectors.dtype, vectors.shape) == (np.float32, (len(TEXTS), engine.embedding_width))
        assert worst_error(vectors, expected(kind, "vectors")) < 0.002


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("kind", ["mpnet", "modernbert"])
def test_relative_bias_and_two_way_windows_on_each_device(kind, device):
    with retrieval_engine(kind, device=device) as engine:
        assert worst_error(engine.embed(TEXTS, truncate=True), expected(kind, "vectors")) < 0.01


@pytest.mark.parametrize("kind", [kind for kind in EMBEDDERS if kind in WITH_GGUF])
def test_a_gguf_from_llama_cpp_matches_too(kind):
    """Such a file does not say whether vectors have unit length, nor where texts are cut."""
    with retrieval_engine(kind, "model.gguf", context_length=200) as engine:
        assert worst_error(engine.embed(TEXTS, truncate=True), unit(expected(kind, "vectors"))) < 0.002


@pytest.mark.parametrize("kind", ["xlm-roberta", "roberta", "distilbert", "embedding-gemma", "qwen3-embedding"])
def test_a_named_prompt(kind):
    with retrieval_engine(kind) as engine:
        assert worst_error(engine.embed(TEXTS, truncate=True, prompt="query"), expected(kind, "queries")) < 0.002


def test_qwen3_embedding_pools_at_the_token_that_tokenizer_json_appends():
    with retrieval_engine("qwen3-embedding") as engine:
        assert engine.tokenizer.decode(engine.embedding_tokens("clay")) == "clay<|endoftext|>"


def test_a_decoder_uses_its_default_prompt(changed):
    with changed("qwen3-embedding", "config_sentence_transformers.json", default_prompt_name="query") as engine:
        assert worst_error(engine.embed(SHORT_TEXTS), expected("qwen3-embedding", "queries")[:-1]) < 0.002


def test_only_a_prompt_can_bring_control_tokens(changed):
    with changed("xlm-roberta", "config_sentence_transformers.json", prompts={"query": "<mask>"}) as engine:
        (mask,) = engine.tokenizer.encode("<mask>", parse_special=True)
        assert engine.embedding_tokens("a <mask>", prompt="query").count(mask) == 1


def test_shorter_vectors_have_unit_length_if_whole_ones_do(encoder):
    whole = expected("xlm-roberta", "vectors")[:-1]
    assert worst_error(encoder.embed(SHORT_TEXTS, dimensions=np.int64(8)), unit(whole[:, :8])) < 0.002
    assert encoder.embed([], dimensions=1).shape == (0, 1)
    with retrieval_engine("roberta") as engine:
        assert worst_error(engine.embed(SHORT_TEXTS, dimensions=8), expected("roberta", "vectors")[:-1, :8]) < 0.002


def test_only_truncate_stops_at_max_seq_length(encoder):
    ids = encoder.embedding_tokens(LONG_TEXT)
    fitting = ids[:229] + ids[-1:]
    cut = encoder.embedding_tokens(LONG_TEXT, truncate=True)
    assert cut == ids[:199] + ids[-1:]
    steps = record_steps(encoder)
    encoder.embed([fitting])
    assert np.array_equal(encoder.embed([ids], truncate=True), encoder.embed([cut]))
    assert steps == [[(0, 230)], [(0, 200)], [(0, 200)]]


@pytest.mark.parametrize("filler", [" ", "巣", "clay "])
def test_only_the_start_of_a_huge_text_is_encoded(filler, encoder, monkeypatch):
    start = "a" + filler * 5000 + LONG_TEXT
    right = encoder.embedding_tokens(start)[:199]
    vocabulary = encoder._model.vocabulary
    encode = vocabulary.encode_where
    lengths = []
    monkeypatch.setattr(
        vocabulary, "encode_where", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
    )
    huge = start + LONG_TEXT * 1000
    assert encoder.embedding_tokens(huge, truncate=True)[:-1] == right
    with pytest.raises(ContextOverflowError, match=r"text 0 needs about \d+ tokens"):
        encoder.embed([huge])
    assert sum(lengths) < len(huge) / 10


def test_a_text_that_does_not_fit_is_named_before_any_work(encoder):
    steps = record_steps(encoder)
    length = len(encoder.embedding_tokens(LONG_TEXT))
    with pytest.raises(ContextOverflowError, match=f"text 300 needs {length} tokens .* holds 256; .*truncate"):
        encoder.embed(["clay"] * 300 + [LONG_TEXT])
    assert not steps


@pytest.mark.parametrize(
    ("texts", "settings", "error", "message"),
    [
        ("clay", {}, InputError, "list of texts"),
        (["clay", None], {}, InputError, "text 1 is neither a string nor"),
        (["clay", "\ud800"], {}, InputError, "text 1: .*surrogate"),
        ([[]], {"truncate": True}, InputError, "text 0 is empty"),
        ([[5]], {"prompt": "query"}, InputError, "text 0 is a list of ids"),
        ([], {"prompt": "passage"}, OptionError, "no prompt named 'passage'; it has .*'query'"),
        ([], {"truncate": "no"}, OptionError, "truncate"),
        *(([], {"dimensions": wrong}, OptionError, "from 1 to 32") for wrong in (0, 33, 8.0, True, "8")),
    ],
)
def test_bad_input_is_refused_by_name(texts, settings, error, message, encoder):
    with pytest.raises(error, match=message):
        encoder.embed(texts, **settings)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softplus"}, "softplus"),
        ("config_sentence_transformers.json", {"prompts": {"query": 5}}, "prompts must be a string"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(name, values, message, changed):
    with pytest.raises(ModelError, match=message):
        changed("distilbert", name, **values)


@pytest.mark.parametrize("given_as", [list, iter])
def test_ten_times_the_texts_take_no_more_memory_than_their_vectors(given_as):
    def peak(count):
        texts = given_as([SHORT_TEXTS[0]] * count)
        tracemalloc.start()
        try:
            assert len(engine.embed(texts)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with retrieval_engine("modernbert", device="cpu") as engine:
        peak(600)
        growth = peak(6000) - peak(600)
    assert growth < 2 * 6000 * engine.embedding_width * 4  # an array of unknown length grows by half at a time
