"""A state machine of sessions that hold pictures or clips."""

import io

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tests.media.cases import outcome


class Conversations(RuleBasedStateMachine):
    """Each reply must equal that of an engine which computes the same session from nothing."""

    def __init__(self, engine, lone, questions):
        super().__init__()
        self.questions = questions
        self.engine = engine
        self.lone = lone
        self.sessions = []
        self.streams = []

    @initialize()
    def begin(self):
        self.new(0)

    @rule(number=st.integers(0, 2))
    def new(self, number):
        self.sessions.insert(0, self.engine.session(seed=number, ignore_eos=True, logprobs=0))
        self.sessions[0].add_messages(self.questions[number])
        self.predict()

    @precondition(lambda self: len(self.sessions[0].tokens) < 400)
    @rule(number=st.integers(0, 2))
    def show(self, number):
        self.sessions[0].add_messages(self.questions[number])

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


def run_conversations(engine, lone, questions, examples=8):
    """`questions` are three lists of messages."""
    chosen = settings(max_examples=examples, stateful_step_count=25, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: Conversations(engine, lone, questions), settings=chosen)
