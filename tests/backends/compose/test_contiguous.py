import random

import numpy as np
import pytest

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, CacheLayout
from ovenbird.backends.compose.contiguous import ContiguousProgram
from ovenbird.backends.program import Limits
from ovenbird.graph.ops import KVSlot, StateSlot

WINDOW = 40
CONTEXT = 300
SLOTS = [KVSlot("full", 1, 1, 1), KVSlot("window", 1, 1, 1, WINDOW), StateSlot("sum", (1,))]
LAYOUT = CacheLayout.plan(SLOTS, context=CONTEXT, chunk=64, memory=1 << 20)


class Recorder:
    """A model whose keys and values are its tokens and whose state is their sum. It answers with what it holds."""

    limits = Limits(64, 1, CONTEXT)

    def __init__(self):
        self.held = [[], [], [0]]
        self.rows_moved = 0

    def check(self, batch, inputs):
        return {}

    def run(self, batch, inputs, outputs):
        ((tokens, start, _, _),) = batch.spans
        for rows in self.held[:2]:
            assert start <= len(rows)
            rows[start:] = tokens
        self.held[2] = [self.held[2][0] * bool(start) + sum(tokens)]
        return self.held[0], self.held[1][max(0, start - WINDOW + 1) :], self.held[2][0]

    def read(self, group, start, stop):
        self.rows_moved += stop - start
        rows = np.array(self.held[2]) if group == 2 else np.reshape(self.held[group][start:stop], (stop - start, 1, 1))
        return dict.fromkeys(LAYOUT.groups[group].arrays, rows)

    def write(self, group, start, arrays):
        rows = next(iter(arrays.values())).ravel().tolist()
        assert start <= len(self.held[group])
        self.rows_moved += len(rows)
        self.held[group][start:] = rows

    def recompile(self, graph):
        self.held = [[], [], [0]]


class Sequences:
    """A small runtime: pages are shared, copied before they are written, and used again as soon as they are free."""

    def __init__(self):
        self.runner = Recorder()
        self.program = ContiguousProgram(self.runner, LAYOUT)
        self.all = []

    def new(self, tokens=(), tables=((), (), ())):
        self.all.append((list(tokens), [list(table) for table in tables]))
        return self.all[-1]

    def used(self, group):
        return [page for _, tables in self.all for page in tables[group]]

    def free_page(self, group):
        return min(set(range(1, LAYOUT.capacities[group])) - set(self.used(group)))

    def extend(self, sequence, added):
        tokens, tables = sequence
        start = len(tokens)
        behind = max(0, start - WINDOW + 1) // PAGE_TOKENS
        tables[1][:behind] = [NULL_PAGE] * behind
        for group, table in enumerate(tables):
            if table and (group == 2 or start % PAGE_TOKENS) and self.used(group).count(table[-1]) > 1:
                self.program.cache.copy(group, table[-1], copy := self.free_page(group))
                table[-1] = copy
            while len(table) < (1 if group == 2 else -(-(start + len(added)) // PAGE_TOKENS)):
                table.append(self.free_page(group))
        tokens += added
        seen = self.program.run(Batch([Span(added, start, tables)]))
        assert seen == (tokens, tokens[max(0, start - WINDOW + 1) :], sum(tokens))

    def restore(self, tokens, sources=None):
        """A new sequence, written through the cache: from another's pages, or from its tokens alone."""
        cache, (_, tables) = self.program.cache, self.new(tokens)
        for group, table in enumerate(tables):
            while len(table) < (1 if group == 2 else -(-len(tokens) // PAGE_TOKENS)):
                table.append(self.free_page(group))
            rows = np.array([sum(tokens)]) if group == 2 else np.reshape(tokens, (-1, 1, 1))
            arrays = dict.fromkeys(LAYOUT.groups[group].arrays, rows)
            cache.write(group, table, 0, cache.read(group, sources[group], 0, len(tokens)) if sources else arrays)
        if sources:
            behind = sources[1].count(NULL_PAGE)
            tables[1][:behind] = [NULL_PAGE] * behind

    def rewind(self, sequence, length):
        tokens, tables = sequence
        if NULL_PAGE not in tables[1][max(0, length - WINDOW + 1) // PAGE_TOKENS :]:
            del tokens[length:], tables[0][-(-length // PAGE_TOKENS) :], tables[1][-(-length // PAGE_TOKENS) :]
            tables[2][:] = [self.free_page(2)]
            self.program.cache.write(2, tables[2], 0, {"sum": np.array([sum(tokens)])})


def test_a_lone_sequence_moves_nothing():
    sequences = Sequences()
    lone = sequences.new()
    for count in (50, 60, *[1] * 150):
        sequences.extend(lone, [count] * count)
    assert sequences.runner.rows_moved == 0


def test_a_turn_imports_only_the_rows_that_differ():
    sequences = Sequences()
    parent = sequences.new()
    sequences.extend(parent, list(range(64)))
    clone = sequences.new(*parent)
    sequences.extend(parent, [1, 2, 3])
    sequences.extend(clone, [4, 5])
    sequences.runner.rows_moved = 0
    sequences.extend(parent, [6])
    assert sequences.runner.rows_moved == 3 * 2 + 2 * 3 + 1  # each group's 2 rows out; 3 rows twice and a state in


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_turns_clones_rewinds_and_restores(seed):
    chance, sequences = random.Random(seed), Sequences()
    sequence = sequences.new()
    for _ in range(300):
        tokens, tables = sequence
        match chance.choice(["run"] * 7 + ["turn", "turn", "new", "clone", "rewind", "save", "restore", "recompile"]):
            case "run" if len(tokens) < CONTEXT - 64:
                sequences.extend(sequence, chance.choices(range(1, 999), k=chance.choice([1, 1, 7, 32, 64])))
            case "turn":
                sequence = chance.choice(sequences.all)
            case "new":
                sequence = sequences.new()
            case "clone":
                sequences.new(tokens, tables)
            case "rewind" if tokens:
                sequences.rewind(sequence, chance.choice([len(tokens) // 32 * 32, chance.randrange(len(tokens))]))
            case "save" if tokens:
                sequences.restore(tokens, tables)
            case "restore" if tokens:
                sequences.restore(tokens[::-1])
            case "recompile":
                sequences.program.recompile(None)
        if len(sequences.all) > 4:
            del sequences.all[chance.randrange(5)]
            sequence = sequence if any(sequence is kept for kept in sequences.all) else sequences.all[0]
