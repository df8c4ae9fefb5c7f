"""A program with no model, which shows any wrong page: its outputs are checksums of what its cache holds."""

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import CacheLayout, Group, HostCache
from ovenbird.backends.program import Limits
from ovenbird.base.memory import Budget
from ovenbird.graph.ops import KVSlot, StateSlot
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Job
from ovenbird.runtime.prefix_cache import PrefixCache
from ovenbird.runtime.scheduler import Scheduler
from ovenbird.runtime.step import step

PRIME = 2039  # below which float16 holds every integer
WINDOW = 40
GROUPS = {
    "full": Group((KVSlot("full", 1, 1, 1),)),
    "window": Group((KVSlot("window", 1, 1, 1, window=WINDOW),)),
    "state": Group((StateSlot("state", (1,)),)),
    "rolling": Group((StateSlot("rolling", (1,)),), rolls_back=True),
}


def checksum(tokens, value=0):
    for token in tokens:
        value = (value * 31 + int(token) + 1) % PRIME
    return value


class ToyProgram:
    """It has `pages` in each of the named groups. `steps` gets the (start, stop) of every span of every step."""

    def __init__(self, kinds=("full",), pages=100, tokens=512, sequences=8, context=1024):
        self.groups = tuple(GROUPS[kind] for kind in kinds)
        self.cache = HostCache(CacheLayout(self.groups, (pages + 1,) * len(kinds)))
        self.limits = Limits(tokens, sequences, context)
        self.steps = []
        self.after_step = lambda: None
        self.closed = 0

    def run(self, batch: Batch, *_):
        assert len(batch.tokens) <= self.limits.tokens and len(batch.spans) <= self.limits.sequences
        self.steps.append([(span.start, span.stop) for span in batch.spans])
        rows = []
        for span in batch.spans:
            sums = [self._advance(index, span) for index in range(len(self.groups))]
            rows += np.sum(sums, axis=0).tolist()
        self.after_step()
        return {"logits": np.array(rows, np.float32).reshape(-1, 1) % PRIME}

    def close(self):
        self.closed += 1

    def next_token(self, tokens):
        """What a right cache gives after these tokens."""
        return sum(checksum(tokens[-(group.window or len(tokens)) :]) for group in self.groups) % PRIME

    def reply(self, tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(self.next_token(tokens))
        return tokens[-count:]

    def _advance(self, index, span):
        group, table = self.groups[index], span.tables[index]
        ends = range(span.stop - span.outputs + 1, span.stop + 1)
        name = next(iter(group.arrays))
        if group.recurrent:
            states = self.cache.pages[name]
            before = int(states[table[0], 0]) if span.start else 0
            for page, count in zip(table, range(len(span.tokens) - len(table) + 1, 1 << 20), strict=False):
                states[page] = checksum(span.tokens[:count], before)
            return [checksum(span.tokens[: end - span.start], before) for end in ends]
        rows = np.array(span.tokens, np.float16).reshape(-1, 1, 1)
        self.cache.write(index, table, span.start, dict.fromkeys(group.arrays, rows))
        firsts = [max(0, end - (group.window or end)) for end in ends]
        return [checksum(self.cache.read(index, table, *seen)[name].ravel()) for seen in zip(firsts, ends, strict=True)]


class Reply(Job):
    """Writes `count` tokens after a prompt. `guess` gives its drafts."""

    persistent = True

    def __init__(self, sequence, prompt, count=1, guess=None):
        super().__init__(sequence, len(prompt) - 1)
        self.prompt, self.count, self.guess = list(prompt), count, guess
        self.speculates = guess is not None
        self.tokens, self.costs = [], []
        self.cached = None

    def begin(self):
        self.sequence.assign(self.prompt)
        self.sequence.prompt_ends.add(len(self.prompt))

    def draft(self, costs):
        self.costs.append(costs)
        return self.guess(self.sequence.tokens)[: min(len(costs), self.count - len(self.tokens)) - 1]

    def receive(self, span, rows, seconds):
        self.cached = span.start if self.cached is None else self.cached
        draft = self.sequence.tokens[self.first_output + 1 :]
        chosen = []
        for row, drafted in zip(rows["logits"], [*draft, None], strict=False):
            chosen.append(int(row[0]))
            if chosen[-1] != drafted:
                break
        if chosen:
            self.sequence.keep_draft(len(chosen) - 1)
            self.sequence.append(chosen[-1])
            self.first_output += len(chosen)
            self.tokens += chosen
        return len(self.tokens) >= self.count


class Toy:
    """A scheduler on a `ToyProgram`, stepped by hand."""

    def __init__(self, *kinds, max_outputs=1000, short_length=None, **sizes):
        self.program = ToyProgram(kinds or ("full",), **sizes)
        self.account = Budget().open(0)
        self.cache = PrefixCache(self.program.cache, self.account, short_length)
        self.scheduler = Scheduler(self.cache, self.program.limits, max_outputs)
        self.steps = self.program.steps

    def driver(self):
        return Driver(self.program, self.program.run, self.scheduler, self.program.close)

    def job(self, prompt, count=1, guess=None, **namespace):
        sequence = self.cache.new_sequence()
        sequence.namespace = sequence.namespace._replace(**namespace)
        return Reply(sequence, prompt, count, guess)

    def add(self, job):
        self.scheduler.add(job)
        return job

    def start(self, *arguments, **options):
        return self.add(self.job(*arguments, **options))

    def step(self):
        return step(self.scheduler, self.program.run)

    def finish(self, *jobs):
        """Run all jobs to their end, and check the tokens of these."""
        for _ in range(500):
            if self.scheduler.jobs:
                self.step()
        for job in jobs:
            assert (job.done, job.error) == (True, None)
            assert job.tokens == self.program.reply(job.prompt, job.count)

    def cached(self, prompt, count=1, **namespace):
        """How much of a prompt was not computed. Its sequence is then closed."""
        job = self.start(prompt, count, **namespace)
        self.finish(job)
        self.cache.close(job.sequence)
        return job.cached


def text(length, seed=0):
    return [(seed * 101 + position * 7) % 1000 for position in range(length)]
