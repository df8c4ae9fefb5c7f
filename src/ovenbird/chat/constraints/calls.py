"""The grammar of tool calls in each syntax."""

from collections.abc import Callable
from typing import Any

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.grammar import ANY_TEXT, Grammar, literal
from ovenbird.chat.formats.parameters import Parameter, properties_of
from ovenbird.chat.formats.tool_syntaxes import HERMES, LLAMA3, MISTRAL, MISTRAL_LIST, QWEN35, ToolSyntax
from ovenbird.chat.tools import Tool, Toolset

_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$schema",
    "$id",
    "$comment",
    *_DEFINITIONS,
}
_ANNOTATIONS = {"title", "description", "examples", "default"}


class CallGrammar:
    """Arguments follow the tool's schema if a call is required or the tool is strict; else they are any object."""

    def __init__(self, grammar: Grammar, toolset: Toolset, syntax: ToolSyntax) -> None:
        self._grammar = grammar
        self._toolset = toolset
        self._syntax = syntax
        rules: dict[ToolSyntax, Callable[[], str]] = {
            HERMES: self._hermes,
            QWEN35: self._qwen35,
            LLAMA3: lambda: self._json_call("parameters"),
            MISTRAL: self._mistral,
            MISTRAL_LIST: self._mistral_list,
        }
        self.after_opener = grammar.rule(rules[syntax]())
        self.repeats = toolset.parallel and syntax not in (LLAMA3, MISTRAL_LIST)

    def alone(self) -> str:
        """Calls with no text around them."""
        opener = literal(self._syntax.opener) + "?" * self._syntax.bare
        call = self._grammar.rule(f"{opener} {self.after_opener}")
        return f'{call} ("\\n"? {call})*' if self.repeats else call

    def _hermes(self) -> str:
        return f'"\\n"? {self._json_call("arguments")} "\\n"? "</tool_call>"'

    def _mistral_list(self) -> str:
        call = self._json_call("arguments", ending='(/, "id": "[A-Za-z0-9]{9}"/)?')
        return f'" "? "[" {call} ' + f'(", " {call})* ' * self._toolset.parallel + '"]"'

    def _mistral(self) -> str:
        rest = '("[CALL_ID]" /[A-Za-z0-9]{9}/)? "[ARGS]"'
        return self._any_tool(lambda tool: f"{literal(tool.name)} {rest} {self._arguments(tool)}")

    def _qwen35(self) -> str:
        call = self._any_tool(lambda tool: literal(f"{tool.name}>\n") + " " + self._tagged_arguments(tool))
        return f'"\\n<function=" {call} "</function>\\n</tool_call>"'

    def _json_call(self, key: str, ending: str = "") -> str:
        """The terminals are JSON's own, so that llguidance's lexer can follow a JSON answer side by side with this."""
        name, key = literal('"name"'), literal(literal(key))
        call = self._any_tool(
            lambda tool: f'{literal(literal(tool.name))} "," " "? {key} ":" " "? {self._arguments(tool)}'
        )
        return self._grammar.rule(f'"{{" {name} ":" " "? {call} {ending} "}}"')

    def _any_tool(self, rule_of: Callable[[Tool], str]) -> str:
        return self._grammar.rule(" | ".join(map(rule_of, self._toolset.allowed.values())))

    def _is_enforced(self, tool: Tool) -> bool:
        return self._toolset.required or tool.strict

    def _arguments(self, tool: Tool) -> str:
        schema: dict[str, Any] = {"type": "object"}
        if self._is_enforced(tool):
            # Parameters that the tool does not declare are of no use to it, unless it says that it takes them.
            is_plain = "properties" in tool.parameters and not tool.parameters.keys() - _OBJECT_KEYWORDS - _ANNOTATIONS
            schema |= {"additionalProperties": False} if is_plain else {}
            schema |= tool.parameters
        return self._grammar.schema(schema, _origin(tool), one_line=True)

    def _tagged_arguments(self, tool: Tool) -> str:
        text = self._grammar.shortest(f'{ANY_TEXT} "</parameter>"')
        if not self._is_enforced(tool):
            return f'("<parameter=" /[^>\\n]+>/ {text} "\\n")*'
        schema, properties = tool.parameters, properties_of(tool.parameters)
        if others := schema.keys() - _OBJECT_KEYWORDS - _ANNOTATIONS:
            raise OptionError(f"{_origin(tool)}: {min(others)!r} cannot be enforced in this model's syntax for calls")
        required = schema.get("required", [])
        if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
            raise OptionError(f"{_origin(tool)}: 'required' must be a list of names")
        rules = []
        for name in {**properties, **dict.fromkeys(required)}:
            parameter, value = Parameter.of(name, schema), text
            if properties.get(name) not in (None, True, {}) and not parameter.takes_any_text:
                value = self._tagged_value(tool, properties[name], parameter) + ' "\\n</parameter>"'
            opening = literal(f"<parameter={name}>\n")
            rules.append(f'({opening} {value} "\\n")' + "?" * (name not in required))
        return " ".join(rules)

    def _tagged_value(self, tool: Tool, schema: Any, parameter: Parameter) -> str:
        """A listed word, or JSON. A string with a pattern or a format is written in quotes, so as to be checked."""
        choices = [literal(word) for word in parameter.words if word]
        if parameter.types != {"string"} or not choices:
            definitions = {key: tool.parameters[key] for key in _DEFINITIONS if key in tool.parameters}
            choices.append(self._grammar.schema({**definitions, "allOf": [schema]}, _origin(tool), one_line=True))
        return self._grammar.rule(" | ".join(choices))


def _origin(tool: Tool) -> str:
    return f"the schema of the tool {tool.name!r}"
