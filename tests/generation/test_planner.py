"""The length of drafts, on a clock that the tests keep."""

import random
from types import SimpleNamespace

import pytest

from ovenbird.generation.speculation import planner
from ovenbird.generation.speculation.drafter import Drafter, Guess
from ovenbird.generation.speculation.rounds import Speculation
from ovenbird.runtime.costs import StepCosts
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence

RIGHT, WRONG = 1, 2


def dense(tokens):
    return 1 + 0.03 * (tokens - 1) + 0.2 * max(0, tokens - 4)


def mixture(tokens):
    return 1 + 0.6 * (tokens - 1)


def one_at_a_time(tokens):
    return tokens


class Simulated(Drafter):
    def __init__(self, chance, price):
        self.chance, self.price, self.free = chance, price, not price
        self.random, self.now = random.Random(0), 0.0

    def guesses(self, job):
        while True:
            self.now += self.price
            yield Guess(RIGHT if self.random.random() < self.chance else WRONG, 3)


def speedup(monkeypatch, cost, chance, price, length=1500):
    """Steps are measured with noise, and now and then one takes twenty times as long."""
    drafter, costs, noise = Simulated(chance, price), StepCosts(), random.Random(1)
    monkeypatch.setattr(planner, "time", SimpleNamespace(perf_counter=lambda: drafter.now))
    speculation, sequence = Speculation([drafter]), Sequence(())
    costs.observe(1, cost(1), decoding=True)
    while len(sequence.tokens) < length:
        current = speculation.round(Job(sequence, 0), costs.shares(1, 15) or [1.0], lambda token: (token, False))
        sequence.append_draft(draft := next(current))
        tokens = 1 + len(draft)
        drafter.now += cost(tokens)
        measured = cost(tokens) * noise.uniform(0.9, 1.1) * (20 if noise.random() < 0.01 else 1)
        costs.observe(tokens, measured, decoding=True)
        with pytest.raises(StopIteration):
            current.send([RIGHT] * tokens)
    return len(sequence.tokens) / drafter.now


@pytest.mark.parametrize("cost", [dense, mixture, one_at_a_time])
@pytest.mark.parametrize("chance", [0, 0.3, 0.7, 0.95])
@pytest.mark.parametrize("price", [0, 0.1, 2])
def test_drafts_are_nearly_as_fast_as_the_best_fixed_length(monkeypatch, cost, chance, price):
    best = max(sum(chance**n for n in range(k + 1)) / (cost(k + 1) + k * price) for k in range(16))
    assert speedup(monkeypatch, cost, chance, price) > 0.92 * best
