"""Sharing and evicting pages, on a program with no model."""

import pytest

from ovenbird.runtime.prefix_cache import MAX_OPEN_DONORS
from ovenbird.runtime.sequence import MAX_SNAPSHOTS, SNAPSHOT_INTERVAL
from tests.runtime.toy import Reply, Toy, text


def left_open(toy, prompt, **namespace):
    job = toy.start(prompt, **namespace)
    toy.finish(job)
    return job.sequence


def test_the_longest_prefix_is_found_among_closed_and_open_sequences():
    toy = Toy(pages=400)
    for seed in range(30):
        toy.cached(text(20) + text(30, seed + 1))
    left_open(toy, text(45))
    assert toy.cached([*text(20), *text(25, 17), 1]) == 45
    assert toy.cached([*text(44), 1]) == 44
    assert toy.cached(text(45)) == 44
    assert toy.cached([*text(2), 1]) == 2
    assert toy.cached([*text(1), 1]) == 1


def test_only_the_latest_open_sequences_are_searched():
    toy = Toy()
    first = left_open(toy, text(40))
    for _ in range(MAX_OPEN_DONORS):
        toy.cache.touch(toy.cache.new_sequence())
    assert toy.cached([*text(20), 1]) == 0
    toy.cache.touch(first)
    assert toy.cached(text(40)) == 39


@pytest.mark.parametrize("other", [{"adapter": "a"}, {"adapter_scale": 2.0}, {"salt": "a"}], ids=str)
def test_namespaces_share_nothing_and_do_not_replace_each_other(other):
    toy = Toy()
    assert [toy.cached(text(40), **namespace) for namespace in ({}, other, {}, other)] == [0, 0, 39, 39]


def test_clients_cannot_probe_a_prompt_or_its_reply_token_by_token():
    toy = Toy()
    secret = text(70)
    reply = toy.program.reply(secret, 40)
    toy.cached(secret, 40, salt="a")
    guesses = [secret[:31], secret[:63], secret[:69], secret, secret + reply[:25], secret + reply[:27], secret + reply]
    found = []
    for guess in guesses:
        job = toy.start([*guess, 1], salt="a")
        toy.finish(job)
        toy.cache.evict(job.sequence)
        found.append(job.cached)
    assert found == [0, 32, 64, 70, 70, 96, 109]


def test_an_earlier_prompt_stays_shareable_in_the_sequence_that_continues_it():
    toy = Toy()
    toy.cached(text(10), salt="a")
    toy.cached(text(20), salt="a")
    assert toy.cached([*text(15), 1], salt="a") == 10
    sequence = left_open(toy, text(10, 1), salt="a")
    toy.finish(toy.add(Reply(sequence, text(20, 1))))
    assert toy.cached([*text(15, 1), 1], salt="a") == 10
    toy.finish(toy.add(Reply(sequence, text(20, 2))))
    assert toy.cached([*text(15, 2), 1], salt="a") == 0


def test_a_sequence_replaces_the_closed_ones_that_it_continues():
    toy = Toy()
    for length in (10, 20, 20, 30):
        toy.cached(text(length))
    assert toy.cache.pools[0].used == 1
    toy.cached([*text(29), 1])
    toy.cached(text(25))
    assert toy.cache.pools[0].used == 3 and toy.cache.pages_in_use() == 0


@pytest.mark.parametrize("reason", ["imported", "pinned"])
def test_a_cache_from_a_file_or_one_that_is_half_imported_is_not_kept(reason):
    toy = Toy()
    sequence = left_open(toy, text(40))
    if reason == "imported":
        sequence.imported = True
        assert toy.cached([*text(39), 1, 1]) == 0
    else:
        toy.cache.pinned.add(sequence)
    used = toy.cache.pools[0].used
    toy.cache.close(sequence)
    assert toy.cache.pools[0].used == used - 2 and not toy.cache.pinned and not sequence.imported


def test_closed_sequences_go_first_then_idle_ones_in_order_of_use_and_never_pinned_ones():
    toy = Toy(pages=4)
    pinned, older, newer = (left_open(toy, text(30, seed)) for seed in range(3))
    toy.cache.pinned.add(pinned)
    toy.cached(text(30, 3))
    toy.cache.touch(older)
    left_open(toy, text(30, 4))
    assert [each.computed for each in (pinned, older, newer)] == [30, 30, 30]
    left_open(toy, text(30, 5))
    assert [each.computed for each in (pinned, older, newer)] == [30, 30, 0]
    assert toy.cache.pages_in_use() == 4


def test_a_job_waits_while_pinned_pages_fill_the_pool():
    toy = Toy(pages=2)
    toy.cache.pinned.add(saving := left_open(toy, text(60)))
    job = toy.start(text(10, 1))
    assert not toy.step() and not job.done
    toy.cache.pinned.discard(saving)
    toy.finish(job)


def test_a_running_sequence_gives_up_its_snapshots_before_it_fails():
    toy = Toy("state", pages=2, tokens=SNAPSHOT_INTERVAL)
    toy.finish(toy.start(text(5 * SNAPSHOT_INTERVAL), 2))
    assert len(toy.steps) == 6


def test_a_prompt_leaves_a_snapshot_where_it_parted_from_another():
    toy = Toy("state", tokens=64)
    toy.cached(text(300))
    assert toy.cached(text(200) + text(100, 1)) == 128
    assert toy.cached(text(200) + text(100, 2)) == 200
    assert toy.cached(text(159) + text(100, 3)) == 128
    assert toy.cached(text(159) + text(100, 4)) == 128  # it would save less than a page


def test_snapshots_are_dense_near_the_end_and_keep_a_branch_point():
    toy = Toy("state", tokens=SNAPSHOT_INTERVAL, context=4096)
    job = toy.start(text(4000))
    job.sequence.set_branch_points([50])
    toy.finish(job)
    lengths = [snapshot.length for snapshot in job.sequence.snapshots]
    assert len(lengths) == MAX_SNAPSHOTS and lengths[0] == 50 and lengths[-1] == 3890
    assert lengths[2] - lengths[1] > 2 * (lengths[-1] - lengths[-2])
    assert job.sequence.truncate(lengths[2] + 5) == lengths[2] and len(job.sequence.snapshots) == 3
    assert toy.cache.pages_in_use() == 3


def test_a_pool_counts_new_pages_against_the_budget_and_reuses_its_own():
    toy = Toy()
    [pool] = toy.cache.pools
    toy.account.used = 1 << 60
    toy.account.reserved = toy.account.used + 3 * pool.group.page_bytes
    assert pool.affordable == 3
    toy.cached(text(64))
    assert toy.account.left == pool.group.page_bytes and pool.affordable == 3
    toy.cached(text(64, 1))
    assert toy.account.left == 0 and toy.cached(text(64)) == 0
