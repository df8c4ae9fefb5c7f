import json

import jsonschema
import numpy as np
import pytest

from ovenbird import ContextOverflowError, Engine, InputError
from tests.engines import DEVICE, KINDS, alone, computed, prompt, record_steps, started, tiny_engine
from tests.support import SMOLLM

OPENVINO = [{"device": "openvino", "mode": mode} for mode in ("dynamic", "static", "stateful")]


@pytest.fixture(scope="module", params=[{"device": DEVICE}, *OPENVINO], ids=lambda options: "-".join(options.values()))
def engine(request):
    with tiny_engine(context_length=64, chunk_size=16, **request.param) as opened:
        yield opened


@pytest.fixture(scope="module")
def smollm():
    with Engine(SMOLLM, quantize="q8_0", device=DEVICE) as opened:
        yield opened


def test_13_tokens_and_then_27_equal_40(engine):
    settings = {"temperature": 1, "top_p": 0.9, "repeat_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 1}
    whole, session = (
        started(engine, prompt(9), **settings).predict(max_tokens=40),
        started(engine, prompt(9), **settings),
    )
    first, second = session.predict(max_tokens=13), session.predict(max_tokens=27)
    assert (first.tokens + second.tokens, first.text + second.text) == (whole.tokens, whole.text)
    assert started(engine, prompt(9), seed=2, **settings).predict(max_tokens=40).tokens != whole.tokens


def test_the_edge_of_the_context(engine):
    for length, room in [(63, 1), (64, 0)]:
        reply = started(engine, prompt(length)).predict()
        assert (len(reply.tokens), reply.finish_reason) == (room, "length")
    session = started(engine, prompt(60))
    with pytest.raises(ContextOverflowError, match=r"65 .* 64"):
        session.add_query_chunk(prompt(5))
    assert session.tokens == prompt(60) and len(session.predict().tokens) == 4


def test_sessions_that_take_turns_equal_their_runs_alone(engine):
    sessions = [started(engine, prompt(20, seed), temperature=0) for seed in range(2)]
    for session in sessions * 2:
        session.predict(max_tokens=6)
    for seed, session in enumerate(sessions):
        assert session.tokens[20:] == alone(prompt(20, seed), temperature=0).tokens


def test_every_clone_equals_a_fresh_session(engine):
    parent = started(engine, prompt(30, 4), temperature=0)
    clones = [parent.clone()]  # with its input still pending
    parent.predict(max_tokens=5)
    pages = engine.stats().used_pages
    clones.append(parent.clone())
    assert engine.stats().used_pages == pages
    clones[1].add_query_chunk([7, 8])
    clones[1].predict(max_tokens=3)
    clones.append(parent.clone())
    parent.close()
    for clone in clones:
        tokens = clone.tokens
        assert clone.predict().tokens == alone(tokens, temperature=0).tokens


def test_logprobs_are_the_model_s(engine):
    reply = started(engine, prompt(9), temperature=0.3, logit_bias={7: 9}, repeat_penalty=2, logprobs=3).predict()
    logits = engine.logits(prompt(9) + reply.tokens)[8:-1].astype(np.float64)
    for entry, row in zip(reply.logprobs, logits - np.log(np.exp(logits).sum(1, keepdims=True)), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token], abs=0.01)
        assert [other.logprob for other in entry.alternatives] == pytest.approx(sorted(row)[:-4:-1], abs=0.01)
    assert started(engine, prompt(9)).predict().logprobs is None


@pytest.mark.parametrize("kind", KINDS)
def test_rewinding_reproduces_a_sampled_reply_without_starting_over(kind):
    with tiny_engine(kind) as engine:
        session = started(engine, prompt(100), seed=None)
        first, steps = session.predict(max_tokens=200), record_steps(engine)
        session.rewind(280)
        assert session.predict(max_tokens=20).tokens == first.tokens[180:]
        assert computed(steps) < 20 + 128


def test_end_tokens():
    with tiny_engine() as engine:
        [end] = engine._model.vocabulary.end_ids
        reply = started(engine, prompt(5), logit_bias={end: 100}, ignore_eos=False).predict()
        assert (reply.tokens, reply.text, reply.finish_reason) == ([end], "", "stop")
        assert started(engine, prompt(5), logit_bias={end: 100}).predict().tokens == [end] * 12


@pytest.mark.parametrize(
    ("stop", "text"), [("he fox", "a😀한 t"), ("😀", "a"), (["zz", "x!?"], "a😀한 the fox!"), ("a", "")]
)
def test_streamed_text_equals_unstreamed_text(stop, text):
    with tiny_engine() as engine:
        session = started(engine, prompt(5), regex="a😀한 the fox!", stop=stop, max_tokens=50)
        whole, chunks = session.clone().predict(), list(session.stream())
    assert "".join(chunk.text for chunk in chunks) == whole.text == chunks[-1].reply.text == text
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_text_gets_one_bos_at_the_start():
    with tiny_engine(chat_template="{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}") as engine:
        vocabulary = engine._model.vocabulary
        vocabulary.add_bos = True
        session = engine.session(max_tokens=2, logit_bias={50: 100})
        session.add_query_chunk("one")
        session.add_query_chunk("two")
        for _ in range(2):
            session.add_message("user", "three")
            session.predict()
        assert session.tokens.index(vocabulary.bos) == 0 and session.tokens.count(vocabulary.bos) == 1
        assert session.size_in_tokens("one") == len(engine.tokenizer.encode("one"))


@pytest.mark.parametrize("ids", [[288], [-1], [1.5], 5, None, [[1]], b"bytes"])
def test_bad_ids_are_refused(ids):
    with tiny_engine() as engine, engine.session() as session:
        with pytest.raises(InputError):
            session.add_query_chunk(ids)
        with pytest.raises(InputError, match="empty"):
            session.predict()


def test_a_real_model_converses(smollm):
    with smollm.session(temperature=0, max_tokens=30) as session:
        session.add_message("user", "What is the capital of France?")
        assert "Paris" in session.predict().text
        known = len(session.tokens)
        session.add_message("user", "And of Italy?")
        reply = session.predict()
    assert "Rome" in reply.text and reply.usage.cached_tokens == known - 1


def test_100_sampled_replies_fit_a_nested_schema(smollm):
    def record(**properties):
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    pet = record(kind={"enum": ["cat", "dog"]}, age={"type": "integer", "minimum": 0, "maximum": 30})
    schema = record(name={"type": "string", "maxLength": 12}, pets={"type": "array", "items": pet, "minItems": 1})
    futures = []
    for seed in range(100):
        session = smollm.session(seed=seed, temperature=1, max_tokens=60, json_schema=schema)
        session.add_message("user", "Describe a person and their pet in JSON.")
        futures.append(session.predict_async())
    finished = [reply.text for future in futures if (reply := future.result()).finish_reason != "length"]
    for text in finished:
        jsonschema.validate(json.loads(text), schema)
    assert len(set(finished)) > 30
