import io
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import ContextOverflowError, Engine, InputError, OvenbirdError, StateError
from tests.engines import (
    ADAPTER,
    DEVICE,
    KINDS,
    alone,
    computed,
    memory_for,
    prompt,
    record_steps,
    started,
    tiny_engine,
)
from tests.sessions.test_lora import other_adapter
from tests.support import ROOT, fixture_path

VERSION_1 = Path(__file__).with_name("version1.session")


def saved(session):
    session.save(file := io.BytesIO())
    return file.getvalue()


def records(data):
    """Written from the manual's description of the format, like `framed`."""
    found, offset = [], 20
    while offset < len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        found.append(data[offset + 8 : offset + 8 + length])
        offset += length + 12
    return found


def framed(contents):
    data = b"OVENBIRD SESSION" + struct.pack("<I", 3)
    checksum = zlib.crc32(data)
    for content in contents:
        record = struct.pack("<Q", len(content)) + content
        checksum = zlib.crc32(record, checksum)
        data += record + struct.pack("<I", checksum)
    return data


@pytest.fixture(scope="module")
def example():
    """An engine, and the file of a conversation that it holds no pages for."""
    with tiny_engine("qwen35") as engine:
        with engine.session(seed=1, ignore_eos=True, max_tokens=3) as session:
            session.add_message("user", "Hello there, and good morning")
            session.predict()
            data = saved(session)
        yield engine, data
        assert engine.stats().used_pages == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_session_goes_on_as_the_unbroken_one_and_computes_nothing_again(kind):
    with tiny_engine(kind) as first, tiny_engine(kind) as second:
        session = started(first, prompt(200), seed=None, presence_penalty=1, logprobs=2)
        session.predict()
        loaded, steps = second.load_session(io.BytesIO(saved(session))), record_steps(second)
        assert (loaded.tokens, loaded.settings) == (session.tokens, session.settings)
        assert loaded.predict() == session.predict() and computed(steps) == 12
        loaded.rewind(196)  # as a template does that rewrites the last turn
        assert loaded.predict().usage.cached_tokens >= 192


@pytest.mark.parametrize("kind", ["gemma3", "qwen35"])
@pytest.mark.parametrize(("source", "target"), [("cpu", "openvino"), ("openvino", "cpu")])
def test_a_file_moves_between_backends_and_lends_nothing(kind, source, target):
    with tiny_engine(kind, device=source) as first, tiny_engine(kind, device=target) as second:
        session = started(first, prompt(70), temperature=0)
        session.predict()
        with second.load_session(io.BytesIO(saved(session))) as loaded:
            assert loaded.predict() == session.predict()
            assert started(second, prompt(70)).predict().usage.cached_tokens == 0


def test_a_file_of_version_1_keeps_loading():
    with tiny_engine("qwen35") as engine:
        encoded, *rest = records(VERSION_1.read_bytes())
        header = json.loads(encoded)
        header["cache"]["layout"]["graph"] = engine.graph.digest
        for file in (VERSION_1, io.BytesIO(framed([json.dumps(header).encode(), *rest]))):
            session = engine.load_session(file)
            assert [message["role"] for message in session.messages] == ["system", "user", "assistant"]
            assert (session.settings.seed, session.settings.logit_bias, session.settings.stop) == (7, {9: -2}, ("zzz",))
            plain = {"temperature": 0, "presence_penalty": 0, "logit_bias": None, "max_tokens": 8}
            expected, reply = alone(session.tokens, "qwen35", **plain), session.predict(**plain)
            assert reply.tokens == expected.tokens
            assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1


def test_the_same_weights_in_other_files_are_the_same_model(engine):
    session = started(engine, prompt(40))
    session.predict()
    with Engine(fixture_path("split/llama-00001-of-00003.gguf"), device=DEVICE) as split:
        assert split.load_session(io.BytesIO(saved(session))).predict().tokens == session.predict().tokens


def test_the_manual_describes_the_framing(example):
    assert framed(records(example[1])) == example[1] and records(example[1])[-1] == b""


def test_the_size_follows_the_tokens(engine):
    for length in (10, 300):
        session = started(engine, prompt(length))
        session.predict(max_tokens=1)
        assert 0 < len(saved(session)) - length * (512 + 4) < 2000


class Trickle(io.RawIOBase):
    """Like a socket: it cannot seek, and moves a few bytes at a time."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:1000]
        return min(len(data), 1000)

    def read(self, size):
        piece = bytes(self.data[: min(size, 777)])
        del self.data[: len(piece)]
        return piece


def test_any_binary_file_will_do_and_pending_input_is_kept(engine):
    first, empty, file = started(engine, prompt(40)), engine.session(), Trickle()
    first.predict()
    first.add_query_chunk([5, 6])
    first.save(file)
    empty.save(file)
    assert engine.load_session(file).predict() == first.predict()
    assert engine.load_session(file).tokens == []
    with pytest.raises(InputError, match="binary"):
        first.save(io.StringIO())


def test_a_save_that_is_killed_leaves_the_earlier_file(engine, tmp_path):
    path = tmp_path / "café chat.session"
    started(engine, prompt(5)).save(path)
    script = f"""
import os
from tests.engines import *
session = started(engine := tiny_engine(), prompt(300))
session.predict()
engine._runner.driver.program.cache.read = lambda *_: os._exit(9)
session.save({str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 9
    assert engine.load_session(path).tokens == prompt(5)


def test_paths_that_cannot_be_used(example, tmp_path):
    engine, data = example
    (tmp_path / "longer").write_bytes(data + b"!")
    (tmp_path / "newer").write_bytes(data[:16] + b"\4" + data[17:])
    (tmp_path / "empty").touch()
    for name, cause in {"absent": "cannot read", "longer": "more after", "newer": "upgrade", "empty": "not a"}.items():
        with pytest.raises(StateError, match=f"{name}.*{cause}|{cause}.*{name}"):
            engine.load_session(tmp_path / name)
    with pytest.raises(StateError, match="cannot write"):
        engine.session().save(tmp_path / "absent/file")


def test_other_weights_and_other_adapters_are_refused(engine, example, tmp_path):
    with pytest.raises(StateError, match="other weights"):
        engine.load_session(io.BytesIO(example[1]))
    with pytest.raises(StateError, match="no adapter"):
        engine.load_session(io.BytesIO(saved(engine.session())), lora=ADAPTER)
    session = started(engine, prompt(5), lora=other_adapter(tmp_path / "a", 2), lora_scale=0.5)
    session.predict()
    data = saved(session)
    (tmp_path / "a").rename(tmp_path / "moved")
    with pytest.raises(StateError, match="needs its adapter"):
        engine.load_session(io.BytesIO(data))
    other_adapter(tmp_path / "a", 3)
    with pytest.raises(StateError, match="another adapter"):
        engine.load_session(io.BytesIO(data))
    assert engine.load_session(io.BytesIO(data), lora=tmp_path / "moved").predict() == session.predict()


@pytest.mark.parametrize("path", ["a\0b", "\ud800", "a" * 5000], ids=["null", "surrogate", "long"])
def test_an_adapter_at_an_impossible_path_is_refused(example, path):
    engine, data = example
    encoded, *rest = records(data)
    header = json.loads(encoded)
    header["settings"]["lora"] = path
    with pytest.raises(StateError, match=r"lora must be a path|needs its adapter"):
        engine.load_session(io.BytesIO(framed([json.dumps(header).encode(), *rest])))


def test_a_file_too_long_for_the_context_is_refused(engine):
    with tiny_engine(context_length=64) as small, pytest.raises(ContextOverflowError, match=r"65 .* 64"):
        small.load_session(io.BytesIO(saved(started(engine, prompt(65)))))


def test_a_cache_that_cannot_be_taken_is_computed_again(engine, caplog):
    session = started(engine, prompt(60))
    session.predict()
    header, *rest = records(data := saved(session))
    expected = session.predict().tokens
    with tiny_engine(cache_memory=memory_for("llama", 128)) as small:
        older = small.load_session(io.BytesIO(framed([header.replace(b'"window": null', b'"window": 9'), *rest])))
        busy = started(small, prompt(100, 1)).stream()
        next(busy)
        crowded = small.load_session(io.BytesIO(data))
        assert older.predict().tokens == crowded.predict().tokens == expected
    assert "another file or graph" in caplog.text and "too full" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_outlives_a_change_of_digest_that_leaves_its_meaning_alone(kind):
    with tiny_engine(kind) as engine:
        session = started(engine, prompt(200))
        session.predict()
        header, *rest = records(saved(session))
    with tiny_engine(kind) as later:
        loaded = later.load_session(io.BytesIO(framed([header.replace(b'"graph": "', b'"graph": "0'), *rest])))
        reply = loaded.predict()
    assert (reply.tokens, reply.usage.cached_tokens) == (alone(prompt(200), kind, max_tokens=24).tokens[12:], 211)


def test_the_cache_of_the_same_weights_with_another_rope_base_is_not_used(engine, tmp_path, caplog):
    data = fixture_path("models/llama/model.gguf").read_bytes()
    value = data.index(b"rope.freq_base") + len("rope.freq_base") + 4
    (tmp_path / "other.gguf").write_bytes(data[:value] + struct.pack("<f", 300.0) + data[value + 4 :])
    session = started(engine, prompt(60))
    session.predict()
    with Engine(tmp_path / "other.gguf", device=DEVICE) as other:
        reply = other.load_session(io.BytesIO(saved(session))).predict()
        assert reply.usage.cached_tokens == 0 and "another file or graph" in caplog.text
        assert reply.tokens == started(other, session.tokens).predict().tokens


def test_a_cache_that_is_not_finite_is_refused(example):
    engine, data = example
    for index, bad in [(2, b"\0\x7c"), (2, b"\1\xfe"), (3, b"\0\0\xc0\x7f")]:
        contents = records(data)
        contents[index] = bad + contents[index][len(bad) :]
        with pytest.raises(StateError, match="not finite"):
            engine.load_session(io.BytesIO(framed(contents)))


@given(st.data())
def test_any_cut_or_changed_byte_is_refused(example, data):
    engine, whole = example
    at = data.draw(st.integers(0, 2000) | st.integers(0, len(whole) - 1) | st.integers(len(whole) - 20, len(whole) - 1))
    for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ data.draw(st.integers(1, 255))]) + whole[at + 1 :]):
        with pytest.raises(StateError):
            engine.load_session(io.BytesIO(damaged))


SCALARS = st.none() | st.booleans() | st.integers(-2, 50) | st.integers() | st.floats() | st.text(max_size=5)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(max_size=5), SCALARS, max_size=2)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        if key != "layout":
            yield from places(value[key])


@settings(max_examples=300)
@given(st.data())
def test_a_forged_header_gives_an_error_or_a_session_that_works(example, data):
    engine, whole = example
    encoded, *rest = records(whole)
    header = json.loads(encoded)
    everywhere = list(places(header))
    holder, key = everywhere[data.draw(st.integers(0, len(everywhere) - 1))]
    if data.draw(st.integers(0, 9)):
        holder[key] = data.draw(VALUES)
    else:
        del holder[key]
    try:
        with engine.load_session(io.BytesIO(framed([json.dumps(header).encode(), *rest]))) as session:
            assert session.predict(max_tokens=1).usage.prompt_tokens >= 1
            session.rewind(12)
            session.add_message("user", "And then?")
    except OvenbirdError as error:
        assert str(error)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_new_file_is_private(engine, tmp_path):
    started(engine, prompt(5)).save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_mode & 0o777 == 0o600
