"""A call that an answer only quotes is text, to the reader and to the grammar alike."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird.chat.formats.quotations import FENCES, PLAIN_LINE
from tests.chat.styles import NO_TEXT_BESIDE_CALLS, STYLES, decoded, model

NOW = ("now", {})
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
QUOTED = [
    "Write this:\n```xml\n{}\n```\nThat is all.",
    "Like so: ```\n{}```",
    "1. First\n   ```\n   {}\n   ```",
    "> ~~~\n> {}\n> ~~~",
    "````markdown\n```\n```\n{}\n````",
    "```markdown\n```json\n{}\n```\n```",
    '```\nprint("```")\n{}\n```',
    "```\r\n{}\r\n```",
    "```\n{}",
    "It is `{}`.",
    "It is ``a ` {}``.",
    "It is ```{}```.",
]
BEFORE_A_CALL = [
    "I will run `ls`.",
    "```sh\nls\n```\n",
    "```sh\nls\n```",
    "```sh\nls```\n",
    "A lone ` is harmless.\n",
    "Type ``` and then the code.\n",
    "``a ` b`` and ```c```",
    "~~old~~ ~/notes\n",
]


@pytest.mark.parametrize("frame", QUOTED)
def test_a_quoted_call_is_text(frame):
    speaker = model("hermes")
    reply = frame.format(CALL)
    assert speaker.read(reply).whole == (reply, "", ())
    assert speaker.allows(speaker.format(), frame.format("<tool_call>"))


@pytest.mark.parametrize("text", BEFORE_A_CALL)
def test_a_call_after_a_quotation_is_a_call(text):
    speaker = model("hermes")
    assert decoded(speaker.read(text + CALL)) == [NOW]
    assert speaker.allows(speaker.format(), text + CALL)
    assert not speaker.allows(speaker.format(), text + "<tool_call> is a tag")


@pytest.mark.parametrize("style", [style for style in STYLES if style not in NO_TEXT_BESIDE_CALLS])
def test_every_style_can_quote_a_call_and_then_make_one(style):
    speaker = model(style)
    call = speaker.says("", [("weather", {"city": "Oslo", "days": 3})]).removeprefix("<|/mind|>")
    answer = f"So:\n```\n{call}\n```\nIt begins with `{speaker.format().calls[0].trigger}`."
    reply = speaker.says(answer, [NOW], "An open ``` \n")
    reader = speaker.read(reply)
    assert (reader.text, decoded(reader)) == (answer, [NOW])
    assert speaker.allows(speaker.format(), reply)


@pytest.mark.parametrize("style", ["harmony", "wrapped"])
def test_a_quotation_ends_with_its_message(style):
    reply = model(style).says("```\nnever closed", [NOW])
    assert decoded(model(style).read(reply)) == [NOW]
    assert not model(style).allows(model(style).format(), reply.replace("{}", "{]"))


def test_each_line_is_of_exactly_one_kind():
    kinds = [re.compile(pattern) for pattern in (PLAIN_LINE, *(fence.opener for fence in FENCES))]
    for parts in itertools.product(["", "`", "```", "~", "~~~", " ", "a", ">"], repeat=5):
        line = "".join(parts)
        assert sum(bool(kind.fullmatch(line)) for kind in kinds) == 1, line
        assert all(
            bool(re.fullmatch(each.closer, line)) != bool(re.fullmatch(each.inside, line)) for each in FENCES[::4]
        )


@settings(max_examples=80)
@given(st.lists(st.sampled_from(["`", "``", "```", "~~~", "\n", "\n", " ", "a", ">"]), max_size=12).map("".join))
def test_the_reader_and_the_grammar_agree(text):
    speaker = model("hermes")
    is_call = bool(speaker.read(text + CALL).tool_calls)
    assert speaker.allows(speaker.format(), text + "<tool_call>!") != is_call
