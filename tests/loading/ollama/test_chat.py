import datetime

import pytest

from ovenbird import TemplateError
from ovenbird.chat.template.sandbox import compile_template, run_template
from ovenbird.loading.ollama.chat import built_in, from_go
from tests.support import llama_cpp_path

CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": CITY}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø", "days": 2}}}
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "B"},
    {"role": "user", "content": "C"},
]
ROUND_TRIP = [
    *CHAT,
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "Snow", "tool_call_id": "1", "name": "weather"},
]


def render(source, messages=CHAT, **variables):
    usual = {"messages": messages, "tools": None, "bos_token": "<s>", "add_generation_prompt": True}
    return run_template(compile_template(source), usual | variables)


# Each result is what Ollama's template package gives.
GO_CASES = [
    ("{{ if .System }}<{{ .System }}>{{ end }}[{{ .Prompt }}]({{ .Response }})", "<S>[A](B)[C]("),
    ("{{ .Prompt }}: ", "A: BC: "),
    ("{{ range .Messages }} \n{{- .Content -}}\n {{/* {{ */}}{{ else }}none{{ end }} \n", "SABC \n"),
    ("{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ $i }}{{ end }}{{ end }}", "3"),
    (
        '{{ $n := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "assistant" "x" }}'
        "{{ $n = $i }}{{ end }}{{ end }}{{ $n }}",
        "2",
    ),
    ("{{ $x := 1 }}{{ range .Messages }}{{ $x := 2 }}{{ end }}{{ $x }}", "1"),
    (
        '{{ range .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ else if ne .Role "user" }}'
        "{{ break }}{{ end }}{{ .Content }}{{ end }}",
        "A",
    ),
    ("{{ with index .Messages 1 }}{{ .Role }}{{ end }}{{ with .Tools }}x{{ else }}{{ .System }}{{ end }}", "userS"),
    ('{{ (index .Messages 0).Content | printf "%q=%s" "k" }} {{ or "" `}}` }} {{ not .Messages }}', '"k"=S }} false'),
    ('{{ len (printf "a%*s" (len .Messages) "") }} {% raw %} {# \\n #}', "5 {% raw %} {# \\n #}"),
]


@pytest.mark.parametrize(("source", "expected"), GO_CASES)
def test_go_syntax(source, expected):
    assert render(from_go(source)) == expected


def test_tools_calls_and_thoughts_in_a_go_template():
    source = (
        "{{ range .Tools }}{{ range $name, $p := .Function.Parameters.Properties }}"
        "{{ $name }}: {{ $p | toTypeScriptType }} {{ index $p.Type 0 }}{{ end }}{{ end }};"
        "{{ range .Messages }}{{ if and $.IsThinkSet $.Think }}{{ .Thinking }}{{ end }}{{ .ToolName }}"
        "{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }}{{ end }}"
    )
    expected = 'city: string string;Hm{"city":"Tromsø","days":2}weather'
    assert render(from_go(source), ROUND_TRIP, tools=TOOLS) == expected
    assert render(from_go(source), ROUND_TRIP, tools=TOOLS, enable_thinking=False) == expected.replace("Hm", "")


@pytest.mark.parametrize(
    "source", ["{{ .Prompt }}", '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ end }}{{ end }}']
)
def test_neighbours_of_one_role_are_joined(source):
    assert render(from_go(source), [CHAT[1], CHAT[3]]) == "A\n\nC"


@pytest.mark.parametrize("day", ["2028-03-01", "2027-03-01", "2027-01-01", "2027-08-01", "2027-08-09"])
def test_yesterday(day):
    today = datetime.date.fromisoformat(day)
    text = render(from_go("{{ yesterdayDate }}"), CHAT[1:2], strftime_now=today.strftime)
    assert text == str(today - datetime.timedelta(days=1))


@pytest.mark.parametrize(
    "source",
    [
        "{{ end }}",
        "{{ else }}",
        "{{ if .A }}",
        "{{ .A",
        "{{ }}",
        "{{ $a }}",
        "{{ (len .A }}",
        "{{ .A) }}",
        "{{ call .A }}",
        "{{ if 1 }}" * 99,
    ],
)
def test_what_cannot_be_translated_is_named(source):
    with pytest.raises(TemplateError, match="cannot translate"):
        from_go(source)


PUBLISHED = {
    "gemma4-large": "google-gemma-4-31B-it",
    "qwen3.5": "Qwen3.5-4B",
    "qwen3-coder": "Qwen3-Coder",
    "nemotron-3-nano": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "glm-4.7": "GLM-4.7-Flash",
    "lfm2": "LFM2.5-8B-A1B",
    "glimmer": "muse-glimmer",
}


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}, {"enable_thinking": False}], ids=str)
@pytest.mark.parametrize("renderer", PUBLISHED)
def test_our_templates_write_the_turns_that_the_published_ones_do(renderer, thinking):
    published = llama_cpp_path(f"models/templates/{PUBLISHED[renderer]}.jinja").read_text("utf-8")
    assert render(built_in(renderer), **thinking) == render(published, **thinking)
    ours, theirs = (render(source, ROUND_TRIP, tools=TOOLS, **thinking) for source in (built_in(renderer), published))
    if renderer == "gemma4-large":
        assert ours == theirs
    for part in ("The forecast", "Tromsø", "Snow"):
        assert part in ours
    if renderer in ("qwen3.5", "glm-4.7", "glimmer"):  # the others differ in white space or quotation marks
        assert ours[ours.index("Hm") :] == theirs[theirs.index("Hm") :]


@pytest.mark.parametrize("renderer", [*PUBLISHED, "qwen3-vl-instruct", "qwen3-vl-thinking"])
def test_all_of_a_conversation_reaches_the_model(renderer):
    text = render(built_in(renderer), [{"role": "system", "content": "Be brief"}, *ROUND_TRIP[1:]], tools=TOOLS)
    for part in ("Be brief", "The forecast", "Tromsø", "Snow"):
        assert text.count(part) == 1
