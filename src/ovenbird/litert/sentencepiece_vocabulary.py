"""A vocabulary that the SentencePiece library encodes, for bundles, which carry that library's own model.

GGUF's metadata has no place for unigram models, normalisers or denormalisers.
"""

from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceNormalizer, SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ovenbird.base.errors import ModelError
from ovenbird.formats.fields import Fields
from ovenbird.vocabulary.encoders import Encoder
from ovenbird.vocabulary.special_tokens import TokenType, looks_like_control
from ovenbird.vocabulary.spelling import BYTE_TOKEN, read_bytes, spell_bytes
from ovenbird.vocabulary.vocabulary import KEY_PREFIX, Vocabulary


class SentencePieceModel:
    """A parsed SentencePiece model.

    With `byte_mapped`, its pieces spell each byte by the character that GPT-2 gives it.
    """

    def __init__(self, data: bytes, source: object, byte_mapped: bool) -> None:
        self.source = source
        self.byte_mapped = byte_mapped
        try:
            self.proto = ModelProto.FromString(data)
            self.spellings = [piece.piece + "" for piece in self.proto.pieces]  # one that is not UTF-8 comes as bytes
            SentencePieceProcessor(model_proto=data)
            self.denormalizer = self._denormalizer()
        except (DecodeError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise self.damaged(error) from error
        if not self.spellings:
            raise self.damaged("it has no pieces")

    def metadata(self) -> dict[str, Any]:
        """Added tokens count as normal ones here, since the library finds them itself."""
        types = np.array([piece.type for piece in self.proto.pieces], np.int32)  # numbered as in GGUF
        types[types == TokenType.USER_DEFINED] = TokenType.NORMAL
        types[[looks_like_control(spelling) for spelling in self.spellings]] = TokenType.CONTROL
        fields: dict[str, Any] = {"model": "llama", "tokens": self.spellings, "token_type": types}
        fields["add_space_prefix"] = self.proto.normalizer_spec.add_dummy_prefix and not self.byte_mapped
        return {KEY_PREFIX + key: value for key, value in fields.items()}

    def damaged(self, cause: object) -> ModelError:
        return ModelError(f"{self.source}: its SentencePiece model cannot be read ({cause!s:.200}); download it again")

    def _denormalizer(self) -> Any:
        if not self.proto.denormalizer_spec.precompiled_charsmap:
            return None
        rules = ModelProto(normalizer_spec=self.proto.denormalizer_spec).SerializeToString()
        return SentencePieceNormalizer(
            model_proto=rules, add_dummy_prefix=False, escape_whitespaces=False, remove_extra_whitespaces=False
        )


class SentencePieceVocabulary(Vocabulary):
    """A vocabulary that encodes and spells out as a bundle's SentencePiece model does."""

    def __init__(self, model: SentencePieceModel, metadata: dict[str, Any]) -> None:
        super().__init__(Fields(model.source, metadata, KEY_PREFIX), strips_spaces=False)
        self._model = model

    def spell_out(self, token: int) -> bytes:
        plain = super().spell_out(token)
        if not plain or self.is_control(token) or BYTE_TOKEN.fullmatch(self.spellings[token]):
            return plain
        if self._model.byte_mapped:
            return read_bytes(self.spellings[token])
        return self._model.denormalizer.normalize(plain) if self._model.denormalizer else plain

    @cached_property
    def _encoder(self) -> Encoder:
        proto = ModelProto()
        proto.CopyFrom(self._model.proto)
        for piece in (proto.pieces[token] for token in self.control_ids):
            if piece.type in (piece.NORMAL, piece.USER_DEFINED):
                piece.type = piece.CONTROL  # no plain text may arrive at one
        try:
            spaced = SentencePieceProcessor(model_proto=proto.SerializeToString())
            proto.normalizer_spec.add_dummy_prefix = False
            unspaced = SentencePieceProcessor(model_proto=proto.SerializeToString()) if self.adds_space else spaced
        except (OSError, RuntimeError) as error:
            raise self._model.damaged(error) from error

        def encode(text: str) -> list[int]:
            if self._model.byte_mapped:
                return spaced.encode(spell_bytes(text.encode()))
            # The space that `Vocabulary` puts first is the library's to add, or it might trim it away.
            has_space = self.adds_space and text.startswith(" ") and text != " "
            return spaced.encode(text[1:]) if has_space else unspaced.encode(text)

        return encode
