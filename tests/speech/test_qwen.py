"""Qwen3-ASR as a speech model. The tiny one writes nonsense, so it is held to what it writes in a chat."""

from dataclasses import replace

import numpy as np
import pytest

from ovenbird import ModelError, OptionError, Session, Transcriber
from tests.media.clips import hearing_engine
from tests.server.serving import serving
from tests.speech.sounds import samples_of
from tests.support import fixture_path


@pytest.fixture(scope="module")
def engine():
    with hearing_engine() as opened:
        yield opened


@pytest.fixture(scope="module")
def clip():
    return fixture_path("audio-models/qwen3-asr/clip.wav")


def written(engine, clip, system=None, start=""):
    session = engine.session(temperature=0, max_tokens=72)
    session.add_messages([{"role": "system", "content": system}] if system else [])
    session.add_message("user", [{"type": "audio", "audio": clip}])
    session.add_query_chunk(start, parse_special=True)
    return engine.tokenizer.decode(session.predict().tokens, special=False).strip()


def test_it_is_prompted_as_transformers_prompts_it(engine, clip):
    with Transcriber(fixture_path("audio-models/qwen3-asr/model.gguf"), threads=1) as transcriber:
        assert transcriber.transcribe(clip).text == written(engine, clip)
        told = transcriber.transcribe(clip, language="de", prompt="Ofen")
    assert (told.language, told.text) == ("de", written(engine, clip, "Ofen", "language German<asr_text>"))


@pytest.mark.parametrize(
    ("answer", "language", "text"),
    [("language German<asr_text>Guten Tag.", "de", "Guten Tag."), ("language None<asr_text>", "en", "")],
)
def test_its_answer_names_the_language(engine, clip, monkeypatch, answer, language, text):
    tokens, predict = engine.tokenizer.encode(answer, parse_special=True), Session.predict
    monkeypatch.setattr(Session, "predict", lambda self, **_: replace(predict(self, max_tokens=1), tokens=tokens))
    transcript = Transcriber.from_engine(engine).transcribe(clip)
    assert (transcript.language, transcript.text) == (language, text)


def test_a_long_recording_is_cut_in_pauses_and_so_is_live_sound(engine):
    story = samples_of(fixture_path("audio/story.ogg"))[: 35 * 16_000]
    transcriber = Transcriber.from_engine(engine)
    first, second = transcriber.transcribe(story).segments
    assert 15 < first.end <= second.start < first.end + 0.5 and second.end > 34.5
    assert np.abs(story[round(first.end * 16_000) :][:800]).max() < 0.01
    live = list(transcriber.listen(np.split(story[: 7 * 16_000], 35)))
    assert [segment.end for segment in live[:2]] == pytest.approx([3.2, 6.7], abs=0.3)


@pytest.mark.peers
def test_what_it_cannot_do_is_refused(engine, clip):
    for setting in ({"translate": True}, {"word_timestamps": True}, {"beam_size": 2}):
        with pytest.raises(OptionError, match="needs a Whisper model"):
            Transcriber.from_engine(engine).transcribe(clip, **setting)
    with pytest.raises(ModelError, match="not a Whisper or Qwen3-ASR"):
        Transcriber(fixture_path("audio-models/gemma4/model.gguf"))


@pytest.mark.parametrize("role", ["model", pytest.param("speech_model", marks=pytest.mark.peers)])
def test_the_audio_route(engine, clip, role):
    path = str(fixture_path("audio-models/qwen3-asr/model.gguf"))
    models = {"model": fixture_path("vision/qwen35/model.gguf"), "alias": "other"} if role != "model" else {}
    with serving(**models | {role: path}, options={"threads": 1}) as server:
        assert server.client.audio.transcriptions.create(model="whisper-1", file=clip).text == written(engine, clip)
