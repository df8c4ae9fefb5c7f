"""Whisper's tokens: text, then the end token, the languages, the tasks, and a timestamp for every 20 ms."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.speech.languages import LANGUAGES
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_token_bytes
from ovenbird.vocabulary.spelling import spell_bytes
from ovenbird.vocabulary.vocabulary import Vocabulary

_END = "<|endoftext|>"
_START = "<|startoftranscript|>"
_TASKS = ("<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>")
_TIMESTAMPS = 1501
_MIN_LANGUAGES = 99
_MULTILINGUAL_END = 50257  # the English-only models have one text token fewer

# Whisper learnt from subtitles, and these would begin their notes: [applause], (SPEAKER), and so on.
_MARKS = '" # ( ) * + / : ; < = > @ [ \\ ] ^ _ ` { | } ~ 「 」 『 』 << >> <<< >>> -- --- -( -[ (\' (" (( )) ((( )))'
_MORE_MARKS = "[[ ]] {{ }} ♩ ♪ ♫ ♬ ♭ ♮ ♯ ♪♪ ♪♪♪"
_START_OF_A_NOTE = "♪".encode()[:2]


class Tokens:
    """Whisper's tokenizer, with the ids of its special tokens."""

    def __init__(self, vocabulary: Vocabulary, size: int, source: object) -> None:
        end = vocabulary.find(_END)
        last_task = vocabulary.find(_TASKS[-1])
        if end is None or last_task is None or not end + len(_TASKS) < last_task < size - 2:
            raise ModelError(f"{source}: the tokenizer lacks Whisper's {_END} and {_TASKS[-1]}; download it again")
        self._vocabulary = vocabulary
        self.end = end
        self.start = end + 1
        self.first_timestamp = last_task + 1
        tasks = range(self.first_timestamp - len(_TASKS), self.first_timestamp)
        self.translate, self.transcribe, _, self.previous, self.no_speech, _ = tasks
        # An English-only model has the language tokens too, but was never trained on them.
        spoken = range(self.start + 1, self.translate) if end != _MULTILINGUAL_END - 1 else ()
        self.languages = dict(zip(LANGUAGES, spoken, strict=False))

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def text(self, tokens: Iterable[int]) -> str:
        return self._vocabulary.decode([token for token in tokens if token < self.end])

    @cached_property
    def suppressed(self) -> list[int]:
        marks = {mark.encode() for mark in f"{_MARKS} {_MORE_MARKS}".split()} | {_START_OF_A_NOTE}
        marks |= {b" " + mark for mark in (*marks, b"-", b"'")}
        notes = (self._vocabulary.find(spell_bytes(mark)) for mark in marks)
        return sorted(token for token in notes if token is not None) + list(range(self.start, self.first_timestamp))


def whisper_cpp_metadata(text_tokens: Sequence[bytes], size: int, source: object) -> dict[str, Any]:
    """A whisper.cpp file has the text tokens alone. The others follow from the size of the model's table."""
    named = size - _TIMESTAMPS - len(_TASKS) - 2
    end = min(named - _MIN_LANGUAGES, _MULTILINGUAL_END)
    if not 0 < end <= len(text_tokens):
        raise ModelError(f"{source}: {len(text_tokens):,} tokens do not fit a Whisper of {size:,}; download it again")
    languages = (f"<|language {index}|>" for index in range(named - end))
    return metadata_from_token_bytes(text_tokens[:end], [_END, _START, *languages, *_TASKS])
