"""A conversation that outgrows the context keeps its task, and is cut in the same place for many turns."""

import random

import pytest

from ovenbird import ContextOverflowError, Settings
from ovenbird.base.tokens import common_prefix
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.chat.template.chat_template import ChatTemplate
from tests.engines import tiny_engine
from tests.vocabulary.toys import CHATML, TOOL_TEMPLATES, TOOLS, TOY

SYSTEM = {"role": "system", "content": "You are an agent. " * 10}
TASK = {"role": "user", "content": "Mend the build."}
THINKER = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def step(number, size=40, calls=1, **more):
    """An assistant's calls, and their results."""
    ids = [f"call_{number}_{index}" for index in range(calls)]
    made = [{"id": id, "function": {"name": "weather", "arguments": {"city": id}}} for id in ids]
    return [say("assistant", "", tool_calls=made, **more), *(say("tool", "x" * size, tool_call_id=id) for id in ids)]


class Server:
    """Answers each request from nothing, and counts the tokens that a cache of the last prompt would not have."""

    def __init__(self, context, source=TOOL_TEMPLATES["hermes"], **settings):
        self.template = ChatTemplate(source, TOY, "toy")
        self.editor = ConversationEditor(self.template, TOY, context, "context_length")
        self.settings = Settings().updated({"overflow": "drop_oldest", **settings})
        self.cached = []
        self.computed = 0

    def ask(self, messages):
        added = self.editor.add_messages(Conversation(), messages, self.settings)
        conversation = self.editor.ready(added, self.settings)
        self.computed += len(conversation.tokens) - common_prefix(self.cached, conversation.tokens)
        self.cached = conversation.tokens
        kept = [message for index, message in enumerate(messages) if index not in conversation.dropped]
        assert [message.text for message in conversation.messages] == [message["content"] for message in kept]
        return kept


def assert_calls_have_results(messages):
    calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in messages if message["role"] == "tool"]


@pytest.mark.parametrize(("max_tokens", "stride"), [(None, 9), pytest.param(16, 1, marks=pytest.mark.peers)])
def test_an_agent_at_four_times_the_context_computes_little_twice(max_tokens, stride, monkeypatch):
    rng = random.Random(0)
    steps = [step(number, rng.choice([5, 20, 60, 300]), calls=rng.choice([1, 1, 2])) for number in range(200)]
    steps[120] += [say("assistant", "Done."), say("user", "Now the tests.")]
    whole = [SYSTEM, TASK, *(message for each in steps for message in each)]
    new_tokens = len(Server(1).template.render(whole))
    server = Server(new_tokens // 4, tools=TOOLS, max_tokens=max_tokens)
    server.ask(whole)

    renders = []
    render = server.template.render
    monkeypatch.setattr(server.template, "render", lambda *given, **more: renders.append(1) or render(*given, **more))
    server.computed = 0
    messages = [SYSTEM, TASK]
    for number, each in enumerate(steps):
        messages += each
        if number % stride:
            continue
        renders.clear()
        kept = server.ask(messages)
        assert len(renders) <= 7
        assert kept[:2] == [SYSTEM, TASK] and kept[-len(each) :] == each
        assert (say("user", "Now the tests.") in kept) == (number >= 120)
        assert_calls_have_results(kept)
        assert number < 50 or len(server.cached) > new_tokens // 4 // 5
    assert server.computed < 2 * new_tokens


@pytest.mark.parametrize("source", [CHATML, THINKER], ids=["dropped", "shown"])
def test_the_cut_stays_put_whatever_the_template_makes_of_reasoning(source):
    server = Server(2000, source)
    messages = [SYSTEM]
    oldest = []
    for number in range(60):
        messages.append(say("user", f"Question {number}"))
        kept = server.ask(messages)
        assert kept == [SYSTEM, *messages[-len(kept) + 1 :]] and kept[1]["role"] == "user"
        oldest.append(kept[1]["content"])
        messages.append(say("assistant", "Answer " * 5, reasoning_content="Hm. " * 30))
    assert all(oldest.count(question) >= 4 for question in set(oldest) - {oldest[-1]})
    assert len(set(oldest)) > 2


def test_a_session_and_requests_that_stand_alone_keep_the_same_messages():
    server = Server(1500, tools=TOOLS)
    conversation = server.editor.add_messages(Conversation(), [SYSTEM, TASK], server.settings)
    messages = [SYSTEM, TASK]
    for number in range(40):
        added = step(number) + [say("assistant", "Done."), say("user", f"Task {number}")] * (number % 7 == 6)
        messages += added
        conversation = server.editor.add_messages(conversation, added, server.settings)
        conversation = server.editor.ready(conversation, server.settings)
        server.ask(messages)
        assert conversation.tokens == server.cached
    assert len(conversation.dropped) > 60


def test_nothing_goes_while_all_fits():
    messages = [SYSTEM, TASK, *step(0), *step(1), *step(2)]
    length = len(Server(1).template.render(messages))
    assert Server(length + 8, max_tokens=8).ask(messages) == messages
    assert len(Server(length + 7, max_tokens=8).ask(messages)) < len(messages)


def test_a_long_document_outlasts_the_small_talk_before_it():
    talk = [say(role, "Hello there") for role in ("user", "assistant") * 10]
    about = [say("user", "d" * 600), say("assistant", "I see."), say("user", "And so?")]
    assert Server(1000, CHATML).ask(talk + about)[-3:] == about


def test_the_newest_system_message_stays_too():
    late = [say("system", "Speak French."), say("system", "Speak German.")]
    talk = [say(role, "Hello there") for role in ("user", "assistant") * 10]
    kept = Server(600, CHATML).ask([SYSTEM, *talk, late[0], *talk, late[1], *talk, *talk, TASK])
    assert kept[:2] == [SYSTEM, late[1]] and late[0] not in kept


def test_a_remark_between_a_call_and_its_result_does_not_part_them():
    messages = [TASK]
    for number in range(12):
        call, result = step(number)
        messages += [call, say("user", "Hurry."), result]
        assert_calls_have_results(Server(700).ask(messages))


def test_the_first_task_gives_way_to_a_question_that_needs_its_room():
    messages = [say("user", "t" * 400), *step(0), say("assistant", "Done."), say("user", "q" * 800)]
    assert Server(1000).ask(messages) == messages[-1:]


@pytest.mark.parametrize("last", [step(9, size=2000), [say("user", "q" * 2000)]], ids=["result", "question"])
def test_what_cannot_fit_alone_is_an_error_with_both_counts(last):
    with pytest.raises(ContextOverflowError, match=r"needs 2\d\d\d tokens and the context holds 1000") as caught:
        Server(1000).ask([SYSTEM, TASK, *step(0), *last])
    assert 2000 < caught.value.tokens < 2500 and caught.value.context_length == 1000


def test_a_huge_history_is_not_encoded_whole(monkeypatch):
    messages = [say(role, "We planted trees. " * 1000) for role in ("user", "assistant") * 500] + [TASK]
    lengths = []
    encode = TOY.encode_where
    monkeypatch.setattr(TOY, "encode_where", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest))
    assert Server(1000, CHATML).ask(messages) == [TASK]
    assert sum(lengths) < 600_000


def test_a_message_to_continue_stays_open():
    talk = [say(role, "Hello there") for role in ("user", "assistant") * 20]
    with tiny_engine(context_length=200) as engine, engine.session(overflow="drop_oldest") as session:
        session.add_messages([*talk, TASK, say("assistant", "First", prefix=True)])
        session.predict(max_tokens=0)
        assert engine.tokenizer.decode(session.tokens).endswith("<assistant>First")


def test_the_caller_gets_what_was_dropped():
    messages = [say("system", "Be brief."), TASK, *(message for number in range(12) for message in step(number, 10))]
    with tiny_engine() as engine:
        reply = engine.chat(messages, overflow="drop_oldest", max_tokens=100)
    assert reply.dropped_indices == list(range(2, 2 + reply.dropped_messages)) and reply.dropped_messages > 10
    assert reply.dropped[1::2] == messages[3 : 2 + reply.dropped_messages : 2]


def test_a_session_that_starts_afresh_forgets_its_cut():
    with tiny_engine() as engine, engine.session(overflow="drop_oldest") as session:
        session.add_messages([say(role, "Hello there") for role in ("user", "assistant") * 30])
        session.rewind(0)
        session.add_messages([TASK, *(message for number in range(8) for message in step(number, 10))])
        session.add_messages([say("assistant", "Done."), say("user", "More. " * 60)])
        assert session.messages[0] == TASK
