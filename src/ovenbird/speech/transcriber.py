"""The public `Transcriber`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from ovenbird.base.errors import InputError, OptionError, StateError
from ovenbird.base.options import Options
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import Audio, open_recording
from ovenbird.loading.sources import locate, with_own_options
from ovenbird.models.whisper import build_whisper
from ovenbird.speech.decoding import Decoder, Reading, Task
from ovenbird.speech.languages import find_language
from ovenbird.speech.loading import open_whisper
from ovenbird.speech.pauses import Cuts
from ovenbird.speech.runner import MAX_BEAMS, Runner
from ovenbird.speech.seeking import windows
from ovenbird.speech.segments import segment_of
from ovenbird.speech.tokens import Tokens
from ovenbird.speech.transcript import Segment, Transcript
from ovenbird.vocabulary.vocabulary import Vocabulary

_HOTTEST = 2.0
_MAX_CHARACTERS_PER_TOKEN = 64


class _Unsaid(str):
    """A default that yields to a named model's own option, which the same word from the caller does not."""


class Transcriber:
    """Speech to text with a Whisper model: a hub id, a checkpoint folder or a whisper.cpp `ggml-*.bin` file.

    Any number of threads may call `transcribe`. Their recordings share the decoder's steps.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = _Unsaid("cpu"),
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        quantize: str | None = None,
        mode: str | None = None,
        device_properties: Mapping[str, Any] | None = None,
    ) -> None:
        given = {
            "device": None if isinstance(device, _Unsaid) else device,
            "threads": threads,
            "cache_dir": cache_dir,
            "quantize": quantize,
            "mode": mode,
            "device_properties": device_properties or None,
        }
        chosen = with_own_options(model, given)
        options = Options(**{name: chosen[name] for name in given if chosen[name] is not None})
        source = locate(model)
        stamps = source.stamps()
        file = open_whisper(source, options)
        self.name = source.label
        self._model = build_whisper(file)
        vocabulary = Vocabulary.from_metadata(file.metadata, str(file.path))
        self._tokens = Tokens(vocabulary, self._model.vocabulary_size, file.path)
        self._runner = Runner(self._model, file.files, stamps, options)
        self._decoder = Decoder(self._runner, self._tokens, self.name)
        self._closed = False

    def transcribe(
        self,
        audio: Audio,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        temperature: float = 0.0,
        word_timestamps: bool = False,
        beam_size: int = 1,
        vad_filter: bool = False,
        on_segment: Callable[[Segment], object] | None = None,
        progress: Callable[[float, float], object] | None = None,
    ) -> Transcript:
        """`audio` is a path, a binary file object, or an array of mono samples at 16 kHz.

        `word_timestamps` gives each segment its `words`. A `beam_size` above 1 is slower and a little more accurate.
        `vad_filter` cuts long pauses out before the model listens; times stay those of the recording.

        `on_segment` gets each segment once it is final, and `progress` the seconds done and in all after each window.
        Either may raise to abandon the work.
        """
        self._require_open()
        task = self._task(language, translate, prompt, temperature, beam_size, bool(word_timestamps))
        segments: list[Segment] = []
        cuts = Cuts()

        def read(mel: np.ndarray, frames: int) -> Reading:
            self._require_open()
            return self._decoder.read(mel, frames, task)

        with open_recording(audio) as whole:
            recording = cuts.shortened(whole) if vad_filter else whole
            for stretch in windows(recording, self._model, self._tokens, read):
                for phrase in stretch.phrases:
                    assert stretch.reading
                    task = replace(task, language=stretch.reading.language)  # the first words decide
                    segments.append(segment_of(len(segments), stretch, phrase, self._tokens, cuts))
                    if on_segment:
                        on_segment(segments[-1])
                if progress:
                    goes_on = len(recording.peek(1))
                    done = cuts.restored(recording.position, recording.position)[0] / SAMPLE_RATE
                    progress(done, max(done, whole.seconds) if goes_on else done)
        text = "".join(segment.text for segment in segments).strip()
        return Transcript(text, task.language or "en", whole.position / SAMPLE_RATE, segments)

    def files_changed(self) -> bool:
        """Whether a file of the model was touched, overwritten or renamed over since it was opened."""
        return self._runner.files_changed()

    def close(self) -> None:
        """Free the model. Calls that are under way raise a `StateError`."""
        self._closed = True
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise StateError(f"the transcriber of {self.name} is closed; open a new one")

    def _task(
        self, language: str | None, translate: bool, prompt: str | None, temperature: float, beams: int, aligns: bool
    ) -> Task:
        if not isinstance(beams, Integral) or not 1 <= beams <= MAX_BEAMS:
            raise OptionError(f"beam_size must be from 1 to {MAX_BEAMS}, not {beams!r:.40}", field="beam_size")
        if not isinstance(temperature, Real) or not 0 <= temperature <= _HOTTEST:
            raise OptionError(f"temperature must be from 0 to {_HOTTEST:g}, not {temperature!r}")
        if translate and not self._tokens.languages:
            raise OptionError(f"translate needs a multilingual model, and {self.name} knows English only")
        return Task(self._language(language), translate, self._prompt(prompt), float(temperature), int(beams), aligns)

    def _language(self, given: str | None) -> str | None:
        if given in (None, "", "auto"):
            return None
        code = find_language(str(given))
        known = self._tokens.languages or ["en"]
        if code not in known:
            problem = f"language {given!r:.40} is not one that {self.name} knows"
            raise OptionError(f"{problem}; use one of {', '.join(sorted(known))}", field="language")
        return code

    def _prompt(self, text: str | None) -> list[int]:
        if not isinstance(text, str | None):
            raise InputError(f"prompt must be text, not {type(text).__name__}")
        if not text or text.isspace():
            return []
        room = self._model.context // 2 - 1
        tokens = self._tokens.encode(f" {text.strip()[: room * _MAX_CHARACTERS_PER_TOKEN]}")
        if len(tokens) > room:
            raise InputError(f"the prompt is longer than the {room} tokens that {self.name} takes", field="prompt")
        return tokens
