"""A small template for each way of laying out a turn, and a model that speaks as its template does.

To test a new format, add its template to `STYLES`: the tests of reading, grammars and fitting all go through them.
"""

import json
import re
from functools import cache

import jinja2
import numpy as np
from gguf import TokenType

from ovenbird.chat.constraints import ConstraintCompiler
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.chat.tools import Toolset
from ovenbird.vocabulary.spelling import spell_bytes
from tests.vocabulary.toys import MERGES, TOOLS, toy_vocabulary

END = "<|im_end|>"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
ASK = {"role": "user", "content": "Rain?"}


def template(turn, prompt=""):
    """`turn` writes the assistant's message `m`."""
    return (
        "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}" + turn + "{% else %}\n{{ m.content }}{% endif %}" + END + "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant" + prompt + "{% endif %}"
    ).replace("%}\n", "%}{{ '\\n' }}")


def calls(call, separator="", before="", after=""):
    """`call` writes the function `c`, which has the id `id`."""
    return (
        "{% if m.tool_calls %}" + before + "{% for each in m.tool_calls %}{% set c = each.function %}"
        "{% set id = each.id %}" + call + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}"
        + after + "{% endif %}"
    )  # fmt: skip


def arguments(member, separator=""):
    """`member` writes the key `k` and the value `v`."""
    between = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in c.arguments | items %}" + member + between + "{% endfor %}"


def usual(written_calls):
    return template("\n" + THINK + "{{ m.content }}" + written_calls, prompt="\n")


JSON = "{{ c.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ "," if not loop.last }}{% endfor %}{{ "}" }}'
    '{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
STYLES = {
    "hermes": usual(calls("<tool_call>\n{{ c | tojson }}\n</tool_call>", "\n")),
    "json-list": usual(
        calls('{"n": {{ loop.index }}, "tool": "{{ c.name }}", "input": ' + JSON + "}", ", ", "<|act|>[", "]<|/act|>")
    ),
    "json-by-name": usual(calls('{"{{ c.name }}": ' + JSON + "}", ", ", "<calls>[", "]</calls>")),
    "json-with-id": usual(calls("<|use|>functions.{{ c.name }}:{{ loop.index0 }}<|with|>" + JSON + "<|used|>")),
    "mistral": usual(calls("[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ id }}[ARGS]" + JSON)),
    "llama3": template(
        "\n{% if not m.tool_calls %}{{ m.content }}{% endif %}"
        + calls('{"name": "{{ c.name }}", "parameters": ' + JSON + "}", "; "),
        prompt="\n",
    ),
    "tagged": usual(
        calls(
            "<tool_call>\n<function={{ c.name }}>\n"
            + arguments("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        )
    ),
    "tagged-pairs": usual(calls("<use>{{ c.name }}" + arguments("<k>{{ k }}</k><v>" + BARE + "</v>") + "</use>")),
    "tagged-types": usual(
        calls(
            '<invoke name="{{ c.name }}">'
            + arguments('<arg name="{{ k }}" text="{{ (v is string) | tojson }}">' + BARE + "</arg>")
            + "</invoke>",
            "\n",
            "<|batch|>\n",
            "\n<|/batch|>",
        )
    ),
    "python": usual(
        calls("{{ c.name }}(" + arguments("{{ k }}={{ v | tojson if v is string else v }}", ", ") + ")", ", ",
              "<|py|>[", "]<|/py|>")
    ),
    "gemma": GEMMA_VALUE
    + template(
        "\n{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
        "{{ m.content }}"
        + calls("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
        prompt="\n",
    ),
    "wrapped": template(
        "<|mind|>{{ m.reasoning_content }}<|/mind|>{% if m.content %}<|say|>{{ m.content }}<|/say|>{% endif %}"
        + calls("<|do|>{{ c.name }}<|on|>" + JSON + "<|/do|>"),
        prompt="<|mind|>",
    ),
    "harmony": template(
        "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant"
        "{% endif %}{% if m.content %}<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>"
        "{{ m.content }}{{ '<|end|><|start|>assistant' if m.tool_calls }}{% endif %}"
        + calls(" to=functions.{{ c.name }}<|channel|>commentary json<|message|>" + JSON, "{% break %}")
        + "{# <|call|> <|constrain|> #}"
    ).replace("<|im_start|>", "<|start|>"),
}  # fmt: skip
ONE_CALL = {"harmony"}
NO_TEXT_BESIDE_CALLS = NO_REASONING = {"llama3"}

_CONTROL = re.compile(r'<\|[\w/"]+\|?>|<\w+\|>|\[[A-Z_]{4,}\]')
_JINJA = jinja2.Environment(trim_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)


class Model:
    """Its vocabulary has the template's tags as control tokens."""

    def __init__(self, source, controls=()):
        normal = [spell_bytes(bytes([byte])) for byte in range(256)] + [merge.replace(" ", "") for merge in MERGES]
        controls = [END, *sorted({*_CONTROL.findall(source), *controls} - {END})]
        types = np.array([TokenType.NORMAL] * len(normal) + [TokenType.CONTROL] * len(controls), np.int32)
        self.source = source
        self.vocabulary = toy_vocabulary(
            tokens=normal + controls, token_type=types, eos_token_id=len(normal), bos_token_id=None
        )
        self.template = ChatTemplate(source, self.vocabulary, "toy")
        self.compiler = ConstraintCompiler(self.vocabulary, len(self.vocabulary))

    def prompt(self, messages, tools=None):
        return self.vocabulary.decode(self.template.render(messages, toolset=Toolset.parse(tools)))

    def format(self, choice=None, parallel=True, tools=TOOLS):
        toolset = Toolset.parse(tools, choice, parallel)
        return self.template.reply_format(self.template.render([ASK], toolset=toolset), toolset)

    def says(self, content="", calls=(), reasoning=""):
        """The turn as Jinja itself renders it. `calls` are pairs of a name and arguments."""
        written = [{"id": "abcdefghi", "function": {"name": name, "arguments": value}} for name, value in calls]
        turn = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": written}
        compiled = _JINJA.from_string(self.source)
        prompt = compiled.render(messages=[ASK], add_generation_prompt=True)
        whole = compiled.render(messages=[ASK, turn])
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix(END)

    def encode(self, text):
        return self.vocabulary.encode(text, parse_special=True)

    def read(self, tokens, format=None, complete=True, **keywords):
        reader = ReplyReader(self.vocabulary, format or self.format(), **keywords)
        for token in self.encode(tokens) if isinstance(tokens, str) else tokens:
            reader.push(token)
        reader.finish(complete=complete)
        return reader

    def allows(self, format, text, **settings):
        """Whether a model that wants to write this, and then stop, is left to do so."""
        constraint = self.compiler.compile(format, **settings)
        rest = text.encode()
        spell = self.vocabulary.token_bytes
        while constraint:
            constraint.mask(logits := np.zeros(len(self.vocabulary), np.float32))
            allowed = np.flatnonzero(logits == 0).tolist()
            if not rest:
                return self.vocabulary.eos in allowed
            fitting = [token for token in allowed if token != self.vocabulary.eos and rest.startswith(spell(token))]
            if not fitting:
                return False
            token = max(fitting, key=lambda token: len(spell(token)))
            constraint.accept(token)
            rest = rest[len(spell(token)) :]
        return True


@cache
def model(style):
    return Model(STYLES[style])


def decoded(reader):
    return [(call.name, json.loads(call.arguments)) for call in reader.tool_calls]
