"""A Modelfile's TEMPLATE stands over the file's own, unless Ollama would prefer that."""

import json

import pytest

from ovenbird import Engine
from ovenbird.loading.ollama.chat import template_of
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.ollama.store import Manifest
from tests.server.serving import variant

GO = "{{ range .Messages }}{{ .Content }}{{ end }}"
GO_TOOLS = "{{ .Tools }}" + GO
GO_ROUND_TRIP = GO_TOOLS + '{{ range .Messages }}{{ .ToolCalls }}{{ if eq .Role "tool" }}!{{ end }}{{ end }}'
GO_THINKS = "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"
JINJA = "{{ messages }}"
JINJA_ROUND_TRIP = "{{ tools }} {{ message.tool_calls }} <tool_response>"
THINKS = "<think></think>"


@pytest.mark.parametrize(
    ("go", "jinja", "config", "is_own"),
    [
        (GO, JINJA, {}, False),
        ("{{ .Prompt }}", JINJA, {}, False),
        ("", JINJA, {}, True),
        (GO + " Use no .Tools here.", "{{ tools }}", {}, True),
        (GO, THINKS, {}, True),
        (GO_THINKS, THINKS, {}, False),
        (GO_THINKS, JINJA_ROUND_TRIP, {}, False),
        (GO_TOOLS, "{{ tools }}", {}, False),
        (GO_TOOLS, JINJA_ROUND_TRIP, {}, True),
        (GO_ROUND_TRIP, JINJA_ROUND_TRIP, {}, False),
        (GO_ROUND_TRIP, "{{ tools }}" + THINKS, {}, False),
        (GO_ROUND_TRIP, JINJA_ROUND_TRIP + THINKS, {}, True),
        (GO, JINJA_ROUND_TRIP, {"parser": "passthrough"}, False),
        (f"<|start|>{GO}<|end|>", JINJA_ROUND_TRIP, {}, False),
        (GO, JINJA, {"renderer": "qwen3.5"}, True),
    ],
)
def test_the_template_that_can_do_more_is_chosen(tmp_path, go, jinja, config, is_own):
    (tmp_path / "template").write_text(go)
    (tmp_path / "config").write_text(json.dumps(config))
    manifest = Manifest("tiny", tmp_path, {name: tmp_path / name for name in ("template", "config")})
    chosen = template_of(Modelfile.of_manifest(manifest), {}, jinja)
    assert chosen == jinja if is_own else "go_print" in chosen


def test_an_engine_writes_the_modelfiles_template(ollama, tmp_path):
    weights = variant(tmp_path / "model.gguf", {"tokenizer.chat_template": JINJA}).read_bytes()
    ollama("registry.ollama.ai/library/pirate/latest", model=weights, template=b"Arr, {{ .Prompt }}!")
    with Engine("ollama:pirate", device="reference") as engine:
        tokens = engine.chat_tokens([{"role": "user", "content": "Hi"}])
        assert engine.tokenizer.decode(tokens, special=False).strip() == "Arr, Hi!"
