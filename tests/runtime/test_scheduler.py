"""Batching, prefix reuse and eviction, seen through sessions."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import pytest

from ovenbird import ContextOverflowError, Engine
from ovenbird.generation.generation import MAX_UNREAD_CHUNKS
from ovenbird.runner import model_runner
from ovenbird.runtime.scheduler import PREFILL_BESIDE_DECODE, TURN_TOKENS
from tests.engines import KINDS, alone, computed, memory_for, prompt, record_steps, started, tiny_engine
from tests.support import fixture_path


def finish(streams):
    return [list(stream)[-1].reply for stream in streams]


def test_sessions_decode_in_one_batch(engine):
    steps = record_steps(engine)
    replies = finish([started(engine, prompt(20, seed)).stream() for seed in range(5)])
    assert [len(step) for step in steps] == [5] * 12
    assert [reply.tokens for reply in replies] == [alone(prompt(20, seed)).tokens for seed in range(5)]


def test_a_long_prompt_does_not_freeze_a_stream(engine):
    steps, short = record_steps(engine), started(engine, prompt(5), max_tokens=20).stream()
    next(short)
    started(engine, prompt(490, 1), max_tokens=1).predict()
    assert len(steps) > 4
    for (start, stop), (first, last) in steps[1:]:
        assert stop - start == 1 and last - first <= PREFILL_BESIDE_DECODE + 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_closed_session_lends_its_prefix_and_the_count_is_true(kind):
    shared = prompt(150)
    with tiny_engine(kind) as engine:
        steps, cached = record_steps(engine), []
        for tokens in [shared + prompt(20, 1)] * 2 + [shared + prompt(20, seed) for seed in (2, 3)]:
            steps.clear()
            with started(engine, tokens) as session:
                reply = session.predict()
            assert reply.tokens == alone(tokens, kind).tokens
            assert reply.usage.cached_tokens == 170 + 11 - computed(steps)
            cached.append(reply.usage.cached_tokens)
        assert cached[0] == 0 and cached[1] >= 162 and cached[3] == 150
        assert cached[2] == 150 or kind in ("qwen35", "mamba2")  # no state was kept there before it was asked for
        assert engine.stats().used_pages == 0 < engine.stats().cached_pages


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(kind):
    with tiny_engine(kind) as engine:
        steps = record_steps(engine)
        finish([started(engine, prompt(200), seed=seed, max_tokens=1).stream() for seed in range(6)])
        assert computed(steps) <= 200 + 5 * 8


def test_closed_sessions_keep_a_cache_that_is_bounded_by_bytes():
    memory = memory_for("llama", 40 * 32)
    with tiny_engine(cache_memory=memory) as engine:
        for first in range(3, 100):
            engine.complete([first, 5], max_tokens=1)
        stats = engine.stats()
        assert stats.cached_pages == stats.total_pages and stats.cache_bytes <= memory
        assert [engine.complete([first, 5, 6], max_tokens=1).usage.cached_tokens for first in (99, 3)] == [2, 0]


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_many_conversations_that_take_turns_in_new_sessions_all_keep_their_cache(kind):
    system = prompt(40)
    talks = [system + prompt(10, seed) for seed in range(1, 151)]
    with tiny_engine(kind) as engine:
        for turn in range(3):
            for talk in talks:
                known = len(talk) - 6
                reply = engine.complete(talk, max_tokens=2, ignore_eos=True)
                assert reply.usage.cached_tokens >= known or not turn
                talk += reply.tokens + prompt(5, turn)


@pytest.mark.parametrize("length", [3, 16, 200])
def test_a_long_prompt_finishes_among_clients_that_send_short_ones_without_end(length):
    seeds = count(1)
    with tiny_engine(context_length=2048) as engine:
        long = started(engine, prompt(2000), max_tokens=1)
        reply = long.stream()
        clients = []
        answered = 0
        while len(long.tokens) == 2000 and answered < 200:
            while len(clients) < 16:
                session = started(engine, prompt(length, next(seeds)), max_tokens=2)
                clients.append((session, session.stream()))
            steps = count()
            engine._runner.driver.wait(steps.__next__)  # one step
            clients = [client for client in clients if len(client[0].tokens) < length + 2]
            answered += 16 - len(clients)
        assert answered < 200
        assert list(reply)[-1].reply.usage.cached_tokens < 8


def test_a_long_text_is_embedded_among_short_queries():
    with Engine(fixture_path("made/bert/model.gguf"), threads=1) as engine, ThreadPoolExecutor(8) as pool:
        embedded = threading.Event()

        def query():
            return sum(1 for _ in range(400) if not embedded.is_set() and engine.embed([[5, 6, 7]]).size)

        queries = [pool.submit(query) for _ in range(8)]
        engine.embed([prompt(engine.context_length)])
        embedded.set()
        assert sum(query.result() for query in queries) < 8 * 200


def test_an_unread_stream_waits_for_its_reader_and_holds_nobody_up():
    with tiny_engine(cache_memory=memory_for("llama", 512)) as engine:
        session = started(engine, prompt(5), max_tokens=400)
        unread = session.stream()
        assert len(started(engine, prompt(5, 1), max_tokens=480).predict().tokens) == 480
        assert len(session.tokens) == 5 + MAX_UNREAD_CHUNKS
        assert list(unread)[-1].reply.tokens == alone(prompt(5), max_tokens=400).tokens


def test_an_unread_async_stream_goes_on_when_it_is_read(engine):
    async def read_late(session):
        stream = session.astream()
        while len(session.tokens) < 5 + MAX_UNREAD_CHUNKS or engine.stats().running:
            await asyncio.sleep(0.01)
        assert len(session.tokens) == 5 + MAX_UNREAD_CHUNKS
        return [chunk async for chunk in stream][-1].reply

    assert asyncio.run(read_late(started(engine, prompt(5), max_tokens=400))) == alone(prompt(5), max_tokens=400)


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_cache_evicts_and_recomputes(kind):
    prompts, memory = [prompt(40, seed) for seed in range(5)], memory_for(kind, 160)
    with tiny_engine(kind, cache_memory=memory) as engine:
        sessions = [started(engine, tokens) for tokens in prompts]
        for _ in range(2):
            finish([session.stream(max_tokens=20) for session in sessions])
            assert engine.stats().cache_bytes <= memory
        for session, tokens in zip(sessions, prompts, strict=True):
            assert session.tokens == tokens + alone(tokens, kind, max_tokens=40).tokens


def test_a_session_is_no_longer_than_the_cache_holds():
    with tiny_engine(cache_memory=memory_for("llama", 64)) as engine:
        assert engine.context_length <= 96
        with pytest.raises(ContextOverflowError, match="cache_memory"):
            started(engine, prompt(100))
        reply = started(engine, prompt(50), max_tokens=None).predict()
        assert (reply.finish_reason, len(reply.tokens)) == ("length", engine.context_length - 50)


def test_a_window_lets_a_session_outgrow_its_pool():
    with tiny_engine("gemma3", chunk_size=32, cache_memory=memory_for("gemma3", 512) * 2 // 5) as engine:
        assert engine.stats().total_pages < 1.5 * 512 / 32  # where two groups that kept everything would need twice
        assert started(engine, prompt(500)).predict() == alone(prompt(500), "gemma3")


def test_sessions_take_turns_on_a_program_that_holds_one():
    with tiny_engine(device="openvino", mode="stateful") as engine:
        steps = record_steps(engine)
        replies = finish([started(engine, prompt(n, n), max_tokens=100).stream() for n in (5, 300)])
        is_second = [start >= 300 or stop == 300 for [(start, stop)] in steps]
        assert is_second.index(True) <= TURN_TOKENS
        assert 2 <= sum(a != b for a, b in pairwise(is_second)) <= 6
        assert replies[0].tokens == started(engine, prompt(5, 5), max_tokens=100).predict().tokens


def test_a_scored_prompt_takes_few_rows_of_logits_at_a_time(monkeypatch):
    with tiny_engine() as whole:
        expected = started(whole, prompt(100), prompt_logprobs=1).predict()
    monkeypatch.setattr(model_runner, "_MAX_LOGITS_BYTES", 10 * 4 * whole.vocabulary_size)
    with tiny_engine() as engine:
        steps = record_steps(engine)
        assert started(engine, prompt(100), prompt_logprobs=1).predict().prompt_logprobs == expected.prompt_logprobs
        assert max(stop - start for [(start, stop)] in steps) == 10
        started(engine, prompt(100, 1), max_tokens=1).predict()
        assert steps[-1] == [(0, 100)]


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_clients_share_whole_pages_and_whole_prompts_and_only_within_a_salt(kind):
    secret = prompt(75)

    def cached(tokens, salt="a"):
        with started(engine, tokens, cache_salt=salt) as session:
            return session.predict().usage.cached_tokens

    with tiny_engine(kind) as engine:
        with started(engine, secret, cache_salt="a") as first:
            reply = first.predict().tokens
        assert cached(secret, "b") == cached(secret, "") == cached(secret, None) == 0
        guesses = {cached([*secret[:right], 1, 1, 1]) for right in range(65, 75)}
        assert len(guesses) == 1 and guesses <= {0, 64}  # a window may have left that page behind
        guesses = {cached([*secret, *reply[:right], 1]) for right in range(1, 8)}
        assert guesses == {75 if kind == "llama" else 67}  # the snapshot before the prompt's end
        assert cached([*secret, *reply, 1]) == len(secret + reply) - 1
        assert cached([*secret[:70], 1], None) == (70 if kind == "llama" else 67)
