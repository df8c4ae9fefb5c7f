"""gpt-oss may write any header that Harmony allows, whichever template its file has."""

from functools import cache

import pytest

from ovenbird.loading.ollama.chat import from_go
from tests.chat.styles import ASK, STYLES, Model, decoded
from tests.vocabulary.toys import TOOLS

# As Ollama's does, it writes a call in one way only, and names the tool in its result.
GO = """{{ if .Tools }}<|start|>developer<|message|>{{ range .Tools }}{{ .Function.Name }} {{ end }}<|end|>{{ end }}
{{- range .Messages }}
{{- if eq .Role "tool" }}<|start|>functions.{{ .ToolName }} to=assistant<|message|>{{ .Content }}<|end|>
{{- else if eq .Role "assistant" }}
{{- if .Thinking }}<|start|>assistant<|channel|>analysis<|message|>{{ .Thinking }}<|end|>{{ end }}
{{- if .Content }}<|start|>assistant<|channel|>final<|message|>{{ .Content }}<|end|>{{ end }}
{{- range .ToolCalls }}<|start|>assistant<|channel|>commentary to=functions.{{ .Function.Name }}<|message|>
{{- .Function.Arguments }}<|call|>{{ end }}
{{- else }}<|start|>{{ .Role }}<|message|>{{ .Content }}<|end|>{{ end }}
{{- end }}<|start|>assistant"""
SOURCES = {
    "jinja": STYLES["harmony"],
    "go": from_go(GO),
    "go without tools": from_go(
        "{{ range .Messages }}<|start|>{{ .Role }}<|message|>{{ .Content }}<|end|>{{ end }}<|start|>assistant"
    ),
}
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
CALL_HEADERS = [
    "<|channel|>commentary to=functions.now <|constrain|>json",
    "<|channel|>commentary to=functions.now<|constrain|>json",
    "<|channel|>commentary to=functions.now <|constrain|> JSON",
    "<|channel|>commentary to=functions.now",
    "<|channel|>commentary to=functions.now code",
    "<|channel|>commentary to=functions.now<|channel|>commentary json",
    "<|channel|>analysis to=functions.now json",
    "<|channel|>analysis to=now code",
    "<|channel|>final to=functions.now application/json",
    " to=functions.now<|channel|>commentary <|constrain|>json",
    " to=functions.now<|channel|>analysis",
    " to=functions.now json<|channel|>commentary",
    " to=functions.now",
]


@cache
def speaker_of(name):
    return Model(SOURCES[name], ["<|channel|>", "<|constrain|>", "<|call|>"])


@pytest.fixture(params=SOURCES)
def speaker(request):
    return speaker_of(request.param)


@pytest.mark.parametrize("header", CALL_HEADERS)
def test_every_spelling_of_a_call(speaker, header):
    reply = f"{THOUGHT}{header}<|message|>{{}}"
    reader = speaker.read(reply)
    assert (reader.reasoning, reader.text, decoded(reader)) == ("Hm", "", [("now", {})])
    assert speaker.allows(speaker.format("required"), reply.removeprefix(THOUGHT))
    assert speaker.allows(speaker.format("required"), reply)
    assert speaker.allows(speaker.format(), reply)
    assert not speaker.allows(speaker.format(), reply.replace("{}", "{]"))


@pytest.mark.parametrize("content_type", ["", " <|constrain|>JSON", "<|constrain|>json", " json"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_a_content_type_is_no_part_of_the_answer(speaker, content_type, tools):
    thought = THOUGHT.replace("analysis", "analysis" + content_type)
    reply = f'{thought}<|channel|>final{content_type}<|message|>{{"a": 1}}'
    format = speaker.format(tools=tools)
    assert speaker.read(reply, format).whole == ('{"a": 1}', "Hm", ())
    assert speaker.allows(format, reply, json_schema={"type": "object"})


def test_a_result_names_its_tool_in_a_go_template():
    calls = [{"id": name, "function": {"name": name}} for name in ("weather", "now")]
    result = {"role": "tool", "tool_call_id": "now", "content": "noon"}
    prompt = speaker_of("go").prompt([ASK, {"role": "assistant", "tool_calls": calls}, result], TOOLS)
    assert "<|start|>functions.now to=assistant<|message|>noon" in prompt
