"""The public `Transcriber`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ovenbird.base.errors import InputError, OptionError, StateError
from ovenbird.base.options import Options
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import Audio, open_recording
from ovenbird.loading.sources import locate, with_own_options
from ovenbird.speech.decoding import Task
from ovenbird.speech.languages import find_language
from ovenbird.speech.live import Listener
from ovenbird.speech.runner import MAX_BEAMS
from ovenbird.speech.seeking import windows
from ovenbird.speech.transcript import Segment, Transcript
from ovenbird.speech.transcription import Recogniser, Transcription
from ovenbird.speech.whisper import WhisperRecogniser

if TYPE_CHECKING:
    from ovenbird.engine import Engine

_HOTTEST = 2.0


class _Unsaid(str):
    """A default that yields to a named model's own option, which the same word from the caller does not."""


class Transcriber:
    """Speech to text with Whisper or Qwen3-ASR: a hub id, a checkpoint folder, a GGUF or a whisper.cpp `ggml-*.bin`.

    Any number of threads may call `transcribe` and `listen`. Their recordings share the decoder's steps.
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
        own = with_own_options(model, given)
        chosen = {name: own[name] for name in given if own[name] is not None}
        options = Options(**chosen)
        source = locate(model, must_run=False)
        if source.format.speech:
            self._take(WhisperRecogniser(source, options))
        else:
            from ovenbird.speech.qwen import open_qwen

            self._take(open_qwen(model, source, chosen))

    @classmethod
    def from_engine(cls, engine: "Engine", *, cache_salt: str | None = None) -> Self:
        """A transcriber that shares an open Qwen3-ASR engine, and leaves it open when it is closed."""
        from ovenbird.speech.qwen import QwenRecogniser

        transcriber = cls.__new__(cls)
        transcriber._take(QwenRecogniser(engine, owns=False, cache_salt=cache_salt))
        return transcriber

    def transcribe(
        self,
        audio: Audio,
        *,
        sample_rate: int = SAMPLE_RATE,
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
        """`audio` is a path, a binary file object, or an array of mono samples at `sample_rate`.

        `word_timestamps` gives each segment its `words`. A `beam_size` above 1 is slower and a little more accurate.
        `vad_filter` cuts pauses out, and passes over sound that has no voice; times stay those of the recording.

        `on_segment` gets each segment once it is final, and `progress` the seconds done and in all after each window.
        Either may raise to abandon the work.
        """
        transcription = self._begin(language, translate, prompt, temperature, beam_size, word_timestamps, vad_filter)
        cuts = transcription.cuts
        segments: list[Segment] = []
        with open_recording(audio, sample_rate) as whole:
            recording = cuts.shortened(whole) if vad_filter else whole
            for stretch in windows(recording, transcription):
                for segment in transcription.segments(stretch):
                    segments.append(segment)
                    if on_segment:
                        on_segment(segment)
                if progress:
                    goes_on = len(recording.peek(1))
                    done = cuts.restored(recording.position, recording.position)[0] if goes_on else whole.position
                    progress(done / SAMPLE_RATE, max(done / SAMPLE_RATE, whole.seconds if goes_on else 0))
        text = "".join(segment.text for segment in segments).strip()
        return Transcript(text, transcription.language, whole.position / SAMPLE_RATE, segments)

    def listen(
        self,
        pieces: Iterable[np.ndarray],
        *,
        sample_rate: int = SAMPLE_RATE,
        on_provisional: Callable[[str], object] | None = None,
        **settings: Any,
    ) -> Iterator[Segment]:
        """The segments of live sound, each as soon as it is final. `pieces` are arrays of mono samples, of any length.

        `on_provisional` gets a guess at the words since the last segment, whenever that changes. It costs extra.
        The `settings` are those of `listener`.
        """
        if isinstance(pieces, np.ndarray | str | bytes) or not isinstance(pieces, Iterable):
            raise InputError("listen takes an iterable of arrays; give a whole recording to transcribe")
        return _follow(self.listener(sample_rate=sample_rate, **settings), pieces, on_provisional)

    def listener(
        self,
        *,
        sample_rate: int = SAMPLE_RATE,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        temperature: float = 0.0,
        word_timestamps: bool = False,
        beam_size: int = 1,
        vad_filter: bool = False,
    ) -> Listener:
        """`listen` for a caller that pushes the pieces."""
        transcription = self._begin(language, translate, prompt, temperature, beam_size, word_timestamps, vad_filter)
        return Listener(transcription, sample_rate)

    def files_changed(self) -> bool:
        """Whether a file of the model was touched, overwritten or renamed over since it was opened."""
        return self._recogniser.files_changed()

    def close(self) -> None:
        """Free the model. Calls that are under way raise a `StateError`."""
        self._closed = True
        self._recogniser.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self, recogniser: Recogniser) -> None:
        self.name = recogniser.name
        self._recogniser = recogniser
        self._closed = False

    def _begin(
        self,
        language: str | None,
        translate: bool,
        prompt: str | None,
        temperature: float,
        beams: int,
        word_timestamps: bool,
        only_voice: bool,
    ) -> Transcription:
        if self._closed:
            raise StateError(f"the transcriber of {self.name} is closed; open a new one")
        if not isinstance(beams, Integral) or not 1 <= beams <= MAX_BEAMS:
            raise OptionError(f"beam_size must be from 1 to {MAX_BEAMS}, not {beams!r:.40}", field="beam_size")
        if not isinstance(temperature, Real) or not 0 <= temperature <= _HOTTEST:
            raise OptionError(f"temperature must be from 0 to {_HOTTEST:g}, not {temperature!r}")
        if not isinstance(prompt, str | None):
            raise InputError(f"prompt must be text, not {type(prompt).__name__}")
        tokens = self._recogniser.encode_prompt(prompt.strip()) if prompt and prompt.strip() else []
        task = Task(self._language(language), translate, tokens, float(temperature), int(beams), bool(word_timestamps))
        self._recogniser.check(task)
        return Transcription(self._recogniser, task, only_voice=bool(only_voice))

    def _language(self, given: str | None) -> str | None:
        if given in (None, "", "auto"):
            return None
        code = find_language(str(given))
        known = self._recogniser.languages
        if code not in known:
            problem = f"language {given!r:.40} is not one that {self.name} knows"
            raise OptionError(f"{problem}; use one of {', '.join(sorted(known))}", field="language")
        return code


def _follow(
    listener: Listener, pieces: Iterable[np.ndarray], on_provisional: Callable[[str], object] | None
) -> Iterator[Segment]:
    shown = ""
    for piece in pieces:
        yield from listener.feed(piece)
        if on_provisional and (guess := listener.provisional()) != shown:
            on_provisional(shown := guess)
    yield from listener.finish()
    if on_provisional and shown:
        on_provisional("")
