"""Pictures in sessions: sharing, saving, and what is refused."""

import io
import shutil

import pytest

from ovenbird import Engine, InputError, ModelError, StateError
from tests.engines import tiny_engine
from tests.media.cases import COMMITTED, GREEDY, asking, noise, outcome, record_encodings, saved, seeing_engine
from tests.media.conversations import run_conversations
from tests.support import fixture_path

PICTURES = [saved(noise(seed, size)) for seed, size in enumerate([(96, 64), (96, 64), (40, 200)])]


@pytest.mark.parametrize("kind", COMMITTED)
def test_a_second_question_encodes_nothing_and_another_picture_shares_nothing(kind, monkeypatch):
    tiles = record_encodings(monkeypatch)
    with seeing_engine(kind) as engine:
        first = engine.chat(asking(PICTURES[0]), **GREEDY)
        encoded = len(tiles)
        engine.chat(asking(PICTURES[0], "How many?"), **GREEDY)
        assert len(tiles) == encoded > 0
        other = engine.chat(asking(PICTURES[1]), **GREEDY)
        assert engine.chat_tokens(asking(PICTURES[1])) == engine.chat_tokens(asking(PICTURES[0]))
    with seeing_engine(kind) as engine:
        assert outcome(other) == outcome(engine.chat(asking(PICTURES[1]), **GREEDY)) != outcome(first)


@pytest.mark.parametrize("kind", COMMITTED)
def test_text_has_the_same_bits_before_and_after_the_first_picture(kind):
    with seeing_engine(kind) as engine:
        before = engine.logits(range(3, 90))
        engine.chat(asking(PICTURES[0]), max_tokens=1)
        assert (engine.logits(range(3, 90)) == before).all()


def test_text_alone_never_opens_the_projector(tmp_path):
    for name in ("model.gguf", "mmproj.gguf"):
        shutil.copyfile(fixture_path(f"vision/qwen35/{name}"), tmp_path / name)
    with Engine(tmp_path / "model.gguf") as engine:
        (tmp_path / "mmproj.gguf").unlink()
        assert engine.can_see
        assert engine.chat([{"role": "user", "content": "Hi"}], **GREEDY).tokens


def test_a_typed_placeholder_stays_text():
    with seeing_engine() as engine:
        [placeholder] = engine.tokenizer.encode("<|image_pad|>", parse_special=True)
        plain = engine.chat_tokens(asking(PICTURES[0]))
        typed = engine.chat_tokens(asking(PICTURES[0], "<|vision_start|><|image_pad|><|vision_end|>"))
        assert typed.count(placeholder) == plain.count(placeholder) > 0


def test_a_model_that_cannot_see_says_so():
    with tiny_engine() as engine, pytest.raises(InputError, match="cannot see pictures"):
        engine.chat(asking(PICTURES[0]))


@pytest.mark.parametrize(("name", "problem"), [("mmproj", "of another model"), ("model", "not an image projector")])
def test_the_wrong_file_as_a_projector(name, problem):
    with pytest.raises(ModelError, match=problem):
        seeing_engine("qwen35", mmproj=fixture_path(f"vision/smolvlm/{name}.gguf"))


def test_a_saved_session_has_its_pictures_and_its_cache(monkeypatch):
    with seeing_engine() as engine:
        session = engine.session(**GREEDY)
        session.add_messages(asking(PICTURES[0]))
        session.predict()
        session.save(file := io.BytesIO())
        messages = session.messages
        expected = session.predict()
    tiles = record_encodings(monkeypatch)
    with seeing_engine() as engine:
        loaded = engine.load_session(io.BytesIO(file.getvalue()))
        assert loaded.messages == messages
        assert outcome(loaded.predict()) == outcome(expected)
        assert not tiles
    with seeing_engine(image_tokens=8) as engine, pytest.raises(StateError, match="image_tokens"):
        engine.load_session(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("kind", "draft"), [("qwen35", None), ("gemma3", "lookup"), ("smolvlm", None)])
def test_every_result_equals_a_lone_run(kind, draft):
    small = {"context_length": 1024, "chunk_size": 48, "cache_memory": 1 << 20, "draft": draft}
    with seeing_engine(kind, **small) as engine, seeing_engine(kind, context_length=1024) as lone:
        run_conversations(engine, lone, [asking(picture) for picture in PICTURES])
