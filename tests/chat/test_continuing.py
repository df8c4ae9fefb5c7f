"""Replies that begin with the caller's words, are cut short, or run out of their budget for reasoning."""

import io
import json

import numpy as np
import pytest

from ovenbird import InputError
from ovenbird.generation.reasoning_budget import ReasoningBudget
from tests.chat.styles import model
from tests.engines import tiny_engine

ASK = {"role": "user", "content": "Name?"}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}"
    "{{ m.content | trim if trim else m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think>' if think }}{% endif %}"
)
THINK = {"think": True}


@pytest.fixture(scope="module")
def engine():
    with tiny_engine(chat_template=TEMPLATE, context_length=2048) as engine:
        yield engine


def start(engine, *messages, **settings):
    session = engine.session(seed=1, **settings)
    session.add_messages([ASK, *messages])
    return session


def begun(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize("where", ["session", "call", "message"])
def test_the_last_message_is_the_start_of_the_reply(engine, where):
    setting = {"continue_final_message": True}
    session = start(engine, begun("It is ", prefix=where == "message"), **setting if where == "session" else {})
    reply = session.predict(regex="It is Wren", **setting if where == "call" else {})
    assert reply.text == "Wren"
    assert engine.tokenizer.decode(session.tokens).endswith("<assistant>It is Wren")
    assert session.messages == [ASK, begun("It is Wren")]


def test_without_the_setting_a_new_turn_begins(engine):
    session = start(engine, begun("It is"))
    session.predict(regex="Wren", reasoning_budget=0)
    assert session.messages == [ASK, begun("It is"), begun("Wren")]


@pytest.mark.parametrize(("options", "ending"), [({}, "It is "), ({"trim": True}, "It is"), (THINK, "It is ")])
def test_the_prompt_ends_as_the_template_writes_the_message(engine, options, ending):
    session = start(engine, begun("It is ", prefix=True), template_options=options)
    assert engine.tokenizer.decode(session.tokens).endswith("<assistant>" + ending)
    reply = session.predict(max_tokens=3, ignore_eos=True)
    assert (reply.reasoning, session.messages[-1]["content"]) == ("", ending + reply.text)


def test_a_schema_covers_the_given_start_too(engine):
    schema = {"type": "object", "properties": {"name": {"enum": ["Wren", "Ada"]}}, "required": ["name"]}
    session = start(engine, begun('{"name": "W', prefix=True))
    session.predict(json_schema=schema)
    assert json.loads(session.messages[-1]["content"]) == {"name": "Wren"}


@pytest.mark.parametrize("options", [{}, THINK])
def test_reasoning_alone_is_continued_as_reasoning(engine, options):
    session = start(engine, begun("", reasoning_content="Let me", prefix=True), template_options=options)
    assert engine.tokenizer.decode(session.tokens).endswith("<assistant><think>Let me")
    reply = session.predict(max_tokens=4, ignore_eos=True)
    assert (reply.text, session.messages[-1]["reasoning_content"]) == ("", "Let me" + reply.reasoning)


def test_a_call_cannot_be_continued(engine):
    with pytest.raises(InputError, match="tool_calls, a picture or a clip cannot be continued"):
        start(engine, begun("", tool_calls=[{"function": {"name": "now"}}], prefix=True))


def test_parts_and_a_prefix_survive_saving(engine):
    parts = {"role": "user", "content": [{"type": "text", "text": "A", "lang": "en"}, {"type": "text", "text": "B"}]}
    session = start(engine, parts, begun("It", prefix=True))
    session.save(file := io.BytesIO())
    loaded = engine.load_session(io.BytesIO(file.getvalue()))
    assert loaded.messages == session.messages == [ASK, parts, begun("It", prefix=True)]
    assert loaded.predict(max_tokens=4).tokens == session.predict(max_tokens=4).tokens


def test_a_reply_cut_anywhere_and_continued_is_stored_as_the_unbroken_one():
    text = '<think> a </think>\n\nSo <t \n<tool_call>{"name": "now", "arguments": {"a": "é"}}</tool_call>'
    settings = {"tools": [{"name": "now"}], "grammar": f"root ::= {json.dumps(text)}"}
    with tiny_engine(context_length=2048) as engine:
        unbroken = start(engine, **settings)
        length = len(unbroken.predict().tokens)
        assert (unbroken.messages[-1]["content"], len(unbroken.messages[-1]["tool_calls"])) == ("So <t", 1)
        for cut in range(1, length):
            session = start(engine, **settings)
            session.predict(max_tokens=cut)
            session.predict()
            assert session.messages == unbroken.messages


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("constraint", [{}, {"regex": "Wren"}])
def test_the_answer_begins_after_the_budget(engine, budget, constraint):
    letters = {engine.tokenizer.encode(letter)[0]: 50 for letter in "aWren"}
    settings = {"template_options": THINK, "reasoning_budget": budget, "logit_bias": letters, **constraint}
    reply = start(engine, **settings).predict(max_tokens=30)
    assert engine.tokenizer.decode(reply.tokens[budget:]).startswith("</think>")
    assert reply.reasoning == engine.tokenizer.decode(reply.tokens[:budget])
    assert reply.text == constraint.get("regex", reply.text) != ""
    for cut in (budget + 1, budget + 3):
        session = start(engine, **settings)
        tokens = session.predict(max_tokens=cut).tokens + session.predict(max_tokens=30 - cut).tokens
        assert tokens == reply.tokens


@pytest.mark.parametrize(
    ("style", "opening", "closing"),
    [
        ("hermes", "<think>", "</think>"),
        ("wrapped", "", "<|/mind|>"),
        ("harmony", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_the_budget_closes_each_format_in_its_own_way_and_lets_a_character_finish(style, opening, closing):
    speaker = model(style)
    budget = ReasoningBudget(2, speaker.vocabulary, speaker.format(tools=None), None)
    for token in speaker.encode(opening + "aé"):
        budget.mask(logits := np.zeros(len(speaker.vocabulary), np.float32))
        assert not logits.any()
        budget.accept(token)
    for token in speaker.encode(closing):
        budget.mask(logits := np.zeros(len(speaker.vocabulary), np.float32))
        assert np.flatnonzero(logits == 0).tolist() == [token]
        budget.accept(token)
    budget.mask(logits := np.zeros(len(speaker.vocabulary), np.float32))
    assert not logits.any()
