import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird.backends.cache import Group
from ovenbird.base.memory import Budget
from ovenbird.base.tokens import common_prefix
from ovenbird.graph.ops import KVSlot, StateSlot
from ovenbird.runtime.pages import PagePool
from ovenbird.runtime.sequence import MAX_SNAPSHOTS, Namespace, Sequence

FULL, WINDOW, STATE = KVSlot("full", 1, 1, 1), KVSlot("window", 1, 1, 1, window=40), StateSlot("state", (1,))


def new_sequence(slot):
    return Sequence((PagePool(Group((slot,)), 1000, Budget().open(0)),))


def advance(sequence, stop, chunk=50):
    """Does what the scheduler does, and returns the pages that were copied."""
    copies = []
    sequence.tokens = list(range(stop))
    while (start := sequence.pages.length) < stop:
        end = sequence.next_stop(min(stop, start + chunk))
        assert sequence.pages.make_writable(end, start, lambda *copy: copies.append(copy))
        sequence.advance(end)
    return copies


@given(st.integers(0, 600), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_common_prefix(shared, first, second):
    expected = next((i for i, pair in enumerate(zip(first, second, strict=False)) if len(set(pair)) > 1), None)
    expected = min(len(first), len(second)) if expected is None else expected
    assert common_prefix([7] * shared + first, [7] * shared + second) == shared + expected


def test_a_fork_copies_only_the_page_that_it_writes():
    parent = new_sequence(FULL)
    advance(parent, 70)
    child = Sequence(parent.pages.pools)
    child.clone_from(parent)
    assert child.pages.tables == parent.pages.tables == [[1, 2, 3]]
    assert advance(child, 71) == [(0, 3, 4)]
    assert advance(parent, 71) == []


def test_freed_pages_are_used_before_new_ones():
    sequence = new_sequence(FULL)
    advance(sequence, 100)
    assert sequence.truncate(33) == 33
    advance(sequence, 100)
    assert sequence.pages.tables == [[1, 2, 3, 4]]


@pytest.mark.parametrize("slot", [WINDOW, STATE], ids=["window", "state"])
def test_what_forgets_holds_bounded_pages_and_rolls_back_to_a_snapshot(slot):
    sequence = new_sequence(slot)
    [pool] = sequence.pages.pools
    sequence.set_branch_points([777])
    advance(sequence, 20_000)
    assert pool.used <= (MAX_SNAPSHOTS + 1) * pool.group.pages_needed(20_000, 50)
    assert 19_000 < sequence.truncate(19_800) <= 19_800
    assert sequence.truncate(800) == 777
    assert sequence.truncate(100) == pool.used == 0


def test_a_window_is_cut_exactly_while_its_pages_are_there():
    sequence = new_sequence(WINDOW)
    advance(sequence, 1000)
    assert sequence.truncate(990) == 990


@pytest.mark.parametrize(("position", "first_held"), [(70, 0), (71, 1), (103, 2)])
def test_a_window_frees_a_page_as_soon_as_the_next_token_does_not_see_it(position, first_held):
    sequence = new_sequence(WINDOW)
    advance(sequence, position, chunk=1)
    advance(sequence, position + 1)
    assert [bool(page) for page in sequence.pages.tables[0]].index(True) == first_held


@pytest.mark.parametrize(("tokens", "kept"), [([0], 0), ([0, 1, 2], 2), ([0, 1, 9, 9], 2), (list(range(9)), 5)])
def test_new_tokens_keep_the_common_cache_but_leave_the_last_to_compute(tokens, kept):
    sequence = new_sequence(FULL)
    advance(sequence, 5)
    sequence.assign(tokens)
    assert (sequence.tokens, sequence.computed) == (tokens, kept)


def test_a_clone_of_an_imported_cache_counts_as_imported_until_none_of_it_is_left():
    parent = new_sequence(FULL)
    advance(parent, 5)
    assert not parent.imported
    parent.imported = True
    parent.namespace = Namespace(is_long=True)
    child = Sequence(parent.pages.pools)
    child.clone_from(parent)
    child.truncate(1)
    assert child.imported and child.namespace.is_long
    child.truncate(0)
    assert not child.imported


@pytest.mark.parametrize(("drafted", "accepted"), [(1, 0), (1, 1), (3, 1)])
def test_a_state_that_rolls_back_keeps_one_page_and_no_snapshot(drafted, accepted):
    pool = PagePool(Group((STATE,), rolls_back=True), 1000, Budget().open(0))
    sequence = Sequence((pool,))
    advance(sequence, 5)
    sequence.append(5)
    sequence.append_draft([9] * drafted)
    assert sequence.pages.make_writable(6 + drafted, 5, print)
    sequence.advance(6 + drafted)
    states = sequence.pages.tables[0].copy()
    assert sequence.reusable_length(5) == 0
    sequence.keep_draft(accepted)
    assert (sequence.computed, sequence.pages.tables, pool.used) == (6 + accepted, [[states[accepted]]], 1)
