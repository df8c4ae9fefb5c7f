"""What the prefix cache on disk stores, reads and drops, on a program with no model."""

import errno
import logging
import os
import shutil
import stat
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from ovenbird.base.errors import ModelChangedError
from ovenbird.base.tokens import MediaSpan
from ovenbird.runner import disk_prefixes, transfer
from ovenbird.runner.disk_prefixes import DiskPrefixes
from ovenbird.runner.prefix_files import PrefixFiles
from tests.engines import stored_pages
from tests.runtime.toy import GROUPS, Toy, text

LONG = text(300)
PAGE = GROUPS["full"].page_bytes + 28  # in its file
PATIENCE = 60


@pytest.fixture
def process(tmp_path):
    """Each block is like a new process."""

    @contextmanager
    def process(*kinds, limit=1 << 20, model="toy", fingerprint=None, **sizes):
        toy = Toy(*kinds, **sizes)
        toy.running = toy.driver()
        files = PrefixFiles(tmp_path / "cache", Path(model), limit)
        fingerprint = fingerprint or SimpleNamespace(of_text="text", of_media="media")
        toy.scheduler.store = DiskPrefixes(files, toy.running, fingerprint)
        yield toy
        toy.running.close()

    return process


def answer(toy, *prompts, count=1, **options):
    """How much of each prompt was not computed."""
    jobs = [toy.job(prompt, count, **options) for prompt in prompts]
    toy.running.complete(jobs)
    toy.finish(*jobs)
    return [job.cached for job in jobs]


@pytest.fixture
def cached(process):
    def cached(prompt=LONG, *kinds, count=1, **options):
        with process(*kinds, **options) as toy:
            return answer(toy, prompt, count=count)[0]

    return cached


@pytest.fixture
def files(tmp_path):
    return lambda: stored_pages(tmp_path / "cache")


@pytest.fixture
def reads(monkeypatch):
    reads, read = [], PrefixFiles.read
    monkeypatch.setattr(PrefixFiles, "read", lambda *arguments: reads.append(1) or read(*arguments))
    return reads


@pytest.mark.parametrize(
    ("kinds", "stored", "read"),
    [(["full"], 9, 9), (["window"], 9, 2), (["state"], 1, 1), (["full", "window", "state"], 19, 12)],
)
def test_only_what_the_next_token_sees_is_read(cached, files, reads, kinds, stored, read, monkeypatch):
    monkeypatch.setattr(transfer, "_IMPORTED_AT_ONCE", 300)
    assert [cached(LONG, *kinds), len(files()), cached(LONG, *kinds), len(reads)] == [0, stored, 288, read]


@pytest.mark.parametrize(("length", "expected"), [(31, 0), (32, 0), (33, 32), (64, 32), (65, 64)])
@pytest.mark.parametrize("kind", ["full", "state"])
def test_whole_pages_are_resumed_and_the_last_token_is_always_computed(cached, kind, length, expected):
    assert [cached(text(length), kind) for _ in range(2)] == [0, expected]


def test_the_disk_adds_to_what_is_in_memory(cached, process, reads):
    cached(LONG, "full", "window")
    with process("full", "window") as toy:
        assert answer(toy, LONG[:70]) == [64]
        reads.clear()
        assert answer(toy, LONG[:130]) == [128] and len(reads) == 4
        assert answer(toy, LONG[:140]) == [130] and len(reads) == 4
        assert not toy.cache.pinned


def test_a_state_is_stored_at_intervals_and_where_a_prompt_parts_from_a_stored_one(cached, files, monkeypatch):
    monkeypatch.setattr(disk_prefixes, "STATE_INTERVAL", 128)
    cached(LONG, "full", "state")
    assert len(files()) == 9 + 3
    parted = [cached(LONG[:200] + text(60, seed), "full", "state") for seed in (1, 2)]
    assert parted == [128, 192]


def test_a_reply_is_stored_without_its_wrong_drafts(process, cached):
    with process() as toy:
        answer(toy, text(20), count=50, guess=lambda _: [1] * 9)
        reply = toy.program.reply(text(20), 50)
    assert cached(text(20) + reply) == 64


def test_a_job_that_lost_its_pages_reads_them_back(process):
    with process() as toy:
        job = toy.job(LONG, 5)
        toy.running.submit(job)
        toy.running.wait(lambda: job.tokens)
        with toy.running._borrowed(after_errands=True):
            toy.cache.evict(job.sequence)
        toy.running.wait(lambda: job.done)
        toy.finish(job)
        assert toy.steps[1] == [(288, 301)]


def test_prompts_that_arrive_together_read_their_beginning_once(cached, process, reads):
    cached()
    with process() as toy:
        assert min(answer(toy, *([*LONG, n] for n in range(5)))) == 288
    assert len(reads) == 9


def test_a_picture_is_resumed_only_whole_and_only_under_its_own_encoder(cached):
    def shown(name, two_way=True):
        return [*text(40), *MediaSpan(name, 0, 80, two_way=two_way).placeholders(), 1]

    for kind in ("full", "state"):
        assert [cached(shown("a"), kind, model=kind) for _ in range(2)] == [0, 32 * (kind == "full")]
    assert [cached(shown(name, False)) for name in "aab"] == [0, 96, 32]
    assert cached(shown("a", False), fingerprint=SimpleNamespace(of_text="text", of_media="other")) == 32


def test_namespaces_fingerprints_and_earlier_tokens_are_all_in_the_key(cached, process):
    cached()
    assert cached([1, *LONG[1:]]) == cached(fingerprint=SimpleNamespace(of_text="other")) == 0
    with process() as toy:
        assert answer(toy, LONG, salt="a") + answer(toy, LONG, adapter="a") + answer(toy, LONG) == [0, 0, 288]


def test_a_cache_from_a_saved_session_is_never_stored(process, files):
    with process() as toy:
        job = toy.job(LONG[:20])
        toy.running.run([job])
        job.sequence.imported = True
        toy.running.run([type(job)(job.sequence, LONG)])
    assert not files()


def flip_a_bit(files):
    content = bytearray(files[0].read_bytes())
    content[len(content) // 2] ^= 1
    files[0].write_bytes(content)


DAMAGES = {
    "flipped": flip_a_bit,
    "cut": lambda files: os.truncate(files[0], 100),
    "missing": lambda files: files[0].unlink(),
    "another's": lambda files: shutil.copyfile(files[1], files[0]),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_costs_only_time_and_is_written_again(cached, files, damage):
    cached()
    DAMAGES[damage](files()[4:])
    assert [cached(), cached()] == [128, 288]


def test_a_folder_that_is_cleared_meanwhile_is_made_again(process, files, tmp_path):
    with process() as toy:
        answer(toy, LONG)
        with toy.running._borrowed(after_errands=True):
            shutil.rmtree(tmp_path / "cache")
        answer(toy, text(100, 1))
    assert len(files()) == 3
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").rglob("*")}
    assert sys.platform == "win32" or modes == {0o600, 0o700}


def test_the_least_recently_used_go_of_any_model_and_a_prompt_loses_its_end_first(cached, files):
    limit = 22 * PAGE
    cached(limit=limit)
    cached(text(300, 1), limit=limit, model="other")
    cached(limit=limit)
    cached(text(300, 2), limit=limit)
    assert len(files()) == 22
    assert cached(limit=limit) == 288
    assert cached(text(300, 1), limit=limit, model="other") == 128
    cached(text(300, 3), limit=4 * PAGE)
    assert len(files()) == 4 and cached(text(300, 3)) == 128


def test_one_process_keeps_to_the_limit_and_spares_what_was_used_since_it_looked(process, cached, files):
    cached()
    with process(limit=200 * PAGE) as toy:
        for seed in range(1, 22):
            answer(toy, text(300, seed))
        answer(toy, LONG)
        for seed in range(22, 30):
            answer(toy, text(300, seed))
    assert len(files()) == 200 and cached() == 288


def test_a_tenth_of_the_disk_stays_free(cached, files, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=100 * PAGE, free=(15 - len(files())) * PAGE)
    )
    cached()
    assert len(files()) == 5


def test_a_full_disk_is_one_warning_and_leaves_nothing(cached, monkeypatch, caplog, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", refuse)
    with caplog.at_level(logging.WARNING):
        cached()
    assert caplog.text.count("cannot keep prompts") == 1 and not list(tmp_path.glob("cache/*/*/*"))


def test_a_new_model_s_first_reply_does_not_wait_for_its_fingerprint(process, files):
    class Unreadable:
        @property
        def of_text(self):
            assert replied.wait(PATIENCE)
            raise ModelChangedError

    replied = threading.Event()
    with process(fingerprint=Unreadable()) as toy:
        answer(toy, LONG)
        replied.set()
    assert not files()


def test_no_step_waits_for_the_disk_and_a_slow_one_gets_a_bounded_backlog(cached, process, files, monkeypatch):
    cached()
    released = threading.Event()
    monkeypatch.setattr(disk_prefixes, "_MAX_BACKLOG_BYTES", 2 * GROUPS["full"].page_bytes)
    for name in ("read", "write"):
        real = getattr(PrefixFiles, name)
        monkeypatch.setattr(PrefixFiles, name, lambda *given, real=real: released.wait(PATIENCE) and real(*given))
    with process(tokens=32) as toy:
        toy.running.submit(reading := toy.job(LONG))
        answer(toy, text(300, 1))
        assert not reading.done
        released.set()
        toy.running.wait(lambda: reading.done)
    assert reading.cached == 288 and len(files()) == 9 + 3


@pytest.mark.parametrize("kind", ["full", "state"])
def test_what_is_quicker_to_compute_than_to_read_is_neither_stored_nor_read(cached, process, files, monkeypatch, kind):
    cached(LONG, kind)
    before = files()
    monkeypatch.setattr(disk_prefixes, "READ_BYTES_PER_SECOND", 0.01)
    with process(kind) as toy:
        answer(toy, text(32, 2))  # which shows how fast it computes
        assert answer(toy, text(300, 1)) + answer(toy, LONG) == [0, 0]
    assert len(files()) == len(before)


def test_an_entry_of_many_pieces_is_read_back_whole(tmp_path):
    parts = [memoryview(os.urandom(size)) for size in (700_001, 0, 5, 1 << 18)]
    files = PrefixFiles(tmp_path, Path("toy"), 1 << 22)
    files.write(b"secret", parts, 1)
    assert files.read(b"secret") == b"".join(parts)


def test_stopping_for_a_state_takes_no_second_snapshot_beside_the_prompt_s_own(process):
    with process("state", tokens=512) as toy:
        job = toy.job(LONG, 1)
        job.sequence.set_branch_points([292])
        toy.running.run([job])
        assert [pages.length for pages in job.sequence.snapshots] == [292]


def test_a_cache_that_there_is_no_room_for_is_not_imported_and_none_of_it_is_read(process):
    with process(pages=4) as toy:
        sequence = toy.running.new_sequence(tokens=LONG)
        blocks = iter(["unread"])
        assert not transfer.import_cache(toy.running, sequence, 288, blocks)
        assert sequence.computed == 0 and list(blocks) == ["unread"]
