import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird.base.disk_cache import DiskCache, cache_key


def store(cache, key, content):
    return cache.store("kind", key, lambda file: file.write(content))


def test_an_entry_is_made_once(tmp_path):
    made = iter([b"first", b"second"])
    assert [DiskCache(tmp_path).remember("kind", "key", lambda: next(made)) for _ in range(2)] == [b"first"] * 2


def test_keys_follow_every_part():
    assert len({cache_key("a", 1), cache_key("a", 2), cache_key("a1"), cache_key("a", 1)}) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = DiskCache(tmp_path)
    store(cache, "key", b"content")
    (entry,) = cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert cache.load("kind", "key") is None


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = DiskCache(tmp_path, limit=350)
    for age, key in enumerate("abc"):
        store(cache, key, bytes(100))
        os.utime(tmp_path / "kind" / f"{key}.entry", (age, age))
    cache.load("kind", "a")
    store(cache, "d", bytes(100))
    assert {entry.path.stem for entry in cache.entries()} == {"a", "c", "d"}


def test_a_full_disk_is_one_warning_and_keeps_the_earlier_entry(tmp_path, caplog):
    def fill(file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = DiskCache(tmp_path)
    store(cache, "key", b"earlier")
    assert not cache.store("kind", "key", fill) and not cache.store("kind", "other", fill)
    assert caplog.text.count("No space left") == 1
    assert cache.load("kind", "key").tobytes() == b"earlier"
    assert len(list((tmp_path / "kind").iterdir())) == 1


def test_a_folder_that_cannot_be_made_still_gives_the_content(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    assert cache.remember("kind", "key", lambda: b"content") == b"content"
    assert cache.obtain("kind", "key", lambda file: file.write(b"content")).tobytes() == b"content"


def test_racing_writers_leave_one_whole_entry(tmp_path, caplog):
    def write_and_read(byte):
        cache = DiskCache(tmp_path)
        store(cache, "key", bytes([byte]) * 100_000)
        content = cache.load("kind", "key")
        if content is None and os.name == "nt":  # a file cannot be opened there just as it is replaced
            content = cache.obtain("kind", "key", lambda file: file.write(bytes([byte]) * 100_000))
        return set(content.tolist())

    with ThreadPoolExecutor(8) as writers:
        assert all(len(seen) == 1 for seen in writers.map(write_and_read, range(32)))
    assert "damaged" not in caplog.text


def test_clearing_spares_other_peoples_files(tmp_path):
    cache = DiskCache(tmp_path)
    store(cache, "key", b"content")
    (tmp_path / "kind" / "notes.txt").write_text("mine")
    cache.clear()
    assert [path.name for path in tmp_path.glob("*/*")] == ["notes.txt"]


def test_small_entries_do_not_each_cost_a_look_at_all_the_others(tmp_path, monkeypatch):
    cache, looks = DiskCache(tmp_path), []
    monkeypatch.setattr(cache, "trim", lambda keep, real=cache.trim: looks.append(1) or real(keep))
    for number in range(50):
        store(cache, str(number), b"a kernel")
    assert len(looks) == 1
    store(cache, "weights", bytes(17 << 20))
    assert len(looks) == 2
