"""Signal handlers that raise, or that call the engine, at any moment."""

import io
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird import StateError
from ovenbird.base.signals import DeferredSignals
from tests.engines import alone, prompt, record_steps, started, tiny_engine

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timers")

SIGNALS = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1")


@pytest.fixture(autouse=True)
def usual_handlers():
    inherited = {name: signal.getsignal(getattr(signal, name)) for name in SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for name, handler in inherited.items():
        signal.signal(getattr(signal, name), handler)


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def time_out(*_):
    raise TimeoutError


def test_handlers_run_when_the_outermost_block_ends_even_if_one_raises():
    heard = []
    signal.signal(signal.SIGUSR1, note := lambda number, _: heard.append(number))
    with pytest.raises(KeyboardInterrupt), DeferredSignals():
        with DeferredSignals():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGINT)
        heard.append("the end of the block")
    assert heard == ["the end of the block", signal.SIGUSR1]
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGUSR1)) == (signal.default_int_handler, note)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_handler_may_close_the_engine_during_a_reply(engine, name):
    signal.signal(getattr(signal, name), lambda *_: engine.close())
    session = started(engine, prompt(5), max_tokens=400)
    steps = record_steps(engine, lambda: len(steps) == 3 and signal.raise_signal(getattr(signal, name)))
    reply = session.predict()
    assert (reply.finish_reason, reply.tokens) == ("cancelled", alone(prompt(5), max_tokens=4).tokens)
    with pytest.raises(StateError, match="closed"):
        session.predict()


def test_a_handler_may_cancel_and_save_at_any_moment(engine):
    expected = alone(prompt(5), max_tokens=60).tokens
    moments = random.Random(1)
    files = []

    def cancel_and_save(*_):
        session.cancel()
        session.save(file := io.BytesIO())
        files.append(file.getvalue())

    signal.signal(signal.SIGALRM, cancel_and_save)
    for count in range(1, 61):
        session = started(engine, prompt(5), max_tokens=50)
        signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 2e-3))
        session.predict()
        while len(files) < count:
            session.save(io.BytesIO())
        resumed = engine.load_session(io.BytesIO(files[-1]))
        resumed.predict(max_tokens=65 - len(resumed.tokens))
        assert resumed.tokens[5:] == expected


# An exception in a finalizer is only printed, so a signal that lands there is lost. The timer repeats for that reason.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("kind", "interrupts", "alarms"), [("llama", 2000, 200), ("qwen35", 200, 20)])
def test_a_storm_of_signals_fails_only_the_interrupted_calls(kind, interrupts, alarms):
    chance = random.Random(0)
    expected = [alone(prompt(20, seed), kind, max_tokens=40).tokens for seed in range(3)]
    calm = threading.Event()
    actions = [
        lambda session: session.predict(),
        lambda session: [chunk.text for chunk in session.stream()],
        lambda session: session.save(io.BytesIO()),
    ]

    def bystander(seed):
        replies = []
        while not (calm.is_set() and replies):
            replies.append(list(started(engine, prompt(20, seed), max_tokens=40).stream())[-1].reply.tokens)
        return replies

    def interrupt(session, error):
        """The kernel's timer lands anywhere, whichever thread has the interpreter."""
        signal.signal(signal.SIGALRM, time_out if error is TimeoutError else press_ctrl_c)
        action = chance.choice(actions)
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1.5e-3), 0.5)
            while True:
                session.rewind(20)
                action(session)
        except error:
            pass
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    with tiny_engine(kind, threads=2) as engine, ThreadPoolExecutor(2) as pool:
        bystanders = [pool.submit(bystander, seed) for seed in (1, 2)]
        session = started(engine, prompt(20), max_tokens=40)
        errors = [KeyboardInterrupt] * interrupts + [TimeoutError] * alarms
        chance.shuffle(errors)
        try:
            for error in errors:
                interrupt(session, error)
                assert session.tokens[20:] == expected[0][: len(session.tokens) - 20]
        finally:
            calm.set()
        for seed, future in enumerate(bystanders, 1):
            assert {tuple(tokens) for tokens in future.result()} == {tuple(expected[seed])}
        session.rewind(20)
        assert session.predict().tokens == expected[0]
        assert engine.stats().running == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
