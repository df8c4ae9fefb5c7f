"""One window of audio to tokens: the language, the grammar of timestamps, and warmer tries when decoding fails."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.speech.programs import WhisperPrograms
from ovenbird.speech.tokens import Tokens

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LATEST_FIRST_TIMESTAMP = 50
_SURE_LOGPROB, _UNSURE_LOGPROB = -0.7, -1.0
_LIKELY_NO_SPEECH = 0.6
# Text that compresses this well is a loop. People repeat themselves too, but then they stop, so text that ends is
# given more room.
_LOOP_RATIO, _ENDED_LOOP_RATIO = 2.4, 5.0


@dataclass(frozen=True)
class Task:
    """`language` is None where it is still to be detected."""

    language: str | None
    translate: bool
    prompt: Sequence[int]
    temperature: float


@dataclass(frozen=True)
class Reading:
    """One try at a window. `tokens` leaves out the end token, and `ended` says whether it came."""

    tokens: list[int]
    ended: bool
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def loops(self) -> bool:
        return self.compression_ratio > (_ENDED_LOOP_RATIO if self.ended else _LOOP_RATIO)

    @property
    def failed(self) -> bool:
        return self.loops or self.avg_logprob < _UNSURE_LOGPROB

    @property
    def is_speech(self) -> bool:
        return self.no_speech_prob <= _LIKELY_NO_SPEECH or not self.failed

    @property
    def is_clearly_speech(self) -> bool:
        return self.no_speech_prob <= _LIKELY_NO_SPEECH and self.avg_logprob > _SURE_LOGPROB


class Decoder:
    def __init__(self, programs: WhisperPrograms, tokens: Tokens, name: str) -> None:
        self._programs, self._tokens, self._name = programs, tokens, name
        self._suppressed = np.array(tokens.suppressed)

    def read(self, mel: np.ndarray, task: Task) -> Reading:
        """The first try that does not fail, or else the best one."""
        self._programs.encode(mel)
        opening = _soft_max(self._logits([self._tokens.start], 0))
        languages = self._tokens.languages
        language = task.language or max(languages, key=lambda code: opening[languages[code]], default="en")
        random = np.random.default_rng(0)  # the same audio always gives the same text
        tries = []
        for temperature in (task.temperature, *(warmer for warmer in _TEMPERATURES if warmer > task.temperature)):
            tokens, ended, logprob = self._sample(self._prefix(task, language), temperature, random)
            figures = logprob / (len(tokens) + 1), self._compression(tokens), float(opening[self._tokens.no_speech])
            reading = Reading(tokens, ended, language, temperature, *figures)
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

    def _sample(
        self, prefix: list[int], temperature: float, random: np.random.Generator
    ) -> tuple[list[int], bool, float]:
        """Tokens, whether the end token followed them, and the sum of their log-probabilities."""
        context = self._programs.model.context
        chosen: list[int] = []
        logprob = 0.0
        while len(prefix) + len(chosen) < context:
            logits = self._logits(chosen[-1:], len(prefix) + len(chosen) - 1) if chosen else self._logits(prefix, 0)
            logits[self._suppressed] = -np.inf
            keep_timestamp_grammar(logits, chosen, self._tokens)
            token = int(np.argmax(logits + temperature * random.gumbel(size=len(logits)) if temperature else logits))
            logprob += float(logits[token]) - _log_sum_exp(logits)
            if token == self._tokens.end:
                return chosen, True, logprob
            chosen.append(token)
            if len(chosen) == context // 2 and self._compression(chosen) > _LOOP_RATIO:
                break
        return chosen, False, logprob

    def _logits(self, tokens: Sequence[int], start: int) -> np.ndarray:
        logits = self._programs.logits(tokens, start)
        if not np.isfinite(logits).all():
            raise ModelError(f"{self._name} gives results that are not numbers, so it is damaged; download it again")
        return logits

    def _compression(self, tokens: Sequence[int]) -> float:
        text = self._tokens.text(tokens).encode()
        return len(text) / len(zlib.compress(text))


def keep_timestamp_grammar(logits: np.ndarray, chosen: Sequence[int], tokens: Tokens) -> None:
    """Rule out what cannot follow `chosen`. A phrase is a timestamp, text, and a later timestamp."""
    words, times = logits[: tokens.first_timestamp], logits[tokens.first_timestamp :]
    past = [token - tokens.first_timestamp for token in chosen if token >= tokens.first_timestamp]
    if not chosen:
        words[:] = times[_LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
    elif chosen[-1] < tokens.first_timestamp:  # inside a phrase
        times[: past[-1] + 1] = -np.inf
    elif len(past) % 2:  # at its start
        times[:] = -np.inf
    else:  # between two
        words[: tokens.end] = times[: past[-1]] = -np.inf
    # The chance that a phrase ends here is spread over many timestamps.
    if _log_sum_exp(times) > words.max():
        words[:] = -np.inf


def _log_sum_exp(logits: np.ndarray) -> float:
    peak = float(logits.max())
    return peak if peak == -np.inf else peak + float(np.log(np.exp(logits - peak).sum()))


def _soft_max(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - _log_sum_exp(logits))
