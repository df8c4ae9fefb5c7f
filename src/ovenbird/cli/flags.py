"""Engine options and generation settings as flags of the same names, declared once for every command."""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import typer

from ovenbird.base.errors import OptionError
from ovenbird.cli.terminal import read_text

Command = Callable[..., None]

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A GGUF file, checkpoint folder, LiteRT bundle, owner/repo[:QUANT] or ollama:NAME:TAG."
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Write the result as JSON.")]


class Flag(NamedTuple):
    """`parse` turns what was typed into the API's value, and raises a `ValueError` that says why it cannot."""

    type: Any
    help: str
    metavar: str | None = None
    parse: Callable[[Any], Any] | None = None


def with_flags(**groups: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Add each group's flags to a command. Its parameter of the group's name gets a dict of those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            for parameter, flags in groups.items():
                typed = {name: arguments.pop(name) for name in flags}
                arguments[parameter] = {n: _parse(n, flags[n], v) for n, v in typed.items() if v not in (None, [])}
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


def _parse(name: str, flag: Flag, typed: Any) -> Any:
    try:
        return flag.parse(typed) if flag.parse else typed
    except ValueError as error:
        raise OptionError(f"--{name.replace('_', '-')}: {error}") from error


def _size(typed: str) -> int:
    if not (size := re.fullmatch(r"(\d{1,16}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", typed.lower())):
        raise ValueError(f"{typed!r} is not a size such as 512M or 2G")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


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

ENGINE = {
    "device": Flag(str, "cpu (default), reference, openvino or openvino:NAME; see `ovenbird devices`.", "NAME"),
    "mode": Flag(str, "OpenVINO only: dynamic, static or stateful.", "MODE"),
    "offload_layers": Flag(int, "Run this many layers on the device and the rest on cpu.", "N"),
    "context_length": Flag(int, "The most tokens in a session. Default: the trained length.", "N"),
    "cache_memory": Flag(str, "The most memory for all sessions' caches, such as 2G.", "SIZE", _size),
    "cache_type": Flag(str, "Keep keys and values as f16 (default) or q8_0.", "TYPE"),
    "chunk_size": Flag(int, "The most tokens in one step.", "N"),
    "chat_template": Flag(str, "A Jinja template to use in place of the model's.", "FILE|TEXT", _text),
    "threads": Flag(int, "Default: the physical cores that this process may use.", "N"),
    "cache_dir": Flag(str, "Where compiled code and converted models are kept.", "FOLDER"),
    "quantize": Flag(str, "For checkpoints: q8_0, q4_0, ... Default: the weights as they are.", "TYPE"),
    "requantize": Flag(str, "OpenVINO only, lossy, for NPUs: q4_128, q4_row or q8_row.", "SCHEME"),
    "map_weights": Flag(bool, "Keep packed weights in the cache and map them from there."),
    "draft": Flag(str, "Speculative decoding: a smaller model, or 'lookup'.", "MODEL"),
    "device_properties": Flag(list[str], "An OpenVINO property; may be repeated.", "NAME=VALUE", pairs),
}

SETTINGS = {
    "max_tokens": Flag(int, "The most tokens in a reply.", "N"),
    "temperature": Flag(float, "0 is greedy.", "X"),
    "top_k": Flag(int, "Sample from the k likeliest tokens.", "N"),
    "top_p": Flag(float, "Sample from the likeliest tokens that make up this probability.", "X"),
    "min_p": Flag(float, "Leave out tokens under this share of the likeliest one's probability.", "X"),
    "repeat_penalty": Flag(float, "Above 1, makes recent tokens less likely.", "X"),
    "presence_penalty": Flag(float, "Taken from the logit of each token that has appeared.", "X"),
    "frequency_penalty": Flag(float, "Taken from a token's logit for each time that it has appeared.", "X"),
    "logit_bias": Flag(list[str], "Add to a token's logit; may be repeated.", "ID=BIAS", _biases),
    "seed": Flag(int, "The same seed gives the same reply.", "N"),
    "stop": Flag(list[str], "End the reply before this text; may be repeated.", "TEXT"),
    "ignore_eos": Flag(bool, "Go on past the model's end tokens."),
    "logprobs": Flag(int, "Report log-probabilities, with this many alternatives.", "N"),
    "json_schema": Flag(str, "Reply with JSON that fits this schema.", "FILE|JSON", _json),
    "regex": Flag(str, "Reply with text that matches this pattern.", "PATTERN"),
    "grammar": Flag(str, "Reply with text in this GBNF or Lark grammar.", "FILE|TEXT", _text),
    "tools": Flag(str, "A list of functions that the model may call, in OpenAI's format.", "FILE|JSON", _json),
    "tool_choice": Flag(str, "auto, none, required or a function's name.", "CHOICE", _tool_choice),
    "parallel_tool_calls": Flag(bool, "Allow several calls in one reply."),
    "template_options": Flag(str, "For the chat template, such as '{\"enable_thinking\": false}'.", "FILE|JSON", _json),
    "lora": Flag(str, "A LoRA adapter: a GGUF file or a PEFT folder.", "PATH"),
    "lora_scale": Flag(float, "The adapter's strength. Default: 1.", "X"),
    "overflow": Flag(str, "At a full context: error or drop_oldest.", "POLICY"),
}
