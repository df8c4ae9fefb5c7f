"""Replies in one call, and what an engine tells about its model."""

import json

import numpy as np
import pytest

from ovenbird import ContextOverflowError
from tests.engines import TEMPLATE, alone, prompt, started, tiny_engine
from tests.support import expected_logits

SETTINGS = {"seed": 1, "ignore_eos": True, "max_tokens": 12}
MESSAGES = [{"role": "user", "content": "Name a bird."}]


def test_complete_is_a_session_with_raw_input(engine):
    assert engine.complete(prompt(9), **SETTINGS) == alone(prompt(9))
    assert engine.complete("Once upon", **SETTINGS).tokens == alone("Once upon").tokens
    assert engine.stats().used_pages == 0


def test_one_call_streams_and_frees_its_session(engine):
    for call, given in [(engine.chat, MESSAGES), (engine.complete, "Once upon")]:
        chunks = list(call(given, stream=True, **SETTINGS))
        assert len(chunks) == 12
        assert "".join(chunk.text for chunk in chunks) == call(given, **SETTINGS).text
        next(call(given, stream=True, **SETTINGS))
        assert (engine.stats().running, engine.stats().used_pages) == (0, 0)


def test_chat_tokens_are_the_prompt_of_any_length(engine):
    session = engine.session()
    session.add_messages(MESSAGES)
    assert engine.chat_tokens(MESSAGES) == session.tokens
    long = [{"role": "user", "content": "bird " * 600}]
    assert len(engine.chat_tokens(long)) > engine.context_length
    with pytest.raises(ContextOverflowError):
        engine.chat(long)


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_prompt_logprobs_match_transformers_in_any_chunks_and_with_a_warm_cache(kind):
    tokens, logits = expected_logits(kind)
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    with tiny_engine(kind, chunk_size=33) as engine:
        session = started(engine, tokens)
        plain = session.predict()
        session.rewind(len(tokens))
        first, *later = session.stream(prompt_logprobs=1)
        only_scored = engine.complete(tokens, prompt_logprobs=1, max_tokens=0)
    reply = later[-1].reply
    assert reply.tokens == plain.tokens and plain.prompt_logprobs is None
    assert first.prompt_logprobs == reply.prompt_logprobs == only_scored.prompt_logprobs
    assert all(chunk.prompt_logprobs is None for chunk in later)
    none, *scores = reply.prompt_logprobs
    assert none is None and [score.token for score in scores] == tokens[1:]
    assert np.allclose([score.logprob for score in scores], expected[range(len(scores)), tokens[1:]], atol=0.02)
    assert np.allclose([score.alternatives[0].logprob for score in scores], expected[:-1].max(-1), atol=0.02)


def test_a_reply_as_a_dict_is_json(engine):
    reply = engine.complete(prompt(9), logprobs=2, **SETTINGS)
    data = json.loads(json.dumps(reply.to_dict()))
    assert (data["text"], data["usage"]["completion_tokens"]) == (reply.text, 12)
    assert bytes(data["logprobs"][0]["alternatives"][1]["bytes"]) == reply.logprobs[0].alternatives[1].bytes


def test_metadata_is_the_files_and_is_read_only(engine):
    assert (engine.metadata["general.architecture"], engine.chat_template) == ("llama", TEMPLATE)
    with pytest.raises(TypeError):
        engine.metadata["general.architecture"] = "other"
