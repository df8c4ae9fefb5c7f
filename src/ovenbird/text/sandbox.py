"""Running untrusted Jinja as transformers would, within limits on time and memory.

Jinja's own sandbox keeps a template away from Python's objects. On top of that, every loop, call, filter and operator
here passes a check of the clock and of the size of its result, and the few that can make far more than they are given
are checked before they run. Messages of errors read on from "the chat template".
"""

import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ovenbird.base.errors import TemplateError

MOST_SOURCE_CHARACTERS = 1 << 17
SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.002
CHARACTERS, CHARACTERS_PER_INPUT = 1 << 20, 8
_MOST_BITS = 4096
_ADVICE = "give another as chat_template"

# No chat template needs these, and each can turn a small number into a long wait.
_BARRED_FILTERS = {"batch", "center", "pprint", "round", "slice", "striptags", "sum", "urlize", "wordwrap"}
_BARRED_METHODS = {"center", "encode", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate", "zfill"}
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]*(\d{4}|\*)|%\(|\{[^{}]*:[^{}]*(\d{4}|\{)")
_CONTAINERS = (list, tuple, set, KeysView, ValuesView, ItemsView)


@dataclass(frozen=True)
class _Budget:
    seconds: float
    deadline: float  # in this thread's CPU time, so that a busy machine fails no honest template
    characters: int
    verbatim: str

    def spend(self, size: int = 0) -> None:
        if size > self.characters:
            raise TemplateError(f"makes more than {self.characters:,} characters of text; {_ADVICE}")
        if time.thread_time() > self.deadline:
            raise TemplateError(f"was stopped after running for {self.seconds:.0f} s; {_ADVICE}")


_budget: ContextVar[_Budget] = ContextVar("budget")


@lru_cache(16)
def compile_template(source: str) -> jinja2.Template:
    if len(source) > MOST_SOURCE_CHARACTERS:
        raise TemplateError(f"has {len(source):,} characters, and the limit is {MOST_SOURCE_CHARACTERS:,}")
    try:
        tree = _Metering().visit(_ENVIRONMENT.parse(source))
        return _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"has a syntax error in line {error.lineno} ({error.message}); {_ADVICE}") from error
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # the limits of Python's own compiler
        raise TemplateError(f"cannot be compiled ({error}); {_ADVICE}") from error


def run_template(template: jinja2.Template, variables: dict[str, Any], verbatim: str = "") -> str:
    """`tojson` never escapes the characters in `verbatim`."""
    seconds = SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"])
    characters = CHARACTERS + CHARACTERS_PER_INPUT * _size(variables, 1 << 40)
    token = _budget.set(_Budget(seconds, time.thread_time() + seconds, characters, verbatim))
    try:
        return _concat(template.generate(variables))
    except TemplateError:
        raise
    except jinja2.exceptions.SecurityError as error:
        raise TemplateError(f"is unsafe ({error}); {_ADVICE}") from error
    except Exception as error:  # a template can provoke any of Python's errors
        raise TemplateError(f"fails on this conversation ({type(error).__name__}: {error!s:.300})") from error
    finally:
        _budget.reset(token)


def _size(value: Any, most: int) -> int:
    """About the length of the value's text, counted no further than `most`."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        item = waiting.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3 if item.bit_length() <= _MOST_BITS else most + 1
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
            size += 4 * len(item)
        elif isinstance(item, _CONTAINERS):
            waiting += item
            size += 2 * len(item)
    return size


def _checked(value: Any) -> Any:
    budget = _budget.get()
    budget.spend(len(value) if isinstance(value, str) else _size(value, budget.characters))
    return value


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.spend()
        yield item


def _collected(items: Iterable[Any], extra: int = 0) -> list[Any]:
    """The items in a list, provided that they fit together, with `extra` characters more for each."""
    budget, size, collected = _budget.get(), 0, []
    for item in items:
        size += extra + (len(item) if isinstance(item, str) else _size(item, budget.characters))
        budget.spend(size)
        collected.append(item)
    return collected


def _concat(pieces: Iterable[str]) -> str:
    return "".join(_collected(pieces))


def _foresee(name: str, subject: Any, arguments: list[Any]) -> None:
    """Check the string operations whose result, or work, is the product of what they are given."""
    if name not in ("replace", "indent", "format", "strip", "lstrip", "rstrip", "trim"):
        return
    budget, text = _budget.get(), str(subject)
    if name == "replace":
        shortest, longest = (pick(len(str(argument)) for argument in arguments) for pick in (min, max))
        occurrences = max(text.count(str(argument)) for argument in arguments) if longest > shortest else 0
        budget.spend(occurrences * longest if longest > 16 else 0)
    elif name == "indent":
        width = max((len(argument) if isinstance(argument, str) else argument for argument in arguments), default=4)
        budget.spend((len(text.splitlines()) + 1) * width)
    elif name == "format":
        fields = text.count("%") + text.count("{")
        too_wide = len(text) > MOST_SOURCE_CHARACTERS or _WIDE_FIELD.search(text[:4096]) or len(text) > 4096
        budget.spend(budget.characters + 1 if too_wide else fields * _size(arguments, budget.characters) // 4)
    else:
        budget.spend(len(text) * _size(arguments, budget.characters) // 64)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or test that is checked. It needs a budget, so Jinja cannot run it while compiling."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some its context before the subject

    @wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        subject, others = arguments[first], [*arguments[first + 1 :], *keywords.values()]
        _foresee(name, subject, others)
        if name in ("join", "list"):
            subject = _collected(subject, len(str(others[0])) if others and name == "join" else 0)
        return _checked(function(*arguments[:first], subject, *arguments[first + 1 :], **keywords))

    return metered


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own, this escapes no HTML and keeps the order of keys."""
    budget = _budget.get()
    if indent is not None and (len(indent) if isinstance(indent, str) else indent) > 64:
        raise ValueError("the indent is too wide")
    _checked(options)
    encoder = json.JSONEncoder(ensure_ascii=False, indent=indent, **options)
    text = _concat(encoder.iterencode(value)) if indent or options else encoder.encode(value)
    if ensure_ascii:
        return re.sub(f"[^\0-\x7e{budget.verbatim}]", lambda match: json.dumps(match[0])[1:-1], text)
    return text


def _raise_exception(message: Any) -> NoReturn:
    raise TemplateError(f"rejects the conversation: {message!s:.500}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern[:256])


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its content can change after it was measured


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Metering(NodeTransformer):
    """Puts checks where Jinja has no hook: in loops, and around the literals and `~` that build values."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_paced", node.iter)
        elif isinstance(node, nodes.Concat):
            node.nodes = [self._through("_checked", nodes.List(node.nodes, lineno=node.lineno))]
            return self._through("join", node.nodes[0])
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return self._through("_checked", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concat)  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        filters = {name: run for name, run in self.filters.items() if name not in _BARRED_FILTERS} | {"tojson": _tojson}
        self.filters = {name: _metered(name, run) for name, run in filters.items()}
        self.filters |= {"_paced": jinja2.pass_context(lambda _, items: _paced(items)), "_checked": _checked}
        self.tests = {name: _metered(name, run) for name, run in self.tests.items()}
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, "raise_exception": _raise_exception, "strftime_now": _strftime_now}

    def is_safe_attribute(self, owner: Any, attribute: str, value: Any) -> bool:
        is_barred = isinstance(owner, str | int) and attribute in _BARRED_METHODS
        return not is_barred and super().is_safe_attribute(owner, attribute, value)

    def unsafe_undefined(self, owner: Any, attribute: str) -> jinja2.Undefined:
        """Jinja would print nothing and carry on. It still does for `pop` and the like, which may be meant as keys."""
        if attribute.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"it reaches for {attribute}")
        return super().unsafe_undefined(owner, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = _checked([*arguments, *(value for key, value in keywords.items() if not key.endswith("_vars"))])
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and arguments:
                arguments = (_collected(arguments[0], len(subject)), *arguments[1:])
            _foresee(method.__name__, subject, given)
        return _checked(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str):
            _foresee("format", left, [right])
        elif operator == "**" and isinstance(right, int):
            budget.spend(right * _size(left, budget.characters) * 256 + right)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.spend(count * _size(repeated, budget.characters))
        return _checked(super().call_binop(context, operator, left, right))


_ENVIRONMENT = _Environment()
