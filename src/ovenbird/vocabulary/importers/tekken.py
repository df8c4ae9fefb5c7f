"""Mistral's tekken.json, which lists tokens in the order of their merges and has no chat template, only a version."""

import base64
from importlib.resources import files
from typing import Any

from ovenbird.vocabulary.importers.token_table import MAX_TOKENS
from ovenbird.vocabulary.spelling import spell_bytes

# Files up to version 7 need not list their special tokens.
_USUAL_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_CHAT_VERSIONS = ("v3", "v7", "v11", "v13")
_MAX_TOKEN_BYTES = 1024


def describe_tekken(tekken: dict[str, Any]) -> dict[str, Any]:
    """What tokenizer.json would say. The special tokens come first."""
    config = tekken["config"]
    size = config["default_vocab_size"]
    reserved = config["default_num_special_tokens"]
    if not 0 < reserved < size <= MAX_TOKENS:
        raise ValueError(f"it cannot have {reserved} special tokens among {size}")
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    named = listed or dict(enumerate(_USUAL_SPECIAL))
    special = [named.get(token, f"<SPECIAL_{token}>") for token in range(reserved)]
    ordinary = [spell_bytes(base64.b64decode(entry["token_bytes"])) for entry in tekken["vocab"][: size - reserved]]
    vocab = {spelling: token for token, spelling in enumerate(ordinary, reserved)}
    if max(map(len, vocab)) > _MAX_TOKEN_BYTES:
        raise ValueError(f"a token is longer than {_MAX_TOKEN_BYTES} bytes")
    split = {"type": "Split", "pattern": {"Regex": config["pattern"]}, "behavior": "Isolated", "invert": False}
    spell = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(vocab), "ignore_merges": True},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, spell]},
        "added_tokens": [{"id": token, "content": spelling, "special": True} for token, spelling in enumerate(special)],
    }


def tekken_settings(tekken: dict[str, Any]) -> dict[str, Any]:
    """What tokenizer_config.json would say."""
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    if (version := tekken["config"].get("version")) in _CHAT_VERSIONS:
        template = files(__package__).joinpath("tekken.jinja").read_text("utf-8")
        settings["chat_template"] = f"{{%- set version = {version[1:]} -%}}\n{template}"
    return {**settings, "add_bos_token": True}


def _merges(vocab: dict[str, int]) -> list[str]:
    """Any two tokens that make a third are joined, at that one's rank."""
    return [
        f"{spelling[:cut]} {spelling[cut:]}"
        for spelling in vocab
        for cut in range(1, len(spelling))
        if spelling[:cut] in vocab and spelling[cut:] in vocab
    ]
