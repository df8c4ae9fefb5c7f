import io
import json
import sys

import pytest
from typer.testing import CliRunner

from ovenbird import ContextOverflowError, DeviceError, Engine, ModelError, OptionError, Tokenizer
from ovenbird.cli.app import build_app
from tests.litert.formats.writers import gemma_bin, saved
from tests.support import fixture_path

EXPECTED = json.loads(fixture_path("litert/expected.json").read_text("utf-8"))["files"]
TASK = fixture_path("litert/llama-f32.task")
PROMPT = "Rain falls on the roof, runs along the gutter and fills the barrel that stands beside the garden door"


@pytest.fixture(scope="module")
def engine():
    with Engine(TASK, threads=1) as engine:
        yield engine


def started(engine, prompt=PROMPT, **settings):
    session = engine.session(**{"temperature": 1.0, "seed": 3, "ignore_eos": True, **settings})
    session.add_query_chunk(prompt)
    return session


@pytest.mark.parametrize("name", EXPECTED)
def test_text_and_ids_are_litert_lms(name):
    with Engine(fixture_path(f"litert/{name}"), threads=1) as engine:
        for case in EXPECTED[name]["cases"]:
            session = started(engine, case["prompt"], temperature=0)
            reply = session.predict(max_tokens=12)
            assert list(session.tokens) == case["prompt_ids"] + case["greedy_ids"]
            # LiteRT-LM drops a space before the reply, and marks each byte of a broken character.
            assert reply.text.lstrip(" ").rstrip("\ufffd") == case["runtime_text"].lstrip(" ").rstrip("\ufffd")


def test_clones_turns_rewinds_and_saves_change_nothing(engine):
    unbroken = list(started(engine).predict(max_tokens=30).tokens)
    session, other = started(engine), started(engine, "We planted")
    first = list(session.predict(max_tokens=13).tokens)
    clone = session.clone()
    session.save(file := io.BytesIO())
    for _ in range(17):
        first += session.predict(max_tokens=1).tokens
        other.predict(max_tokens=1)
    assert first == unbroken
    assert list(clone.predict(max_tokens=17).tokens) == unbroken[13:]
    session.rewind(len(session.tokens) - 25)
    assert list(session.predict(max_tokens=25).tokens) == unbroken[5:]
    with Engine(TASK, threads=1) as fresh:
        reply = fresh.load_session(io.BytesIO(file.getvalue())).predict(max_tokens=17)
    assert list(reply.tokens) == unbroken[13:]
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1


def test_streaming_and_cancel(engine):
    assert "".join(chunk.text for chunk in started(engine).stream(max_tokens=20)) == (
        started(engine).predict(max_tokens=20).text
    )
    session = started(engine)
    assert session.predict_async(lambda _: session.cancel()).result().finish_reason == "cancelled"


def test_a_schema():
    with Engine(fixture_path("litert/llama-int4b32.litertlm"), threads=1) as engine:
        reply = started(engine, "Rain", ignore_eos=False).predict(json_schema={"enum": ["wet", "dry"]})
    assert json.loads(reply.text) in ("wet", "dry")


def test_the_context_is_the_graphs_cache_or_less(engine):
    assert engine.context_length == 128
    assert started(engine, [5] * 120).predict().finish_reason == "length"
    with pytest.raises(ContextOverflowError, match=r"129.*128"):
        started(engine, [5] * 129).predict()
    with Engine(TASK, threads=1, context_length=20) as short:
        assert short.logits([5] * 20).shape == (20, 288)
        assert short.context_length == 20


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "openvino"}, DeviceError, "only with device='cpu'.*GGUF"),
        ({"device": "reference"}, DeviceError, "only with device='cpu'"),
        ({"context_length": 129}, OptionError, "context_length=129.*128.*--cache_length"),
        ({"quantize": "q4_0"}, OptionError, "quantize applies to checkpoints"),
        ({"cache_type": "q8_0"}, OptionError, "leave cache_type out"),
    ],
)
def test_options_that_a_bundle_cannot_honour(options, error, message):
    with pytest.raises(error, match=message):
        Engine(TASK, **options)


@pytest.mark.parametrize("module", ["google.protobuf", "ai_edge_litert"])
def test_a_missing_extra(module, monkeypatch):
    monkeypatch.delattr("ovenbird.litert", raising=False)
    for name in [name for name in sys.modules if name.startswith("ovenbird.litert")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModelError, match=r'litert extra.*pip install "\.\[litert\]"'):
        Engine(TASK)


def test_the_tokenizer_alone():
    case = EXPECTED[TASK.name]["cases"][0]
    assert Tokenizer.load(TASK).encode(case["prompt"], add_bos=True) == case["prompt_ids"]


def test_inspect(tmp_path):
    def inspect(path):
        assert "SentencePiece" in CliRunner().invoke(build_app(), ["inspect", str(path)]).stdout
        return json.loads(CliRunner().invoke(build_app(), ["inspect", str(path), "--json"]).stdout)

    graph, weights = inspect(TASK), inspect(saved(tmp_path, gemma_bin("gemma2")))
    assert (graph["signatures"], graph["start"], graph["stops"]) == (["prefill_16", "decode"], "<s>", ["</s>"])
    assert graph["memory"]["cache_per_token"] == 2 * 2 * 2 * 32 * 4
    assert (weights["metadata"]["general.architecture"], len(weights["tensors"])) == ("gemma2", 24)
