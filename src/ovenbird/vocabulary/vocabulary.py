"""A model's tokens, and the way from text to ids and back.

Where llama.cpp departs from a model's original tokenizer, the original is followed. NFC normalisation, and a space at
the start of the text only, are applied if the file asks for them. WordPiece keeps Hangul syllables and spacing marks
whole, and gives [UNK] for a word of over 100 characters.
"""

import logging
import operator
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ovenbird.base.errors import InputError
from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf_header import Strings
from ovenbird.vocabulary import encoders
from ovenbird.vocabulary.own_pretokenizer import RULES_FIELD, own_pre_tokenizer
from ovenbird.vocabulary.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from ovenbird.vocabulary.special_tokens import (
    ENDINGS,
    FALSE_ENDINGS,
    INFILL_MARKERS,
    WORDLIKE_ENDINGS,
    TokenFinder,
    TokenType,
)
from ovenbird.vocabulary.spelling import BYTE_TOKEN, SPACE_MARK, read_bytes
from ovenbird.vocabulary.string_index import StringIndex
from ovenbird.vocabulary.unigram import Unigram, unigram_encoder

log = logging.getLogger(__name__)

MAX_CHARACTERS = 1 << 24
KEY_PREFIX = "tokenizer.ggml."

# Each kind of tokenizer, and the ids that it assumes when the file gives none.
_USUAL_IDS: dict[str, dict[str, int]] = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},  # GGUF's spelling
    "t5": {"unknown": 2, "eos": 1},  # Unigram
}
_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ASCII_SPACES = " \t\n\v\f\r"


class Vocabulary:
    """The tokenizer that GGUF metadata describes. What takes time to build waits until it is needed.

    Control tokens give a prompt its structure, and text turns into them only on request. Added tokens, which GGUF
    calls user-defined, are ordinary text that is always taken whole.
    """

    def __init__(self, fields: Fields, strips_spaces: bool) -> None:
        self._fields = fields
        self._strips_spaces = strips_spaces
        self._kind = fields.choice("model", _USUAL_IDS)
        self._pre = self._read_pre_tokenizer()
        self._byte_level = self._pre is not None and self._pre.byte_level
        self.spellings = self._strings("tokens", least=1)
        self.find = self.spellings.find
        self._bytes: dict[int, bytes] = {}

        self.bos = self.named_id("bos")
        self.eos = self.named_id("eos")
        usually_adds = self._pre.add_bos if self._pre else self._kind != "t5"
        always_adds = self._kind in ("gemma4", "bert")  # early Gemma 4 files say otherwise, wrongly
        self.add_bos = self.bos is not None and (always_adds or fields.flag("add_bos_token", usually_adds))
        self.closing = self._read_closing()

        self._space_rule = self._read_space_rule()
        self.adds_space = self._space_rule != "never"
        self._composes = self._pre is not None and fields.flag("normalizer.nfc", False)
        self.suppressed_ids = tuple(self._id_list("suppress_tokens"))
        self._classify_tokens()

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], source: object) -> "Vocabulary":
        # GGUF has no field for tokens that swallow the white space after them; Phi-3 is known by name.
        name = str(metadata.get("general.name", "")).lower()
        is_phi3 = "phi-3" in name or "phi3" in name or metadata.get("general.architecture") == "phi3"
        strips_spaces = is_phi3 and str(metadata.get(KEY_PREFIX + "model")) == "llama"
        return cls(Fields(source, metadata, KEY_PREFIX), strips_spaces)

    def __len__(self) -> int:
        return len(self.spellings)

    def is_control(self, token: int) -> bool:
        return token in self.control_ids

    def named_id(self, name: str) -> int | None:
        """The token that the file gives a role such as "eot" or "fim_pre"."""
        token = self._fields.count(f"{name}_token_id", _USUAL_IDS[self._kind].get(name, -1), least=-1, most=1 << 32)
        return token if 0 <= token < len(self) else None

    def encode(
        self, text: str, *, add_bos: bool = False, parse_special: bool = False, continues: bool = False
    ) -> list[int]:
        """With `continues`, the text follows other text, so SentencePiece puts no space before it."""
        ids = self.encode_where(text, lambda token, _: parse_special or token not in self.control_ids, continues)
        return self.with_bos(ids) if add_bos else ids

    def encode_where(
        self, text: str, accept: Callable[[int, int], bool], continues: bool = False, verbatim: Container[int] = ()
    ) -> list[int]:
        """Encode with a say in each control or added token: `accept(id, offset)` is false where it is mere text.

        After a token in `verbatim`, no space is added or taken away.
        """
        check_text(text)
        ids: list[int] = []
        position = 0
        previous = None
        for start, end, token in [*self._finder.find(text, accept), (len(text), len(text), None)]:
            plain = text[position:start]
            is_verbatim = continues if previous is None else previous in verbatim
            if previous in self._space_eaters and not is_verbatim:
                plain = plain.lstrip(_ASCII_SPACES)
            if plain:
                spaced = self._is_spaced_after(previous) and not is_verbatim
                if spaced and not (self._space_rule == "first" and plain.startswith(" ")):
                    plain = " " + plain
                ids += self._encoder(unicodedata.normalize("NFC", plain) if self._composes else plain)
            if token is not None:
                ids.append(token)
            position = end
            previous = token
        return ids

    def find_special(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The start, end and id of each control or added token that the text spells."""
        return self._finder.find(text, lambda token, start: True)

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids with a BOS before them, if the model wants one and they have none."""
        return [self.bos, *ids] if self.add_bos and self.bos is not None and ids[:1] != [self.bos] else ids

    def frame(self, ids: list[int]) -> list[int]:
        """The ids between the opening and closing tokens that an embedding model expects."""
        return self.with_bos(ids if self.closing is None or ids[-1:] == [self.closing] else [*ids, self.closing])

    @property
    def separator(self) -> list[int]:
        """What stands between the two texts of a pair: BERT's closing token once, and RoBERTa's twice."""
        if self.closing is None:
            return []
        doubled = self._fields.flag("add_sep_token", self.spellings[self.closing] == "</s>")
        if self._fields.values.get("general.architecture") == "modern-bert":
            doubled = False  # llama.cpp's converter says otherwise, wrongly
        return [self.closing] * (2 if doubled else 1)

    def token_bytes(self, token: int) -> bytes:
        """Empty for the padding at the end of a vocabulary, and for the rows of a model that lie beyond it."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[int(token)] = self.spell_out(token)
        return known

    def spell_out(self, token: int) -> bytes:
        """`token_bytes` without the cache, for those who go through every token."""
        if not 0 <= token < len(self) or token in self._unused_ids:
            return b""
        spelling = self.spellings[token]
        if token in self.control_ids or token in self.added_ids:
            return spelling.encode()
        if self._byte_level:
            return read_bytes(spelling)
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE_MARK, " ").encode()

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Undo `encode`, the spaces that it adds included. Without `special`, control tokens are left out."""
        pieces: list[bytes] = []
        spaced = self.adds_space or self._kind in ("bert", "t5")
        for token in ids:
            if special or token not in self.control_ids:
                piece = self.token_bytes(token)
                is_special = token in self.control_ids or token in self.added_ids
                pieces.append(piece.removeprefix(b" ") if spaced and not is_special else piece)
                spaced = is_special and self._is_spaced_after(token)
        return b"".join(pieces).decode(errors="replace")

    def check_ids(self, ids: Iterable[Any]) -> list[int]:
        try:
            checked = [operator.index(token) for token in ids]
        except TypeError as error:
            raise InputError(f"token ids must be a sequence of whole numbers ({error})") from None
        if (wrong := next((token for token in checked if not 0 <= token < len(self)), None)) is not None:
            raise InputError(f"token id {wrong} is not in the vocabulary, whose ids go from 0 to {len(self) - 1}")
        return checked

    def _is_spaced_after(self, previous: int | None) -> bool:
        return self._space_rule == "always" or (self._space_rule == "first" and previous is None)

    @cached_property
    def _finder(self) -> TokenFinder:
        return TokenFinder({self.spellings[token]: token for token in self.control_ids | self.added_ids})

    @cached_property
    def _encoder(self) -> encoders.Encoder:
        fields = self._fields
        spellings = self.spellings
        unknown = self.named_id("unknown")
        control_ids = self.control_ids

        def find(spelling: str) -> int | None:
            """No merging of plain text may arrive at a control token."""
            token = spellings.find(spelling)
            return None if token in control_ids else token

        if self._kind in ("bert", "t5"):
            if unknown is None:
                raise fields.damaged("the vocabulary has no token for unknown words")
            return self._wordpiece_encoder(unknown) if self._kind == "bert" else self._unigram_encoder(unknown)
        if self._pre and ("merges" in fields or "scores" not in fields):
            rank = encoders.rank_by_merges(self._strings("merges", least=0))
        else:
            rank = encoders.rank_by_scores(find, self._per_token("scores", 0))
        if self._pre and self._byte_level:
            return encoders.byte_level_encoder(find, rank, self._pre)
        return encoders.character_encoder(find, rank, self._pre, spellings, unknown)

    def _wordpiece_encoder(self, unknown: int) -> encoders.Encoder:
        excluded = self.control_ids - {unknown}
        ids = {spelling: token for token, spelling in enumerate(self.spellings) if token not in excluded}
        lowercase = self._fields.flag("normalizer.lowercase", True)
        strip_accents = self._fields.flag("normalizer.strip_accents", lowercase)
        return encoders.wordpiece_encoder(ids, self.spellings[unknown], lowercase, strip_accents)

    def _unigram_encoder(self, unknown: int) -> encoders.Encoder:
        excluded = self.control_ids | self.added_ids | self._unused_ids
        unigram = Unigram(self.spellings, self._per_token("scores", 0), excluded, unknown)
        character_map = self._numbers("precompiled_charsmap", "iu").astype(np.uint8).tobytes()
        return unigram_encoder(unigram, self._fields, character_map)

    def _read_closing(self) -> int | None:
        """The token that follows a text to embed, if the model wants one."""
        if self._kind == "bert" and (separator := self.named_id("seperator")) is not None:
            return separator
        return self.eos if self._fields.flag("add_eos_token", self._kind == "t5") else None

    def _classify_tokens(self) -> None:
        types = self._per_token("token_type", TokenType.NORMAL)

        def of_type(*kinds: TokenType) -> set[int]:
            return set(np.flatnonzero(np.isin(types, kinds)).tolist())

        def spelled(spellings: Iterable[str]) -> set[int]:
            return {token for token in map(self.find, spellings) if token is not None}

        typed_as_control = of_type(*_CONTROL_TYPES)
        template = str(self._fields.values.get("tokenizer.chat_template", ""))
        in_template = spelled(ending for ending in WORDLIKE_ENDINGS if ending in template)
        endings = spelled(ENDINGS) | (spelled(WORDLIKE_ENDINGS) & (typed_as_control | in_template))
        endings -= spelled(ending for sign, ending in FALSE_ENDINGS if spelled([sign]))
        named = (self.named_id(name) for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        self.end_ids = frozenset(endings.union(self._id_list("eos_token_ids"), (t for t in named if t is not None)))
        self.control_ids = frozenset(
            typed_as_control | (spelled(WORDLIKE_ENDINGS) & self.end_ids) | endings | spelled(INFILL_MARKERS)
        )
        self.added_ids = frozenset(of_type(TokenType.USER_DEFINED) - self.control_ids)
        self._unused_ids = of_type(TokenType.UNUSED) - self.control_ids
        self._space_eaters: frozenset[int] = frozenset()
        if self._strips_spaces:
            self._space_eaters = (self.control_ids | self.added_ids) - spelled(("<unk>", "<s>", "<|endoftext|>"))

    def _read_pre_tokenizer(self) -> PreTokenizer | None:
        if self._kind != "gpt2":
            return PRE_TOKENIZERS.get(self._kind)
        name = self._fields.values.get(KEY_PREFIX + "pre", "")
        if isinstance(name, str) and not name:
            log.warning("%s names no pre-tokenizer, so answers may be worse; convert it again", self._fields.source)
            name = "default"
        if not isinstance(name, str) or name not in PRE_TOKENIZERS:
            raise self._fields.unsupported(f"the pre-tokenizer {name!r:.60}", "docs/text.md links to those that are")
        if (own := self._fields.values.get(KEY_PREFIX + RULES_FIELD)) is None:
            return PRE_TOKENIZERS[name]
        try:
            return own_pre_tokenizer(str(own), PRE_TOKENIZERS[name], self._fields.source)
        except ValueError as error:
            raise self._fields.damaged(f"the field {KEY_PREFIX}{RULES_FIELD} cannot be used: {error!s:.200}") from error

    def _read_space_rule(self) -> str:
        """Where text gets a space before it: "always" also means after each control or added token."""
        scheme = self._fields.choice("metaspace.prepend_scheme", ("always", "first", "never"), "never")
        if self._kind == "llama" and self._fields.flag("add_space_prefix", True):
            return "first" if scheme == "first" else "always"
        return scheme if self._pre and not self._byte_level else "never"

    def _strings(self, key: str, least: int) -> StringIndex:
        value: Any = self._fields.values.get(KEY_PREFIX + key)
        is_plain = isinstance(value, list | tuple) and all(isinstance(string, str) for string in value)
        if not (is_plain or isinstance(value, Strings)) or len(value) < least:
            raise self._fields.damaged(f"the field {KEY_PREFIX}{key} is missing or is not a list of strings")
        return StringIndex(value)

    def _numbers(self, key: str, kinds: str) -> np.ndarray:
        value = self._fields.values.get(KEY_PREFIX + key, ())
        is_plain = isinstance(value, list | tuple) and all(type(number) in (int, float) for number in value)
        numbers = np.asarray(value) if is_plain else value
        if (
            not isinstance(numbers, np.ndarray)
            or numbers.ndim != 1
            or (numbers.size and numbers.dtype.kind not in kinds)
        ):
            raise self._fields.damaged(f"the field {KEY_PREFIX}{key} is not a list of numbers")
        return numbers

    def _per_token(self, key: str, default: int) -> np.ndarray:
        if key not in self._fields:
            return np.full(len(self), default)
        if len(numbers := self._numbers(key, "iuf")) < len(self):
            raise self._fields.damaged(f"{KEY_PREFIX}{key} has {len(numbers):,} values for {len(self):,} tokens")
        return numbers[: len(self)]

    def _id_list(self, key: str) -> list[int]:
        return [token for token in self._numbers(key, "iu").tolist() if 0 <= token < len(self)]


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"text must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; split it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
