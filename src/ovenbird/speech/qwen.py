"""Qwen3-ASR as a recogniser. It is a language model that hears, and answers "language German<asr_text>Guten Tag"."""

import logging
import os
import zlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.engine import Engine
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.loading.projector import modalities_of
from ovenbird.loading.sources import Source
from ovenbird.speech.decoding import Reading, Task
from ovenbird.speech.languages import LANGUAGES, find_language
from ovenbird.speech.phrases import Phrase

log = logging.getLogger(__name__)

TEXT_MARK = "<asr_text>"
_CODES = "ar cs da de el en es fa fi fr hi hu id it ja ko mk ms nl pl pt ro ru sv th tl tr vi yue zh"
_OWN_NAMES = {"tl": "Filipino"}
_UNSPACED = ("ja", "th", "yue", "zh")
_MAX_TOKENS_PER_SECOND = 24  # far more than anybody says


def transcribes(engine: Engine) -> bool:
    return engine.can_hear and len(engine.tokenizer.encode(TEXT_MARK, parse_special=True)) == 1


class QwenRecogniser:
    """Qwen3-ASR on an engine, which it closes if it `owns` it. `settings` are those of its sessions."""

    has_timestamps = False
    window = 30 * SAMPLE_RATE
    languages: Sequence[str] = _CODES.split()

    def __init__(self, engine: Engine, *, owns: bool, **settings: Any) -> None:
        self.name = engine.name
        self._engine = engine
        self._owns = owns
        self._settings = settings
        if not transcribes(engine):
            self.close()
            raise _not_for_speech(engine.name)
        [self._mark] = engine.tokenizer.encode(TEXT_MARK, parse_special=True)

    def check(self, task: Task) -> None:
        asked = {"translate": task.translate, "word_timestamps": task.word_timestamps, "beam_size": task.beam_size > 1}
        for name, is_asked in asked.items():
            if is_asked:
                raise OptionError(f"{name} needs a Whisper model, which {self.name} is not; leave it out", field=name)

    def encode_prompt(self, text: str) -> list[int]:
        return self._engine.tokenizer.encode(text)

    def read(self, samples: np.ndarray, task: Task, said: Sequence[Phrase]) -> tuple[Reading, list[Phrase]]:
        """It says itself when there is no speech, so it is told nothing of any doubt."""
        tokenizer = self._engine.tokenizer
        messages: list[dict[str, Any]] = [{"role": "user", "content": [{"type": "audio", "audio": samples}]}]
        if task.prompt:
            messages.insert(0, {"role": "system", "content": tokenizer.decode(task.prompt)})
        most = _MAX_TOKENS_PER_SECOND * (len(samples) // SAMPLE_RATE + 1)
        # The seed is fixed, so the same audio always gives the same text.
        with self._engine.session(temperature=task.temperature, seed=0, **self._settings) as session:
            session.add_messages(messages)
            if task.language:
                name = _OWN_NAMES.get(task.language, LANGUAGES[task.language].title())
                session.add_query_chunk([*tokenizer.encode(f"language {name}"), self._mark])
            reply = session.predict(max_tokens=most, logprobs=0)
        if reply.finish_reason == "length":
            log.warning(
                "%s was stopped after %d tokens for one window; it may be looping", self.name, len(reply.tokens)
            )

        begin = reply.tokens.index(self._mark) + 1 if self._mark in reply.tokens else 0
        tokens = reply.tokens[begin:]
        named = find_language(tokenizer.decode(reply.tokens[: max(0, begin - 1)]).strip().removeprefix("language"))
        language = task.language or named or "en"
        text = tokenizer.decode(tokens, special=False).strip()
        reading = Reading(
            tokens=tokens,
            ended=reply.finish_reason == "stop",
            language=language,
            temperature=task.temperature,
            avg_logprob=fmean([entry.logprob for entry in reply.logprobs or ()] or [0]),
            compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
            no_speech_prob=float(not text),
            language_prob=0.0,  # so that it is never told one, since it would then write something for any sound
        )
        spaced = text if language in _UNSPACED else f" {text}"
        return reading, [Phrase(0, len(samples), tokens, True, text=spaced)] if text else []

    def glance(self, samples: np.ndarray, task: Task) -> str:
        """It pads nothing, so a short clip is quick anyway."""
        return "".join(phrase.text for phrase in self.read(samples, task, ())[1])

    def files_changed(self) -> bool:
        return self._engine.files_changed()

    def close(self) -> None:
        if self._owns:
            self._engine.close()


def open_qwen(model: str | os.PathLike[str], source: Source, options: dict[str, Any]) -> QwenRecogniser:
    """A model that cannot hear is refused before it is loaded."""
    if "audio" not in modalities_of(source):
        raise _not_for_speech(source.path)
    return QwenRecogniser(Engine(model, **options), owns=True)


def _not_for_speech(name: object) -> ModelError:
    return ModelError(
        f"{name} is not a Whisper or Qwen3-ASR speech model with its audio tower; transcribe with one such as "
        "openai/whisper-base, and give a language model to `ovenbird run` or ovenbird.Engine"
    )
