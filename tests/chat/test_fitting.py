"""Any ordinary conversation fits any template: nothing raises, and nothing is lost."""

import random
import re
from pathlib import Path

import pytest

from tests.chat.styles import ASK, STYLES, Model, calls, usual
from tests.vocabulary.test_vocabulary import SOURCE_TREE
from tests.vocabulary.toys import CHATML, TOOLS

TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = calls("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")


def each(body, before=""):
    return before + "{{ tools | tojson if tools }}{% for m in messages %}" + body + "{% endfor %}"


def refuse(condition):
    return "{{ raise_exception('refused') if " + condition + " }}"


FUSSY = {
    "one system": each(refuse("m.role == 'system' and not loop.first") + TURN),
    "no system, alternating": each(refuse("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN),
    "last system only": "{{ (messages | selectattr('role', '==', 'system') | list or [{}])[-1].content }}"
    + each("{% if m.role in ('user', 'assistant') %}" + TURN + "{% endif %}"),
    "system in the last question": each(
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{% if m.role != 'system' %}" + TURN + CALLS + "{% endif %}"
    ),
    "alternating around calls": each(
        "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + refuse("m.role != ['user', 'assistant'][n.turns % 2] or not m.content")
        + "{% set n.turns = n.turns + 1 %}{% endif %}"
        + "{% for each in m.tool_calls %}" + refuse("each.id | length != 9") + "{% endfor %}"
        + "{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}",
        "{% set n = namespace(turns=0) %}",
    ),
    "one call": each(refuse("m.tool_calls | length > 1") + TURN + CALLS),
    "first call only": usual(calls("<do>{{ c | tojson }}</do>", "{% break %}")),
    "results follow calls": each(
        refuse("m.role == 'tool' and (loop.first or loop.previtem.role != 'tool' and not loop.previtem.tool_calls)")
        + TURN + CALLS
    ),
    "arguments as text": each(TURN + calls("{{ '<do>' + c.name + '<on>' + c.arguments + '</do>' }}")),
    "parts only": each("[{{ m.role }}]{% for part in m.content %}{{ part['text'] }}{% endfor %}"),
    "reasoning needed": each(refuse("m.role == 'assistant' and m.reasoning_content is undefined") + TURN + CALLS),
    "tools needed": "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    + each(TURN + CALLS),
    "question needed": refuse("'user' not in messages | map(attribute='role')") + CHATML,
}  # fmt: skip


def conversation(draw):
    """Messages in any order that a client may send, and the words that they say."""
    words = []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    def content():
        return word() if draw.random() < 0.7 else [{"type": "text", "text": word()} for _ in range(draw.randint(1, 2))]

    messages = []
    for _ in range(draw.randint(1, 6)):
        role = draw.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"])
        if role != "calls":
            messages.append({"role": role, "content": content()})
            continue
        ids = [f"call_{draw.getrandbits(96):024x}" for _ in range(draw.randint(1, 2))]
        made = [{"id": id, "function": {"name": "weather", "arguments": f'{{"city": "{word()}"}}'}} for id in ids]
        turn = {"role": "assistant", "content": draw.choice([lambda: None, content])(), "tool_calls": made}
        messages.append(turn | {"reasoning_content": draw.choice([None, "Hm"])})
        messages += [{"role": "tool", "content": content(), "tool_call_id": id} for id in ids if draw.random() < 0.9]
    if messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": content()})
    return messages, words


def check_random_conversations(source, count):
    speaker = Model(source)
    draw = random.Random(0)
    for _ in range(count):
        messages, words = conversation(draw)
        prompt = speaker.prompt(messages, draw.choice([None, TOOLS]))
        assert set(re.findall(r"w\d+w", prompt)) == set(words), (messages, prompt)


@pytest.mark.parametrize("name", [*FUSSY, "harmony", "llama3", "tagged"])
def test_every_word_of_any_conversation_reaches_the_model(name):
    check_random_conversations(FUSSY.get(name) or STYLES[name], 60)


# These need variables or parts of their own, or are for speech.
_SPECIAL = re.compile("tts|ASR|translategemma|firefunction")
REAL = sorted(Path(SOURCE_TREE).glob("models/templates/*.jinja")) if SOURCE_TREE else []
REAL = [path for path in REAL if not _SPECIAL.search(path.name)]


@pytest.mark.peers
@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_and_so_with_real_templates(path):
    check_random_conversations(path.read_text(encoding="utf-8"), 60)


def say(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("one system", say(("system", "A"), ("developer", "B"), ("user", "C")), "[system]A\n\nB[user]C"),
        ("last system only", say(("system", "A"), ("developer", "B"), ("user", "C")), "A\n\nB[user]C"),
        ("one system", say(("user", "A"), ("assistant", "B"), ("system", "C"), ("user", "D")),
         "[user]A[assistant]B[user]C\n\nD"),
        ("no system, alternating", say(("system", "A"), ("user", "B")), "[user]A\n\nB"),
        ("alternating around calls", say(("user", "A"), ("user", "B")), "[user]A\n\nB"),
        ("no system, alternating", say(("assistant", "A"), ("user", "B")), "[user][assistant]A[user]B"),
        ("one call", say(("system", "A"), ("system", "B"), ("user", "C"), ("user", "D")),
         "[system]A[system]B[user]C[user]D"),
    ],
)  # fmt: skip
def test_only_what_a_template_cannot_take_is_changed(name, messages, expected):
    assert Model(FUSSY[name]).prompt(messages) == expected


def test_a_tool_keeps_the_order_of_its_keys_when_it_is_completed():
    source = "{% for t in tools or [] %}{{ '' + t.function.description }}{% endfor %}" + each(TURN + CALLS)
    properties = {"a": {"type": "string", "description": "A"}, "b": {"type": "string"}}
    prompt = Model(source).prompt([ASK], [{"name": "f", "parameters": {"properties": properties}}])
    assert '"a": {"type": "string", "description": "A"}, "b": {"type": "string", "description": ""}' in prompt


def test_a_user_may_speak_after_results():
    call = {"id": "abcdefghi", "function": {"name": "now"}}
    messages = [ASK, {"role": "assistant", "tool_calls": [call]}, *say(("tool", "noon"), ("user", "Thanks"))]
    expected = "[user]Rain?[TOOL_CALLS]now[ARGS]{}[tool]noon[assistant] [user]Thanks"
    assert Model(FUSSY["alternating around calls"]).prompt(messages) == expected


def test_parts_go_to_a_template_that_takes_them_and_are_lines_for_any_other():
    parts = [{"type": "text", "text": "Summarise the file", "language": "en"}, {"type": "text", "text": "Bees"}]
    messages = [{"role": "user", "content": parts}]
    takes = each(
        "{{ m.content if m.content is string }}"
        "{% for p in m.content if p.text %}({{ p.language }}){{ p.text }}{% endfor %}"
    )
    assert Model(takes).prompt(messages) == "(en)Summarise the file()Bees"
    assert Model(each(TURN)).prompt(messages) == "[user]Summarise the file\nBees"
