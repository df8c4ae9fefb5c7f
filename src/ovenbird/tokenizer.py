"""The public tokenizer."""

import codecs
import os
from collections.abc import Iterable
from functools import cached_property

from ovenbird.loading.readers import load_vocabulary
from ovenbird.vocabulary.infill import Infill
from ovenbird.vocabulary.vocabulary import Vocabulary


class Tokenizer:
    """A model's tokenizer, from text to token ids and back. Get one from `Engine.tokenizer` or `Tokenizer.load`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> "Tokenizer":
        """Open the tokenizer of anything that `Engine` opens, or of a GGUF file that has only a vocabulary."""
        return cls(load_vocabulary(model))

    def __len__(self) -> int:
        return len(self._vocabulary)

    @property
    def bos_id(self) -> int | None:
        return self._vocabulary.bos

    @property
    def eos_id(self) -> int | None:
        return self._vocabulary.eos

    def encode(self, text: str, *, add_bos: bool = False, parse_special: bool = False) -> list[int]:
        """`add_bos` starts the ids with one BOS token, if the model uses one. With `parse_special`, the spelling of a
        control token, such as `<|im_end|>`, becomes that token; otherwise it stays text.
        """
        return self._vocabulary.encode(text, add_bos=add_bos, parse_special=parse_special)

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Bytes that are not UTF-8 become U+FFFD. Without `special`, control tokens are left out."""
        return self._vocabulary.decode(self._vocabulary.check_ids(ids), special=special)

    def piece(self, token: int) -> bytes:
        """The bytes of one token, with its leading space. They may be only a part of a character."""
        (checked,) = self._vocabulary.check_ids([token])
        return self._vocabulary.token_bytes(checked)

    def offsets(self, ids: Iterable[int]) -> list[int]:
        """Where each token starts in `decode(ids)`, in characters. Tokens that share a character share its offset."""
        vocabulary = self._vocabulary
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = []
        length = 0
        previous = None
        for token in vocabulary.check_ids(ids):
            piece = vocabulary.token_bytes(token)
            if previous is None or previous in vocabulary.control_ids or previous in vocabulary.added_ids:
                # Here `decode` may drop the space that `encode` added.
                pair = [token] if previous is None else [previous, token]
                if piece.startswith(b" ") and not vocabulary.decode(pair).endswith(piece.decode(errors="replace")):
                    piece = piece[1:]
            length += len(decoder.decode(piece[:1]))
            unfinished, _ = decoder.getstate()
            offsets.append(length if unfinished or not piece else length - 1)  # the first byte's character
            length += len(decoder.decode(piece[1:]))
            previous = token
        return offsets

    @property
    def can_infill(self) -> bool:
        return self._infill.available

    def infill(
        self, prefix: str, suffix: str, *, middle: str = "", files: Iterable[tuple[str, str]] | None = None
    ) -> list[int]:
        """The ids of a prompt for the text between `prefix` and `suffix`, of which `middle` is the start.

        `files` are the names and texts of other files in the same project.
        """
        return self._infill.prompt(prefix, suffix, middle, files)

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self._vocabulary)
