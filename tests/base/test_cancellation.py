import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird.base import cancellation
from ovenbird.base.cancellation import CancelledError, Scope, Turns, checkpoint
from tests.engines import alone, prompt, record_steps, started, tiny_engine
from tests.support import fixture_path

PATIENCE = 240


def wait_for_line(turns, length):
    while len(turns._line) < length:
        time.sleep(0.001)


def test_turns_come_in_order_of_arrival_and_a_cancelled_thread_leaves_the_line():
    turns = Turns(1)
    scopes = [Scope() for _ in range(5)]
    order = []

    def work(number):
        with scopes[number], turns.taken():
            order.append(number)

    with ThreadPoolExecutor(5) as pool, turns.taken():
        futures = []
        for number in range(5):
            futures.append(pool.submit(work, number))
            wait_for_line(turns, number + 2)
        scopes[2].cancel()
        assert isinstance(futures[2].exception(PATIENCE), CancelledError)
        assert not order
    assert order == [0, 1, 3, 4]


def test_a_long_loop_lets_a_later_call_in(monkeypatch):
    monkeypatch.setattr(cancellation, "_TURN_SECONDS", 0)
    turns = Turns(1)
    long = Scope(turns)
    has_begun = threading.Event()

    def loop():
        with long:
            while True:
                checkpoint()
                has_begun.set()

    with ThreadPoolExecutor(1) as pool:
        looping = pool.submit(loop)
        assert has_begun.wait(PATIENCE)
        with Scope(turns):
            checkpoint()
            long.cancel()
        assert isinstance(looping.exception(PATIENCE), CancelledError)


def test_a_scope_ends_its_jobs_within_a_step_and_refuses_more(engine):
    scope = Scope()
    steps = record_steps(engine, scope.cancel)
    with scope:
        for _ in range(2):
            with pytest.raises(CancelledError):
                engine.embed([prompt(400, seed) for seed in range(20)])
    assert len(steps) == 1
    assert engine.stats().used_pages == 0


def test_a_cancelled_thread_that_runs_anothers_step_does_not_cancel_its_draft():
    with tiny_engine(draft=fixture_path("models/llama/model.gguf")) as engine:
        other = started(engine, prompt(9)).stream()
        with Scope() as scope:
            scope.cancel()
            *_, last = other
    assert last.reply.usage.drafted_tokens
    assert last.reply.tokens == alone(prompt(9)).tokens
