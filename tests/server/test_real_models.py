"""The official client against one server with SmolLM2, MiniLM and Whisper."""

import json
from functools import partial

import numpy as np
import openai
import pytest

from tests.server.serving import WEATHER, in_process
from tests.speech.sounds import JFK, encoded, samples_of, words
from tests.support import SMOLLM, fixture_path

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:deprecated")]

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server():
    with in_process(SMOLLM, "--embedding-model", MINILM, "--speech-model", WHISPER) as server:
        yield server


@pytest.fixture(scope="module")
def speech():
    return fixture_path("audio/jfk.flac")


def test_models(server):
    assert [model.id for model in server.client.models.list()] == [SMOLLM, MINILM, WHISPER]
    assert server.client.models.retrieve(MINILM).id == MINILM
    with pytest.raises(openai.BadRequestError, match="not a model for chat"):
        server.chat(model=WHISPER)


def test_chat(server):
    ask = {"model": SMOLLM, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 30}
    choice = server.chat(**ask).choices[0]
    assert "Paris" in choice.message.content
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in server.chat(**ask, stream=True))
        == choice.message.content
    )


def test_a_tool_call(server):
    question = [{"role": "user", "content": "What is the weather in Lima?"}]
    tools = [{"type": "function", "function": WEATHER}]
    answer = server.chat(
        model=SMOLLM, messages=question, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=60
    )
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("weather", ["city"])


def test_completions(server):
    ask = {"model": SMOLLM, "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    streamed = "".join(chunk.choices[0].text for chunk in server.lenient.completions.create(**ask, stream=True))
    assert server.client.completions.create(**ask).choices[0].text == streamed == " 5, 6,"


def test_responses(server):
    ask = {"model": SMOLLM, "input": QUESTION, "temperature": 0, "max_output_tokens": 30}
    text = server.client.responses.create(**ask).output_text
    events = server.client.responses.create(**ask, stream=True)
    assert "Paris" in text
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text


def test_embeddings(server):
    texts = ["A cat sleeps on the sofa.", "A kitten is napping on a couch.", "Bond yields rose on Tuesday."]
    packed = server.lenient.embeddings.create(model="text-embedding-3-small", input=texts)
    plain = server.client.embeddings.create(model=MINILM, input=texts, encoding_format="float")
    cat, kitten, bonds = vectors = np.array([item.embedding for item in packed.data])
    np.testing.assert_allclose([item.embedding for item in plain.data], vectors, atol=1e-6)
    assert (packed.model, len(cat)) == (MINILM, 384)
    assert cat @ kitten > 0.5 > 0.2 > cat @ bonds


def test_transcription_formats(server, speech):
    def transcribe(**fields):
        return server.client.audio.transcriptions.create(model="whisper-1", file=speech, **fields)

    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert words(transcribe().text) == words(transcribe(response_format="text")) == words(verbose.text) == JFK
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(11, abs=0.1))
    assert transcribe(response_format="srt", language="en").startswith("1\n00:00:0")
    assert transcribe(response_format="vtt").startswith("WEBVTT\n")
    assert words(server.client.audio.translations.create(model=WHISPER, file=speech).text) == JFK


def test_word_timestamps_beams_and_wrapped_subtitles(server, speech):
    create = partial(server.client.audio.transcriptions.create, model=WHISPER, file=speech)
    searched = {"beam_size": 2, "vad_filter": True}
    verbose = create(response_format="verbose_json", timestamp_granularities=["word"], extra_body=searched)
    assert " ".join(words(word.word) for word in verbose.words) == JFK
    assert verbose.words[5].start == pytest.approx(3.3, abs=0.6)
    assert max(map(len, create(response_format="srt").splitlines())) <= 42


def test_a_streamed_transcription_of_a_large_upload(server, speech):
    recording = (
        "twice.wav",
        encoded(np.concatenate([samples_of(speech), np.zeros(400_000, "f"), samples_of(speech)]), "wav"),
    )
    *deltas, done = server.client.audio.transcriptions.create(model=WHISPER, file=recording, stream=True)
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.text
    assert words(done.text) == f"{JFK} {JFK}"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": ("notes.mp3", b"not sound")}, "file"),
        ({"file": ("empty.wav", b""), "stream": True}, "file"),
        ({"language": "klingon"}, "language"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities[0]"),
        ({"extra_body": {"beam_size": 99}}, "beam_size"),
        ({"response_format": "srt", "stream": True}, "response_format"),
    ],
)
def test_bad_transcription_requests(server, speech, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.audio.transcriptions.create(**{"model": WHISPER, "file": speech} | fields)
    assert refusal.value.param == param


def test_a_path_is_not_an_upload(server, speech):
    response = server.http.post("/v1/audio/transcriptions", data={"file": str(speech)})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "file")
