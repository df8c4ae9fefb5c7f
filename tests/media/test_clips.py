"""Clips in sessions and front ends: their files, sharing, saving, and what is refused."""

import base64
import io
import json

import av
import numpy as np
import ollama
import openai
import pytest

from ovenbird import InputError, OptionError, StateError
from ovenbird.chat import messages
from ovenbird.cli import chat as chat_command
from ovenbird.formats.sound import clip
from ovenbird.formats.sound.clip import Clip
from tests.cli.invoking import invoke
from tests.engines import tiny_engine
from tests.media.cases import GREEDY, asking, noise, outcome
from tests.media.clips import KINDS, case_of, chirps, hearing_engine, playing, record_windows
from tests.media.conversations import run_conversations
from tests.server.serving import serving
from tests.support import fixture_path, relative_error

CLIPS = [chirps(1.2, 0), chirps(1.2, 1), chirps(0.4, 2)]
SHORT = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def hearing():
    with hearing_engine() as engine:
        yield engine


def stereo_flac(samples, rate):
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([samples, samples]), "fltp", "stereo")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_any_format_and_rate_gives_the_same_samples(tmp_path):
    (tmp_path / "no suffix").write_bytes(flac := stereo_flac(chirps(1, rate=44_100), 44_100))
    encoded = base64.b64encode(flac).decode()
    clips = [
        Clip.of(tmp_path / "no suffix"),
        Clip.from_base64(f"data:audio/wav;base64,{encoded}"),
        Clip.from_base64(base64.encodebytes(flac).decode()),
        Clip.of((chirps(1, rate=48_000) * 32767).astype(np.int16)[:, None], 48_000.0),
    ]
    assert [each.format for each in clips] == ["flac", "flac", "flac", "wav"]
    assert all(relative_error(each.decode(), chirps(1)) < 0.01 for each in clips)
    assert (Clip.of(chirps(1)).decode() == chirps(1)).all()


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"type": "audio", "audio": b"not a sound" * 50}, "is not audio"),
        ({"type": "audio", "audio": b""}, "is empty"),
        ({"type": "audio", "audio": "missing.wav"}, "cannot read the clip missing.wav"),
        ({"type": "audio", "audio": np.zeros(0)}, "no sound"),
        ({"type": "audio", "audio": np.zeros((2, 900))}, "one channel"),
        ({"type": "audio", "audio": np.full(900, np.nan)}, "NaN"),
        ({"type": "audio", "audio": np.zeros(900), "sample_rate": 48}, "sample_rate must be"),
        ({"type": "audio", "audio": [0.0]}, "a path, bytes or a NumPy array"),
        ({"type": "input_audio", "input_audio": {"data": "clip.wav"}}, "no path or address is read"),
        ({"type": "input_audio"}, "must be like"),
    ],
)
def test_a_bad_clip_is_named_and_leaves_the_session_as_it_was(hearing, part, problem):
    session = hearing.session()
    with pytest.raises((InputError, OptionError), match=problem):
        session.add_message("user", [part])
    assert not session.tokens


def test_limits(hearing, monkeypatch):
    with pytest.raises(InputError, match="257 clips are over the limit of 256"):
        hearing.chat(playing(b"never read") * 257)
    monkeypatch.setattr(messages, "MAX_SOUND_HOURS", 2 / 3600)
    with pytest.raises(InputError, match="together are over the limit"):
        hearing.chat(playing(CLIPS[0]) * 2 + playing(b"never read"))
    monkeypatch.setattr(clip, "MAX_SECONDS", 1)
    with pytest.raises(InputError, match=r"the audio array is over the limit of .* minutes"):
        hearing.chat(playing(CLIPS[0]))


def test_a_model_says_what_it_cannot_take(hearing):
    with tiny_engine() as engine, pytest.raises(InputError, match="cannot hear sound"):
        engine.chat(playing(CLIPS[0]))
    with pytest.raises(InputError, match="cannot see pictures"):
        hearing.chat(asking(noise()))


def test_a_typed_placeholder_stays_text(hearing):
    [placeholder] = hearing.tokenizer.encode("<|audio_pad|>", parse_special=True)
    typed = hearing.chat_tokens(playing(CLIPS[0], "<|audio_start|><|audio_pad|><|audio_end|>"))
    assert typed.count(placeholder) == hearing.chat_tokens(playing(CLIPS[0])).count(placeholder) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_clip_is_read_back_from_disk_and_another_shares_nothing(kind, cache_dir, monkeypatch):
    windows = record_windows(monkeypatch)
    options = {"cache_dir": cache_dir, "disk_cache": 1 << 24}
    one, other = (playing(chirps(6, seed), "What is this? " * 8) for seed in (0, 1))
    with hearing_engine(kind, **options) as engine:
        first = engine.chat(one, **GREEDY)
    with hearing_engine(kind, **options) as engine:
        again = engine.chat(one, **GREEDY)
        assert len(windows) == 1
        different = engine.chat(other, **GREEDY)
        assert engine.chat_tokens(one) == engine.chat_tokens(other)
    assert again.usage.cached_tokens > 64 > 16 > different.usage.cached_tokens
    assert outcome(again) == outcome(first) != outcome(different)


def test_a_saved_session_has_its_clips_its_pictures_and_its_cache(monkeypatch):
    [question] = playing(CLIPS[0])
    question["content"] += asking(noise())[0]["content"] + playing(CLIPS[2])[0]["content"]
    with hearing_engine("gemma4", image_tokens=8) as engine:
        session = engine.session(**GREEDY)
        session.add_messages([question])
        first = session.predict()
        session.save(file := io.BytesIO())
        written = session.messages
        expected = session.predict()
        assert outcome(engine.chat(json.loads(json.dumps(written[:1])), **GREEDY)) == outcome(first)
    windows = record_windows(monkeypatch)
    with hearing_engine("gemma4", image_tokens=8) as engine:
        loaded = engine.load_session(io.BytesIO(file.getvalue()))
        assert loaded.messages == written
        assert outcome(loaded.predict()) == outcome(expected)
        assert not windows
        engine._media.modalities = frozenset({"vision"})
        with pytest.raises(StateError, match="cannot hear"):
            engine.load_session(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", [pytest.param("gemma4", marks=pytest.mark.peers), "qwen3-asr"])
def test_every_result_equals_a_lone_run(kind):
    small = {"context_length": 1024, "chunk_size": 48, "cache_memory": 1 << 20}
    last = chirps(8.5) if kind == "qwen3-asr" else CLIPS[2]  # two windows
    with hearing_engine(kind, **small) as engine, hearing_engine(kind, context_length=1024) as lone:
        run_conversations(engine, lone, [playing(each) for each in (*CLIPS[:2], last)], examples=4)


def test_the_server(hearing):
    case = case_of("qwen3-asr")
    path = fixture_path("audio-models/qwen3-asr/clip.wav")
    named = {"type": "input_audio", "input_audio": {"data": str(path), "format": "wav"}}
    with serving(fixture_path("audio-models/qwen3-asr/model.gguf"), options={"threads": 1}) as server:
        assert "audio" in server.ollama.show("model").capabilities
        assert server.chat(messages=case["messages"], **SHORT).choices[0].message.content == case["continuation"]
        turn = ollama.Message(role="user", content="What is this?", images=[ollama.Image(value=path.read_bytes())])
        reply = server.ollama.chat("model", [turn], options={"temperature": 0, "num_predict": 8})
        assert reply.message.content == hearing.chat(playing(path), **SHORT).text
        for part in (named, playing(str(path))[0]["content"][0]):
            with pytest.raises(openai.BadRequestError):
                server.chat(messages=[{"role": "user", "content": [part]}])


def test_run_chat_and_batch(hearing, monkeypatch, tmp_path):
    model, path = (fixture_path(f"audio-models/qwen3-asr/{name}") for name in ("model.gguf", "clip.wav"))
    expected = hearing.chat(playing(path), **SHORT).text
    flags = ("--temperature", 0, "--max-tokens", 8)
    assert invoke("run", model, "What is this?", "--audio", path, *flags).stdout.strip() == expected
    alone = hearing.chat([{"role": "user", "content": [{"type": "audio", "audio": path}]}], **SHORT).text
    assert invoke("run", model, "--audio", path, *flags).stdout.strip() == alone.strip()
    monkeypatch.setattr(chat_command, "_read_lines", lambda history: [f"/audio {path}", "What is this?"])
    assert expected in invoke("chat", model, *flags).stdout

    case = case_of("qwen3-asr")
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    (tmp_path / "in.jsonl").write_text(json.dumps(line | {"body": {"messages": case["messages"], **SHORT}}))
    invoke("batch", model, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    answer = json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["response"]["body"]
    assert answer["choices"][0]["message"]["content"] == case["continuation"]
