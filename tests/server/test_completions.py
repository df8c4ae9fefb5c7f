import itertools

import pytest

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
