"""Sessions in any order, in a pool too small for them all, against a bare program that has no runtime."""

import io
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from ovenbird import ContextOverflowError, Session
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.options import Options
from ovenbird.generation.drawing import draw, log_normaliser
from ovenbird.loading.readers import load_model
from tests.engines import DEVICE, KINDS, memory_for, prompt, tiny_engine
from tests.support import fixture_path

CONTEXT = 224
PLAIN = {"ignore_eos": True, "logprobs": 0, "temperature": 1.0}
REPETITIVE = {"temperature": 0.05}  # which gives lookup something to find
indices = st.integers(0, 5)


@dataclass
class Tracked:
    session: Session
    tokens: list[int]
    stream: object = None


class Sessions(RuleBasedStateMachine):
    def __init__(self, engine, program, tolerance):
        super().__init__()
        self.engine, self.program, self.tolerance = engine, program, tolerance
        self.open, self.files = [], []

    def idle(self, index):
        tracked = self.open[index % len(self.open)]
        if tracked.stream:
            *_, last = tracked.stream
            tracked.stream = None
            self.check(tracked, last.reply)
        return tracked

    def check(self, tracked, reply):
        before, tracked.tokens = len(tracked.tokens), tracked.tokens + reply.tokens
        assert tracked.session.tokens == tracked.tokens
        assert reply.usage.cached_tokens < reply.usage.prompt_tokens == before
        span = Span(tracked.tokens, 0, lone_tables(self.program.cache.layout, CONTEXT), len(tracked.tokens))
        logits = self.program.run(Batch([span]))["logits"]
        for position, entry in enumerate(reply.logprobs, before):
            row = logits[position - 1]
            assert abs(entry.logprob - (float(row[entry.token]) - log_normaliser(row))) <= self.tolerance
            assert self.tolerance or entry.token == draw(row.copy(), tracked.session.settings, position)

    @initialize()
    def begin(self):
        self.new(0, 40)

    @rule(seed=st.integers(0, 2), length=st.integers(1, 120))
    def new(self, seed, length):
        self.open.append(Tracked(self.engine.session(seed=seed, **PLAIN | ({} if seed else REPETITIVE)), []))
        self.add(-1, seed, length)

    @rule(index=indices, seed=st.integers(0, 2), length=st.sampled_from([1, 5, 31, 32, 33, 100]))
    def add(self, index, seed, length):
        tracked = self.idle(index)
        added = (prompt(7, seed) * 22)[:length]
        if len(tracked.tokens) + length > self.engine.context_length:
            with pytest.raises(ContextOverflowError):
                tracked.session.add_query_chunk(added)
        else:
            tracked.session.add_query_chunk(added)
            tracked.tokens = tracked.tokens + added

    @rule(index=indices, count=st.integers(0, 20))
    def predict(self, index, count):
        tracked = self.idle(index)
        reply = tracked.session.predict(max_tokens=count)
        assert len(reply.tokens) == min(count, self.engine.context_length - len(tracked.tokens))
        self.check(tracked, reply)

    @rule(index=indices, count=st.integers(1, 40))
    def start(self, index, count):
        tracked = self.idle(index)
        tracked.stream = tracked.session.stream(max_tokens=count)

    @rule(index=indices)
    def cancel(self, index):
        self.open[index % len(self.open)].session.cancel()

    @rule(index=indices)
    def clone(self, index):
        tracked = self.idle(index)
        self.open.append(Tracked(tracked.session.clone(), tracked.tokens))

    @rule(index=indices, back=st.integers(0, 12) | st.integers(0, CONTEXT))
    def rewind(self, index, back):
        tracked = self.idle(index)
        tracked.tokens = tracked.tokens[: max(1, len(tracked.tokens) - back)]
        tracked.session.rewind(len(tracked.tokens))

    @rule(index=indices)
    def save(self, index):
        tracked = self.idle(index)
        tracked.session.save(file := io.BytesIO())
        self.files.append((file.getvalue(), tracked.tokens))

    @rule(index=indices)
    def load(self, index):
        if self.files:
            data, tokens = self.files[index % len(self.files)]
            self.open.append(Tracked(self.engine.load_session(io.BytesIO(data)), tokens))
            self.predict(-1, 2)

    @rule(index=indices)
    def close(self, index):
        if len(self.open) > 1:
            self.open.pop(index % len(self.open)).session.close()

    @invariant()
    def every_page_is_held_as_often_as_it_is_counted(self):
        self.engine.stats()
        cache = self.engine._runner.driver._cache
        sequences = {*cache._open, *cache._closed}
        for group, pool in enumerate(cache.pools):
            held = [page for s in sequences for pages in (s.pages, *s.snapshots) for page in pages.tables[group]]
            assert pool._references[1:] == [held.count(page) for page in range(1, len(pool._references))]

    def teardown(self):
        for index in range(len(self.open)):
            self.idle(index).session.close()
        assert self.engine.stats().used_pages == 0


class Restarts(Sessions):
    """The same, over a cache on disk that is too small too, and that suffers damage."""

    def __init__(self, open_engine, program, cache_dir, hits):
        super().__init__(open_engine(), program, 0.0)
        self.open_engine, self.cache_dir, self.hits = open_engine, cache_dir, hits

    @rule(index=indices)
    def restart(self, index):
        remembered = [(tracked.session.settings, tracked.tokens) for tracked in self.open]
        self.engine.close()
        self.engine = self.open_engine()
        self.open = [Tracked(self.engine.session(**vars(chosen)), tokens) for chosen, tokens in remembered]
        for tracked in self.open:
            tracked.session.add_query_chunk(tracked.tokens)
        tracked = self.idle(index)
        reply = tracked.session.predict(max_tokens=2)
        self.hits.append(reply.usage.cached_tokens)
        self.check(tracked, reply)

    @rule(index=st.integers(0, 20), size=st.sampled_from([None, 0, 100]))
    def damage(self, index, size):
        for file in list(self.cache_dir.glob("prefixes/*/[!.]*"))[index % 4 :: 4]:
            with suppress(OSError):  # it has just been dropped
                content = file.read_bytes()
                file.write_bytes(content[::-1] if size is None else content[:size])

    def teardown(self):
        self.restart(0)  # some runs never choose that rule
        super().teardown()
        self.engine.close()


def bare_program(kind):
    bare = Options(device=DEVICE, threads=1, context_length=CONTEXT)
    return closing(load_model(fixture_path(f"models/{kind}/model.gguf"), bare).compile(bare))


def too_small(kind):
    return {"context_length": CONTEXT, "chunk_size": 48, "cache_memory": memory_for(kind, 300)}


def run(machine, examples):
    chosen = settings(max_examples=examples, stateful_step_count=40, suppress_health_check=[HealthCheck.too_slow])
    run_state_machine_as_test(machine, settings=chosen)


@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.peers)])
@pytest.mark.parametrize("kind", KINDS)
def test_restarts_evictions_and_damage_change_no_result(kind, examples, cache_dir):
    options = too_small(kind) | {"cache_dir": cache_dir, "disk_cache": memory_for(kind, 400), "draft": "lookup"}
    hits = []
    with bare_program(kind) as program:
        run(lambda: Restarts(partial(tiny_engine, kind, **options), program, cache_dir, hits), examples)
    assert any(hits)


@pytest.mark.parametrize(
    ("kind", "options", "examples"),
    [
        *[(kind, {}, 15) for kind in KINDS],
        *[(kind, {}, 5) for kind in ("gpt-oss", "deepseek2", "qwen4exp")],
        *[pytest.param(kind, {}, 5, marks=pytest.mark.peers) for kind in ("inkling2-loop", "lfm3", "granitehybrid")],
        pytest.param("deepseek2", {"device": "openvino", "mode": "stateful"}, 3, marks=pytest.mark.peers),
        pytest.param("qwen4exp", {"device": "openvino"}, 3, marks=pytest.mark.peers),
        *[(kind, {"draft": fixture_path("models/llama/model.gguf")}, 5) for kind in ("gemma3", "qwen35")],
        *[(kind, {"draft": "lookup"}, 5) for kind in ("llama", "mamba2")],
        ("gemma3", {"device": "openvino"}, 3),
        ("qwen35", {"device": "openvino", "mode": "stateful"}, 3),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_every_result_equals_a_lone_run(kind, options, examples):
    with bare_program(kind) as program, tiny_engine(kind, **too_small(kind), **options) as engine:
        tolerance = 0.0 if options.get("device", DEVICE) == "cpu" else 0.05
        run(lambda: Sessions(engine, program, tolerance), examples)
