"""The rules about particular tokens that a model's publisher sets for every reply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovenbird.formats.fields import Fields

PREFIX = "general.sampling."
BANNED = -1e9  # finite, so that a constraint which allows only banned tokens still gets one
MAX_BIASED_TOKENS = 1 << 16


@dataclass(frozen=True)
class TokenRules:
    """The logits processors of transformers that look at the text so far, under the names of its settings."""

    sequence_bias: tuple[tuple[list[int], float], ...] = ()  # added to a sequence's last token, after its others
    begin_suppress_tokens: tuple[int, ...] = ()
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0  # with the prompt

    def apply(self, logits: np.ndarray, tokens: list[int], prompt_length: int, end_ids: Iterable[int]) -> None:
        """Change the logits of the token that follows `tokens`, which are the prompt and the reply so far."""
        for (*opening, last), bias in self.sequence_bias:
            if len(opening) < len(tokens) and tokens[len(tokens) - len(opening) :] == opening:
                logits[last] += bias
        if len(tokens) == prompt_length:
            logits[list(self.begin_suppress_tokens)] = BANNED
        if len(tokens) < max(self.min_length, prompt_length + self.min_new_tokens):
            logits[list(end_ids)] = BANNED
        if 0 < self.no_repeat_ngram_size <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), self.no_repeat_ngram_size)
            repeated = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            followers = ngrams[repeated, -1]
            logits[followers[(followers >= 0) & (followers < len(logits))]] = BANNED  # a medium's ids are no tokens


def read_token_rules(source: object, metadata: Mapping[str, Any], vocabulary_size: int) -> TokenRules | None:
    """The rules in a GGUF file, if it has any."""
    fields = Fields(source, metadata, PREFIX)
    lengths = fields.counts("sequence_bias.lengths", most=MAX_BIASED_TOKENS)
    sequences = []
    if lengths:
        if 0 in lengths or sum(lengths) > MAX_BIASED_TOKENS:
            raise fields.damaged(f"{PREFIX}sequence_bias must have from 1 to {MAX_BIASED_TOKENS:,} tokens")
        tokens = iter(fields.counts("sequence_bias.tokens", sum(lengths), most=vocabulary_size - 1))
        for length, bias in zip(lengths, fields.entries("sequence_bias.values", len(lengths)), strict=True):
            sequences.append(([next(tokens) for _ in range(length)], bias.number("", least=BANNED)))
    rules = TokenRules(
        sequence_bias=tuple(sequences),
        begin_suppress_tokens=tuple(fields.counts("begin_suppress_tokens", most=vocabulary_size - 1)),
        no_repeat_ngram_size=fields.count("no_repeat_ngram_size", 0, least=0),
        min_new_tokens=fields.count("min_new_tokens", 0, least=0),
        min_length=fields.count("min_length", 0, least=0),
    )
    return None if rules == TokenRules() else rules


def sequence_bias_metadata(biases: Sequence[tuple[list[int], float]]) -> dict[str, Any]:
    """GGUF has no lists of lists, so the sequences are joined."""
    return {
        f"{PREFIX}sequence_bias.tokens": [token for tokens, _ in biases for token in tokens],
        f"{PREFIX}sequence_bias.lengths": [len(tokens) for tokens, _ in biases],
        f"{PREFIX}sequence_bias.values": [min(max(bias, BANNED), -BANNED) for _, bias in biases],
    }
