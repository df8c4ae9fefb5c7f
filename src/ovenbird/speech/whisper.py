"""Whisper as a recogniser."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ovenbird.base.errors import InputError, OptionError, StateError
from ovenbird.base.options import Options
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.loading.sources import Source
from ovenbird.models.mel import HOP, log_mel, mel_power
from ovenbird.models.whisper import FRAMES_PER_POSITION, build_whisper
from ovenbird.speech.decoding import Decoder, Reading, Task
from ovenbird.speech.loading import open_whisper
from ovenbird.speech.phrases import FADING, Phrase
from ovenbird.speech.runner import Runner
from ovenbird.speech.segments import timed_words
from ovenbird.speech.tokens import Tokens
from ovenbird.vocabulary.vocabulary import Vocabulary

_TIMESTAMP_STEP = FRAMES_PER_POSITION * HOP
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_EARLY = 3 * SAMPLE_RATE // 10
_MAX_LATE = 2 * SAMPLE_RATE


class WhisperRecogniser:
    """A Whisper model with its runner and its decoding."""

    has_timestamps = True

    def __init__(self, source: Source, options: Options) -> None:
        stamps = source.stamps()
        file = open_whisper(source, options)
        self.name = source.label
        self._model = build_whisper(file)
        vocabulary = Vocabulary.from_metadata(file.metadata, str(file.path))
        self._tokens = Tokens(vocabulary, self._model.vocabulary_size, file.path)
        self.runner = Runner(self._model, file.files, stamps, options)
        self._decoder = Decoder(self.runner, self._tokens, self.name)
        self._closed = False
        self.window = self._model.frames * HOP
        self.languages: Sequence[str] = list(self._tokens.languages) or ["en"]

    def check(self, task: Task) -> None:
        if task.translate and not self._tokens.languages:
            raise OptionError(f"translate needs a multilingual model, and {self.name} knows English only")

    def encode_prompt(self, text: str) -> list[int]:
        room = self._model.context // 2 - 1
        tokens = self._tokens.encode(f" {text[: room * _MAX_CHARACTERS_PER_TOKEN]}")
        if len(tokens) > room:
            raise InputError(f"the prompt is longer than the {room} tokens that {self.name} takes", field="prompt")
        return tokens

    def read(self, samples: np.ndarray, task: Task, said: Sequence[Phrase]) -> tuple[Reading, list[Phrase]]:
        written = [token for phrase in said for token in self._as_written(phrase)]
        if len(task.prompt) + len(written) > self._model.context * 2 // 3:
            task = replace(task, prompt=())  # the words so far show the spelling too, and there must be room for more
        reading = self._decoder.read(self._mel(samples), len(samples) // HOP, task, written)
        phrases = split_phrases(reading.tokens, self._tokens, len(samples)) if reading.is_speech else []
        phrases = [phrase._replace(words=timed_words(phrase, reading, self._tokens)) for phrase in phrases]
        if phrases and _ends_late(phrases[-1]):  # the model may have passed over more speech
            reading = replace(reading, is_complete=False)
        return reading, [_corrected(phrase) for phrase in phrases]

    def glance(self, samples: np.ndarray, task: Task) -> str:
        return self._tokens.text(self._decoder.glance(self._mel(samples), len(samples) // HOP, task))

    def files_changed(self) -> bool:
        return self.runner.files_changed()

    def close(self) -> None:
        self._closed = True
        self.runner.close()

    def _mel(self, samples: np.ndarray) -> np.ndarray:
        if self._closed:
            raise StateError(f"the transcriber of {self.name} is closed; open a new one")
        return log_mel(mel_power(samples, self._model.frames, self._model.mel_bins))

    def _as_written(self, phrase: Phrase) -> list[int]:
        """Its text between the timestamps of where it lies now."""
        start, end = (self._tokens.first_timestamp + time // _TIMESTAMP_STEP for time in (phrase.start, phrase.end))
        return [start, *(token for token in phrase.tokens if token < self._tokens.end), end]


def _ends_late(phrase: Phrase) -> bool:
    return phrase.end > phrase.spoken_until + _MAX_LATE


def _corrected(phrase: Phrase) -> Phrase:
    """Timestamps that music has led astray give way to the words.

    The next window starts at the phrase's end. From too early it would repeat words, and from too late miss some.
    """
    start, end = phrase.words[0].start, phrase.spoken_until
    if _ends_late(phrase):
        return phrase._replace(start=start, end=end + FADING)
    if phrase.end < end - _MAX_EARLY:
        return phrase._replace(start=start, end=end)
    return phrase


def split_phrases(chosen: list[int], tokens: Tokens, heard: int) -> list[Phrase]:
    """The phrases that have words and start within the `heard` samples. One that was left open runs to their end."""
    marks = [index for index, token in enumerate(chosen) if token >= tokens.first_timestamp]
    times = [min(heard, (chosen[index] - tokens.first_timestamp) * _TIMESTAMP_STEP) for index in marks]
    phrases = [
        Phrase(start, end, chosen[first : last + 1], last < len(chosen), first, tokens.text(chosen[first:last]))
        for first, last, start, end in zip(
            marks[::2], [*marks[1::2], len(chosen)], times[::2], [*times[1::2], heard], strict=False
        )
    ]
    return [phrase for phrase in phrases if phrase.start < heard and any(map(str.isalnum, phrase.text))]
