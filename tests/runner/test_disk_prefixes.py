"""The prefix cache on disk. Each `reply` opens a new engine, as a restart does."""

import errno
import logging
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from array import array
from collections import namedtuple

import pytest

from ovenbird import Engine
from ovenbird.runner import disk_prefixes, fingerprint
from ovenbird.runner.prefix_files import PrefixFiles
from tests.cli.invoking import invoke
from tests.engines import ADAPTER, KINDS, computed, prompt, record_steps, started, stored_pages, tiny_engine
from tests.media.cases import COMMITTED, asking, noise, record_encodings, seeing_engine
from tests.support import ROOT, fixture_path

LONG = prompt(300)
ROOMY = 1 << 30


@pytest.fixture
def reply(cache_dir):
    def reply(tokens=LONG, kind="llama", settings=(), **options):
        with tiny_engine(kind, **{"cache_dir": cache_dir, "disk_cache": ROOMY} | options) as engine:
            return started(engine, tokens, **{"logprobs": 2} | dict(settings)).predict()

    return reply


def size_of(files):
    return sum(file.stat().st_size for file in files)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", [*KINDS, "deepseek2", "phi3-longrope"])
def test_a_restart_goes_on_from_the_stored_pages_with_the_same_bits(reply, kind, cache_type):
    cold = reply(kind=kind, cache_type=cache_type)
    warm = reply(kind=kind, cache_type=cache_type, threads=2, chunk_size=40, context_length=400)
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 288)
    assert warm.logprobs == cold.logprobs == reply(kind=kind, cache_type=cache_type, disk_cache=0).logprobs


@pytest.mark.parametrize("options", [{"device": "reference"}, {"device": "openvino", "mode": "stateful"}])
def test_other_devices_resume_too(reply, options):
    cold = reply(kind="gemma3", **options)
    warm = reply(kind="gemma3", **options)
    assert warm.usage.cached_tokens == 288
    assert warm.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=0.05)


def test_a_bundle_resumes(cache_dir):
    replies = []
    for _ in range(2):
        with Engine(fixture_path("litert/llama-f32.task"), threads=1, cache_dir=cache_dir, disk_cache=ROOMY) as engine:
            replies.append(started(engine, prompt(70), temperature=0).predict())
    assert replies[1].usage.cached_tokens == 64
    assert replies[1].tokens == replies[0].tokens


@pytest.mark.parametrize(("kind", "expected"), [("llama", 192), ("gemma3", 192), ("qwen35", 128), ("mamba2", 128)])
def test_a_prompt_that_parts_from_a_stored_one_starts_near_there(reply, monkeypatch, kind, expected):
    monkeypatch.setattr(disk_prefixes, "STATE_INTERVAL", 128)
    reply(kind=kind)
    other = LONG[:200] + prompt(90, 1)
    warm = reply(other, kind)
    assert warm.usage.cached_tokens == expected
    assert warm.logprobs == reply(other, kind, disk_cache=0).logprobs
    if kind == "qwen35":  # its keys showed where the two part, so the state there was stored
        assert reply(LONG[:200] + prompt(90, 2), kind).usage.cached_tokens == 192


def test_a_reply_s_pages_are_stored_and_common_beginnings_only_once(reply, cache_dir):
    first = reply(settings={"max_tokens": 60}, draft="lookup")
    assert len(stored_pages(cache_dir)) == 359 // 32
    assert reply(LONG + first.tokens + [5]).usage.cached_tokens == 352
    reply(LONG[:256] + prompt(40, 1))
    assert len(stored_pages(cache_dir)) == 359 // 32 + 1


def test_prompts_that_arrive_together_read_their_beginning_once(reply, cache_dir, monkeypatch):
    reply()
    reads, read = [], PrefixFiles.read
    monkeypatch.setattr(PrefixFiles, "read", lambda *arguments: reads.append(1) or read(*arguments))
    with tiny_engine(cache_dir=cache_dir, disk_cache=ROOMY) as engine:
        streams = [started(engine, [*LONG, 3 + n]).stream() for n in range(5)]
        assert all(list(stream)[-1].reply.usage.cached_tokens >= 288 for stream in streams)
    assert len(reads) == 9


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"cache_salt": "other"}},
        {"settings": {"lora": ADAPTER}},
        {"cache_type": "q8_0"},
        {"device": "reference"},
    ],
    ids=str,
)
def test_what_could_change_the_bits_has_pages_of_its_own(reply, change):
    reply()
    assert reply(**change).usage.cached_tokens == 0
    assert reply(**change).usage.cached_tokens == 288


def test_another_scale_code_instruction_set_or_file_shares_nothing(reply, cache_dir, tmp_path, monkeypatch):
    reply(settings={"lora": ADAPTER})
    assert reply(settings={"lora": ADAPTER, "lora_scale": 0.5}).usage.cached_tokens == 0
    reply()
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "code_digest", lambda *_: "the next release")
        assert reply().usage.cached_tokens == 0
    with monkeypatch.context() as patch:
        patch.setenv("OVENBIRD_ISA", "portable")
        assert reply().usage.cached_tokens == 0

    content = bytearray(fixture_path("models/llama/model.gguf").read_bytes())
    for version in range(2):
        content[-2] = version
        (tmp_path / "new.gguf").write_bytes(content)
        (tmp_path / "new.gguf").replace(tmp_path / "model.gguf")
        with Engine(tmp_path / "model.gguf", threads=1, cache_dir=cache_dir, disk_cache=ROOMY) as engine:
            assert started(engine, LONG[:100]).predict().usage.cached_tokens == 0


@pytest.mark.parametrize("kind", COMMITTED)
def test_a_stored_picture_is_not_encoded_again_and_another_shares_nothing(cache_dir, monkeypatch, kind):
    def ask(picture):
        with seeing_engine(kind, cache_dir=cache_dir, disk_cache=ROOMY) as engine:
            return engine.chat(asking(picture, "Tell me all about it. " * 4), max_tokens=3, seed=1, logprobs=2)

    cold = ask(noise(0))
    encodings = record_encodings(monkeypatch)
    warm = ask(noise(0))
    assert warm.logprobs == cold.logprobs
    assert warm.usage.cached_tokens > warm.usage.prompt_tokens - 40 and not encodings
    assert ask(noise(1)).usage.cached_tokens == 0


def test_files_are_private_and_hold_nothing_readable(cache_dir):
    text = "My PIN is 4817, and the door's code is 9052. " * 6
    with tiny_engine(cache_dir=cache_dir, disk_cache=ROOMY) as engine:
        session = started(engine, text)
        session.predict()
        [keys, *_] = engine._runner.driver.program.cache.read(0, session._sequence.pages.tables[0], 0, 1).values()
        ids = session.tokens[4:10]
    telling = [b"PIN is", keys.tobytes()[:16], repr(ids)[1:-1].encode(), *(array(c, ids).tobytes() for c in "HIQ")]
    files = [path for path in (cache_dir / "prefixes").rglob("*") if path.is_file()]
    assert len(files) > 4
    for file in files:
        assert not any(part in file.read_bytes() for part in telling)
        assert sys.platform == "win32" or stat.S_IMODE(file.stat().st_mode) == 0o600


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
def test_a_damaged_entry_costs_only_time_and_is_written_again(reply, cache_dir, damage):
    cold = reply()
    DAMAGES[damage](stored_pages(cache_dir)[4:])
    warm = reply()
    assert (warm.usage.cached_tokens, warm.logprobs) == (128, cold.logprobs)
    assert reply().usage.cached_tokens == 288


def test_the_least_recently_used_go_and_a_prompt_loses_its_end_first(reply, cache_dir):
    reply()
    limit = size_of(stored_pages(cache_dir)) * 5 // 2
    reply(prompt(300, 1), disk_cache=limit)
    reply(disk_cache=limit)
    reply(prompt(300, 2), disk_cache=limit)
    assert size_of(stored_pages(cache_dir)) <= limit
    assert reply(disk_cache=limit).usage.cached_tokens == 288
    assert reply(prompt(300, 1), disk_cache=limit).usage.cached_tokens == 128
    reply(prompt(300, 3), disk_cache=limit // 5)
    assert size_of(stored_pages(cache_dir)) <= limit // 5
    assert reply(prompt(300, 3)).usage.cached_tokens == 128


def test_a_tenth_of_the_disk_stays_free(reply, cache_dir, monkeypatch):
    def usage(_):
        return namedtuple("Usage", "total free")(1_000_000, 150_000 - size_of(stored_pages(cache_dir)))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    reply()
    assert 25_000 < size_of(stored_pages(cache_dir)) <= 50_000


def test_a_full_disk_is_one_warning(reply, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(PrefixFiles, "_replace", refuse)
    with caplog.at_level(logging.WARNING):
        assert reply().logprobs == reply(disk_cache=0).logprobs
    assert caplog.text.count("cannot keep prompts") == 1


def test_no_step_waits_for_a_write_or_for_another_prompt_s_read(reply, cache_dir, monkeypatch):
    reply()
    released = threading.Event()
    for name in ("read", "write"):
        real = getattr(PrefixFiles, name)
        monkeypatch.setattr(PrefixFiles, name, lambda *given, real=real: released.wait(240) and real(*given))
    with tiny_engine(cache_dir=cache_dir, disk_cache=ROOMY) as engine:
        reading = started(engine, LONG).predict_async()
        assert len(started(engine, prompt(100, 1)).predict().tokens) == 12
        assert not reading.done()
        released.set()
        assert reading.result().usage.cached_tokens == 288


def test_what_is_quicker_to_compute_than_to_read_is_not_stored(reply, cache_dir, monkeypatch):
    monkeypatch.setattr(disk_prefixes, "READ_BYTES_PER_SECOND", 10)
    reply(kind="qwen35")
    assert not stored_pages(cache_dir)


def test_scored_prompts_are_computed_and_embeddings_are_not_stored(reply, cache_dir):
    with tiny_engine(cache_dir=cache_dir, disk_cache=ROOMY) as engine:
        engine.embed([LONG])
    assert not stored_pages(cache_dir)
    reply()
    assert len(reply(settings={"prompt_logprobs": 0}).prompt_logprobs) == len(LONG)


SCRIPT = """
import sys
from tests.engines import *
engine = tiny_engine("qwen35", cache_dir=sys.argv[1], disk_cache=1 << 30)
started(engine, prompt(300)).predict()
sys.stdin.read()
"""


def test_what_two_killed_processes_wrote_is_read_by_a_third(cache_dir):
    command = [sys.executable, "-c", SCRIPT, cache_dir]
    writers = [subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE) for _ in range(2)]
    while len(stored_pages(cache_dir)) < 10:
        assert all(writer.poll() is None for writer in writers)
        time.sleep(0.05)
    for writer in writers:
        writer.kill()
        writer.communicate()
    with tiny_engine("qwen35", cache_dir=cache_dir, disk_cache=ROOMY) as engine:
        steps = record_steps(engine)
        started(engine, LONG, max_tokens=1).predict()
    assert computed(steps) == 12


def test_the_commands_list_and_remove_stored_prompts(reply, tmp_path):
    own = tmp_path / "own"
    reply(kind="gemma3", cache_dir=own, device="reference")
    of_gemma = stored_pages(own)
    reply(cache_dir=own, device="reference")
    listed = invoke("cache", "list", "--json", "--cache-dir", own).stdout
    assert f'"bytes": {size_of(stored_pages(own))}' in listed
    invoke("rm", fixture_path("models/llama/model.gguf"), "--cache-dir", own)
    assert stored_pages(own) == of_gemma
    invoke("cache", "clear", "--cache-dir", own)
    assert not list((own / "prefixes").iterdir())
