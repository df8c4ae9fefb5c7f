"""A checkpoint's generation_config.json as GGUF metadata. Whatever transformers would act on is kept or refused."""

import json
import logging
import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.formats.checkpoint import read_json
from ovenbird.formats.fields import MAX_COUNT, Fields
from ovenbird.loading.token_rules import BANNED, MAX_BIASED_TOKENS, PREFIX, sequence_bias_metadata

log = logging.getLogger(__name__)

_NUMBERS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
_COUNTS = {
    "top_k": "top_k",
    "max_new_tokens": "max_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_new_tokens",
    "min_length": "min_length",
}

# What the sampler cannot do, each with the value that switches it off.
_OTHER_DECODING = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "token_healing": False,
    "watermarking_config": None,
}
_OTHER_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def read_generation_config(folder: Path) -> Fields:
    """Older checkpoints have these settings in config.json. Numbers and flags in quotes are read as what they spell."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    values = read_json(path)
    return Fields(path, {key: value if key == "stop_strings" else _unquoted(value) for key, value in values.items()})


def generation_metadata(settings: Fields, vocabulary_size: int, end_ids: Collection[int]) -> dict[str, Any]:
    _refuse_other_decoding(settings)
    metadata = {PREFIX + key: value for key, value in _sampling(settings).items()}

    def known(tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < vocabulary_size]  # transformers passes over the others too

    # As in transformers, an end token by itself is never a bad word.
    bad_words = [_sequence(entry, vocabulary_size) for entry in _entries(settings, "bad_words_ids")]
    suppressed = settings.counts("suppress_tokens")
    suppressed += [word[0] for word in bad_words if len(word) == 1 and word[0] not in end_ids]
    biases = [(word, BANNED) for word in bad_words if len(word) > 1]
    for entry in _entries(settings, "sequence_bias"):
        tokens, bias = entry.entries("", 2)
        biases.append((_sequence(tokens, vocabulary_size), bias.number("", least=-math.inf)))
    if sum(len(tokens) for tokens, _ in biases) > MAX_BIASED_TOKENS:
        raise settings.unsupported(f"more than {MAX_BIASED_TOKENS:,} tokens in bad_words_ids and sequence_bias")
    return metadata | {
        "tokenizer.ggml.suppress_tokens": np.unique(np.array(known(suppressed), np.int32)),
        f"{PREFIX}begin_suppress_tokens": known(settings.counts("begin_suppress_tokens")),
        f"{PREFIX}stop": _stop_strings(settings),
        **sequence_bias_metadata(biases),
    }


def _refuse_other_decoding(settings: Fields) -> None:
    samples = settings.values.get("do_sample") is not False
    for key, off in (_OTHER_DECODING | (_OTHER_SAMPLING if samples else {})).items():
        if settings.values.get(key) not in (None, off):
            advice = "remove it from a copy of the checkpoint to decode without it"
            raise settings.unsupported(f"{key} = {settings.values[key]!r:.40}", advice)


def _sampling(settings: Fields) -> dict[str, Any]:
    """A value that is no number recommends nothing, so it does not stop the conversion."""
    usable = {}
    for field, key in (_NUMBERS | _COUNTS).items():
        value: Any = settings.values.get(field)
        if field == "top_k" and value == -1:  # vLLM's word for all tokens
            value = 0
        if type(value) in (int, float) and 0 <= value <= MAX_COUNT:
            usable[key] = int(value) if field in _COUNTS else float(value)
        elif value is not None:
            log.warning("%s: %s = %.40r cannot be used; the usual default applies", settings.source, field, value)
    if settings.values.get("do_sample") is False:
        usable["temp"] = 0.0
    if usable.get("min_new_tokens"):  # which takes precedence
        usable.pop("min_length", None)
    return usable


def _stop_strings(settings: Fields) -> list[str]:
    given = settings.values.get("stop_strings") or []
    strings = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) and text.encode(errors="ignore").decode() == text for text in strings):
        raise settings.damaged("stop_strings must be a text or a list of texts")
    return strings


def _entries(settings: Fields, key: str) -> list[Fields]:
    if key in settings and not settings.is_list(key):
        raise settings.damaged(f"the field {key} must be a list")
    return settings.entries(key, len(settings.values.get(key) or []))


def _sequence(entry: Fields, vocabulary_size: int) -> list[int]:
    if not (tokens := entry.counts("", most=vocabulary_size - 1)):
        raise entry.damaged(f"the field {entry.prefix} must list some tokens")
    return tokens


def _unquoted(value: Any, depth: int = 3) -> Any:
    if isinstance(value, list) and depth:
        return [_unquoted(item, depth - 1) for item in value]
    if isinstance(value, str):
        if value.lower() in ("true", "false", "null"):
            return json.loads(value.lower())
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value
