"""The request fields that are settings of the engine. Their types, ranges and help come from `SETTINGS`."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import pydantic_core
from pydantic import BeforeValidator, Field, WithJsonSchema, create_model

from ovenbird import Reply
from ovenbird.base.declaration import PATH, Declaration
from ovenbird.server import limits
from ovenbird.server.request import Json, Request
from ovenbird.settings import SETTINGS

# Each dialect has a shape of its own for these.
_SHAPED = ("logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls")

# What OpenAI, Anthropic, Ollama, llama-server and vLLM call a setting. Of several in one request, the last here wins.
_SPELLINGS = {
    "max_tokens": ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens", "max_completion_tokens"),
    "repeat_penalty": ("repetition_penalty",),
    "stop": ("stop_sequences",),
    "json_schema": ("guided_json",),
    "regex": ("guided_regex",),
    "grammar": ("guided_grammar",),
    "reasoning_budget": ("thinking_budget_tokens", "thinking_token_budget"),
    "template_options": ("chat_template_kwargs",),
}

# Other engines' samplers and features, each with the value that turns it off.
_UNSUPPORTED = {
    "mirostat": 0,
    "mirostat_mode": 0,
    "typical_p": 1,
    "tfs_z": 1,
    "top_a": 0,
    "top_n_sigma": -1,
    "dynatemp_range": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "no_repeat_ngram_size": 0,
    "min_tokens": 0,
    "best_of": 1,
    "use_beam_search": False,
    "stop_token_ids": [],
    "include_stop_str_in_output": False,
    "bad_words": [],
    "guided_choice": [],
    "structured_outputs": {},
    "lora": [],  # A request names no file: an adapter is served under a name of its own.
    "lora_scale": 1,
}


def bounded(value: Any) -> Any:
    size = len(value.encode() if isinstance(value, str) else pydantic_core.to_json(value))
    if size > limits.SCHEMA_BYTES:
        raise ValueError(f"it may take {limits.SCHEMA_BYTES:,} bytes, and this one takes {size:,}")
    return value


def _negative_as(meaning: int | None) -> Callable[[Any], Any]:
    return lambda value: meaning if type(value) is int and value < 0 else value


def _without_empty_strings(stop: Any) -> Any:
    return [text for text in stop if text != ""] if isinstance(stop, list) else stop


def _pairs_as_mapping(biases: Any) -> Any:
    """llama-server also takes [[id, bias], ...], where false forbids the token."""
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        return {str(token): -math.inf if bias is False else bias for token, bias in biases}
    return biases


# What is done to a value before its setting checks it.
_PREPARATIONS: Mapping[str, Callable[[Any], Any]] = {
    "max_tokens": _negative_as(None),
    "reasoning_budget": _negative_as(None),
    "top_k": _negative_as(0),
    "stop": _without_empty_strings,
    "logit_bias": _pairs_as_mapping,
    "json_schema": bounded,
    "regex": bounded,
    "grammar": bounded,
}
_JSON_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", list: "array", Mapping: "object"}


def _field(declared: Declaration) -> tuple[Any, Any]:
    """The annotation and default of a field that takes what the setting takes."""
    domain = declared.domain
    prepare = _PREPARATIONS.get(declared.name)

    def check(value: Any) -> Any:
        value = prepare(value) if prepare else value
        try:
            return None if value is None else domain.convert(value)
        except ValueError:
            raise ValueError(f"it must be {domain.description}") from None

    schema: Json = {"type": _JSON_TYPES[domain.type]}
    if domain.choices:
        schema["enum"] = list(domain.choices)
    if domain.low is not None:
        schema |= {"minimum": domain.low, "maximum": domain.high}
    return Annotated[Any, BeforeValidator(check), WithJsonSchema(schema)], Field(None, description=declared.help)


def _is_plain_field(declared: Declaration) -> bool:
    """A request names no file, and its `cache_salt` is only one part of what tells clients apart."""
    return declared.domain is not PATH and declared.name not in (*_SHAPED, *_UNSUPPORTED, "cache_salt")


# The setting that each field gives.
SETTING_OF = {
    spelling: name
    for name, declared in SETTINGS.items()
    if _is_plain_field(declared)
    for spelling in (name, *_SPELLINGS.get(name, ()))
}

if TYPE_CHECKING:
    _SettingFields = Request
else:
    _SettingFields = create_model(
        "SettingFields", __base__=Request, **{field: _field(SETTINGS[name]) for field, name in SETTING_OF.items()}
    )


class GenerationRequest(_SettingFields):
    """A request for text, in any dialect."""

    JOB = "chat"
    # These steer billing, storage, caching or speed, or tune a sampler that is off. None of them changes the answer.
    HARMLESS = Request.HARMLESS | {
        *("store", "service_tier", "prediction", "cache_prompt"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "mirostat_tau", "mirostat_eta"),
    }
    NEUTRAL: ClassVar[Mapping[str, Any]] = {**_UNSUPPORTED, "grammar": "", "regex": "", "stop": ""}
    SHAPED_FIELDS: ClassVar[Mapping[str, str]] = {}  # the dialect's own field for a setting, where it has one
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # the dialect's, which yield to the server's flags

    stream: bool = False

    def shaped_settings(self) -> Json:
        """The settings that follow from the dialect's own fields. `None` leaves one as it is."""
        return {}

    def settings(self, server_defaults: Mapping[str, Any]) -> Json:
        given = {name: getattr(self, field) for field, name in SETTING_OF.items() if field in self.model_fields_set}
        shaped = {name: value for name, value in self.shaped_settings().items() if value is not None}
        settings: Json = {}
        template_options: Json = {}
        for layer in (self.DEFAULTS, server_defaults, shaped, given):
            settings |= layer
            template_options |= layer.get("template_options") or {}
        return settings | {"template_options": template_options or None}

    def dropped_fields(self, reply: Reply) -> Json:
        """The fields of an answer that say what was left out of the input to make room, if anything was."""
        return {}

    def field_for(self, setting: str) -> str | None:
        spellings = (field for field, name in SETTING_OF.items() if name == setting)
        candidates = (*spellings, setting, self.SHAPED_FIELDS.get(setting))
        return next((field for field in candidates if field in self.model_fields_set), None)
