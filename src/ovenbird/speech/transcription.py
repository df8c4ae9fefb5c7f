"""One transcription under way: what a model has said of each passage so far, and the language that this settles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.speech.decoding import Reading, Task
from ovenbird.speech.passages import Doubt
from ovenbird.speech.pauses import Cuts
from ovenbird.speech.phrases import Phrase, Stretch
from ovenbird.speech.segments import segments_of
from ovenbird.speech.transcript import Segment

_SURE_LANGUAGE = 0.9
_LIKELY_LANGUAGE = 0.3
_TELLING_SAMPLES = 4 * SAMPLE_RATE  # a word or two may pass for another language's


class Recogniser(Protocol):
    """A speech model at work. It hears up to `window` samples at once.

    Without `has_timestamps` it gives one phrase for them all, so they must end in a pause.
    """

    name: str
    window: int
    has_timestamps: bool
    languages: Sequence[str]

    def check(self, task: Task) -> None:
        """Raise if the model cannot do this."""

    def encode_prompt(self, text: str) -> list[int]: ...

    def read(self, samples: np.ndarray, task: Task, said: Sequence[Phrase]) -> tuple[Reading, list[Phrase]]:
        """The phrases that follow those `said` at the start of the samples."""

    def glance(self, samples: np.ndarray, task: Task) -> str:
        """A quick guess at the text."""

    def files_changed(self) -> bool: ...

    def close(self) -> None: ...


class Transcription:
    """The state of one call: its task, and the numbering of its segments.

    With `only_voice`, the model is not asked about sound in which the detector finds no voice.
    """

    def __init__(self, recogniser: Recogniser, task: Task, *, only_voice: bool = False) -> None:
        self.recogniser = recogniser
        self.task = task
        self._only_voice = only_voice
        self.cuts = Cuts()
        self._first_language: str | None = None
        self._count = 0

    @property
    def language(self) -> str:
        return self.task.language or self._first_language or "en"

    def read(
        self, samples: np.ndarray, doubt: Doubt, said: Sequence[Phrase] = ()
    ) -> tuple[Reading | None, list[Phrase]]:
        if doubt == Doubt.SOUND and self._only_voice:
            return None, []
        return self.recogniser.read(samples, replace(self.task, doubt=doubt), said)

    def segments(self, stretch: Stretch) -> list[Segment]:
        """The first words that leave no doubt of their language decide it for the rest."""
        if not (stretch.reading and stretch.phrases):
            return []
        language = stretch.reading.language
        self._first_language = self._first_language or language
        is_telling = stretch.heard_with + stretch.length > _TELLING_SAMPLES
        if stretch.reading.language_prob > (_LIKELY_LANGUAGE if is_telling else _SURE_LANGUAGE):
            self.task = replace(self.task, language=language)
        segments = segments_of(stretch, self._count, self.cuts, with_words=self.task.word_timestamps)
        self._count += len(segments)
        return segments
