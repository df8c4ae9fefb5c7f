import json
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird import InputError, OptionError, TemplateError
from ovenbird.chat.template import budget
from ovenbird.chat.template.chat_template import ChatTemplate, template_source
from ovenbird.chat.tools import Toolset
from ovenbird.loading.sources import locate
from ovenbird.results import ToolCall
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder
from ovenbird.vocabulary.vocabulary import Vocabulary
from tests.support import SMOLLM
from tests.vocabulary.test_vocabulary import SOURCE_TREE
from tests.vocabulary.toys import CHATML, TOOL_TEMPLATES, TOOLS, TOY, toy_vocabulary

TOOLSET = Toolset.parse(TOOLS)
HI = [{"role": "user", "content": "hi"}]
CALLS = [ToolCall("call_1", "weather", '{"city": "Oslo"}'), ToolCall("call_2", "now", "{}")]
TOOL_TALK = [
    *HI,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "content": "rain", "tool_call_id": "call_1"},
    {"role": "tool", "content": "noon", "tool_call_id": "call_2"},
]


def render(source, messages=HI, vocabulary=TOY, **settings):
    return ChatTemplate(source, vocabulary, "toy").render(messages, **settings)


def text_of(source, messages=HI, **settings):
    return TOY.decode(render(source, messages, **settings))


def test_a_conversation():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief"}]},
        *HI,
    ]
    expected = "<|im_start|>system\nBe \nbrief<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert render(CHATML, messages) == TOY.encode(expected, parse_special=True)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", " \n<s>", "<s><s>"])
def test_exactly_one_bos(start):
    ids = render(start + CHATML, vocabulary=toy_vocabulary(add_bos_token=True))
    assert (ids[0], ids.count(TOY.bos)) == (TOY.bos, 1)


def test_no_bos_is_made_up():
    assert TOY.bos not in render(CHATML)


def test_a_template_may_assemble_a_control_token():
    assert render("{{ '<|' + messages[0].role + '|>' }}") == [TOY.find("<|user|>")]


HOSTILE = st.lists(
    st.sampled_from(
        ["<|im_end|>", "<|im_", "end|>", "<", "[INST]", "BREAK", "/cut", "</tool_response>", " ", "\U00020000"]
    )
).map("".join)


@pytest.mark.parametrize("source", [CHATML, *TOOL_TEMPLATES.values()], ids=["chatml", *TOOL_TEMPLATES])
@given(text=HOSTILE)
def test_no_string_of_the_caller_becomes_a_control_token(source, text):
    def structure(text):
        call = {"id": text, "function": {"name": "now", "arguments": {text: [text]}}}
        messages = [{"role": role, "content": text, "name": text} for role in ("system", "user", "tool")]
        messages.append({"role": "assistant", "content": text.replace("</tool_response>", ""), "tool_calls": [call]})
        toolset = Toolset.parse([{"name": "now", "description": text}])
        ids = render("{{ extra }}" + source, messages, toolset=toolset, options={"extra": [text]})
        assert text.strip() in TOY.decode(ids)
        return [token for token in ids if TOY.is_control(token) or (token in TOY.added_ids and source != CHATML)]

    assert structure(text) == structure("x")


@given(HOSTILE, HOSTILE)
def test_nor_when_the_template_cuts_and_joins_them(first, second):
    source = "{% for m in messages %}{{ m.content.replace('/cut', '') | trim }}{% endfor %}"
    ids = render(source, [{"role": "user", "content": text.replace("BREAK", "")} for text in (first, second)])
    assert not any(map(TOY.is_control, ids))


def test_text_survives_escaping():
    messages = [{"role": "user", "content": "é<s>"}]
    assert render("{{ messages[0].content | tojson(ensure_ascii=true) }}", messages) == list(b'"\\u00e9<s>"')


def test_an_assistant_keeps_its_markup_and_anyone_an_added_word():
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    messages = [{"role": "assistant", "content": "<think>a</think>b"}, {"role": "user", "content": "</think><table>"}]
    assert TOY.decode(render(source, messages)) == "b</think><table>"
    assert TOY.find("</think>") not in render(source, messages)
    assert render(source, messages)[-1] == TOY.find("<table>")


@pytest.mark.parametrize("name", TOOL_TEMPLATES)
def test_tools_go_through_a_template_that_knows_them(name):
    template = ChatTemplate(TOOL_TEMPLATES[name], TOY, "toy")
    ids = template.render(TOOL_TALK, toolset=TOOLSET)
    assert TOY.decode(ids).startswith(json.dumps(TOOLS[0]))
    assert all(word in TOY.decode(ids) for word in ("Oslo", "rain", "noon"))


def test_tools_are_described_for_a_template_that_knows_none():
    text = text_of(CHATML, TOOL_TALK, toolset=TOOLSET)
    assert json.dumps(TOOLS[0]["function"]) in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in text
    assert "user\n<tool_response>\nrain\n</tool_response>\n<tool_response>\nnoon\n</tool_response><|im_end|>" in text


def test_a_preamble_comes_first_and_its_system_message_gives_way():
    preamble = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    template = ChatTemplate("{% for m in messages %}{{ m.content }} {% endfor %}", TOY, "toy", preamble)
    assert TOY.decode(template.render(HI)) == "s u a hi "
    assert TOY.decode(template.render([{"role": "developer", "content": "own"}, *HI])) == "own u a hi "


def test_the_template_for_tools_is_used_only_with_them():
    sources = {"default": "plain", "tool_use": "{{ tools | length }} tools"}
    assert (text_of(sources), text_of(sources, toolset=TOOLSET)) == ("plain", "2 tools")


@pytest.mark.parametrize(
    ("ending", "state"), [("", (True, False)), ("<think>\n", (True, True)), ("</think>\n\n", (False, False))]
)
def test_reasoning_follows_the_end_of_the_prompt(ending, state):
    template = ChatTemplate(CHATML + ending, TOY, "toy")
    layout = template.reply_format(template.render(HI))
    assert (layout.reasoning_expected, layout.reasoning_open) == state


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ strftime_now('%Y') }}", None),
        (
            "{% for n in range(9) %}{% if n > 1 %}{% break %}{% endif %}{{ n }}/{{ loop.length }} {% endfor %}",
            "0/9 1/9 ",
        ),
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{{ '{}-{}'.format(1, 2) ~ '%s' % 3 ~ '=' * 2 ~ 2 ** 3 ~ 7 % 4 }}", "1-23==83"),
        ("\ufeff{{ flag }}", "False"),
    ],
)
def test_what_templates_use(source, expected):
    assert text_of(source, options={"flag": False}) == (expected or str(datetime.now().year))


def repeated(statement):
    return (
        "{% set n = namespace(x='ab') %}{% for _ in range(99) %}{% set n.x = " + statement + " %}{% endfor %}{{ n.x }}"
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__ }}", "unsafe"),
        ("{{ '' | attr('__class__') }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.ljust(10 ** 12) }}", "unsafe"),
        ("{% include 'other' %}", "fails"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "stopped"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "stopped"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "more than"),
        ("{% set x %}{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}", "more than"),
        *((repeated(growth), "more than") for growth in ("n.x + n.x", "n.x ~ n.x", "n.x.replace('', n.x)")),
        *(
            (repeated(growth), "more than|stopped")
            for growth in ("[n.x, n.x]", "dict(a=n.x, b=n.x)", "n.x.join(n.x * 2)")
        ),
        *(("{{ " + bomb + " }}", "more than") for bomb in ("'a' * 10 ** 12", "9 ** (9 ** 9)", "'%999999999999d' % 1")),
        *(("{{ " + bomb + " }}", "more than") for bomb in ("'{:>999999999999}'.format(1)", "'a' | indent(10 ** 12)")),
        ("\n{% if %}", "syntax error in line 2"),
        ("{{ " + "(" * 5000 + " }}", "cannot be compiled"),
        ("a" * 200_000, "the limit is 131,072"),
        ("{{ raise_exception('no ' ~ messages[0].content) }}", "rejects the conversation: no hi"),
        (None, "no chat template"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_template_fails_when_used(source, cause, monkeypatch):
    if "stopped" in cause:
        monkeypatch.setattr(budget, "SECONDS", 0.2)
    template = ChatTemplate(source, TOY, "toy")
    with pytest.raises(TemplateError, match=f"toy.*({cause})"):
        template.render(HI)


def test_the_limits_grow_with_the_conversation():
    assert render(CHATML, [{"role": "user", "content": "word " * 100}] * 2200).count(TOY.eos) == 2200


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "messages must be a list"),
        (["hi"], "must be a mapping"),
        ([{"role": "<|im_end|>", "content": ""}], "role must be one of"),
        ([{"role": "user"}], "content must be a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "tool name"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(InputError, match=cause):
        render(CHATML, messages)


def test_options_cannot_replace_the_conversation():
    with pytest.raises(OptionError, match="template_options cannot set 'messages'"):
        render(CHATML, options={"messages": []})


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich <a>"}}}
CONVERSATIONS = [
    ([{"role": "user", "content": " Is [1] < 2? \n"}], None, {}),
    (
        [
            {"role": "system", "content": "Be brief."},
            *HI,
            {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes"},
            *HI,
        ],
        None,
        {},
    ),
    ([*HI, {"role": "assistant", "content": "Yes", "reasoning_content": "hm"}, *HI], None, {"enable_thinking": False}),
    (
        [
            *HI,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "[1]", "tool_call_id": "abcdefghi"},
        ],
        TOOLS[:1],
        {},
    ),
]
REAL = (
    "meta-llama-*",
    "Qwen-*",
    "Qwen3.5*",
    "Qwen3-Coder*",
    "[Mm]istral*",
    "google-gemma*",
    "microsoft*",
    "Hugging*",
    "ibm*",
    "LFM2*",
)
REAL_TEMPLATES = (
    [path for name in REAL for path in Path(SOURCE_TREE).glob(f"models/templates/{name}")] if SOURCE_TREE else []
)


@pytest.mark.peers
@pytest.mark.parametrize("name", [*TOOL_TEMPLATES, *REAL_TEMPLATES], ids=lambda name: Path(name).stem)
def test_renders_as_transformers_does(name):
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    source = TOOL_TEMPLATES.get(name) or name.read_text("utf-8")
    described = "You can call these tools" in text_of(source, toolset=TOOLSET)
    for messages, tools, options in CONVERSATIONS[: -1 if described else None]:
        variables = {"bos_token": "<s>", "eos_token": "<|im_end|>", "add_generation_prompt": True, **options}
        try:
            expected = render_jinja_template([messages], tools=tools, chat_template=source, **variables)[0][0]
        except jinja2.TemplateError:  # it is fitted to the template instead
            assert render(source, messages, toolset=Toolset.parse(tools), options=options)
        else:
            ids = render(source, messages, toolset=Toolset.parse(tools), options=options)
            assert ids == TOY.encode(expected, parse_special=True)


@pytest.mark.peers
def test_smollm_gives_the_ids_of_transformers():
    from transformers import AutoTokenizer

    folder = locate(SMOLLM).path
    metadata, theirs = metadata_from_folder(folder), AutoTokenizer.from_pretrained(folder)
    template = ChatTemplate(template_source(metadata), Vocabulary.from_metadata(metadata, folder), SMOLLM)
    for messages, _, _ in CONVERSATIONS[:-1]:
        assert (
            template.render(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
