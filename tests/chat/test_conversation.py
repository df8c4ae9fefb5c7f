"""Messages and tokens stay in step through replies, rewinds and a full context."""

import pytest

from ovenbird import ContextOverflowError, InputError, StateError, TemplateError
from tests.engines import TEMPLATE, computed, record_steps, tiny_engine

OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the user's name?"}]
THINKING = (  # as Qwen's does, it opens a turn with a tag that it leaves out of earlier turns
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if think %}<think>{% endif %}{% endif %}"
)


def say(session, text, **settings):
    return session.predict(regex=text, **settings)


def contents(session):
    return [message["content"] for message in session.messages]


def conversation(engine):
    session = engine.session(temperature=0)
    session.add_messages(OPENING)
    say(session, "It is Wren")
    session.add_message("user", "And yours?")
    say(session, "Ovenbird")
    return session


def test_a_reply_becomes_a_turn_and_the_next_computes_only_what_is_new(engine):
    session = engine.session()
    session.add_messages(OPENING)
    before, reply = session.tokens, say(session, "It is Wren")
    assert session.tokens == before + reply.tokens and reply.usage.prompt_tokens == len(before)
    assert session.messages == [*OPENING, {"role": "assistant", "content": "It is Wren"}]
    known, steps = len(session.tokens), record_steps(engine)
    session.add_message("user", "Thanks")
    usage = session.predict(max_tokens=1).usage
    assert usage.cached_tokens == known - 1 == usage.prompt_tokens - computed(steps)


def test_a_stop_string_stays_in_the_tokens_but_not_in_the_message(engine):
    session = engine.session()
    session.add_messages(OPENING)
    assert say(session, "one;two", stop=";").finish_reason == "stop"
    assert contents(session)[-1] == "one" and engine.tokenizer.decode(session.tokens).endswith("one;")


def test_a_cut_reply_goes_on_under_its_constraint_and_stays_one_message(engine):
    session = engine.session(regex="abc[0-9]{8}é😀z")
    session.add_messages(OPENING)
    whole, pieces = session.clone().predict(), []
    while not pieces or pieces[-1].finish_reason == "length":
        pieces.append(session.predict(max_tokens=1))
    assert "".join(piece.text for piece in pieces) == whole.text == contents(session)[2]
    assert len(session.messages) == 3


def test_raw_input_after_a_message_starts_the_reply(engine):
    session = engine.session()
    session.add_messages(OPENING)
    session.add_query_chunk("It is ")
    assert say(session, "Wren").text == "Wren"
    assert contents(session)[-1] == "It is Wren"


def test_raw_input_before_a_message_stays_before_it(engine):
    session = engine.session()
    session.add_query_chunk("Notes. ")
    session.add_message("user", "Hi")
    session.add_message("assistant", "Hello")
    assert engine.tokenizer.decode(session.tokens, special=False) == "Notes. <user>Hi\n<assistant>Hello\n"


def test_rewinding_to_any_length_keeps_what_the_tokens_spell(engine):
    whole = conversation(engine)
    for length in range(len(whole.tokens) + 1):
        session = whole.clone()
        session.rewind(length)
        assert session.tokens == whole.tokens[:length]
        turns = engine.tokenizer.decode(session.tokens, special=False).split("\n")
        assert contents(session) == [text for turn in turns if (text := turn.partition(">")[2])], length
        fresh = engine.session()
        fresh.add_messages([*session.messages, {"role": "user", "content": "Next"}])
        session.add_message("user", "Next")
        assert session.tokens == fresh.tokens


def test_rewinding_to_a_prompt_writes_its_reply_again(engine):
    session = engine.session(max_tokens=9, ignore_eos=True)
    session.add_messages(OPENING)
    first, messages = session.predict(), session.messages
    session.add_message("user", "More")
    session.predict()
    session.rewind(first.usage.prompt_tokens)
    assert session.predict().tokens == first.tokens and session.messages == messages


@pytest.mark.parametrize("length", [-1, 10_000, 1.0, None])
def test_rewind_refuses_other_lengths(engine, length):
    with pytest.raises(InputError, match="from 0 to"):
        conversation(engine).rewind(length)


def test_undo_takes_back_one_exchange(engine):
    session = conversation(engine)
    session.undo()
    assert contents(session) == ["Be brief.", "What is the user's name?", "It is Wren"]
    session.undo()
    with pytest.raises(StateError, match="no user message"):
        session.undo()
    assert contents(session) == ["Be brief."]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
def test_a_template_that_rewrites_earlier_turns(kind):
    settings = {"template_options": {"think": True}, "seed": 3, "ignore_eos": True, "logprobs": 0}
    with tiny_engine(kind, chat_template=THINKING) as engine, tiny_engine(kind, chat_template=THINKING) as cold:
        session, steps = engine.session(), record_steps(engine)
        session.add_messages(OPENING)
        first = session.predict(max_tokens=150, **settings)
        assert first.reasoning and first.usage.reasoning_tokens == 150 and not first.text
        session.add_message("user", "Go on")
        expected = cold.chat(session.messages, max_tokens=5, **settings)
        steps.clear()
        second = session.predict(max_tokens=5, **settings)
        assert second.logprobs == expected.logprobs
        assert first.usage.prompt_tokens - 8 <= second.usage.cached_tokens < first.usage.prompt_tokens
        assert computed(steps) == second.usage.prompt_tokens - second.usage.cached_tokens + 4


def test_a_tool_call_and_its_result_join_the_conversation():
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": city | {"additionalProperties": False}}}
    ]
    with tiny_engine(context_length=2048) as engine, engine.session(tools=tools, parallel_tool_calls=False) as session:
        session.add_message("user", "Rain?")
        chunks = list(session.stream(tool_choice="required"))
        [call], deltas = chunks[-1].reply.tool_calls, [delta for chunk in chunks for delta in chunk.tool_calls]
        assert (chunks[-1].reply.finish_reason, call.name) == ("tool_calls", "weather")
        assert "Oslo" in call.arguments == "".join(delta.arguments for delta in deltas)
        session.add_message("tool", "Snow", tool_call_id=call.id)
        assert session.messages[1]["tool_calls"][0]["id"] == call.id
        assert "Snow" in engine.tokenizer.decode(session.tokens).rpartition("Oslo")[2]


def test_a_refused_message_leaves_the_session_as_it_was():
    strict = "{% if messages[-1].content == 'no' or messages | length < 2 %}{{ raise_exception('No') }}{% endif %}"
    with tiny_engine(chat_template=strict + TEMPLATE, context_length=100) as engine, engine.session() as session:
        session.add_message(**OPENING[0])  # alone it cannot be rendered yet, which is no error
        session.add_message(**OPENING[1])
        before = session.tokens
        for error, content in [(TemplateError, "no"), (ContextOverflowError, "x" * 100), (InputError, 5)]:
            with pytest.raises(error):
                session.add_message("user", content)
            assert (session.tokens, session.messages) == (before, OPENING)


def test_drop_oldest_drops_whole_turns_after_the_system_message_and_says_so(caplog):
    with tiny_engine(context_length=200) as engine, engine.session(overflow="drop_oldest") as session:
        session.add_message(**OPENING[0])
        dropped = 0
        for turn in range(12):
            session.add_message("user", f"Question {turn}")
            reply = say(session, f"Answer {turn}")
            dropped += reply.dropped_messages
            assert reply.finish_reason == "stop"
            kept = [f"{kind} {n}" for n in range(dropped // 2, turn + 1) for kind in ("Question", "Answer")]
            assert contents(session) == ["Be brief.", *kept]
        assert dropped and "were dropped" in caplog.text
        with pytest.raises(ContextOverflowError):
            session.add_message("user", "x" * 200)
        assert contents(session) == ["Be brief.", *kept]


@pytest.mark.parametrize("text", ["We planted trees. " * 100_000, "ab" * 1_000_000], ids=["prose", "one word"])
def test_a_huge_text_is_refused_from_its_start(text, monkeypatch):
    huge, short = {"role": "user", "content": text}, {"role": "user", "content": "Hello"}
    with tiny_engine() as engine:
        vocabulary, lengths = engine._model.vocabulary, []
        encode = vocabulary.encode_where
        monkeypatch.setattr(
            vocabulary, "encode_where", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
        )
        for add in (
            lambda: engine.session().add_query_chunk(text),
            lambda: engine.chat([huge, short]),
            lambda: engine.chat([short, huge], overflow="drop_oldest"),
            lambda: engine.embed([text]),
        ):
            lengths.clear()
            with pytest.raises(ContextOverflowError, match=r"about \d{6,7} tokens .* 512"):
                add()
            assert sum(lengths) < 100_000


def test_a_huge_turn_can_still_be_dropped():
    messages = [{"role": "user", "content": text} for text in ("We planted trees. " * 4000, "Hello")]
    with tiny_engine() as engine:
        assert engine.chat(messages, overflow="drop_oldest", max_tokens=1).dropped_messages == 1


@pytest.mark.parametrize(
    ("messages", "what"),
    [
        ([{"role": "user", "content": [{"type": "text", "text": 1}] * 700_000}], "700,000 parts"),
        ([{"role": "user", "content": [{"type": "image", "image": b"damaged"}]}] * 257, "257 pictures"),
        ([{"role": "nobody"}] * 70_000, "70,000 messages"),
    ],
)
def test_messages_are_counted_before_any_is_read(messages, what):
    with tiny_engine() as engine, pytest.raises(InputError, match=f"{what}.* over the limit"):
        engine.chat(messages)


@pytest.mark.parametrize(
    ("before_turn", "before_all", "added"), [("{{ bos_token }}", "", 1), ("", "{{ bos_token }}", 0)]
)
def test_after_raw_text_a_bos_stays_only_if_it_opens_every_turn(before_turn, before_all, added):
    template = before_all + TEMPLATE.replace("<{{ m.role }}>", before_turn + "<{{ m.role }}>")
    with tiny_engine(chat_template=template) as engine, engine.session() as session:
        session.add_query_chunk([engine.tokenizer.bos_id, 50])
        session.add_message("user", "Hello")
        assert session.tokens[2:].count(engine.tokenizer.bos_id) == added
