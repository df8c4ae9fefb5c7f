"""A tokenizer.json of the Unigram kind, read into the terms of GGUF."""

import base64
import json
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.vocabulary.importers.token_table import TokenTable
from ovenbird.vocabulary.own_pretokenizer import steps
from ovenbird.vocabulary.special_tokens import TokenType
from ovenbird.vocabulary.spelling import SPACE_MARK
from ovenbird.vocabulary.unigram import NORMALIZERS

_FLAGS = {name: f"normalizer.{key}" for key, name in NORMALIZERS.items()}
_RUNS_OF_SPACES = ({"Regex": " {2,}"}, {"Regex": r"\s+"})


def is_unigram(description: dict[str, Any]) -> bool:
    """The oldest files do not name their kind."""
    model = description["model"]
    return model.get("type", "Unigram" if "unk_id" in model else None) == "Unigram"


def table_from_unigram(description: dict[str, Any], source: object) -> TokenTable:
    model = description["model"]
    if model.get("byte_fallback") or model.get("unk_id") is None:
        raise _unsupported(source, "byte fallback, or with no token for unknown text")
    spellings = [spelling for spelling, _ in model["vocab"]]
    scores = [float(score) for _, score in model["vocab"]]
    fields = {"model": "t5", "pre": "default", "unknown_token_id": model["unk_id"], "remove_extra_whitespaces": False}
    fields |= _read_normalizer(description, source) | _read_pre_tokenizer(description, source)
    table = TokenTable(spellings, [TokenType.NORMAL] * len(spellings), scores, fields)
    table.resize(len(spellings))
    table.take_settings(description)
    table.types[model["unk_id"]] = TokenType.UNKNOWN
    table.fields.setdefault("add_bos_token", False)
    table.fields.setdefault("add_eos_token", False)
    return table


def _read_normalizer(description: dict[str, Any], source: object) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for step in steps(description.get("normalizer")):
        kind = step["type"]
        collapses = kind == "Replace" and step["pattern"] in _RUNS_OF_SPACES and step["content"] in (" ", SPACE_MARK)
        if kind in _FLAGS:
            fields[_FLAGS[kind]] = True
        elif kind == "Precompiled":
            fields["precompiled_charsmap"] = np.frombuffer(base64.b64decode(step["precompiled_charsmap"]), np.uint8)
        elif collapses or kind == "Strip":  # each release of transformers spells SentencePiece's one setting anew
            fields["remove_extra_whitespaces"] = True
        else:
            raise _unsupported(source, f"the normaliser {json.dumps(step):.120}")
    return fields


def _read_pre_tokenizer(description: dict[str, Any], source: object) -> dict[str, Any]:
    found = {step["type"]: step for step in steps(description.get("pre_tokenizer"))}
    metaspace = found.get("Metaspace", {})
    if metaspace.get("replacement") != SPACE_MARK or found.keys() - {"Metaspace", "WhitespaceSplit"}:
        raise _unsupported(source, f"the pre-tokenizer {json.dumps(description.get('pre_tokenizer')):.300}")
    adds_space = metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space") is not False
    fields = {"add_space_prefix": adds_space}
    if "WhitespaceSplit" in found:
        fields["remove_extra_whitespaces"] = True
    return fields


def _unsupported(source: object, what: str) -> ModelError:
    advice = "docs/retrieval.md says which are"
    return ModelError(f"{source}: a Unigram tokenizer with {what} is not supported; {advice}")
