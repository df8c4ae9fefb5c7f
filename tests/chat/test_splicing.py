"""A conversation that grows message by message has the tokens of one rendered whole, at a cost that does not grow."""

import random

import pytest

from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import Editor
from ovenbird.chat.template import sandbox
from ovenbird.settings import Settings
from tests.chat.styles import STYLES, Model
from tests.chat.test_fitting import CALLS, FUSSY, REAL, TURN, conversation, each
from tests.vocabulary.toys import CHATML, TOOLS

LAST_QUESTION = "{% set n = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set n.last = loop.index %}{% endif %}{% endfor %}"  # noqa: E501
TEMPLATES = {
    "tagged": STYLES["tagged"],
    "system in the last question": FUSSY["system in the last question"],
    "drops old reasoning": each("{{ m.reasoning_content if loop.index > n.last }}" + TURN + CALLS, LAST_QUESTION),
    "counts turns": each("{{ loop.index }}" + TURN + CALLS),
    "counts calls": each(
        TURN + "{% for c in m.tool_calls %}{% set n.calls = n.calls + 1 %}{{ c.id }}{{ n.calls }}{% endfor %}",
        "{% set n = namespace(calls=0) %}",
    ),
}


def grow(source, steps):
    speaker = Model(source)
    editor = Editor(speaker.template, speaker.vocabulary, 1 << 20, "context_length")
    settings = Settings().updated({"tools": TOOLS})
    grown = Conversation()
    draw = random.Random(1)
    for _ in range(steps):
        added = [message for message in conversation(draw)[0] if message["role"] not in ("system", "developer")]
        opening = [] if grown.messages else [{"role": "system", "content": "Be brief."}]
        grown = editor.add_messages(grown, [*opening, {"role": "user", "content": "Go"}, *added], settings)
        assert grown.tokens == editor.render(grown, grown.messages)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_are_those_of_the_whole(name):
    grow(TEMPLATES[name], 16)


@pytest.mark.peers
@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_and_so_with_real_templates(path):
    grow(path.read_text(encoding="utf-8"), 16)


def test_a_late_turn_renders_no_more_messages_than_an_early_one(monkeypatch):
    rendered = []
    run = sandbox.run_template

    def counting(template, variables, **keywords):
        rendered[-1] += len(variables["messages"])
        return run(template, variables, **keywords)

    monkeypatch.setattr(sandbox, "run_template", counting)
    speaker = Model(CHATML)
    editor = Editor(speaker.template, speaker.vocabulary, 1 << 20, "context_length")
    grown = Conversation()
    for _ in range(100):
        rendered.append(0)
        grown = editor.add_messages(grown, [{"role": "user", "content": "Hi"}], Settings())
        grown = editor.add_tokens(grown, speaker.encode("Hello"), Settings())
    assert rendered[-1] == rendered[20] < 20
