"""A tokenizer.json or a SentencePiece model, read into the terms of GGUF."""

import json
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.vocabulary.own_pretokenizer import RULES_FIELD, OwnPreTokenizer, own_pre_tokenizer, steps
from ovenbird.vocabulary.pretokenizers import FAMILIES
from ovenbird.vocabulary.special_tokens import TokenType, looks_like_control
from ovenbird.vocabulary.spelling import BYTE_TOKEN, SPACE_MARK
from ovenbird.vocabulary.vocabulary import KEY_PREFIX

MAX_TOKENS = 1 << 21
_ADDED_SCORE = -1000.0
_PADDING_SCORE = -10000.0

# The pre-tokenizers that we know cut this text alike only if they cut every text alike.
_PROBE = (
    "Hello, World! It's DON'T we'Ve o'some camelCase HTTPServer a_b x.y (z) a/b ./\n/ `q` $5+<=>^~| --\r\n\r\n"
    " 1 22 333 4444 1234567 a1b22   3.14 ²½ ٣٤٥٦ \n \n\n\t\tend  two   three       seven\n  x  \n"
    "naïve cafe\u0301 हिन्दी क्\u200dष <\u200c[ привет 你好，世界。abc你好123 こんにちはカナ 한국어 🦙🚀!? …“q”  "  # noqa: RUF001
)


@dataclass
class TokenTable:
    """A vocabulary that is being converted to GGUF's form. `fields` are the other keys under `tokenizer.ggml`."""

    spellings: list[str]
    types: list[TokenType]
    scores: list[float] | None
    fields: dict[str, Any]

    def resize(self, size: int) -> None:
        if not 0 < size <= MAX_TOKENS:
            raise ValueError(f"a vocabulary has from 1 to {MAX_TOKENS:,} tokens, not {size:,}")
        padding = range(len(self.spellings), size)
        self.spellings[size:] = [f"[PAD{token}]" for token in padding]
        self.types[size:] = [TokenType.UNUSED] * len(padding)
        if self.scores is not None:
            self.scores[size:] = [_PADDING_SCORE] * len(padding)

    def add(self, token: int, spelling: str, special: bool) -> None:
        """Put an added token in its place. One that is already a control token stays so."""
        if token >= len(self.spellings):
            self.resize(token + 1)
        is_control = special or looks_like_control(spelling) or self.types[token] == TokenType.CONTROL
        self.types[token] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        self.spellings[token] = spelling if is_control else spelling.replace(SPACE_MARK, " ")
        if self.scores is not None:
            self.scores[token] = _ADDED_SCORE

    def take_settings(self, description: dict[str, Any]) -> None:
        """Take what a tokenizer.json says beside its model: added tokens, and what goes around the text."""
        added = {entry["content"]: entry for entry in description.get("added_tokens", [])}
        for spelling, entry in added.items():
            self.add(entry["id"], spelling, entry.get("special", False))
        for step in steps(description.get("pre_tokenizer")):
            if step["type"] == "Metaspace" and "prepend_scheme" in step:
                self.fields["metaspace.prepend_scheme"] = str(step["prepend_scheme"])
        for step in steps(description.get("post_processor")):
            if step["type"] == "TemplateProcessing":
                ends = [step["single"][place].get("SpecialToken", {}).get("id") for place in (0, -1)]
            elif step["type"] in ("BertProcessing", "RobertaProcessing"):
                ends = [step["cls"][0], step["sep"][0]]
            else:
                continue
            for role, spelling in zip(("bos", "eos"), ends, strict=True):
                if spelling in added:
                    self.fields |= {f"add_{role}_token": True, f"{role}_token_id": int(added[spelling]["id"])}

    def metadata(self) -> dict[str, Any]:
        "".join(self.spellings).encode()  # fails unless all are text
        fields = {"add_bos_token": self.fields["model"] != "gpt2", **self.fields}
        fields |= {"tokens": self.spellings, "token_type": np.array(self.types, np.int32)}
        if self.scores is not None:
            fields["scores"] = np.array(self.scores, np.float32)
        return {KEY_PREFIX + key: value for key, value in fields.items()}


def table_from_sentencepiece(data: bytes, source: object) -> TokenTable:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError(error) from error
    if not model.pieces:
        raise ValueError("it has no pieces")
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise _unsupported(source, "a SentencePiece model of the unigram kind")
    if model.normalizer_spec.precompiled_charsmap:
        raise _unsupported(source, f"the SentencePiece normaliser {model.normalizer_spec.name!r}")
    fields = {"model": "llama", "pre": "default", "add_space_prefix": model.normalizer_spec.add_dummy_prefix}
    roles = {"bos": model.trainer_spec.bos_id, "eos": model.trainer_spec.eos_id, "unknown": model.trainer_spec.unk_id}
    fields |= {f"{role}_token_id": token for role, token in roles.items() if token >= 0}
    spellings = [piece.piece for piece in model.pieces]
    types = [piece.type for piece in model.pieces]  # GGUF numbers the types as SentencePiece does
    table = TokenTable(spellings, types, [piece.score for piece in model.pieces], fields)
    for token in [token for token, kind in enumerate(types) if kind == TokenType.USER_DEFINED]:
        table.add(token, spellings[token], special=False)
    return table


def table_from_json(description: dict[str, Any], source: object) -> TokenTable:
    model = description["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "WordPiece")
    if kind not in ("BPE", "WordPiece"):
        raise _unsupported(source, f"a tokenizer of the {kind} kind")
    table = TokenTable([], [], None, {})
    table.resize(max(model["vocab"].values()) + 1)
    for spelling, token in model["vocab"].items():
        table.spellings[token] = spelling
        table.types[token] = TokenType.NORMAL
    if model.get("unk_token") in model["vocab"]:
        table.fields["unknown_token_id"] = model["vocab"][model["unk_token"]]
    normalizers = {step["type"]: step for step in steps(description.get("normalizer"))}
    if kind == "WordPiece":
        understood = _read_wordpiece(table, normalizers)
    elif any(step["type"] == "ByteLevel" for step in steps(description.get("pre_tokenizer"))):
        understood = {"NFC"}
        table.fields |= {"model": "gpt2", **_identify(description, source), "merges": _merges(model)}
    else:
        understood = _read_character_bpe(table, description, normalizers)
    if "NFC" in normalizers:
        table.fields["normalizer.nfc"] = True
    if others := normalizers.keys() - understood:
        raise _unsupported(source, f"the normaliser {min(others)}")
    table.take_settings(description)
    return table


def _read_wordpiece(table: TokenTable, normalizers: dict[str, Any]) -> set[str]:
    for token, spelling in enumerate(table.spellings):
        if spelling in ("[CLS]", "[SEP]"):
            table.fields["bos_token_id" if spelling == "[CLS]" else "seperator_token_id"] = token
        table.spellings[token] = spelling[2:] if spelling.startswith("##") else SPACE_MARK + spelling
    bert = normalizers.get("BertNormalizer", {})
    lowercase = bool(bert.get("lowercase")) or "Lowercase" in normalizers
    strips = bert.get("lowercase") if bert.get("strip_accents") is None else bert["strip_accents"]
    strips = bool(strips) or "StripAccents" in normalizers
    table.fields |= {"model": "bert", "pre": "default"}
    table.fields |= {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strips}
    return {"BertNormalizer", "Lowercase", "NFD", "StripAccents"}


def _read_character_bpe(table: TokenTable, description: dict[str, Any], normalizers: dict[str, Any]) -> set[str]:
    """A SentencePiece model that was rewritten as a list of merges."""
    model = description["model"]
    stages = steps(description.get("pre_tokenizer"))
    schemes = [step.get("prepend_scheme", "always") for step in stages if step["type"] == "Metaspace"]
    if not schemes and normalizers.get("Replace", {}).get("content") != SPACE_MARK:
        raise ValueError("it is neither a byte-level nor a SentencePiece BPE, and no other BPE is supported")
    for token, spelling in enumerate(table.spellings):
        if BYTE_TOKEN.fullmatch(spelling):
            table.types[token] = TokenType.BYTE
    merges = _merges(model)
    adds_space = "Prepend" in normalizers or any(scheme != "never" for scheme in schemes)
    if not adds_space and "<|turn>" in model["vocab"]:
        table.fields |= {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    else:
        ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
        table.scores = [-float(ranks.get(spelling, len(merges))) for spelling in table.spellings]
        table.fields |= {"model": "llama", "pre": "default", "add_space_prefix": adds_space}
    return {"Prepend", "Replace"}


def _identify(description: dict[str, Any], source: object) -> dict[str, str]:
    """The fields that name the family which behaves like this pre-tokenizer; a rule can be written in many ways."""
    rules = json.dumps(description["pre_tokenizer"])
    words = list(OwnPreTokenizer((), description=rules, source=str(source)).split(_PROBE))
    whole_words = bool(description["model"].get("ignore_merges"))
    families = {names.split()[0]: family for names, family in FAMILIES.items() if family.byte_level}
    names = sorted(families, key=lambda name: families[name].whole_words != whole_words)
    if same := next((name for name in names if list(families[name].split(_PROBE)) == words), None):
        return {"pre": same}

    def likeness(name: str) -> float:
        return SequenceMatcher(None, list(families[name].split(_PROBE)), words, autojunk=False).ratio()

    nearest = max((name for name in names if families[name].whole_words == whole_words), key=likeness)
    try:
        own_pre_tokenizer(rules, families[nearest], source)
    except ValueError as error:
        raise _unsupported(source, f"the pre-tokenizer {rules:.300} ({error})") from error
    return {"pre": nearest, RULES_FIELD: rules}


def _merges(model: dict[str, Any]) -> list[str]:
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]


def _unsupported(source: object, what: str) -> ModelError:
    return ModelError(f"{source}: {what} is not supported; docs/text.md lists the tokenizers that are")
