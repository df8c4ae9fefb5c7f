"""One window of audio to tokens: the language, the grammar of timestamps, and warmer tries when decoding fails.

A window does not see the text of the one before, because that would let one loop spread through a whole recording.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.generation.drawing import draw, largest, log_normaliser
from ovenbird.models.whisper import FRAMES_PER_POSITION
from ovenbird.settings import Settings
from ovenbird.speech.alignment import token_spans
from ovenbird.speech.passages import Doubt
from ovenbird.speech.runner import Runner, Window
from ovenbird.speech.search import BeamSearch, Hypothesis
from ovenbird.speech.tokens import Tokens

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LATEST_FIRST_TIMESTAMP = 50
_SURE_LOGPROB = -0.7
_UNSURE_LOGPROB = -1.0
_VERY_LIKELY_NO_SPEECH = 0.8
_LIKELY_NO_SPEECH = 0.6
_EVEN_ODDS = 0.5
_UNLIKELY_NO_SPEECH = 0.35
_SURE_SPEECH = 0.1
_CLEAR_LANGUAGE = 0.7
_FEW_TOKENS = 8
_MOST_BRIEF_TOKENS = 16
_GLANCED_TOKENS_PER_FRAME = 0.08
# Text that compresses this well is a loop. People repeat themselves too, but then they stop, so text that ends is
# given more room, unless nobody could speak that fast.
_LOOP_RATIO = 2.4
_ENDED_LOOP_RATIO = 5.0
_MAX_CHARACTERS_PER_FRAME = 0.3


@dataclass(frozen=True)
class Task:
    """What Whisper is asked to do with a recording. `language` is None where it is still to be detected."""

    language: str | None
    translate: bool
    prompt: Sequence[int]
    temperature: float
    beam_size: int = 1
    word_timestamps: bool = False
    doubt: Doubt = Doubt.WORD  # of the passage at hand


@dataclass(frozen=True)
class Reading:
    """One try at a window. `tokens` leaves out the end token, and `ended` says whether it came.

    `spans` has the frames in which each token is spoken. It `is_complete` unless the model was stopped or left a
    phrase open: that is how it says that there is no more speech.
    """

    tokens: list[int]
    ended: bool
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    logprobs: Sequence[float] = ()
    spans: Sequence[range] = ()
    language_prob: float = 1.0  # of the likeliest language
    is_complete: bool = True
    is_too_fast: bool = False

    @property
    def loops(self) -> bool:
        return self.compression_ratio > (_ENDED_LOOP_RATIO if self.ended and not self.is_too_fast else _LOOP_RATIO)

    @property
    def failed(self) -> bool:
        return self.loops or self.avg_logprob < _UNSURE_LOGPROB

    @property
    def is_speech(self) -> bool:
        return self.no_speech_prob <= _LIKELY_NO_SPEECH or not self.failed

    @property
    def is_clearly_speech(self) -> bool:
        least = _UNSURE_LOGPROB if self.no_speech_prob < _SURE_SPEECH else _SURE_LOGPROB
        return self.no_speech_prob < _UNLIKELY_NO_SPEECH and self.avg_logprob > least

    def overcomes(self, doubt: Doubt) -> bool:
        """Whether these may be real words. For music that passes for a voice, Whisper writes an unsure word or two."""
        match doubt:
            case Doubt.WORD:  # for one note of a ring tone, it may recite a film's credits
                return len(self.tokens) <= _MOST_BRIEF_TOKENS or self.no_speech_prob < _LIKELY_NO_SPEECH
            case Doubt.SPEECH | Doubt.VOICE:
                return not self.failed or len(self.tokens) > _FEW_TOKENS or self.no_speech_prob < _UNLIKELY_NO_SPEECH
            case Doubt.SOUND:
                return not self.failed


class _Opening(NamedTuple):
    """What Whisper makes of a window before it writes a word. An English-only model has no `language_prob`."""

    no_speech_prob: float
    language: str
    language_prob: float | None

    def overcomes(self, doubt: Doubt) -> bool:
        """Whether it is speech. For music and noise, Whisper is unsure both of that and of the language."""
        match doubt:
            case Doubt.WORD:
                return True
            case Doubt.SPEECH:
                return self.no_speech_prob < max(_VERY_LIKELY_NO_SPEECH, self.language_prob or 0)
            case Doubt.VOICE:
                return self.no_speech_prob < max(_EVEN_ODDS, self.language_prob or _LIKELY_NO_SPEECH)
            case Doubt.SOUND:
                return self.no_speech_prob < _UNLIKELY_NO_SPEECH and (self.language_prob or 1) > _CLEAR_LANGUAGE


class Decoder:
    """Whisper's decoding of a window: greedy or by beam search, and then at higher temperatures if that fails."""

    def __init__(self, runner: Runner, tokens: Tokens, name: str) -> None:
        self._runner = runner
        self._tokens = tokens
        self._name = name
        self._suppressed = np.array(tokens.suppressed)

    def read(self, mel: np.ndarray, frames: int, task: Task, said: Sequence[int] = ()) -> Reading:
        """The sound takes the first `frames` of `mel`. The reading goes on from the whole phrases `said` of it."""
        with self._runner.hear(mel) as window:
            reading = self._best_try(window, frames, task, list(said))
            if not (reading.tokens and reading.is_speech):
                return reading
            written = [*said, *reading.tokens]
            queries = window.read_out("queries", self._prefix(task, reading.language) + written, len(written))
        keys = [each[: max(1, frames // FRAMES_PER_POSITION)] for each in window.aligning_keys]
        is_timestamp = [token >= self._tokens.first_timestamp for token in written]
        positions = token_spans(queries.reshape(len(queries), len(keys), -1), keys, is_timestamp)[len(said) :]
        spans = [range(each.start * FRAMES_PER_POSITION, each.stop * FRAMES_PER_POSITION) for each in positions]
        return replace(reading, spans=spans)

    def glance(self, mel: np.ndarray, frames: int, task: Task) -> list[int]:
        """The tokens of one greedy try, at a fraction of the encoder's cost if the sound is short."""
        with self._runner.glance(mel, frames) as window:
            prefix = self._prefix(task, self._opening(window, task).language)
            most = len(prefix) + 8 + int(frames * _GLANCED_TOKENS_PER_FRAME)
            tokens = self._search(window, prefix, [], Settings(temperature=0), 1, most).tokens
        return tokens if self._compression(tokens) <= _LOOP_RATIO else []

    def _opening(self, window: Window, task: Task) -> _Opening:
        [logits] = window.read_out("logits", [self._tokens.start], 1)
        self._check(logits)
        no_speech_prob = float(np.exp(logits[self._tokens.no_speech] - log_normaliser(logits)))
        if not (languages := self._tokens.languages):
            return _Opening(no_speech_prob, "en", None)
        scores = logits[list(languages.values())]
        language_prob = float(np.exp(scores.max() - log_normaliser(scores)))
        return _Opening(no_speech_prob, task.language or list(languages)[int(scores.argmax())], language_prob)

    def _best_try(self, window: Window, frames: int, task: Task, said: list[int]) -> Reading:
        """The first that does not fail, or else the best one."""
        opening = self._opening(window, task)
        no_speech_prob, language, language_prob = opening
        nothing = Reading([], True, language, task.temperature, 0.0, 0.0, no_speech_prob)
        if not opening.overcomes(task.doubt):
            return nothing
        prefix = self._prefix(task, language)
        tries: list[Reading] = []
        for temperature in (task.temperature, *(warmer for warmer in _TEMPERATURES if warmer > task.temperature)):
            # The seed is fixed, so the same audio always gives the same text.
            settings = Settings(temperature=temperature, seed=len(tries))
            width = 1 if temperature else task.beam_size
            found = self._search(window, prefix, said, settings, width, window.model.context)
            timestamps = sum(token >= self._tokens.first_timestamp for token in found.tokens)
            reading = Reading(
                tokens=found.tokens,
                ended=found.ended,
                language=language,
                temperature=temperature,
                avg_logprob=found.total / (len(found.tokens) + 1),
                compression_ratio=self._compression(found.tokens),
                no_speech_prob=no_speech_prob,
                logprobs=found.logprobs,
                language_prob=language_prob or 1.0,
                is_complete=found.ended and not timestamps % 2,
                is_too_fast=len(self._tokens.text(found.tokens)) > frames * _MAX_CHARACTERS_PER_FRAME,
            )
            if not tries and not reading.overcomes(task.doubt):
                return nothing
            if not reading.failed or not reading.is_speech:
                return reading
            tries.append(reading)
        return max(tries, key=lambda one: (not one.loops, one.avg_logprob))

    def _prefix(self, task: Task, language: str) -> list[int]:
        tokens = self._tokens
        prefix = [tokens.previous, *task.prompt, tokens.start] if task.prompt else [tokens.start]
        if tokens.languages:
            prefix += [tokens.languages[language], tokens.translate if task.translate else tokens.transcribe]
        return prefix

    def _search(
        self, window: Window, prefix: list[int], said: list[int], settings: Settings, width: int, most: int
    ) -> Hypothesis:
        """It gives up at `most` tokens, the prefix and those `said` included."""
        context = window.model.context

        def propose(chosen: list[int], logits: np.ndarray) -> list[tuple[int, float]]:
            self._check(logits)
            logits[self._suppressed] = -np.inf
            keep_timestamp_grammar(logits, said + chosen, self._tokens)
            normaliser = log_normaliser(logits)
            # One more than there are beams, since one of them may be the end token.
            ids = largest(logits, width + 1).tolist() if width > 1 else [draw(logits.copy(), settings, len(chosen))]
            return [(token, logits.item(token) - normaliser) for token in ids]

        def gives_up(chosen: list[int]) -> bool:
            loops = len(chosen) == context // 2 and self._compression(chosen) > _LOOP_RATIO
            return loops or len(prefix) + len(said) + len(chosen) >= min(most, context)

        return BeamSearch(width, self._tokens.end, propose, gives_up).run(window, prefix + said)

    def _check(self, logits: np.ndarray) -> None:
        if not np.isfinite(logits).all():
            raise ModelError(f"{self._name} gives results that are not numbers, so it is damaged; download it again")

    def _compression(self, tokens: Sequence[int]) -> float:
        text = self._tokens.text(tokens).encode()
        return len(text) / len(zlib.compress(text))


def keep_timestamp_grammar(logits: np.ndarray, chosen: Sequence[int], tokens: Tokens) -> None:
    """Rule out what cannot follow `chosen`. A phrase is a timestamp, text, and a later timestamp."""
    words = logits[: tokens.first_timestamp]
    times = logits[tokens.first_timestamp :]
    past = [token - tokens.first_timestamp for token in chosen if token >= tokens.first_timestamp]
    if not chosen:
        words[:] = -np.inf
        times[_LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
    elif chosen[-1] < tokens.first_timestamp:  # inside a phrase
        times[: past[-1] + 1] = -np.inf
    elif len(past) % 2:  # at its start
        times[:] = -np.inf
    else:  # between two
        words[: tokens.end] = -np.inf
        times[: past[-1]] = -np.inf
    # The chance that a phrase ends here is spread over many timestamps.
    if times.max() > -np.inf and log_normaliser(times) > words.max():
        words[:] = -np.inf
