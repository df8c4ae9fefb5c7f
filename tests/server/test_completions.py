import itertools

import numpy as np
import pytest

from tests.server.serving import events
from tests.support import expected_logits

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of this endpoint


def complete(server, **fields):
    client = server.lenient if fields.get("stream") else server.client
    return client.completions.create(**{"model": "model", "prompt": "Once", "temperature": 0} | fields)


def continuation(engine, prompt, max_tokens=16):
    with engine.session(temperature=0) as session:
        session.add_query_chunk(prompt, parse_special=True)
        return session.predict(max_tokens=max_tokens).text


@pytest.mark.parametrize("prompt", ["Once", [1, 70, 80], "a<|endoftext|>b"])
def test_a_prompt_is_continued_for_16_tokens(server, engine, prompt):
    answer = complete(server, prompt=prompt)
    pieces = [chunk.choices[0].text for chunk in complete(server, prompt=prompt, stream=True)]
    assert answer.choices[0].text == "".join(pieces) == continuation(engine, prompt)
    assert answer.usage.completion_tokens == 16


@pytest.mark.parametrize("prompts", [["Once", "Twice"], [[1, 70], [1, 80, 90]]])
def test_choices_go_prompt_by_prompt(server, engine, prompts):
    answer = complete(server, prompt=prompts, n=2, max_tokens=4)
    assert [choice.text for choice in answer.choices] == [continuation(engine, p, 4) for p in prompts for _ in range(2)]


def test_echo(server, engine):
    streamed = "".join(chunk.choices[0].text for chunk in complete(server, echo=True, stream=True))
    assert complete(server, echo=True).choices[0].text == streamed == "Once" + continuation(engine, "Once")


def test_logprobs(server, script):
    script(" upon a time")
    logprobs = complete(server, logprobs=2).choices[0].logprobs
    assert "".join(logprobs.tokens) == " upon a time"
    assert logprobs.text_offset == list(itertools.accumulate(map(len, logprobs.tokens[:-1]), initial=len("Once")))
    assert [
        top[token] for top, token in zip(logprobs.top_logprobs, logprobs.tokens, strict=True)
    ] == logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_transformers_does(server, stream, max_tokens):
    tokens, logits = expected_logits("llama")
    scores = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    body = {"prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
    response = server.http.post("/v1/completions", json=body)
    pieces = [one["choices"][0]["logprobs"] for one in (events(response) if stream else [response.json()])]
    chosen, top = ([value for piece in pieces for value in piece[key]] for key in ("token_logprobs", "top_logprobs"))
    expected = [*scores[range(len(tokens) - 1), tokens[1:]], scores[-1].max()][: len(tokens) - 1 + max_tokens]
    assert (chosen[0], top[0]) == (None, None)
    assert chosen[1:] == pytest.approx(expected, abs=0.02)
    assert [max(one.values()) for one in top[1:]] == pytest.approx(scores.max(axis=1)[: len(expected)], abs=0.02)


def test_offsets_and_bytes_where_a_character_spans_tokens(server, script):
    script("é!")
    body = {"prompt": "a媽b", "echo": True, "logprobs": 0, "max_tokens": 3}
    choice = server.http.post("/v1/completions", json=body).json()["choices"][0]
    parts = [f"bytes:\\x{byte:02x}" for byte in "媽é".encode()]
    assert choice["text"] == "a媽bé!"
    assert choice["logprobs"]["tokens"][-8:] == ["a", *parts[:3], "b", *parts[3:], "!"]
    assert choice["logprobs"]["text_offset"][-8:] == [0, 1, 1, 1, 2, 3, 3, 4]
