"""The grammar of tool calls, as it follows from a format's record."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ovenbird.chat.constraints.arguments import origin_of
from ovenbird.chat.constraints.grammar import ANY_TEXT, Grammar
from ovenbird.chat.constraints.lark import literal
from ovenbird.chat.constraints.markers import sequence
from ovenbird.chat.constraints.notation import GEMMA, JSON, PYTHON, Notation
from ovenbird.chat.constraints.schema import Origin
from ovenbird.chat.formats.format import CallFormat, GemmaArguments, JsonArguments, PythonArguments, TaggedArguments
from ovenbird.chat.formats.markers import NAME, phrases, pieces, trailing_space, without_prefix, without_suffix
from ovenbird.chat.formats.parameters import Parameter, properties_of
from ovenbird.chat.tools import Tool, Toolset

_ANY_CALL = Origin("tools", "a call")
_INDENT = "/[ \\n]{1,12}/?"
_ANY_OBJECT = {"type": "object"}
_OTHER_TYPES = ["null", "boolean", "number", "array", "object"]
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_PYTHON_STRINGS = r"""/'([^'\\\n]|\\[\\'"nrt]|\\u[0-9a-fA-F]{4})*'/"""


def call_grammars(grammar: Grammar, toolset: Toolset, formats: Iterable[CallFormat]) -> list["CallGrammar"]:
    """One for each spelling of a call. Those that write arguments alike share the rules for them."""
    shared: dict[Any, dict[str, str]] = defaultdict(dict)
    return [CallGrammar(grammar, toolset, format, shared[format.arguments, format.tail]) for format in formats]


class CallGrammar:
    """The grammar of tool calls in one format.

    Arguments follow the tool's schema if a call is required or the tool is strict; else they are any object.
    """

    def __init__(self, grammar: Grammar, toolset: Toolset, format: CallFormat, arguments: dict[str, str]) -> None:
        self.format = format
        self._grammar = grammar
        self._toolset = toolset
        self._arguments = arguments

    def run(self) -> str:
        """A whole run of calls."""
        return self._grammar.rule(f"{sequence(self.format.opener)} {self._call} {self.after_call}")

    def after_trigger(self) -> str:
        """The rest of a run that the format's trigger has begun."""
        rest = without_prefix(self.format.opener, self.format.trigger)
        return self._grammar.rule(f"{sequence(rest)} {self._call} {self.after_call}")

    @property
    def is_free(self) -> bool:
        """Whether the model is left alone in a call. No lexer can tell where an unescaped Python string ends."""
        is_python = isinstance(self.format.arguments, PythonArguments)
        return is_python and not any(map(self.is_enforced, self._toolset.allowed.values()))

    def head(self, tool: Tool) -> str:
        return self.format.head.replace(NAME, tool.name)

    def arguments(self, tool: Tool) -> str:
        """The arguments, and the tail that follows them."""
        key = tool.name if self.is_enforced(tool) else ""
        if key not in self._arguments:
            body = self._enforced_arguments(tool) if key else self._any_arguments()
            self._arguments[key] = self._grammar.rule(f"{body} {sequence(self.format.tail)}")
        return self._arguments[key]

    def is_enforced(self, tool: Tool) -> bool:
        return self._toolset.required or tool.strict

    @cached_property
    def after_call(self) -> str:
        """Any more calls, and the closer. A last tag of several may be the template's own way to end the turn."""
        format = self.format
        more = ""
        if self._toolset.parallel and format.separator is not None:
            more = f"({sequence(format.separator)} {self._call})* "
        *earlier, last = phrases(format.closer) or [""]
        if earlier and last.startswith("<"):
            return self._grammar.rule(f"{more}{sequence(without_suffix(format.closer, last))} ({sequence(last)})?")
        return self._grammar.rule(more + sequence(format.closer))

    @cached_property
    def _call(self) -> str:
        tools = self._toolset.allowed.values()
        return self._grammar.rule(" | ".join(f"{sequence(self.head(tool))} {self.arguments(tool)}" for tool in tools))

    @property
    def _is_one_line(self) -> bool:
        return self.format.arguments != JsonArguments(indented=True)

    def _any_arguments(self) -> str:
        match self.format.arguments:
            case TaggedArguments() as style:
                key = f"/[^<>\\n\\x{ord(pieces(style.value_opener)[0][0]) % 128:02x}]+/"
                value = f"{self._value_opener(style, is_padded=False)} {self._any_value}"
                return f"({sequence(style.key_opener)} {key} {value})*"
            case PythonArguments():
                key = r"/[\w.$@-]+/"
                literals = self._grammar.schema(True, _ANY_CALL, one_line=True, notation=PYTHON)
                value = f"({literals} | {_PYTHON_STRINGS})"
                return f'"(" ({key} "=" {value} ("," " "? {key} "=" {value})*)? ")"'
            case GemmaArguments(quote):
                return self._grammar.schema(_ANY_OBJECT, _ANY_CALL, one_line=True, notation=_gemma(quote))
        return self._grammar.schema(_ANY_OBJECT, _ANY_CALL, one_line=self._is_one_line)

    def _custom_input(self, tool: Tool) -> str:
        def string(notation: Notation) -> str:
            assert tool.input_format
            return self._grammar.string(tool.input_format, origin_of(tool), notation)

        match self.format.arguments:
            case TaggedArguments() as style:
                opener = self._value_opener(style, is_padded=True)
                return f"{sequence(style.key_opener + 'input')} {opener} {string(_until_closer(style))}"
            case PythonArguments():
                return f"{sequence('(input=')} {string(PYTHON)} {literal(')')}"
            case GemmaArguments(quote):
                return f"{sequence('{input:')} {string(_gemma(quote))} {literal('}')}"
        key = sequence('"input": ')
        return f"{literal('{')} {_INDENT} {key} {string(JSON)} {_INDENT} {literal('}')}"

    def _enforced_arguments(self, tool: Tool) -> str:
        if tool.input_format:
            return self._custom_input(tool)
        match self.format.arguments:
            case TaggedArguments() as style:
                members = (
                    f"({sequence(style.key_opener + name)} {self._tagged_value(style, tool, name)})" + "?" * optional
                    for name, optional in _members(tool)
                )
                return " ".join(members)
            case PythonArguments():
                return self._python_arguments(tool)
            case GemmaArguments(quote):
                # Gemma's template sorts the keys, and so has the model learnt to.
                ordered = tool.parameters | {"properties": dict(sorted(properties_of(tool.parameters).items()))}
                schema = _ANY_OBJECT | (ordered if "properties" in tool.parameters else tool.parameters)
                return self._grammar.schema(schema, origin_of(tool), one_line=True, notation=_gemma(quote))
        return self._grammar.schema(_ANY_OBJECT | tool.parameters, origin_of(tool), one_line=self._is_one_line)

    def _python_arguments(self, tool: Tool) -> str:
        """Built from the end: `first` is the rest when nothing is written yet, and `later` when a comma is due."""
        first = later = '")"'
        for name, optional in reversed(_members(tool)):
            value = self._value(tool, name, PYTHON)
            if Parameter.of(name, tool.parameters).takes_any_text:
                value = f"({value} | {_PYTHON_STRINGS})"
            member = self._grammar.rule(f'{literal(name)} "=" {value} {later}')
            first = self._grammar.rule(f"{member} | {first}") if optional else member
            later = self._grammar.rule(f'"," " "? {member}' + (f" | {later}" if optional else ""))
        return f'"(" {first}'

    def _tagged_value(self, style: TaggedArguments, tool: Tool, name: str) -> str:
        parameter = Parameter.of(name, tool.parameters)
        if parameter.takes_any_text or properties_of(tool.parameters).get(name) in (None, True, {}):
            return f"{self._value_opener(style, is_padded=False)} {self._any_value}"
        choices = []
        if "string" in parameter.types:
            choices.append(self._value(tool, name, _until_closer(style), None if parameter.is_text else "string"))
        if not parameter.is_text:
            others = [self._value(tool, name, JSON, _OTHER_TYPES if choices else None)]
            if not parameter.is_listed:
                others += [words for kind, words in _PYTHON_WORDS.items() if kind in parameter.types]
            choices.append(f"({' | '.join(others)}) {sequence(style.value_closer)}")
        if parameter.is_optional and "string" not in parameter.types:  # the reader leaves an empty one out
            choices.append(sequence(style.value_closer))
        return f"{self._value_opener(style, is_padded=True)} ({' | '.join(choices)})"

    def _value(self, tool: Tool, name: str, notation: Notation, types: Any = None) -> str:
        schema = tool.parameters
        if types:
            narrowed = {"allOf": [schema["properties"][name], {"type": types}]}
            schema = schema | {"properties": schema["properties"] | {name: narrowed}}
        return self._grammar.schema(schema, origin_of(tool), one_line=True, notation=notation, property=name)

    def _value_opener(self, style: TaggedArguments, is_padded: bool) -> str:
        openers = " | ".join(sequence(opener.rstrip()) for opener in (style.value_opener, style.other_opener) if opener)
        padding = trailing_space(style.value_opener)
        return f"({openers}) {literal(padding)}" if is_padded and padding else f"({openers})"

    @cached_property
    def _any_value(self) -> str:
        assert isinstance(self.format.arguments, TaggedArguments)
        return self._grammar.shortest(f"{ANY_TEXT} {literal(self.format.arguments.value_closer.strip())}")


def _until_closer(style: TaggedArguments) -> Notation:
    return Notation(quote=style.value_closer, escapes=False, opens=False)


def _gemma(quote: str) -> Notation:
    return replace(GEMMA, quote=quote)


def _members(tool: Tool) -> list[tuple[str, bool]]:
    """The name of each parameter, and whether it is optional."""
    required = tool.parameters.get("required")
    required = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    return [(name, name not in required) for name in {**properties_of(tool.parameters), **dict.fromkeys(required)}]
