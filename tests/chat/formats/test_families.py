"""The replies of families that write more than their templates show, or lay them out in an unusual way."""

import pytest

from ovenbird.chat.reply.parser import ReplyParser
from tests.chat.styles import ASK, JSON, Model, arguments, calls, decoded, template, usual
from tests.chat.test_reply import joined
from tests.vocabulary.toys import TOOLS

OSLO = ("weather", {"city": "Oslo (Ø)", "days": 3, "flags": [True]})
NOW = ("now", {})
AS_JSON = '{"city": "Oslo (Ø)", "days": 3, "flags": [true]}'
AS_PYTHON = 'weather(city="Oslo (Ø)", days=3, flags=[True])'
AS_LLAMA = '{"name": "weather", "parameters": ' + AS_JSON + "}"

SOURCES = {
    "llama4": template(
        "\n{{ '<|python_start|>' ~ m.content ~ '<|python_end|>' if m.tool_calls else m.content }}"
        + calls('{"name": "{{ c.name }}", "parameters": ' + JSON + "}"),
        prompt="\n",
    ),
    "olmo3": usual(
        calls("{{ c.name }}(" + arguments("{{ k }}={{ v | tojson }}", ", ") + ")", "\n",
              "<function_calls>", "</function_calls>")
    ),
    "hunyuan": template(
        "\n{{ m.content.split('<answer>')[-1].replace('</answer>', '') | trim }}"
        + calls("<tool_call>{{ c.name }}\n```json\n" + JSON + "\n```</tool_call>", "\n",
                "<tool_calls>", "</tool_calls>"),
        prompt="\n{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}",
    ),
    "ernie": template(
        "\n{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n{% endif %}"
        "{% if m.content %}<response>\n{{ m.content }}\n</response>\n{% endif %}"
        + calls("\n<tool_call>\n{{ c | tojson }}\n</tool_call>\n"),
        prompt="\n<think>\n",
    ),
    "exaone4": template(
        "\n<think>\n{{ m.reasoning_content if loop.last }}\n</think>\n\n{{ m.content }}"
        + calls("<tool_call>{{ c | tojson }}</tool_call>", "\n"),
        prompt="\n<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}",
    ),
    "glm4": template("{{ m.metadata }}\n{{ m.content }}") + "{# <|observation|> <|assistant|> #}",
}  # fmt: skip
HUNYUANS_CALL = f"<tool_calls><tool_call>weather\n```json\n{AS_JSON}\n```</tool_call></tool_calls>"
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": ' + AS_JSON + "}\n</tool_call>"
REPLIES = [
    ("llama4", "[1] is a note.", "", "[1] is a note.", []),
    ("llama4", AS_LLAMA, "", "", [OSLO]),
    ("llama4", f"<|python_start|>{AS_LLAMA}<|python_end|>", "", "", [OSLO]),
    ("llama4", f"<|python_start|><|python_end|>{AS_LLAMA}{AS_LLAMA}", "", "", [OSLO, OSLO]),
    ("llama4", f"[{AS_PYTHON}, now()]", "", "", [OSLO, NOW]),
    ("llama4", f"So.<|python_start|>[{AS_PYTHON}]<|python_end|>", "", "So.", [OSLO]),
    ("olmo3", f"So.<function_calls>{AS_PYTHON}\nnow()</function_calls>", "", "So.", [OSLO, NOW]),
    ("olmo3", '<function_calls>weather(city="f("x") y")</function_calls>', "", "", [("weather", {"city": 'f("x") y'})]),
    ("hunyuan", "<think>\nHm.\n</think>\n<answer>\nNo.\n</answer>", "Hm.", "No.", []),
    ("hunyuan", "No.", "", "No.", []),
    ("hunyuan", f"<think>\nHm.\n</think>\n<answer>\n{HUNYUANS_CALL}\n</answer>", "Hm.", "", [OSLO]),
    ("ernie", "Hm.\n</think>\n<response>\nNo.\n</response>\n", "Hm.", "No.", []),
    ("ernie", f"Hm.\n</think>\n\n{HERMES_CALL}\n", "Hm.", "", [OSLO]),
    ("exaone4", "So." + HERMES_CALL.replace("\n", ""), "", "So.", [OSLO]),
    ("glm4", "\nNo.", "", "No.", []),
    ("glm4", "\nnow is a tool.", "", "now is a tool.", []),
    ("glm4", f"weather\n{AS_JSON}<|assistant|>now\n{{}}", "", "", [OSLO, NOW]),
]


@pytest.fixture(scope="module")
def speakers():
    return {family: Model(source) for family, source in SOURCES.items()}


@pytest.mark.parametrize(("family", "reply", "reasoning", "text", "made"), REPLIES)
def test_a_reply_is_read_and_no_grammar_is_in_its_way(family, reply, reasoning, text, made, speakers):
    speaker = speakers[family]
    reader = speaker.read(reply)
    assert (reader.reasoning, reader.text, decoded(reader)) == (reasoning, text, made)
    assert speaker.allows(speaker.format(), reply.partition("<|assistant|>")[0])


@pytest.mark.parametrize(("family", "reply", "reasoning", "text", "made"), [row for row in REPLIES if not row[-1]])
def test_an_answer_streams_alike_without_tools(family, reply, reasoning, text, made, speakers):
    parser = ReplyParser(speakers[family].format(tools=None))
    assert joined([*map(parser.push, reply), parser.finish()])[:2] == (text, reasoning)


@pytest.mark.parametrize(
    ("family", "reply"),
    [("llama4", AS_LLAMA), ("llama4", f"[{AS_PYTHON}]"), ("hunyuan", HUNYUANS_CALL), ("glm4", f"weather\n{AS_JSON}")],
)
def test_a_call_can_be_demanded(family, reply, speakers):
    format = speakers[family].format("required")
    assert speakers[family].allows(format, reply)
    assert not speakers[family].allows(format, "No.")


@pytest.mark.parametrize(
    ("family", "reply"),
    [("hunyuan", "<answer>\n42\n</answer>"), ("ernie", "</think>\n<response>\n42\n</response>"), ("glm4", "\n42")],
)
def test_a_constraint_describes_the_answer_within_its_markers(family, reply, speakers):
    format = speakers[family].format(tools=None)
    assert speakers[family].allows(format, reply, regex=r"\d+")
    assert speakers[family].read(reply, format).text == "42"


@pytest.mark.parametrize("family", SOURCES)
def test_no_family_is_taught_calls_that_are_not_its_own(family, speakers):
    assert "You can call" not in speakers[family].prompt([ASK], TOOLS)
