"""Engine options and generation settings as flags of the same names, for every command."""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import typer

from ovenbird.base.declaration import PATH, Declaration, Domain, declarations
from ovenbird.base.errors import OptionError
from ovenbird.base.options import OPTIONS
from ovenbird.base.sizes import parse_size
from ovenbird.cli.terminal import read_text
from ovenbird.settings import Settings

Command = Callable[..., None]

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A GGUF file, checkpoint folder, LiteRT bundle, owner/repo[:QUANT], Ollama's NAME[:TAG] or a named model.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Write the result as JSON.")]
_SWITCH_WORDS = {"true": True, "on": True, "false": False, "off": False}


class Flag(NamedTuple):
    """A command-line flag. `parse` turns what was typed into the API's value, or raises a `ValueError` with why not."""

    type: Any
    help: str
    metavar: str | None = None
    parse: Callable[[Any], Any] | None = None


def with_flags(**groups: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Add each group's flags to a command. Its parameter of the group's name gets a dict of those that were given.

    If its `model` is a named model, that one's own options stand in for the `options` that were not.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            for parameter, flags in groups.items():
                typed = {name: arguments.pop(name) for name in flags}
                arguments[parameter] = {n: _parse(n, flags[n], v) for n, v in typed.items() if v not in (None, [])}
            if "model" in arguments and "options" in groups:
                arguments["options"] = _own_options(arguments["model"], groups["options"]) | arguments["options"]
            command(**arguments)

        parameters = [own for own in inspect.signature(command).parameters.values() if own.name not in groups]
        for name, flag in (item for flags in groups.values() for item in flags.items()):
            option = typer.Option(help=flag.help, metavar=flag.metavar, show_default=False)
            annotation = Annotated[flag.type | None, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate


def only(flags: Mapping[str, Flag], *names: str) -> dict[str, Flag]:
    return {name: flags[name] for name in names}


def without(flags: Mapping[str, Flag], *names: str) -> dict[str, Flag]:
    return {name: flag for name, flag in flags.items() if name not in names}


def _own_options(model: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    from ovenbird.loading.sources import named_model

    named = named_model(model)
    return {name: value for name, value in named.options.items() if name in flags} if named else {}


def _parse(name: str, flag: Flag, typed: Any) -> Any:
    try:
        return flag.parse(typed) if flag.parse else typed
    except ValueError as error:
        raise OptionError(f"--{name.replace('_', '-')}: {error}", field=name) from error


def parse_setting(name: str, typed: str) -> Any:
    """A setting's value from one piece of text, as `/set` in a chat gives it."""
    flag = SETTINGS[name]
    if flag.type is bool:
        value: Any = _SWITCH_WORDS.get(typed.lower(), typed)
    elif flag.type == list[str]:
        value = [typed]
    else:
        try:
            value = flag.type(typed)
        except ValueError:
            return typed  # The setting's own check says what it must be.
    return _parse(name, flag, value)


def _text(typed: str) -> str:
    """A file's content or, if it has the punctuation of a template, a grammar or JSON, what was typed."""
    inline = re.search(r"[{\[\"]|::=|: ", typed) and not os.path.lexists(typed)
    return typed if inline else read_text(typed)


def _json(typed: str) -> Any:
    text = _text(typed)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{'the value' if text is typed else typed} is not JSON ({error})") from error


def pairs(typed: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in typed if "=" not in pair]:
        raise ValueError(f"{wrong[0]!r} must be a name, '=' and a value")
    return dict(pair.split("=", 1) for pair in typed)


def _biases(typed: list[str]) -> dict[int, float]:
    if len(typed) == 1 and typed[0].startswith("{"):  # as in OpenAI's API
        return _json(typed[0])
    return {int(token): float(bias) for token, bias in pairs(typed).items()}


def _tool_choice(typed: str) -> object:
    return typed if typed in ("auto", "none", "required") else {"type": "function", "function": {"name": typed}}


LOGGING = {"log_level": Flag(Literal["debug", "info", "warning", "error"], "How much to log. Default: warning.")}

# Most flags follow from their declaration. These need another type on the command line, or a better placeholder.
_FORMS: dict[str, dict[str, Any]] = {
    "cache_memory": {"type": str, "metavar": "SIZE", "parse": parse_size},
    "disk_cache": {"type": str, "metavar": "SIZE", "parse": lambda typed: 0 if typed == "0" else parse_size(typed)},
    "cache_dir": {"metavar": "FOLDER"},
    "device_properties": {"type": list[str], "metavar": "NAME=VALUE", "parse": pairs},
    "logit_bias": {"type": list[str], "metavar": "ID=BIAS", "parse": _biases},
    "stop": {"type": list[str], "metavar": "TEXT", "parse": None},
    "regex": {"metavar": "PATTERN"},
    "grammar": {"metavar": "FILE|TEXT", "parse": _text},
    "tool_choice": {"parse": _tool_choice},
}
_METAVARS = {int: "N", float: "X", str: "NAME"}


def _usual_flag(domain: Domain, summary: str) -> Flag:
    if domain.type in (Mapping, list):
        return Flag(str, summary, "FILE|JSON", _json)
    if domain is PATH:
        return Flag(str, summary, "PATH")
    return Flag(domain.type, summary, "|".join(domain.choices) or _METAVARS.get(domain.type))


def _flag(declared: Declaration) -> Flag:
    flag = _usual_flag(declared.domain, declared.help)._replace(**_FORMS.get(declared.name, {}))
    if flag.type == list[str]:
        return flag._replace(help=f"{flag.help} May be repeated.")
    if default := declared.unset or declared.default:
        return flag._replace(help=f"{flag.help} Default: {default}.")
    return flag


ENGINE = {name: _flag(declared) for name, declared in OPTIONS.items()} | {
    "chat_template": Flag(str, "A Jinja template to use in place of the model's.", "FILE|TEXT", _text),
    "draft": Flag(
        str, "Speculative decoding: auto, off, lookup, own, or a drafter or smaller model. Default: auto.", "MODEL"
    ),
}
SETTINGS = {name: _flag(declared) for name, declared in declarations(Settings).items()}
