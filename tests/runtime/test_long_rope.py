"""LongRoPE: a text has the short factors until it passes the original context, which is 64 in this model."""

import io

import pytest

from tests.engines import computed, prompt, record_steps, started, tiny_engine
from tests.support import DEVICES, expected_logits, fixture_path, relative_error

KIND = "phi3-longrope"
GREEDY = {"temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def short_only():
    with tiny_engine(KIND, context_length=64) as engine:
        yield engine


@pytest.mark.parametrize("device", DEVICES)
def test_a_text_has_the_factors_of_its_length(device, short_only):
    tokens, expected = expected_logits(KIND)
    with tiny_engine(KIND, device=device) as engine:
        assert relative_error(engine.logits(tokens), expected) < 0.002
        assert relative_error(engine.logits(tokens[:65]), expected[:65]) < 0.002
        assert relative_error(engine.logits(tokens[:64]), short_only.logits(tokens[:64])) < 0.002
    assert relative_error(short_only.logits(tokens[:64]), expected[:64]) > 0.05


@pytest.mark.parametrize("draft", ["off", "lookup"])
def test_a_reply_that_passes_the_original_context_is_computed_once_more(draft):
    tokens = prompt(5) * 11
    with tiny_engine(KIND, draft=draft) as engine:
        steps = record_steps(engine)
        reply = started(engine, tokens, max_tokens=20, **GREEDY).predict()
        assert sum(start == 0 for step in steps for start, _ in step) == 2
        for count, token in enumerate(reply.tokens):
            assert token == engine.logits(tokens + reply.tokens[:count])[-1].argmax()


def test_short_and_long_texts_share_a_batch_and_no_pages():
    texts = [prompt(40), prompt(100)]
    with tiny_engine(KIND) as engine:
        expected = [engine.logits(text)[-1].argmax() for text in texts]
        streams = [started(engine, text, max_tokens=1, **GREEDY).stream() for text in texts]
        replies = [list(stream)[-1].reply for stream in streams]
    assert [reply.tokens[0] for reply in replies] == expected
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0]


def test_rewind_and_save_follow_the_length():
    with tiny_engine(KIND) as engine:
        session = started(engine, prompt(30), max_tokens=4, **GREEDY)
        first = session.predict()
        session.add_query_chunk(prompt(60, 1))
        session.save(grown := io.BytesIO())
        second = session.predict()
        session.save(long := io.BytesIO())
        session.rewind(30)
        assert session.predict().logprobs == first.logprobs
        assert engine.load_session(io.BytesIO(grown.getvalue())).predict().logprobs == second.logprobs
        steps = record_steps(engine)
        engine.load_session(io.BytesIO(long.getvalue())).predict(max_tokens=1)
        assert computed(steps) == 1


@pytest.mark.peers
def test_logits_on_both_sides_of_the_original_context_match_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    tokens, _ = expected_logits(KIND)
    model = AutoModelForCausalLM.from_pretrained(fixture_path(f"models/{KIND}/checkpoint"), dtype=torch.float32)
    with tiny_engine(KIND) as engine, torch.no_grad():
        for length in (20, 64, 65):
            expected = model(torch.tensor([tokens[:length]])).logits[0].numpy()
            assert relative_error(engine.logits(tokens[:length]), expected) < 0.002
