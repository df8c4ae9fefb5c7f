"""Prompts that are scored share their common start, as lm-evaluation-harness's do."""

import pytest

from ovenbird.generation import prompt_scores
from tests.engines import ADAPTER, alone, computed, prompt, record_steps, started, tiny_engine

SCORED = {"prompt_logprobs": 1, "max_tokens": 1}
PROMPTS = [prompt(200) + prompt(length, seed=length) for length in (9, 5, 3, 7)]


@pytest.mark.parametrize("salt", [None, "a client"])
@pytest.mark.parametrize("together", [False, True])
def test_the_common_pages_are_computed_once_and_the_scores_are_the_same(engine, salt, together):
    steps = record_steps(engine)
    streams = (started(engine, tokens, cache_salt=salt, **SCORED).stream() for tokens in PROMPTS)
    replies = [list(stream)[-1].reply for stream in (reversed(list(streams)) if together else streams)]
    assert computed(steps) == 191 + sum(len(tokens) - 191 for tokens in PROMPTS)
    for tokens, reply in zip(PROMPTS, reversed(replies) if together else replies, strict=True):
        assert reply.prompt_logprobs == alone(tokens, **SCORED).prompt_logprobs


@pytest.mark.parametrize("kind", ["gemma3", "mamba2"])
def test_windows_and_states_share_from_the_third_prompt_on(kind):
    with tiny_engine(kind) as engine:
        *_, last = [started(engine, tokens, **SCORED).predict() for tokens in PROMPTS[:3]]
    assert last.usage.cached_tokens == 191
    assert last.prompt_logprobs == alone(PROMPTS[2], kind, **SCORED).prompt_logprobs


@pytest.mark.parametrize("other", [{"cache_salt": "another"}, {"lora": ADAPTER}, {"prompt_logprobs": 2}], ids=str)
def test_other_settings_share_no_scores(engine, other):
    started(engine, PROMPTS[0], **SCORED).predict()
    assert started(engine, PROMPTS[0], **SCORED | other).predict().usage.cached_tokens == 0


def test_a_prompt_goes_on_alone_when_the_one_that_it_waits_for_is_cancelled():
    with tiny_engine(chunk_size=64) as engine:
        first, second = (started(engine, tokens, **SCORED).stream() for tokens in PROMPTS[:2])
        steps = record_steps(engine, lambda: len(steps) == 1 and first.close())
        assert list(second)[-1].reply.prompt_logprobs == alone(PROMPTS[1], **SCORED).prompt_logprobs


def test_the_start_of_a_prompt_is_the_last_to_be_forgotten(engine, monkeypatch):
    monkeypatch.setattr(prompt_scores, "MAX_KEPT", 2 * 64)
    cached = [started(engine, tokens, **SCORED).predict().usage.cached_tokens for tokens in PROMPTS[:2]]
    assert cached == [0, 63]
