"""A checkpoint's pre-tokenizer that is like none of the known families, run by the `tokenizers` library as it stands.

Its patterns are untrusted, so only those of a plain shape are taken. One that still backtracks too much over a text
meets the library's own limit, which is an error.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.vocabulary.pretokenizers import PreTokenizer
from ovenbird.vocabulary.spelling import read_bytes

RULES_FIELD = "pre_tokenizer_json"  # under tokenizer.ggml. Other engines go by `pre`, which names the nearest family
MAX_CHARACTERS = 8192
MAX_REPEATS = 3  # in one alternative of a pattern

_STEPS = ("Split", "Digits", "Punctuation", "ByteLevel")
_ATOM = r"\\[pPx]\{[\w^= ]+\}|\\[^\dgk]|\[(?:\\.|[^\]\\])+\]"  # an escape that refers to no group, or a class
_REPEAT = r"[*+]|\{\d*,\d*\}"
_NO_SEAM = "(?!)"


@dataclass(frozen=True)
class OwnPreTokenizer(PreTokenizer):
    """`description` is the JSON of the `pre_tokenizer` in a tokenizer.json."""

    description: str = ""
    source: str = ""

    def _words(self, text: str) -> Iterator[str]:
        try:
            words = self._splitter.pre_tokenize_str(text)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # a class that the library does not export
                raise
            raise ModelError(f"{self.source}: its pre-tokenizer takes too long over this text") from error
        # A step after ByteLevel may cut a character in two.
        return (read_bytes(word).decode(errors="surrogateescape") for word, _ in words)

    @cached_property
    def _splitter(self) -> Any:
        from tokenizers import Tokenizer

        bare = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "pre_tokenizer": json.loads(self.description)}
        try:
            return Tokenizer.from_str(json.dumps(bare)).pre_tokenizer
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from error


def own_pre_tokenizer(description: str, like: PreTokenizer, source: object) -> PreTokenizer:
    """It has the other traits of the family that it is `like`. One that cannot be taken is a ValueError."""
    if len(description) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
    try:
        _check_steps(list(steps(json.loads(description))))
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError("it is not as a tokenizer.json has it") from error
    own = OwnPreTokenizer((), like.whole_words, like.add_bos, description=description, source=str(source))
    has_usual_seam = [*own.split("one two")] == [*own.split("one"), *own.split(" two")]
    return own if has_usual_seam else replace(own, seam=_NO_SEAM)


def _check_steps(stages: list[dict[str, Any]]) -> None:
    if sum(step["type"] == "ByteLevel" for step in stages) != 1:
        raise ValueError("it must have one ByteLevel step")
    for step in stages:
        if step["type"] not in _STEPS:
            raise ValueError(f"it has a {step['type']!s:.40} step")
        if step.get("add_prefix_space"):
            raise ValueError("it adds a space before the text")
        shape = re.sub(_ATOM, "x", step.get("pattern", {}).get("Regex", ""))
        repeats = max(len(re.findall(_REPEAT, alternative)) for alternative in shape.split("|"))
        if "\\" in shape or re.search(r"\)[*+{]|[*+?}][*{]", shape) or repeats > MAX_REPEATS:
            raise ValueError(f"a pattern repeats a group, refers to one, or has over {MAX_REPEATS} repeats in a row")


def steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The parts of one stage of a tokenizer.json, which may be a sequence of sequences."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []:
            yield from steps(inner)
    elif stage:
        yield stage
