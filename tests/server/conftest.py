import threading

import pytest

from ovenbird.generation import sampler
from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from tests.server.serving import PATIENCE, TINY, TINY_OPTIONS, in_thread, wait_until

END_TOKEN = 2


@pytest.fixture(scope="package")
def catalog():
    with Catalog(Models(model=TINY, options=TINY_OPTIONS)) as catalog:
        yield catalog


@pytest.fixture(scope="package")
def engine(catalog):
    return catalog.served["model"].runner


@pytest.fixture(scope="package")
def server(catalog):
    with in_thread(catalog) as server:
        yield server


@pytest.fixture
def script(engine, monkeypatch):
    """Call it with a text, and the model says that next, wherever a constraint lets it. Its weights are random."""
    tokens = []
    real_draw = sampler.draw

    def draw(logits, settings, position):
        wanted = tokens.pop(0) if tokens else END_TOKEN
        return wanted if logits[wanted] > float("-inf") else real_draw(logits, settings, position)

    def say(text):
        tokens[:] = engine.tokenizer.encode(text)

    monkeypatch.setattr(sampler, "draw", draw)
    return say


class Gate:
    """Holds each of the model's steps until the test lets it through."""

    def __init__(self, run):
        self.steps = 0
        self._run, self._allowed = run, 0
        self._changed = threading.Condition()

    def __call__(self, *arguments):
        with self._changed:
            self.steps += 1
            assert self._changed.wait_for(lambda: self.steps <= self._allowed, PATIENCE)
        return self._run(*arguments)

    def allow(self, steps):
        with self._changed:
            self._allowed = steps
            self._changed.notify_all()

    def hold_at(self, step):
        self.allow(step - 1)
        wait_until(lambda: self.steps == step)

    def open(self):
        self.allow(float("inf"))


@pytest.fixture
def gate(engine, monkeypatch):
    program = engine._runner.driver.program
    monkeypatch.setattr(program, "run", gate := Gate(program.run))
    yield gate
    gate.open()
