"""A small vocabulary, and short templates that use the features and the markup of the real ones."""

import numpy as np
from gguf import TokenType

from ovenbird.vocabulary.spelling import spell_bytes
from ovenbird.vocabulary.vocabulary import Vocabulary

CONTROL = [
    "<s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|user|>",
    "<|python_tag|>",
    "[INST]",
    "[TOOL_CALLS]",
    "[ARGS]",
    "BREAK",
]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<table>"]
MERGES = ["h e", "l l", "he ll", "hell o", '{ "', '" :', '" }', '"} }', "> Ċ", "Ċ Ċ", "> {", "< /"]


def toy_metadata(**fields):
    normal = [spell_bytes(bytes([byte])) for byte in range(256)] + [merge.replace(" ", "") for merge in MERGES]
    kinds = {TokenType.NORMAL: normal, TokenType.CONTROL: CONTROL, TokenType.USER_DEFINED: ADDED}
    values = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": normal + CONTROL + ADDED,
        "token_type": np.array([kind for kind, tokens in kinds.items() for _ in tokens], np.int32),
        "merges": MERGES,
        "bos_token_id": len(normal),
        "eos_token_id": len(normal) + 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (values | fields).items() if value is not None}


def toy_vocabulary(**fields):
    return Vocabulary.from_metadata(toy_metadata(**fields), "toy.gguf")


TOY = toy_vocabulary()

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_tools(call):
    """A template that lists tools, and writes each call `c` in the given way."""
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{{ '\\n' }}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<tool_response>' ~ m.content ~ '</tool_response>' if m.role == 'tool' else m.content | trim }}"
        "{% for call in m.tool_calls %}{% set c = call.function %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TOOL_TEMPLATES = {
    "hermes": with_tools("<tool_call>{{ c | tojson }}</tool_call>"),
    "qwen35": with_tools(
        "<tool_call><function={{ c.name }}>{% for key, value in c.arguments | items %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
    ),
    "llama3": with_tools(
        "{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}"
        '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
    ),
    "mistral-list": with_tools("[TOOL_CALLS]{{ [c] | tojson }}"),
    "mistral": with_tools(
        "{{ raise_exception('ids have nine characters') if call.id | length != 9 }}"
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"
    ),
}

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"unit": {"enum": ["C", "F", "42"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
