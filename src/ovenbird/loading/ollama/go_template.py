"""Go's text/template, as Ollama's chat templates use it, translated to Jinja.

The result runs in the same sandbox as any other chat template. `templates/go_*.jinja` supply what Ollama does around
a template: they build its data from `messages`, and call the translation as the macro `body(root)`.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count

from ovenbird.base.errors import TemplateError

MAX_NESTING = 64

_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|:=|[=|,(]|\)(?:\.\w+)*|-?\d+|[$.]?\w*(?:\.\w+)+|[$.]\w*|\w+|\S", re.ASCII)
_SPACES = " \t\r\n"

# Go's names for a message's fields, where ours are not just the same words in lower case.
_FIELDS = {"Thinking": "reasoning_content", "ToolName": "name", "Defs": "$defs"}
_TEXT_FIELDS = {"Thinking", "ToolName", "ToolCallID", "ID", "Description", "System", "Prompt", "Response", "Suffix"}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}


def _listed(value: str) -> str:
    """To Ollama, a schema's `type` is always a list."""
    return f"([{value}] if {value} is string else {value} or [])" if value.endswith('["type"]') else value


def _equals_any(value: str, *others: str) -> str:
    return " or ".join(f"{value} == {other}" for other in others)


def _length(value: str) -> str:
    return f"({_listed(value)} or '') | length"


def _index(value: str, *keys: str) -> str:
    return _listed(value) + "".join(f"[{key}]" for key in keys)


def _slice(value: str, start: str = "", stop: str = "") -> str:
    return f"{value}[{start}:{stop}]"


def _printf(form: str, *values: str) -> str:
    pieces = re.split(r"(%\*?.)", json.loads(form))
    remaining = list(values)
    parts = []
    for piece in pieces:
        if piece in ("%s", "%d", "%v", "%q"):
            parts.append(f"{'go_json' if piece == '%q' else 'go_print'}({remaining.pop(0)})")
        elif piece == "%*s":  # Granite's template counts with it, as Go's templates cannot add
            width = remaining.pop(0)
            text = remaining.pop(0)
            parts.append(f"(' ' * ({width} - {text} | length)) ~ {text}")
        elif piece.startswith("%") and piece != "%%":
            raise ValueError(f"printf with {piece}")
        else:
            parts.append(_literal(piece.replace("%%", "%")))
    return " ~ ".join(parts)


_FUNCTIONS: Mapping[str, Callable[..., str]] = {
    "and": lambda *values: " and ".join(values),
    "or": lambda *values: " or ".join(values),
    "not": "not {}".format,
    "eq": _equals_any,
    "ne": "{} != {}".format,
    "lt": "{} < {}".format,
    "le": "{} <= {}".format,
    "gt": "{} > {}".format,
    "ge": "{} >= {}".format,
    "len": _length,
    "index": _index,
    "slice": _slice,
    "print": lambda *values: " ~ ".join(f"go_print({value})" for value in values),
    "printf": _printf,
    "json": "go_json({})".format,
    "currentDate": lambda *_: "strftime_now('%Y-%m-%d')",
    "yesterdayDate": lambda *_: "go_yesterday()",
    "toTypeScriptType": "go_typescript({})".format,
}


def translate(source: str, *, until_response: bool = False) -> str:
    """The body of a Jinja macro with the argument `root`.

    With `until_response`, nothing is written after `{{ .Response }}`: that is the turn which the model completes.
    """
    translator = _Translator(until_response)
    position = 0
    trims_next = False
    for action in _ACTION.finditer(source):
        text = source[position : action.start()]
        text = text.lstrip(_SPACES) if trims_next else text
        translator.text(text.rstrip(_SPACES) if action[1] else text)
        try:
            if not action[2].startswith("/*"):
                translator.action(_WORD.findall(action[2]))
        except (ValueError, TypeError, IndexError) as error:
            raise TemplateError(f"cannot translate {action[0]!r:.80} ({error})") from error
        position = action.end()
        trims_next = bool(action[3])
    translator.text(source[position:].lstrip(_SPACES) if trims_next else source[position:])
    return translator.finish()


@dataclass
class _Block:
    """An open `if`, `with` or `range`. `dot` is the expression that "." means in it, and `closers` end it."""

    dot: str
    closers: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    """Go's variables can be assigned from inside a loop, so each becomes an attribute of one Jinja namespace."""

    def __init__(self, until_response: bool) -> None:
        self._until_response = until_response
        self._silent = False
        self._blocks = [_Block("root", variables={"$": "root"})]
        self._numbers = count()
        self._output = ["{% set go = namespace() %}"]

    def text(self, text: str) -> None:
        if "{{" in text:
            raise TemplateError(f"cannot translate {text[text.index('{{') :]!r:.80} (it is not closed)")
        if text:
            self._write(_literal(text))

    def action(self, words: list[str]) -> None:
        match words:
            case ["if" | "with" | "range" as keyword, *rest]:
                if len(self._blocks) > MAX_NESTING:
                    raise ValueError(f"more than {MAX_NESTING} blocks are open")
                self._blocks.append(_Block(self._blocks[-1].dot))
                self._open(keyword, rest)
            case ["else", *rest]:
                self._blocks[-1].dot = self._blocks[-2].dot
                self._statement("else")
                if rest:
                    self._open(rest[0], rest[1:])
            case ["end"]:
                if len(self._blocks) == 1:
                    raise ValueError("no block is open")
                for closer in reversed(self._blocks.pop().closers):
                    self._statement(closer)
            case ["break" | "continue" as keyword]:
                self._statement(keyword)
            case [_, ":=" | "=", *_]:
                self._value(words)
            case _:
                self._write(f"go_print({self._pipeline(words)})")
                self._silent |= self._until_response and any(word.endswith(".Response") for word in words)

    def finish(self) -> str:
        if len(self._blocks) > 1:
            raise TemplateError("cannot translate a block that has no {{ end }}")
        return "".join(self._output)

    def _open(self, keyword: str, words: list[str]) -> None:
        block = self._blocks[-1]
        if keyword == "range":
            self._open_range(words)
            block.closers.append("endfor")
            return
        condition = self._value(words)
        if keyword == "with":
            condition = block.dot = self._keep(condition)
        self._statement(f"if {condition}")
        block.closers.append("endif")

    def _open_range(self, words: list[str]) -> None:
        """Go goes through a map in the order of its keys."""
        block = self._blocks[-1]
        start = words.index(":=") + 1 if ":=" in words else 0
        names = [word for word in words[:start] if word.startswith("$")]
        items = self._keep(_listed(self._pipeline(words[start:])))
        item = f"item{next(self._numbers)}"
        self._statement(f"for {item} in ({items} | dictsort(true) if {items} is mapping else {items} or [])")
        block.dot = self._keep(f"{item}[1] if {items} is mapping else {item}")
        if names:
            block.variables[names[-1]] = block.dot
        if len(names) > 1:
            block.variables[names[0]] = self._keep(f"{item}[0] if {items} is mapping else loop.index0")

    def _value(self, words: list[str]) -> str:
        """A pipeline, which may be declared as a variable or assigned to one."""
        match words:
            case [name, ":=", *rest]:
                variable = self._keep(self._pipeline(rest))
                self._blocks[-1].variables[name] = variable
            case [name, "=", *rest]:
                variable = self._variable(name)
                self._statement(f"set {variable} = {self._pipeline(rest)}")
            case _:
                return self._pipeline(words)
        return variable

    def _pipeline(self, words: list[str]) -> str:
        """In `a | f b`, the function's last argument is `a`. Each level of parentheses has its own commands."""
        levels: list[list[list[str]]] = [[[]]]
        for word in words:
            if word == "(":
                levels.append([[]])
            elif word == "|":
                levels[-1].append([])
            elif word.startswith(")"):
                inner = _piped(levels.pop())
                levels[-1][-1].append(_with_fields(inner, word.split(".")[1:]))
            else:
                levels[-1][-1].append(word if word in _FUNCTIONS else self._operand(word))
        if len(levels) > 1:
            raise ValueError("a parenthesis is not closed")
        return _piped(levels[0])

    def _operand(self, word: str) -> str:
        if word.startswith('"'):
            return _literal(json.loads(word, strict=False))
        if word.startswith("`"):
            return _literal(word[1:-1])
        if word.startswith((".", "$")):
            name, *fields = word.split(".")
            return _with_fields(self._variable(name) if name else self._blocks[-1].dot, list(filter(None, fields)))
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if re.fullmatch(r"-?[0-9]+", word):
            return str(int(word))
        raise ValueError(f"{word} is not supported")

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise ValueError(f"{name} is not declared")

    def _keep(self, value: str) -> str:
        variable = f"go.v{next(self._numbers)}"
        self._statement(f"set {variable} = {value}")
        return variable

    def _statement(self, statement: str) -> None:
        self._output.append(f"{{% {statement} %}}")

    def _write(self, value: str) -> None:
        if not self._silent:
            self._output.append(f"{{{{ {value} }}}}")


def _piped(commands: list[list[str]]) -> str:
    result: list[str] = []
    for first, *arguments in commands:
        if first in _FUNCTIONS:
            arguments = [f"({_FUNCTIONS[word]()})" if word in _FUNCTIONS else word for word in arguments]
            result = [f"({_FUNCTIONS[first](*arguments, *result)})"]
        elif arguments or result:
            raise ValueError("only a function takes arguments")
        else:
            result = [first]
    return result[0]


def _with_fields(value: str, fields: list[str]) -> str:
    for name in fields:
        key = _FIELDS.get(name) or re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        value = f'{value}.get("{key}")' if hasattr(dict, key) else f'{value}["{key}"]'  # Jinja would find the method
        if name in _TEXT_FIELDS:
            value = f"({value} or '')"
    return value


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
