import pytest

from ovenbird import Engine, OptionError
from ovenbird.generation.speculation.drafter import Speculation
from ovenbird.generation.speculation.lookup import LookupDrafter
from tests.engines import KINDS, alone, prompt, record_steps, started, tiny_engine
from tests.support import SMOLLM, fixture_path

FEW_TOKENS = {"logit_bias": {10: 520, 11: 500}, "temperature": 10}  # the text repeats itself, though not always


def model(kind):
    return fixture_path(f"models/{kind}/model.gguf")


@pytest.mark.parametrize("kind", KINDS)
def test_lookup_changes_no_token(kind):
    settings = {"max_tokens": 100, "logprobs": 1, **FEW_TOKENS}
    with tiny_engine(kind, draft="lookup") as engine:
        chunks = list(started(engine, prompt(30), **settings).stream())
    reply, plain = chunks[-1].reply, alone(prompt(30), kind, **settings)
    assert (reply.tokens, reply.text, reply.logprobs) == (plain.tokens, plain.text, plain.logprobs)
    assert [token for chunk in chunks for token in chunk.tokens] == reply.tokens
    assert 0 < reply.usage.accepted_tokens < reply.usage.drafted_tokens


@pytest.mark.parametrize(("kind", "draft"), [("llama", "llama"), ("llama", "mamba2"), ("qwen35", "gemma3")])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_changes_no_token(kind, draft, temperature):
    settings = {"max_tokens": 40, "temperature": temperature}
    with tiny_engine(kind, draft=model(draft)) as engine:
        streams = [started(engine, prompt(30, seed), **settings).stream() for seed in range(2)]
        for seed, stream in enumerate(streams):
            reply = list(stream)[-1].reply
            assert reply.tokens == alone(prompt(30, seed), kind, **settings).tokens
            assert reply.usage.drafted_tokens > 0
            assert kind != draft or reply.usage.accepted_tokens == reply.usage.drafted_tokens


def test_right_drafts_save_steps_and_never_outrun_a_stop():
    with tiny_engine(draft="lookup") as engine:
        steps, [x] = record_steps(engine), engine.tokenizer.encode("x")
        session = started(engine, [x] * 20, logit_bias={x: 100}, max_tokens=100)
        assert session.predict().tokens == [x] * 100 and len(steps) < 20
        assert session.predict(max_tokens=6).tokens == [x] * 6
        assert session.tokens == [x] * 126
        reply = started(engine, [x] * 20, logit_bias={x: 100}, stop="x" * 7).predict()
        assert (reply.tokens, reply.text) == ([x] * 7, "")


def test_wrong_drafts_become_rare():
    speculation, drafts = Speculation(LookupDrafter()), 0
    for length in range(20, 520):
        if draft := speculation.draft([1] * length, room=100):
            speculation.learn(len(draft), accepted=0)
            drafts += 1
    assert drafts < 16 and speculation.drafted < 20


def test_lookup_follows_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 3, 4, 5, 0, 0, 1, 2, 3, 4, 5]
    assert LookupDrafter().draft(tokens, 7) == [6, 7, 8]
    assert LookupDrafter().draft([1, 2, 3, 9, 2, 3], 7) == []


def test_a_draft_with_another_vocabulary_is_refused():
    with pytest.raises(OptionError, match="vocabulary"):
        Engine(SMOLLM, quantize="q8_0", draft=model("llama"))
