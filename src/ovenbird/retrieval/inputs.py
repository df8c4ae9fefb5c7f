"""Texts and pairs of texts as the tokens that embedding models and rerankers were trained on.

    a text                  <s> prompt text </s>
    a cross-encoder's pair  [CLS] query [SEP] document [SEP]      RoBERTa doubles the separator
    Qwen3-Reranker's pair   a chat that asks whether the document answers the query

Truncation cuts the user's text and keeps what stands around it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ovenbird.base.errors import ContextOverflowError, InputError, ModelError, OptionError
from ovenbird.loading.model import Model
from ovenbird.vocabulary.vocabulary import check_text

_QUERY = "{query}"
_DOCUMENT = "{document}"
_CHARACTERS_PER_TOKEN = 8  # a generous first guess
_UNSETTLED_TOKENS = 128  # where a text is cut before it is encoded, its last tokens may differ from the true ones
_EXACT_EXCESS = 1 << 13  # up to this many tokens past the context, an error gives the exact count


class Encoded(NamedTuple):
    """A text, or a pair of texts, as the model is given it."""

    ids: list[int]
    pooled_from: int = 0  # some models leave their prompt out of the pooling
    document_from: int = 0  # in a cross-encoder's pair
    unread: int = 0  # about how many more tokens there are, in a text that is far too long


class _Start(NamedTuple):
    """The first tokens of a text, and an estimate of how many more it has."""

    ids: list[int]
    unread: int = 0


@dataclass(frozen=True)
class InputEncoder:
    """The encoder of texts and pairs for one model, within its `context`.

    `limited_by` is the option that would lengthen that. `what` names a text in errors, as in "text 3".
    """

    model: Model
    context: int
    limited_by: str

    def text(self, text: str | Iterable[int], what: str, *, truncate: bool, prompt: str | None) -> Encoded:
        """Ids are taken as given: they get no frame and no prompt."""
        if isinstance(text, str):
            encoded = self._string(text, what, truncate, self.prompt_text(prompt))
        else:
            encoded = Encoded(self._ids(text, what, truncate, prompt))
        self._check_fits(encoded, what)
        if not encoded.ids:
            raise InputError(f"{what} is empty, and {self.model.name} has no vector for that")
        return encoded

    def tokens(self, text: str | Iterable[int], *, truncate: bool, prompt: str | None) -> list[int]:
        """The ids of a text, even if they are none or too many."""
        if isinstance(text, Iterable) and not isinstance(text, str | bytes):
            return self._ids(text, "the text", truncate, prompt)
        check_text(text)
        assert isinstance(text, str)
        opening = self.prompt_text(prompt)
        if truncate:
            return self._string(text, "the text", truncate, opening).ids
        return self.model.vocabulary.frame(self._encode(opening + self._cased(text), range(len(opening))))

    def prompt_text(self, name: str | None) -> str:
        head = self.model.head
        if name is None:
            return self._cased_prompt(head.prompts[head.default_prompt]) if head.default_prompt else ""
        if not isinstance(name, str) or name not in head.prompts:
            names = ", ".join(map(repr, head.prompts))
            advice = f"it has {names}" if names else "it names none, so put the words before each text yourself"
            raise OptionError(f"{self.model.name} has no prompt named {name!r:.80}; {advice}", field="prompt")
        return self._cased_prompt(head.prompts[name])

    def pair(self, query: str, document: str, what: str, *, truncate: bool) -> Encoded:
        encoded = self.unchecked_pair(query, document, what, truncate=truncate)
        self._check_fits(encoded, f"{what} with the query")
        return encoded

    def unchecked_pair(self, query: str, document: str, what: str, *, truncate: bool) -> Encoded:
        _check_string(query, "the query")
        _check_string(document, what)
        frame = self._question if self.model.causal else self._cross_encoder_pair
        return frame(self._cased(query), self._cased(document), truncate)

    def _string(self, text: str, what: str, truncate: bool, prompt: str) -> Encoded:
        _check_string(text, what)
        vocabulary = self.model.vocabulary
        frame = vocabulary.frame([])
        ids, unread = self._encode_start(prompt + self._cased(text), truncate, range(len(prompt)))
        if truncate:
            ids = ids[: self._room(len(frame))]
        ids = vocabulary.frame(ids)
        if self.model.head.pools_prompt or not prompt:
            return Encoded(ids, unread=unread)
        prompt_length = len(vocabulary.with_bos(self._encode(prompt, range(len(prompt)))))
        return Encoded(ids, pooled_from=min(prompt_length, len(ids) - 1), unread=unread)

    def _ids(self, given: Iterable[int], what: str, truncate: bool, prompt: str | None) -> list[int]:
        vocabulary = self.model.vocabulary
        try:
            ids = vocabulary.check_ids(given)
        except InputError as error:
            raise InputError(f"{what} is neither a string nor a list of valid ids: {error}") from None
        if prompt is not None:
            raise InputError(f"{what} is a list of ids, and a prompt goes only before a string", field="prompt")
        if truncate and len(ids) > self._max_length:
            closing = ids[-1:] if ids[-1] == vocabulary.closing else []
            ids = ids[: self._room(len(closing))] + closing
        return ids

    def _cross_encoder_pair(self, query: str, document: str, truncate: bool) -> Encoded:
        vocabulary = self.model.vocabulary
        opening = vocabulary.with_bos([])
        closing = vocabulary.separator[:1]
        prompt = self.prompt_text(None)
        first, unread_query = self._encode_start(prompt + query, truncate, range(len(prompt)))
        second, unread_document = self._encode_start(document, truncate)
        if truncate:
            first, second = _cut_longest_first(first, second, self._room(len(opening + vocabulary.separator + closing)))
        first = opening + first + vocabulary.separator
        return Encoded(first + second + closing, document_from=len(first), unread=unread_query + unread_document)

    def _question(self, query: str, document: str, truncate: bool) -> Encoded:
        before, between, after = self._question_parts()
        asked = before + query + between
        # The document is encoded with the words before it, since its first token may take in their last space.
        own_words = (range(len(before)), range(len(asked) - len(between), len(asked)))
        ids, unread = self._encode_start(asked + document, truncate, *own_words)
        ending = self._encode(after, range(len(after)))
        if truncate and len(ids) > (room := self._room(len(ending))):
            ids = ids[:room]
            if len(self._encode_start(asked, truncate, *own_words).ids) >= room:
                problem = f"the query leaves no room for a document in {self._max_length} tokens"
                raise ContextOverflowError(f"{problem}; shorten it", field="query")
        return Encoded(ids + ending, unread=unread)

    def _question_parts(self) -> tuple[str, str, str]:
        """The words before the query, between it and the document, and after. A GGUF may bring its own."""
        usual = self.model.architecture and self.model.architecture.ranking_question
        question = str(self.model.metadata.get("tokenizer.chat_template.rerank", usual))
        before, _, rest = question.partition(_QUERY)
        between, found, after = rest.partition(_DOCUMENT)
        if not found:
            raise ModelError(f"the rerank template of {self.model.name} must have {_QUERY} and then {_DOCUMENT}")
        return before, between, after

    def _encode(self, text: str, *own_words: range) -> list[int]:
        """Only the model's `own_words`, given as offsets, can become control tokens. The user's text stays text."""
        vocabulary = self.model.vocabulary

        def accept(token: int, offset: int) -> bool:
            return not vocabulary.is_control(token) or any(offset in words for words in own_words)

        return vocabulary.encode_where(text, accept)

    def _cased(self, text: str) -> str:
        """`do_lower_case` takes each letter by itself, so it knows no final sigma."""
        return text.replace("\u03a3", "\u03c3").lower() if self.model.head.lowercase else text

    def _cased_prompt(self, prompt: str) -> str:
        """The control tokens in it keep their spelling."""
        if not self.model.head.lowercase:
            return prompt
        vocabulary = self.model.vocabulary
        tokens = filter(vocabulary.is_control, vocabulary.encode(prompt, parse_special=True))
        spellings = {vocabulary.spellings[token] for token in tokens}
        pieces = re.split(f"({'|'.join(map(re.escape, spellings))})", prompt) if spellings else [prompt]
        return "".join(piece if piece in spellings else self._cased(piece) for piece in pieces)

    def _encode_start(self, text: str, truncate: bool, *own_words: range) -> _Start:
        """Encode no more of a long text than it takes to cut it or to refuse it."""
        enough = self._max_length + _UNSETTLED_TOKENS if truncate else self.context + _EXACT_EXCESS
        characters = enough * _CHARACTERS_PER_TOKEN
        while characters < len(text):
            ids = self._encode(text[:characters], *own_words)
            if len(ids) > enough:
                return _Start(ids, 0 if truncate else len(ids) * len(text) // characters - len(ids))
            characters *= 4
        return _Start(self._encode(text, *own_words))

    @property
    def _max_length(self) -> int:
        """Where truncation cuts. Many models were trained on shorter texts than they have positions for."""
        return min(self.model.head.max_length or self.context, self.context)

    def _room(self, frame_length: int) -> int:
        if frame_length >= self._max_length:
            raise OptionError(f"{self._max_length} tokens leave no room for a text; raise {self.limited_by}")
        return self._max_length - frame_length

    def _check_fits(self, encoded: Encoded, what: str) -> None:
        length = len(encoded.ids)
        if length > self.context:
            count = f"about {length + encoded.unread}" if encoded.unread else length
            could_grow = self.context < self.model.trained_context
            remedies = f"shorten it or raise {self.limited_by}," if could_grow else "shorten it"
            raise ContextOverflowError(
                f"{what} needs {count} tokens and the context holds {self.context}; {remedies} or set truncate"
            )


def _check_string(text: object, what: str) -> None:
    try:
        check_text(text)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None


def _cut_longest_first(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """transformers' `longest_first`: the shorter text keeps up to half of the room, and the longer gets the rest."""
    shorter = min(len(query), len(document), room // 2)
    if len(query) > len(document):
        return query[: room - shorter], document[:shorter]
    return query[:shorter], document[: room - shorter]
