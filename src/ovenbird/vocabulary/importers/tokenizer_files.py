"""The tokenizer files of a checkpoint or bundle, as the `tokenizer.*` metadata of a GGUF file."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError, OvenbirdError
from ovenbird.vocabulary.importers.tekken import describe_tekken, tekken_settings
from ovenbird.vocabulary.importers.token_table import TokenTable, table_from_json, table_from_sentencepiece
from ovenbird.vocabulary.importers.unigram_table import is_unigram, table_from_unigram
from ovenbird.vocabulary.own_pretokenizer import steps
from ovenbird.vocabulary.special_tokens import TokenType
from ovenbird.vocabulary.spelling import spell_bytes

TEMPLATE_KEY = "tokenizer.chat_template"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
MAX_FILE_BYTES = 256 << 20

# Each role's name in GGUF, and the names under which transformers may give it.
_ROLES = {
    "bos": ("bos", "cls"),
    "eos": ("eos", "sep"),
    "unknown": ("unk",),
    "seperator": ("sep",),
    "padding": ("pad",),
    "mask": ("mask",),
}


def metadata_from_folder(folder: Path, size: int | None = None) -> dict[str, Any]:
    """`size` is the number of rows in the model's embedding, to which the tokens are padded or cut."""
    with _blame(f"{folder}: the tokenizer's configuration"):
        config = {**_read_json(folder / "special_tokens_map.json"), **_read_json(folder / "tokenizer_config.json")}
        model = _read_json(folder / "config.json")
        model = {**model.get("text_config", {}), **{key: value for key, value in model.items() if value is not None}}
        if (path := folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
            with _blame(str(path)):
                tekken = _read_json(path)
                table = _table_from_description(describe_tekken(tekken), path)
                config = tekken_settings(tekken) | config
        else:
            table = _read_table(folder, config)
        for token, added in config.get("added_tokens_decoder", {}).items():
            table.add(int(token), added["content"], added.get("special", False))
        if size is not None:
            table.resize(size)
        _assign_roles(table, config, model)
        for key in ("add_bos_token", "add_eos_token"):
            if isinstance(config.get(key), bool):
                table.fields.setdefault(key, config[key])
        ends = [source.get("eos_token_id") for source in (_read_json(folder / "generation_config.json"), model)]
        listed = _usable_ids([token for end in ends for token in (end if isinstance(end, list) else [end])], table)
        if listed:
            table.fields.setdefault("eos_token_id", listed[0])
            table.fields["eos_token_ids"] = np.unique(np.array(listed, np.int32))
        return table.metadata() | _read_templates(folder, config)


def metadata_from_json(data: bytes | str, source: object) -> dict[str, Any]:
    """From the content of a tokenizer.json."""
    with _blame(f"{source}: tokenizer.json"):
        return _table_from_description(json.loads(data), source).metadata()


def metadata_from_token_bytes(tokens: Sequence[bytes], control: Sequence[str] = ()) -> dict[str, Any]:
    """For a vocabulary that is listed in the order of its merges and splits text as GPT-2 does."""
    spellings = [*map(spell_bytes, tokens), *control]
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL] * len(control)
    scores = [-float(token) for token in range(len(spellings))]
    return TokenTable(spellings, types, scores, {"model": "gpt2", "pre": "gpt-2"}).metadata()


@contextmanager
def _blame(subject: str) -> Iterator[None]:
    """Files of the wrong shape fail in many ways, all of which mean the same to the user."""
    try:
        yield
    except OvenbirdError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise ModelError(f"{subject} cannot be read ({cause}); download the model again") from error


def _read_table(folder: Path, config: dict[str, Any]) -> TokenTable:
    description = _read_json(folder / "tokenizer.json")
    if (path := folder / "tokenizer.model").exists() and (not description or description["model"].get("byte_fallback")):
        with _blame(str(path)):
            table = table_from_sentencepiece(_read(path), path)
        for spelling, token in _read_json(folder / "added_tokens.json").items():
            table.add(token, spelling, special=False)
        table.take_settings(description)
        return table
    path = folder / "tokenizer.json"
    with _blame(str(path)):
        return _table_from_description(description or _describe_plain_files(folder, config), path)


def _table_from_description(description: dict[str, Any], source: object) -> TokenTable:
    read = table_from_unigram if is_unigram(description) else table_from_json
    table = read(description, source)
    for step in steps(description.get("post_processor")):
        if step["type"] == "TemplateProcessing" and table.fields.get("add_eos_token"):
            texts = [place for place, part in enumerate(step.get("pair", [])) if "Sequence" in part]
            table.fields["add_sep_token"] = len(texts) == 2 and texts[1] - texts[0] > 2  # two tokens between them
        elif step["type"] in ("BertProcessing", "RobertaProcessing"):
            table.fields["add_sep_token"] = step["type"] == "RobertaProcessing"
    return table


def _assign_roles(table: TokenTable, config: dict[str, Any], model: dict[str, Any]) -> None:
    """The tokens that tokenizer.json puts around a text are BOS and EOS, whatever the configuration calls so."""
    ids = {spelling: token for token, spelling in enumerate(table.spellings)}
    for role, names in _ROLES.items():
        configured = _usable_ids([ids.get(_content(config.get(f"{name}_token"))) for name in names], table)
        described = _usable_ids([table.fields.pop(f"{role}_token_id", None)], table)
        frames_text = table.fields.get(f"add_{role}_token")
        found = described + configured if frames_text else configured + described
        found += _usable_ids([model.get(f"{names[0]}_token_id")], table)
        if found:
            table.fields[f"{role}_token_id"] = found[0]
        if role == "eos" and configured and configured[0] != found[0]:
            table.fields["eot_token_id"] = configured[0]  # it still ends a reply


def _describe_plain_files(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """What tokenizer.json would say, for the checkpoints of BERT and GPT-2 that are older than it."""
    if (folder / "vocab.txt").exists():
        pieces = _read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
        vocab = {piece: token for token, piece in enumerate(pieces)}
        description = {
            "model": {"type": "WordPiece", "vocab": vocab, "unk_token": "[UNK]"},
            "normalizer": {"type": "BertNormalizer", "lowercase": config.get("do_lower_case", True)},
        }
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    elif (folder / "merges.txt").exists() and config.get("tokenizer_class", "GPT2").startswith("GPT2"):
        vocab = _read_json(folder / "vocab.json")
        merges = _read_text(folder / "merges.txt").split("\n")
        description = {
            "model": {"vocab": vocab, "merges": [line for line in merges if line and not line.startswith("#version")]},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        }
        special = ["<|endoftext|>"]
    else:
        raise ModelError(f"{folder} has no tokenizer.json or tokenizer.model; copy them there from the base model")
    added = [{"id": vocab[name], "content": name, "special": True} for name in special if name in vocab]
    return {**description, "added_tokens": added}


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    given = _read_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template") or []
    named = {"default": given} if isinstance(given, str) else {entry["name"]: entry["template"] for entry in given}
    if (path := folder / "chat_template.jinja").exists():
        named["default"] = _read_text(path)
    named |= {path.stem: _read_text(path) for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    metadata: dict[str, Any] = {f"{TEMPLATE_KEY}.{name}": str(text) for name, text in named.items()}
    if "default" in named:
        metadata[TEMPLATE_KEY] = metadata.pop(f"{TEMPLATE_KEY}.default")
    if others := [str(name) for name in named if name != "default"]:
        metadata[f"{TEMPLATE_KEY}s"] = others
    return metadata


def _content(entry: Any) -> Any:
    return entry.get("content") if isinstance(entry, dict) else entry


def _usable_ids(candidates: list[Any], table: TokenTable) -> list[int]:
    numbers = (int(token) if isinstance(token, str) and token.isdecimal() else token for token in candidates)
    return [token for token in numbers if type(token) is int and 0 <= token < len(table.spellings)]


def _read(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise ModelError(f"{path} is not a file of at most {MAX_FILE_BYTES >> 20} MiB; download the model again")
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return content


def _read_text(path: Path) -> str:
    with _blame(str(path)):
        return _read(path).decode("utf-8-sig").replace("\r\n", "\n")


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with _blame(str(path)):
        return dict(json.loads(_read(path)).items()) if path.exists() else {}
