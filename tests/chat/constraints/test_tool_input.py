"""A custom tool's input follows its grammar, however the model's format writes a string."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from ovenbird import OptionError
from ovenbird.chat.constraints.schema import Origin
from ovenbird.chat.constraints.tool_input import follows
from ovenbird.chat.tools import InputFormat
from tests.chat.constraints.test_calls import sample
from tests.chat.styles import ASK, STYLES, decoded, model

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?   // a patch
edit: "FILE " /(.+)/ LF line* -> edit
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = """
?start: term (("+" | "-") term)*
term: INT
    | "(" start ")"
%import common (INT, WS_INLINE)
%ignore WS_INLINE
"""
PATCH = 'BEGIN\nFILE é.py\n+print("a\\n")\r\n-\tb\x1b\nEND\n'


def custom(syntax, definition):
    return [
        {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    ]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [(EDITS, PATCH, "BEGIN\nrm -r\nEND"), (SUMS, "(1 + 20) - 3", "(1 + 2")],
    ids=["edits", "sums"],
)
def test_only_input_in_the_grammar_can_be_written(style, grammar, right, wrong):
    speaker = model(style)
    format = speaker.format(tools=custom("lark", grammar))
    reply = speaker.says("", [("run", {"input": right})])
    assert speaker.allows(format, reply)
    assert decoded(speaker.read(reply, format)) == [("run", {"input": right})]
    reply = speaker.says("", [("run", {"input": wrong})])
    assert not speaker.allows(format, reply)
    assert not speaker.read(reply, format).tool_calls


@pytest.mark.parametrize("style", ["hermes", "tagged", "tagged-pairs", "python", "gemma", "harmony"])
@pytest.mark.parametrize("pattern", [r'^"[a-c\\]{2,4}"\n\d$', "(?s)x.*"])
def test_a_model_that_writes_at_random_matches_the_regex(style, pattern):
    format = model(style).format("run", tools=custom("regex", pattern))
    for seed in range(2):
        ((_, arguments),) = decoded(sample(model(style), format, seed))
        assert re.fullmatch(pattern, arguments["input"])


@pytest.mark.parametrize(
    ("grammar", "alphabet"),
    [
        (SUMS.replace("%ignore WS_INLINE", ""), "1+()"),
        ('start: "a"~2..3 ["b"] "C"i', "abcC"),
        ('start: PAIR{1,2} | /(?i:b)b/\nPAIR: "a".."b" "\\n"', "abB\n"),
        ("start: N\n%import common.SIGNED_NUMBER -> N", "1.e-"),
        ("start: ESCAPED_STRING\n%import common.ESCAPED_STRING", 'a"\\'),
    ],
)
def test_a_grammar_means_what_it_does_to_llguidance(grammar, alphabet):
    original = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert not original.is_error(), original.get_error()
    for text in ("".join(each) for length in range(4) for each in itertools.product(alphabet, repeat=length)):
        matcher = original.deep_copy()
        expected = matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
        assert follows(text, InputFormat("lark", grammar), Origin("tools")) == expected, text


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'begin: "a"', "no rule named start"),
        ("lark", 'start: "a"\n  | other', "line 2: other is not defined"),
        ("lark", 'start: ("a"', "ends too early"),
        ("lark", 'start: "a"\n%declare A', "%declare is not supported"),
        ("lark", "start: " + "(" * 200, "nest more than"),
        ("lark", "start: start", "no text fits"),
        ("regex", "a(?=b)", "not a regular expression"),
        ("regex", "(a", "not a regular expression"),
        ("regex", "(?x) a", "the flag m or x"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(syntax, definition, cause):
    speaker = model("hermes")
    with pytest.raises(OptionError, match=f"the grammar of the tool 'run' .*{cause}"):
        speaker.compiler.compile(speaker.format(tools=custom(syntax, definition)))


def test_both_of_openais_forms_show_the_model_the_grammar():
    format = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]+"}}
    wrapped = [{"type": "custom", "custom": {"name": "run", "format": format}}]
    prompt = model("hermes").prompt([ASK], wrapped)
    assert prompt == model("hermes").prompt([ASK], custom("regex", "[0-9]+"))
    assert "[0-9]+" in prompt
