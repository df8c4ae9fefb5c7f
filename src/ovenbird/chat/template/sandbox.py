"""Running untrusted Jinja as transformers would, within a budget.

Jinja's own sandbox keeps a template away from Python's objects. On top of that, every loop, call, filter and operator
here checks the clock and the size of its result, and the few filters and methods that pad, wrap or batch are left out.
Messages of errors read on from "the chat template".
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ovenbird.base.errors import TemplateError
from ovenbird.chat.template.budget import ADVICE, Budget

MAX_SOURCE_CHARACTERS = 1 << 17
_WIDEST_INDENT = 64
_MAX_DATE_PATTERN_LENGTH = 256

# No chat template needs these, and each can turn a small input into a long wait.
_BARRED_FILTERS = {"batch", "center", "pprint", "round", "slice", "striptags", "sum", "urlize", "wordwrap"}
_BARRED_METHODS = {"center", "encode", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate", "zfill"}

_budget: ContextVar[Budget] = ContextVar("budget")
_verbatim: ContextVar[str] = ContextVar("verbatim")


@lru_cache(16)
def compile_template(source: str) -> jinja2.Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateError(f"has {len(source):,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}")
    try:
        tree = _Metering().visit(_ENVIRONMENT.parse(source.removeprefix("\ufeff")))
        return _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"has a syntax error in line {error.lineno} ({error.message}); {ADVICE}") from error
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # the limits of Python's own compiler
        raise TemplateError(f"cannot be compiled ({error}); {ADVICE}") from error


def run_template(template: jinja2.Template, variables: dict[str, Any], verbatim: str = "") -> str:
    """`tojson` never escapes the characters in `verbatim`."""
    _verbatim.set(verbatim)
    token = _budget.set(Budget.starting_now(variables))
    try:
        return _concat(template.generate(variables))
    except TemplateError:
        raise
    except SecurityError as error:
        raise TemplateError(f"is unsafe ({error}); {ADVICE}") from error
    except Exception as error:  # a template can provoke any of Python's errors
        raise TemplateError(f"fails on this conversation ({type(error).__name__}: {error!s:.300})") from error
    finally:
        _budget.reset(token)


def _checked(value: Any) -> Any:
    return _budget.get().checked(value)


@jinja2.pass_context  # or Jinja would call it while compiling
def _paced(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.allow()
        yield item


@jinja2.pass_context
def _written(_: Context, value: Any) -> Any:
    return _budget.get().write(value)


def _concat(pieces: Iterable[str]) -> str:
    return "".join(_budget.get().collected(pieces))


def _metered(name: str, function: Any) -> Callable[..., Any]:
    """A filter or test that is checked. It needs a budget, so Jinja cannot run it while compiling."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some its context before the subject

    @wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        subject, *others = arguments[first:]
        budget.foresee(name, subject, *others, **keywords)
        if name in ("join", "list"):
            subject = budget.collected(subject, extra=len(str(others[0] if others else keywords.get("d", ""))))
        return budget.checked(function(*arguments[:first], subject, *others, **keywords))

    return metered


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own, this escapes no HTML and keeps the order of keys."""
    if indent is not None and (len(indent) if isinstance(indent, str) else indent) > _WIDEST_INDENT:
        raise ValueError("the indent is too wide")
    if isinstance(value, Iterator):  # what `map` and `select` give
        value = _budget.get().collected(value)
    encoder = json.JSONEncoder(ensure_ascii=False, indent=indent, **options)
    text = _concat(encoder.iterencode(value)) if indent or options else encoder.encode(value)
    if ensure_ascii:
        return re.sub(f"[^\0-\x7e{_verbatim.get()}]", lambda match: json.dumps(match[0])[1:-1], text)
    return text


def _raise_exception(message: Any) -> NoReturn:
    raise TemplateError(f"rejects the conversation: {message!s:.500}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern[:_MAX_DATE_PATTERN_LENGTH])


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
            return self._through("join", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return self._through("_checked", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concat)

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions, finalize=_written
        )
        filters = {name: run for name, run in self.filters.items() if name not in _BARRED_FILTERS} | {"tojson": _tojson}
        self.filters = {name: _metered(name, run) for name, run in filters.items()}
        self.filters |= {"_paced": _paced, "_checked": _checked}
        self.tests = {name: _metered(name, run) for name, run in self.tests.items()}
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, "raise_exception": _raise_exception, "strftime_now": _strftime_now}

    def is_safe_attribute(self, owner: Any, attribute: str, value: Any) -> bool:
        is_barred = isinstance(owner, str | int) and attribute in _BARRED_METHODS
        return not is_barred and super().is_safe_attribute(owner, attribute, value)

    def unsafe_undefined(self, owner: Any, attribute: str) -> jinja2.Undefined:
        """Jinja would print nothing and carry on. It still does for `pop` and the like, which may be meant as keys."""
        if attribute.startswith("_"):
            raise SecurityError(f"it reaches for {attribute}")
        return super().unsafe_undefined(owner, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        named = {key: value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")}
        budget.checked((arguments, named))
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str):
            budget.foresee(method.__name__, subject, *arguments, **named)
            if method.__name__ == "join":
                arguments = tuple(budget.collected(items, extra=len(subject)) for items in arguments)
        return budget.checked(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.foresee(operator, left, right)
        return budget.checked(super().call_binop(context, operator, left, right))


_ENVIRONMENT = _Environment()
