"""Compiling a reply's grammar with llguidance, and following it token by token."""

import json
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.grammar import Grammar
from ovenbird.chat.constraints.native import new_matcher
from ovenbird.chat.constraints.reply import reply_rule
from ovenbird.chat.constraints.schema import Origin, Schema
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


_CACHED_GRAMMARS = 16
_SPECIAL = b"\xff"  # llguidance's prefix for the tokens that no text matches


class Constraint:
    """A grammar's state in one reply, which masks the next token. `names` are the settings that it enforces."""

    def __init__(self, matcher: "LLMatcher", names: str, schema: Schema | None, needs_call: bool) -> None:
        self._matcher = matcher
        self._names = names
        self._schema = schema
        self._needs_call = needs_call

    @property
    def done(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_any_error()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ~allowed, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_any_error()

    def check(self, text: str, tool_calls: Sequence[object] = ()) -> None:
        """Hold a finished answer to all of its schema, of which a mask can enforce only a part."""
        if self._needs_call and not tool_calls:
            raise OptionError(f"the call does not fit its tool's schema: {text:.300}", field="tools")
        if self._schema is None or tool_calls:
            return
        try:
            problem = self._schema.problem(json.loads(text))
        except (ValueError, RecursionError) as error:
            problem = f"it is not complete JSON ({error})"
        if problem:
            raise OptionError(f"the reply does not fit json_schema: {problem}", field="json_schema")

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"the reply cannot go on under {self._names}: {_summary(self._matcher.get_error())}")


class ConstraintCompiler:
    """A compiler of constraints for one vocabulary, with a cache of the latest.

    `size` is the number of logits, which may exceed the number of tokens.
    """

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._lock = threading.Lock()
        self._tokenizers: dict[tuple[frozenset[str], frozenset[int]], LLTokenizer] = {}
        self._compiled: dict[tuple[LLTokenizer, str], LLMatcher] = {}  # the one used last comes last

    def compile(
        self, format: ReplyFormat, *, json_schema: Any = None, regex: str | None = None, grammar: str | None = None
    ) -> Constraint | None:
        """None if nothing constrains the reply. A grammar that was compiled lately is only copied."""
        given = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        settings = {name: value for name, value in given.items() if value is not None}
        names = " and ".join([*settings, "tools"] if format.toolset else settings)
        rules = Grammar(self._vocabulary.find)
        if (start := reply_rule(rules, format, settings)) is None:
            return None
        schema = None if json_schema is None else Schema.of(json_schema, Origin("json_schema"))
        needs_call = bool(format.toolset and format.toolset.required)
        # A Lark grammar may name a control token, which it can only if that is no text.
        tokenizer = self._get_tokenizer(format.markup, format.own_tokens if grammar is None else frozenset())
        key = (tokenizer, rules.serialize(start))
        with self._lock:
            matcher = self._compiled.pop(key, None)
            if matcher is not None:
                self._compiled[key] = matcher
                return Constraint(matcher.deep_copy(), names, schema, needs_call)
        matcher = new_matcher(tokenizer, key[1])
        if matcher.is_error():
            raise _refusal(rules, tokenizer, names, matcher.get_error())
        constraint = Constraint(matcher.deep_copy(), names, schema, needs_call)
        with self._lock:
            self._compiled[key] = matcher
            if len(self._compiled) > _CACHED_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
        return constraint

    def _get_tokenizer(self, markup: frozenset[str], own_tokens: frozenset[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if (markup, own_tokens) not in self._tokenizers:
                tokens = _Tokens(self._vocabulary, self._size, markup, own_tokens)
                self._tokenizers[markup, own_tokens] = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.end_ids)
            return self._tokenizers[markup, own_tokens]


class _Tokens:
    """A vocabulary as llguidance wants it. Markup and the model's own tokens are text to the grammar."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, markup: frozenset[str], own_tokens: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._special = vocabulary.control_ids.difference(map(vocabulary.find, markup), own_tokens) | vocabulary.end_ids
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


def _refusal(rules: Grammar, tokenizer: "LLTokenizer", names: str, problem: str) -> OptionError:
    """Names the part of the grammar that is at fault, if one is."""
    for origin, source in rules.parts:
        alone = new_matcher(tokenizer, json.dumps({"grammars": [{"lark_grammar": source}]}))
        if alone.is_error():
            return origin.error(f"cannot be enforced: {_summary(alone.get_error())}")
    field = rules.parts[0][0].field if rules.parts else "tools"
    return Origin(field, names).error(f"cannot be enforced: {_summary(problem)}")


def _summary(error: str) -> str:
    return " ".join(error.split())[:500]
