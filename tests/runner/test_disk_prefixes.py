"""The prefix cache on disk. Each `reply` opens a new engine, as a restart does."""

import stat
import subprocess
import sys
import time
from array import array

import pytest

from ovenbird import Engine
from ovenbird.runner import fingerprint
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


@pytest.mark.parametrize(
    ("kind", "cache_type"), [*((kind, "f16") for kind in (*KINDS, "deepseek2", "phi3-longrope")), ("gemma3", "q8_0")]
)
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


def test_a_reply_s_pages_are_stored_and_common_beginnings_only_once(reply, cache_dir):
    first = reply(settings={"max_tokens": 60}, draft="lookup")
    assert len(stored_pages(cache_dir)) == 359 // 32
    assert reply(LONG + first.tokens + [5]).usage.cached_tokens == 352
    reply(LONG[:256] + prompt(40, 1))
    assert len(stored_pages(cache_dir)) == 359 // 32 + 1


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
