"""The Jinja chat template for a model of Ollama's.

Its manifest has a Go template, which is translated, or names a renderer that is built into Ollama. For those, the
files in `templates/` write the same turns.
"""

import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from ovenbird.base.errors import TemplateError
from ovenbird.loading.ollama.go_template import translate
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.ollama.template_choice import prefers_jinja

# Each renderer's template, as the files that are joined to make it, and the switches that are on in them.
_QWEN35 = ("calls_xml thought_qwen chatml", "")
_NEMOTRON = ("calls_xml thought_nemotron chatml", "always_system")
_RENDERERS = {
    "gemma3": ("gemma3", ""),
    "gemma4": ("gemma4", ""),
    "gemma4-small": ("gemma4", ""),
    "gemma4-large": ("gemma4", "closes_thought"),
    "qwen3.5": _QWEN35,
    "qwen3.8": _QWEN35,
    "ornith": _QWEN35,
    "qwen3-coder": ("calls_xml thought_none chatml", ""),
    "qwen3-vl-instruct": ("calls_json thought_none chatml", ""),
    "qwen3-vl-thinking": ("calls_json thought_qwen chatml", ""),
    "nemotron-3-nano": _NEMOTRON,
    "nemotron-3.5-nano": _NEMOTRON,
    "glm-4.7": ("glm", ""),
    "lfm2": ("lfm2", ""),
    "lfm2-thinking": ("lfm2", ""),
    "glimmer": ("glimmer", ""),
}
_NO_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")


def template_of(
    modelfile: Modelfile, metadata: Mapping[str, Any], own: str | dict[str, str] | None = None
) -> str | dict[str, str] | None:
    """The Modelfile's template or the file's `own`, whichever Ollama would use. None for a base model.

    A template that cannot be used fails when it is rendered, so raw text still works.
    """
    if renderer := modelfile.renderer:
        return own or _renderer_template(renderer, metadata)  # a renderer is a rewrite of the model's own template
    source = modelfile.template
    is_harmony = "<|start|>" in source and "<|end|>" in source
    jinja = own["default"] if isinstance(own, dict) else own
    if jinja and (not source or (not (modelfile.parser or is_harmony) and prefers_jinja(jinja, source))):
        return own
    if not own and _NO_TEMPLATE.fullmatch(source):
        return None
    try:
        return from_go(source)
    except TemplateError as error:
        return _failing(f"it is in Ollama's Go syntax, and Ovenbird {error}")


def template_of_blob(metadata: Mapping[str, Any]) -> str | None:
    """For a file that was taken out of the store. Only Ollama's converter writes these keys, for chat models."""
    if "gemma3.rope.local.freq_base" in metadata or "gemma3.mm.tokens_per_image" in metadata:
        return built_in("gemma3")
    return built_in(_gemma4_size(metadata)) if "gemma4.vision.block_count" in metadata else None


def built_in(renderer: str) -> str:
    files, switches = _RENDERERS[renderer]
    settings = [f"{{%- set {switch} = true -%}}" for switch in switches.split()]
    return "\n".join([*settings, *map(_read, files.split())])


def from_go(source: str) -> str:
    """Only what the Go template uses is mentioned, since a template's text shows what the model can do."""
    settings = ['"tools": tools'] if ".Tools" in source else []
    if ".Think" in source:  # Ollama turns thinking on unless it is asked not to
        settings.append('"think": enable_thinking is not false, "is_think_set": true')
    if ".ThinkLevel" in source:
        settings.append('"think_level": reasoning_effort or ""')
    parts = [_read("go_functions"), f"{{%- set settings = {{{', '.join(settings)}}} -%}}"]
    if ".ToolName" in source:
        parts.append(_read("go_tool_names"))
    if ".Messages" in source:
        return "\n".join([*parts, _macro("body", translate(source)), _read("go_messages")])
    if ".Response" not in source:
        source += "{{ .Response }}"
    bodies = [_macro("body", translate(source)), _macro("last_body", translate(source, until_response=True))]
    return "\n".join([*parts, *bodies, _read("go_exchanges")])


def _renderer_template(renderer: str, metadata: Mapping[str, Any]) -> str:
    if renderer == "gemma4":
        renderer = _gemma4_size(metadata)
    if renderer in _RENDERERS:
        return built_in(renderer)
    return _failing(f"Ollama writes its prompts with the renderer {renderer!r:.40}, which is not supported")


def _gemma4_size(metadata: Mapping[str, Any]) -> str:
    """Only the small sizes have per-layer embeddings."""
    small = str(metadata.get("gemma4.embedding_length_per_layer_input", 0)) != "0"
    return "gemma4-small" if small else "gemma4-large"


def _macro(name: str, body: str) -> str:
    return f"{{%- macro {name}(root) -%}}{body}{{%- endmacro -%}}"


def _failing(cause: str) -> str:
    return f"{{{{ raise_exception({json.dumps(f'{cause}; give a Jinja template as chat_template')}) }}}}"


def _read(name: str) -> str:
    return (resources.files(__package__) / "templates" / f"{name}.jinja").read_text("utf-8")
