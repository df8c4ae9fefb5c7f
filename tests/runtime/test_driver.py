"""Threads, futures, async iterators, cancelling and interrupts."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird import BusyError, DeviceError, StateError
from tests.engines import alone, prompt, record_steps, started, tiny_engine
from tests.support import ROOT

PATIENCE = 300


def goes_on_correctly(session):
    tokens = session.tokens
    return session.predict(max_tokens=12).tokens == alone(tokens).tokens


def test_each_of_many_threads_gets_its_solo_result(engine):
    async def collect(stream):
        return [chunk async for chunk in stream][-1].reply

    ways = [
        lambda session: session.predict(),
        lambda session: list(session.stream())[-1].reply,
        lambda session: session.predict_async().result(PATIENCE),
        lambda session: session.predict_async(lambda chunk: None).result(PATIENCE),
        lambda session: asyncio.run(collect(session.astream())),
    ]
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda n: ways[n % 5](started(engine, prompt(10 + 7 * n, n % 3))), range(20)))
    assert [reply.tokens for reply in replies] == [alone(prompt(10 + 7 * n, n % 3)).tokens for n in range(20)]
    assert engine.stats().used_pages == 0


def test_a_waiting_thread_is_woken_only_for_its_own_reply_or_to_take_over(engine, monkeypatch):
    driver = engine._runner.driver
    sleeps = []
    sleep = driver._sleep
    monkeypatch.setattr(driver, "_sleep", lambda *arguments: sleeps.append(1) or sleep(*arguments))
    all_have_come = threading.Event()
    record_steps(engine, lambda: all_have_come.wait(PATIENCE))
    sessions = [started(engine, prompt(5, number), max_tokens=1 + number) for number in range(40)]
    with ThreadPoolExecutor(len(sessions)) as pool:
        replies = [pool.submit(session.predict) for session in sessions]
        while len(sleeps) < len(sessions) - 1:
            time.sleep(0.001)
        all_have_come.set()
    assert [len(reply.result().tokens) for reply in replies] == list(range(1, 41))
    assert len(sleeps) <= 2 * len(sessions)


def test_a_lone_caller_computes_on_its_own_thread(engine):
    threads = set()
    record_steps(engine, lambda: threads.add(threading.current_thread()))
    session = started(engine, prompt(5))
    session.predict()
    list(session.stream())
    assert threads == {threading.current_thread()}


def test_a_second_caller_is_told_that_the_session_is_busy(engine):
    session = started(engine, prompt(5))
    stream = session.stream()
    for call in (session.predict, session.clone, lambda: session.add_query_chunk("x"), lambda: session.rewind(0)):
        with ThreadPoolExecutor(1) as pool, pytest.raises(BusyError, match="busy"):
            pool.submit(call).result()
    assert list(stream)[-1].reply == alone(prompt(5))


def test_cancel_before_the_first_token(engine):
    steps, session = record_steps(engine), started(engine, prompt(5))
    stream = session.stream()
    session.cancel()
    [chunk] = stream
    assert (chunk.done, chunk.reply.finish_reason, chunk.reply.tokens, steps) == (True, "cancelled", [], [])
    assert goes_on_correctly(session)


def test_cancel_from_another_thread_ends_a_prefill_within_a_step():
    with tiny_engine(chunk_size=32) as engine, ThreadPoolExecutor(1) as pool:
        session = started(engine, prompt(300))
        steps = record_steps(engine, lambda: len(steps) == 1 and pool.submit(session.cancel).result())
        assert session.predict().finish_reason == "cancelled" and len(steps) == 2
        assert session.predict().usage.cached_tokens == 64


def test_an_abandoned_iterator_ends_its_reply(engine):
    session = started(engine, prompt(5), max_tokens=400)
    for _ in session.stream():
        break
    assert engine.stats().running == 0 and len(session.tokens) == 6

    async def abandon():
        async for _ in session.astream():
            break
        return session.predict(max_tokens=1).finish_reason

    assert asyncio.run(abandon()) == "length"
    assert goes_on_correctly(session)


def test_cancelling_a_task_or_a_future_cancels_the_reply(engine):
    gate, session = threading.Event(), started(engine, prompt(5), max_tokens=400)
    record_steps(engine, lambda: gate.wait(PATIENCE))

    async def time_out(stream):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)

    other = session.clone()
    asyncio.run(time_out(held := session.astream()))
    assert other.predict_async().cancel()
    gate.set()
    assert session.predict(max_tokens=0).usage.prompt_tokens == other.predict(max_tokens=0).usage.prompt_tokens == 5
    del held


def test_a_slow_or_raising_callback_harms_no_other_session(engine):
    gate, seen = threading.Event(), []
    slow = started(engine, prompt(5)).predict_async(lambda chunk: gate.wait(PATIENCE) and seen.append(chunk))
    failing = started(engine, prompt(6), max_tokens=400)
    assert isinstance(failing.predict_async(lambda chunk: 1 / 0).exception(PATIENCE), ZeroDivisionError)
    assert started(engine, prompt(7)).predict_async().result(PATIENCE).tokens == alone(prompt(7)).tokens
    assert goes_on_correctly(failing) and not slow.done()
    gate.set()
    assert slow.result(PATIENCE).tokens == alone(prompt(5)).tokens == [t for chunk in seen for t in chunk.tokens]
    assert [chunk.done for chunk in seen] == [False] * 11 + [True]


def test_ctrl_c_ends_the_caller_s_reply_and_no_other(engine, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    session, other = started(engine, prompt(5), max_tokens=400), started(engine, prompt(6)).stream()
    steps = record_steps(engine, lambda: len(steps) == 3 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        session.predict()
    assert len(session.tokens) == 5 + 4 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert list(other)[-1].reply.tokens == alone(prompt(6)).tokens
    assert goes_on_correctly(session)


def test_a_step_that_fails_raises_and_leaves_the_session_usable(engine):
    failures = [None, None, DeviceError("the device was lost")]

    def fail():
        if failures and (error := failures.pop(0)):
            raise error

    record_steps(engine, fail)
    session = started(engine, prompt(5))
    with pytest.raises(DeviceError):
        session.predict()
    assert len(session.tokens) == 7 and goes_on_correctly(session)


def test_closing_ends_replies_and_refuses_further_use(engine):
    first, second = started(engine, prompt(5)), started(engine, prompt(6))
    streams = [first.stream(), second.stream()]
    first.close()
    assert next(streams[0]).reply.finish_reason == "cancelled"
    with pytest.raises(StateError, match="session is closed"):
        first.predict()
    engine.close()
    assert next(streams[1]).reply.finish_reason == "cancelled"
    for call in (second.predict, engine.session, lambda: engine.logits([5])):
        with pytest.raises(StateError, match="engine is closed"):
            call()


SCRIPT = """
import os
from tests.engines import *
engine = tiny_engine(threads=2)
expected = started(engine, prompt(9)).predict().tokens
busy = [started(engine, prompt(5, n), max_tokens=500) for n in range(4)]
futures = [session.predict_async(lambda chunk: None) for session in busy]
if hasattr(os, "fork"):
    if not (child := os.fork()):
        busy[0].predict(max_tokens=1)
        raise SystemExit(started(engine, prompt(9)).predict_async().result().tokens != expected)
    assert os.waitpid(child, 0)[1] == 0
assert all(len(future.result().tokens) == 500 for future in futures)
unfinished = started(engine, prompt(6), max_tokens=500).predict_async(lambda chunk: None)
"""


def test_fork_and_exit_without_close_are_clean():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
