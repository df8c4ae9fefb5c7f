"""Bundles from Google's current exporter, against LiteRT-LM and transformers."""

import io

import numpy as np
import pytest

from ovenbird import Engine, InputError, OptionError
from ovenbird.litert.media.audio import BundledAudio
from tests.engines import computed, record_steps
from tests.litert.cases import HEARD, IDS, PROMPTS, QUESTION, REPLY_TOKENS, SCORED, chirp, expected, pictures, unpacked
from tests.media.cases import asking, noise
from tests.support import relative_error

GREEDY = {"temperature": 0, "max_tokens": REPLY_TOKENS}
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    return {
        name: unpacked(name, folder) for name in ("gemma4", "gemma4-ring", "gemma4-sound", "gemma3", "gemma3-sizes")
    }


def slow(name):
    """Each graph is tried in a process of its own at its first use, which takes a second."""
    return pytest.param(name, marks=pytest.mark.peers)


@pytest.fixture(params=["gemma4-ring", slow("gemma4"), slow("gemma3")])
def name(request):
    return request.param


@pytest.fixture
def engine(paths, name):
    with Engine(paths[name], threads=1, context_length=256) as opened:
        yield opened


def started(engine, tokens):
    session = engine.session(**SAMPLED)
    session.add_query_chunk(tokens)
    return session


def are_alike(ours, theirs):
    """LiteRT-LM loses a last character that might have begun a stop string."""
    pairs = zip(ours, theirs, strict=True)
    return all(one == other or (one[:-1] == other and one[-1] in " .,?!:;\"')]}*") for one, other in pairs)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-ring", slow("gemma4-sound"), slow("gemma3")])
def test_text_is_litert_lms(engine, name):
    assert are_alike([engine.complete(prompt, **GREEDY).text for prompt in PROMPTS], expected(name)["texts"])


def test_answers_about_pictures_are_litert_lms(engine, name):
    assert engine.can_see and not engine.can_hear
    answers = [engine.chat(asking(picture, QUESTION), **GREEDY).text for picture in pictures(name)]
    assert are_alike(answers, expected(name)["answers"])


@pytest.mark.peers
def test_sound_has_the_features_of_transformers_and_outlasts_a_save(paths, monkeypatch):
    encoded = []
    encode = BundledAudio.encode
    monkeypatch.setattr(BundledAudio, "encode", lambda *given: encoded.append(encode(*given)) or encoded[-1])
    with Engine(paths["gemma4-sound"], threads=1) as engine:
        assert engine.can_hear and not engine.can_see
        session = engine.session(**SAMPLED, max_tokens=10)
        session.add_message("user", [{"type": "audio", "audio": chirp()}, {"type": "text", "text": QUESTION}])
        session.predict()
        session.save(file := io.BytesIO())
        assert engine.load_session(io.BytesIO(file.getvalue())).predict().tokens == session.predict().tokens
    rows, end = encoded
    assert (len(rows), len(end)) == (expected("gemma4-sound")["rows"], 1)
    assert relative_error(rows[HEARD], expected("gemma4-sound")["features"]) < 0.002


def test_logits_are_those_of_transformers_from_decode_and_after_prefill(engine, name):
    logits = np.array(expected(name)["logits"])
    assert relative_error(engine.logits(IDS)[SCORED], logits) < 2e-4
    scores = [engine.score(IDS[: stop + 1], [[20]], cache_salt=str(stop))[0] for stop in range(len(IDS))[SCORED]]
    assert scores == pytest.approx(logits[:, 20] - np.logaddexp.reduce(logits, axis=1), abs=1e-3)


def test_clones_turns_rewinds_and_saves_change_nothing(engine, paths, name):
    unbroken = started(engine, IDS[:90]).predict(max_tokens=130).tokens  # which goes round a ring twice
    session = started(engine, IDS[:90])
    other = started(engine, IDS[::-1])
    tokens = session.predict(max_tokens=110).tokens
    clone = session.clone()
    session.save(file := io.BytesIO())
    for _ in range(20):
        tokens += session.predict(max_tokens=1).tokens
        other.predict(max_tokens=1)
    assert tokens == unbroken
    assert clone.predict(max_tokens=20).tokens == unbroken[110:]
    for kept in (125, 5):
        session.rewind(90 + kept)
        assert session.predict(max_tokens=130 - kept).tokens == unbroken[kept:]
    with Engine(paths[name], threads=1, context_length=256) as fresh:
        reply = fresh.load_session(io.BytesIO(file.getvalue())).predict(max_tokens=20)
    assert reply.tokens == unbroken[110:]
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1


def test_a_prefix_is_computed_once(engine):
    cold = engine.complete(IDS, cache_salt="alone", **GREEDY)
    engine.complete(IDS[:140] + IDS[:5], max_tokens=1)
    engine.complete(IDS[::-1], max_tokens=1)
    warm = engine.complete(IDS, **GREEDY)
    assert (warm.tokens, warm.usage.cached_tokens) == (cold.tokens, 140)


def test_a_session_with_a_picture_is_saved_and_scored(engine, paths, name):
    session = engine.session(**SAMPLED, max_tokens=10)
    session.add_messages(asking(noise(size=(50, 300))))
    scored = session.clone().predict(prompt_logprobs=0)
    assert session.predict().tokens == scored.tokens
    session.save(file := io.BytesIO())
    with Engine(paths[name], threads=1, context_length=256) as fresh:
        steps = record_steps(fresh)
        assert fresh.load_session(io.BytesIO(file.getvalue())).predict().tokens == session.predict().tokens
    assert computed(steps) == 10


@pytest.mark.peers
def test_a_placeholder_length_gives_way_to_the_context(paths, tmp_path):
    (unwritable := tmp_path / "file").touch()
    with Engine(paths["gemma4"], threads=1, context_length=300, cache_dir=unwritable) as engine:
        assert engine._runner.driver.program._model._stages[1].call.inputs["mask"].shape == (1, 1, 1, 512)
        assert engine.complete(PROMPTS[0], **GREEDY).text == expected("gemma4")["texts"][0]
        assert len(started(engine, IDS + IDS[:140]).predict().tokens) == 10
    with pytest.raises(OptionError, match="32003 tokens"):
        Engine(paths["gemma4"], context_length=32_004)


@pytest.mark.peers
def test_the_shortest_cache_that_holds_the_context_is_used(paths):
    with Engine(paths["gemma3-sizes"], threads=1, context_length=50) as engine:
        assert engine.complete(PROMPTS[0], **GREEDY).text == expected("gemma3")["texts"][0]
        assert engine.profile(False).keys() == {"prefill_32_cache_64", "decode_cache_64"}


def test_image_tokens_is_a_budget_up_to_the_encoders(paths):
    with Engine(paths["gemma4-ring"], threads=1, context_length=256, image_tokens=10) as engine:
        with_picture = engine.chat(asking(noise(size=(90, 90)), ""), max_tokens=1).usage.prompt_tokens
        assert with_picture == len(engine.chat_tokens([{"role": "user", "content": ""}])) + 3 * 3 + 2
        with pytest.raises(InputError, match="cannot hear sound; its bundle has no audio encoder"):
            engine.chat([{"role": "user", "content": [{"type": "audio", "audio": np.zeros(16_000, np.float32)}]}])
    with pytest.raises(OptionError, match="image_tokens must be at most 70"):
        Engine(paths["gemma4"], image_tokens=71)
