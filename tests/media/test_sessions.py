"""Pictures in sessions: sharing, saving, and what is refused."""

import io
import shutil

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from ovenbird import Engine, InputError, ModelError, StateError
from tests.engines import tiny_engine
from tests.media.cases import COMMITTED, GREEDY, asking, noise, outcome, record_encodings, saved, seeing_engine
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


class Conversations(RuleBasedStateMachine):
    """Each reply must equal that of an engine which computes the same session from nothing."""

    def __init__(self, engine, lone):
        super().__init__()
        self.engine = engine
        self.lone = lone
        self.sessions = []
        self.streams = []

    @initialize()
    def begin(self):
        self.new(0)

    @rule(picture=st.integers(0, 2))
    def new(self, picture):
        self.sessions.insert(0, self.engine.session(seed=picture, ignore_eos=True, logprobs=0))
        self.sessions[0].add_messages(asking(PICTURES[picture]))
        self.predict()

    @precondition(lambda self: len(self.sessions[0].tokens) < 400)
    @rule(picture=st.integers(0, 2))
    def show(self, picture):
        self.sessions[0].add_messages(asking(PICTURES[picture], "And this?"))

    @rule()
    def predict(self):
        session = self.sessions[0]
        with self.lone.session(seed=session.settings.seed, ignore_eos=True, logprobs=0) as fresh:
            fresh._progress = session._settled(), None
            expected = fresh.predict(max_tokens=5)
            self.lone._runner.driver.unpin(fresh._sequence, keep=False)
        assert not expected.usage.cached_tokens
        assert outcome(session.predict(max_tokens=5)) == outcome(expected)

    @rule()
    def stream_beside(self):
        self.streams.append(self.sessions[0].clone().stream(max_tokens=20))

    @rule()
    def clone(self):
        self.sessions.insert(0, self.sessions[0].clone())

    @rule()
    def switch(self):
        self.sessions.append(self.sessions.pop(0))

    @rule(back=st.integers(0, 90))
    def rewind(self, back):
        self.sessions[0].rewind(max(1, len(self.sessions[0].tokens) - back))

    @rule()
    def save_and_load(self):
        self.sessions[0].save(file := io.BytesIO())
        loaded = self.engine.load_session(io.BytesIO(file.getvalue()))
        assert (loaded.tokens, loaded.messages) == (self.sessions[0].tokens, self.sessions[0].messages)
        self.sessions.insert(0, loaded)

    def teardown(self):
        for each in (*self.streams, *self.sessions):
            each.close()


@pytest.mark.parametrize(("kind", "draft"), [("qwen35", None), ("gemma3", "lookup"), ("smolvlm", None)])
def test_every_result_equals_a_lone_run(kind, draft):
    small = {"context_length": 1024, "chunk_size": 48, "cache_memory": 1 << 20, "draft": draft}
    with seeing_engine(kind, **small) as engine, seeing_engine(kind, context_length=1024) as lone:
        chosen = settings(max_examples=8, stateful_step_count=25, suppress_health_check=list(HealthCheck))
        run_state_machine_as_test(lambda: Conversations(engine, lone), settings=chosen)
