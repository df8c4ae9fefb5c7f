"""The public tokenizer."""

import os
from collections.abc import Iterable

from ovenbird.base.errors import ModelError
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.sources import kind_of, locate
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder
from ovenbird.vocabulary.vocabulary import Vocabulary


class Tokenizer:
    """Turns text into a model's token ids and back. Get one from `Engine.tokenizer` or `Tokenizer.load`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> "Tokenizer":
        """Open the tokenizer of anything that `Engine` opens, or of a GGUF file that has only a vocabulary."""
        path = locate(model).path
        if path.is_dir() and ((path / "tokenizer.json").exists() or kind_of(path) == "checkpoint"):
            return cls(Vocabulary.from_metadata(metadata_from_folder(path), path))
        kind = kind_of(path)
        if kind == "bundle":
            from ovenbird.litert.model import load_vocabulary

            return cls(load_vocabulary(path))
        if kind == "whisper":
            raise ModelError(f"{path} is a Whisper speech model; use ovenbird.Transcriber")
        return cls(Vocabulary.from_metadata(read_gguf(path).metadata, path))

    def __len__(self) -> int:
        return len(self._vocabulary)

    def encode(self, text: str, *, add_bos: bool = False, parse_special: bool = False) -> list[int]:
        """`add_bos` starts the ids with one BOS token, if the model uses one. With `parse_special`, the spelling of a
        control token, such as `<|im_end|>`, becomes that token; otherwise it stays text.
        """
        return self._vocabulary.encode(text, add_bos=add_bos, parse_special=parse_special)

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Bytes that are not UTF-8 become U+FFFD. Without `special`, control tokens are left out."""
        return self._vocabulary.decode(self._vocabulary.check_ids(ids), special=special)
