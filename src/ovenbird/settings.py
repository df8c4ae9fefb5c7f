"""The settings of a session or of one call. Each is declared here alone."""

# ruff: noqa: RUF009 (`declare` makes a field)

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ovenbird.base.declaration import (
    BOOLEAN,
    PATH,
    Domain,
    declarations,
    declare,
    instance,
    json_value,
    number,
    one_of,
    whole,
)
from ovenbird.base.errors import OptionError
from ovenbird.schemas import is_type, schema_of, tool_of

PER_SESSION = ("lora", "lora_scale", "overflow", "cache_salt")
FOR_SCORING = (
    "tools",
    "continue_final_message",
    "template_options",
    "parse_special",
    "lora",
    "lora_scale",
    "cache_salt",
)
MAX_LOGPROBS = 1024
MAX_STOP_STRINGS = 256
_LARGE = 1e6


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOP_STRINGS:
        raise ValueError
    if not all(isinstance(stop, str) and stop for stop in strings):
        raise ValueError
    return tuple(strings)


def _biases(value: Any) -> dict[int, float]:
    token = whole(0, 1 << 31).convert
    bias = number(-math.inf, _LARGE).convert
    try:
        return {token(int(key) if isinstance(key, str) else key): bias(amount) for key, amount in value.items()}
    except (AttributeError, ValueError, OverflowError):
        raise ValueError from None


def _schema(value: Any) -> Any:
    return json_value("", Mapping, str, bool).convert(schema_of(value) if is_type(value) else value)


def _tools(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        raise ValueError
    return json_value("", list).convert([tool_of(tool) if callable(tool) else tool for tool in value])


_COUNT = whole(0, 1 << 62)
_SHARE = number(0, 1)
_SIGNED = number(-_LARGE, _LARGE)
_STOPS = Domain(
    list,
    f"a string or a list of at most {MAX_STOP_STRINGS} strings, none of them empty",
    _stop_strings,
    accepts="str | Sequence[str]",
)
_BIASES = Domain(
    Mapping, "a mapping from token ids to numbers", _biases, accepts="Mapping[int, float] | Mapping[str, float]"
)
_SCHEMA = Domain(
    Mapping, "a JSON Schema, as a dict or as text, or a type such as a pydantic class", _schema, accepts="object"
)
_TOOLS = Domain(
    list,
    "a list of tool definitions or annotated functions",
    _tools,
    accepts="Sequence[Mapping[str, Any] | Callable[..., Any]]",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every setting, with its value where neither the caller nor the model gives one."""

    max_tokens: int | None = declare(
        None, _COUNT, "The most tokens in a reply; 0 only computes the prompt.", unset="until the context is full"
    )
    temperature: float = declare(0.7, number(0, _LARGE), "Higher is more varied; 0 always takes the likeliest token.")
    top_k: int = declare(0, _COUNT, "Keep this many of the likeliest tokens; 0 keeps all.")
    top_p: float = declare(1.0, _SHARE, "Keep the likeliest tokens that together reach this probability.")
    min_p: float = declare(0.0, _SHARE, "Keep the tokens with at least this share of the likeliest one's probability.")
    repeat_penalty: float = declare(
        1.0, number(1 / _LARGE, _LARGE), "Above 1, makes the context's latest tokens less likely."
    )
    repeat_last_n: int = declare(64, whole(-1, 1 << 24), "How many tokens repeat_penalty looks back; -1 is all.")
    presence_penalty: float = declare(0.0, _SIGNED, "Taken once from the logit of each token that the reply has.")
    frequency_penalty: float = declare(0.0, _SIGNED, "Taken from a token's logit each time that the reply has it.")
    logit_bias: Mapping[int, float] | None = declare(
        None, _BIASES, "Numbers to add to the logits of token ids; minus infinity forbids a token."
    )
    seed: int | None = declare(
        None, whole(-(1 << 63), (1 << 64) - 1), "The same seed gives the same reply.", unset="random for each session"
    )
    stop: tuple[str, ...] = declare((), _STOPS, "End the reply's text just before the first of these strings.")
    ignore_eos: bool = declare(False, BOOLEAN, "Go on past the model's end tokens and its own stop strings.")
    logprobs: int | None = declare(
        None, whole(0, MAX_LOGPROBS), "Report each token's log-probability, with this many alternatives."
    )
    prompt_logprobs: int | None = declare(None, whole(0, MAX_LOGPROBS), "The same for each token of the prompt.")
    json_schema: Any = declare(None, _SCHEMA, "Answer with JSON that fits this schema.")
    regex: str | None = declare(None, json_value("a string", str), "Answer with text that matches this pattern.")
    grammar: str | None = declare(
        None, json_value("the text of a GBNF or Lark grammar", str), "Answer with text in this GBNF or Lark grammar."
    )
    tools: Any = declare(None, _TOOLS, "The functions that the model may call, in OpenAI's form.")
    tool_choice: Any = declare(
        None,
        json_value("'auto', 'none', 'required' or a named function", str, Mapping),
        "Whether the model must call a tool: auto, none, required, or one function.",
        unset="auto",
    )
    parallel_tool_calls: bool = declare(True, BOOLEAN, "Allow several calls in one reply.")
    reasoning_budget: int | None = declare(
        None, _COUNT, "The most tokens of reasoning, after which the answer begins.", unset="no limit"
    )
    continue_final_message: bool = declare(False, BOOLEAN, "The last assistant message is the start of the reply.")
    template_options: Mapping[str, Any] | None = declare(
        None,
        json_value("a mapping from names to values", Mapping),
        "Variables for the chat template, such as enable_thinking.",
    )
    parse_special: bool = declare(False, BOOLEAN, "Spellings of control tokens in messages become those tokens.")
    skip_special_tokens: bool = declare(False, BOOLEAN, "Leave every control token out of the reply's text.")
    lora: str | None = declare(None, PATH, "A LoRA adapter for the whole session: a GGUF file or a PEFT folder.")
    lora_scale: float = declare(1.0, _SIGNED, "The adapter's strength.")
    cache_salt: str | None = declare(
        None,
        instance("a string", str),
        "Sessions with different salts share no prefix, in memory or on disk.",
        neutral=True,
    )
    overflow: str = declare(
        "error", one_of("error", "drop_oldest"), "What a session does when its context is full: error or drop_oldest."
    )

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        """With `changes`, checked. `None` turns off a setting that can be off, and leaves any other as it is."""
        checked = {}
        for name, value in changes.items():
            if name not in SETTINGS:
                near = difflib.get_close_matches(name, SETTINGS, n=1)
                advice = f"; did you mean {near[0]!r}?" if near else ""
                raise OptionError(f"there is no setting {name!r}{advice}", field=name)
            declared = SETTINGS[name]
            if value is not None:
                checked[name] = declared.check(value)
            elif declared.default in (None, ()):
                checked[name] = declared.default
        return replace(self, **checked)

    def changed(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of the named settings that differ from their defaults."""
        return {name: getattr(self, name) for name in names if getattr(self, name) != SETTINGS[name].default}

    def for_scoring(self, changes: Mapping[str, Any]) -> "Settings":
        """With changes that shape the prompt. Any other would be ignored, since nothing is sampled."""
        updated = self.updated(changes)
        for name in changes:
            if name not in FOR_SCORING:
                raise OptionError(f"{name} has no effect on a score; leave it out", field=name)
        return updated

    def for_call(self, changes: Mapping[str, Any]) -> "Settings":
        """A session's settings with the changes that last for one call."""
        for name in PER_SESSION:
            if name in changes:
                raise OptionError(f"{name} lasts for a whole session; give it to Engine.session()", field=name)
        updated = self.updated(changes)
        return replace(updated, seed=self.seed) if updated.seed is None else updated


SETTINGS = declarations(Settings)
