"""Compiling a reply's grammar with llguidance, and following it token by token."""

import json
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.grammar import Grammar
from ovenbird.chat.constraints.reply import reply_rule
from ovenbird.chat.reply.reply_format import MARKUP, ReplyFormat
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer


_SPECIAL = b"\xff"  # llguidance's prefix for the tokens that no text matches


class Constraint:
    """The state of one reply. `names` are the settings that it enforces."""

    def __init__(self, matcher: "LLMatcher", names: str) -> None:
        self._matcher = matcher
        self._names = names

    @property
    def done(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ~allowed, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"the reply cannot go on under {self._names}: {_summary(self._matcher.get_error())}")


class ConstraintCompiler:
    """`size` is the number of logits, which may exceed the number of tokens."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(
        self, format: ReplyFormat, *, json_schema: Any = None, regex: str | None = None, grammar: str | None = None
    ) -> Constraint | None:
        """None if nothing constrains the reply."""
        given = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        settings = {name: value for name, value in given.items() if value is not None}
        rules = Grammar()
        if (start := reply_rule(rules, format, settings)) is None:
            return None
        from llguidance import LLMatcher

        names, tokenizer = " and ".join([*settings, *["tools"] * bool(format.toolset)]), self._get_tokenizer()
        for origin, part in rules.parts:  # one by one, so that an error says where it is
            if problem := LLMatcher.validate_grammar(json.dumps({"grammars": [part]}), tokenizer, limits=_limits()):
                raise OptionError(f"{origin} cannot be enforced: {_summary(problem)}")
        matcher = LLMatcher(tokenizer, rules.serialize(start), log_level=0, limits=_limits())
        if matcher.is_error():
            raise OptionError(f"{names} cannot be enforced: {_summary(matcher.get_error())}")
        return Constraint(matcher, names)

    def _get_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._tokenizer is None:
                tokens = _Tokens(self._vocabulary, self._size)
                self._tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.end_ids)
            return self._tokenizer


class _Tokens:
    """A vocabulary as llguidance wants it. Markup is text to the grammar, however the vocabulary spells it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        markup = {vocabulary.find(spelling) for spelling in MARKUP}
        self._special = vocabulary.control_ids.difference(markup) | vocabulary.end_ids
        self.tokens = [vocabulary.spell_out(token) for token in range(size)]
        self.tokens.append(_SPECIAL + b"<end>")  # out of the model's reach: for one that has no end token
        self.end_ids = sorted(token for token in vocabulary.end_ids if token < size) or [size]
        self.eos_token_id = self.end_ids[0]
        for token in self._special:
            if token < size:
                self.tokens[token] = _SPECIAL + self.tokens[token]
        self._byte_ids = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that the grammar dictates. They must spell it exactly, which a normaliser may not do."""
        text = data.decode(errors="ignore")
        ids = self._vocabulary.encode_where(text, lambda token, _: token not in self._special, continues=True)
        if b"".join(map(self._vocabulary.token_bytes, ids)) == data and max(ids, default=0) < len(self.tokens) - 1:
            return ids
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


def _summary(error: str) -> str:
    return " ".join(error.split())[:500]
