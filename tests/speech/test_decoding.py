from contextlib import contextmanager
from itertools import chain, cycle, islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird.backends.batch import Span
from ovenbird.formats.sound.recording import open_recording
from ovenbird.runtime.sequence import Sequence
from ovenbird.speech.decoding import Decoder, Reading, Task, keep_timestamp_grammar
from ovenbird.speech.passages import Doubt
from ovenbird.speech.phrases import Phrase, settle
from ovenbird.speech.seeking import windows
from ovenbird.speech.tokens import Tokens, whisper_cpp_metadata
from ovenbird.speech.whisper import split_phrases
from ovenbird.vocabulary.vocabulary import Vocabulary
from tests.speech.sounds import syllable
from tests.speech.toy import VOCABULARY

BYTES = [bytes([byte]) for byte in range(256)]
TOKENS = Tokens(Vocabulary.from_metadata(whisper_cpp_metadata(BYTES, VOCABULARY, "toy"), "toy"), VOCABULARY, "toy")
SECOND = 16000


def at(seconds):
    return TOKENS.first_timestamp + round(seconds * 50)


def said(text):
    return [at(0), *text, at(9), TOKENS.end]


class ScriptedPrograms:
    """A runner. Each try at the window follows the next script, and is as sure of it as `margin` says."""

    model = SimpleNamespace(context=448)
    aligning_keys = (np.ones((1500, 4)),)

    def __init__(self, *scripts, no_speech=0, margin=50):
        self._scripts, self._no_speech, self._margin = iter(scripts), no_speech, margin
        self.prefixes, self.windows = [], 0
        self.driver = self

    @contextmanager
    def hear(self, mel):
        self.windows += 1
        yield self

    def read_out(self, output, tokens, rows):
        if output == "queries":
            return np.ones((rows, 4))
        logits = np.zeros(VOCABULARY, np.float32)
        logits[[TOKENS.languages["de"], TOKENS.no_speech]] = 10, self._no_speech
        return [logits]

    def sequence(self, tokens):
        self.prefixes.append(tokens)
        return Sequence((), tokens=tokens)

    def complete(self, jobs):
        [job] = jobs
        script = iter(next(self._scripts))
        while not job.cancelled:
            logits = np.zeros((1, VOCABULARY), np.float32)
            logits[0, TOKENS.first_timestamp :] = -50
            logits[0, next(script, TOKENS.end)] = self._margin
            job.receive(Span([0], 0, []), {"logits": logits}, 0)


def read(programs, language=None, translate=False, prompt=(), doubt=Doubt.WORD):
    return Decoder(programs, TOKENS, "toy").read(np.zeros(0), 700, Task(language, translate, prompt, 0.0, doubt=doubt))


def test_the_prefix_has_the_prompt_the_language_and_the_task():
    programs = ScriptedPrograms(said(b"Ja"), said(b"Yes"))
    assert read(programs).language == "de"
    assert read(programs, "fr", translate=True, prompt=[7, 8]).language == "fr"
    assert programs.prefixes == [
        [TOKENS.start, TOKENS.languages["de"], TOKENS.transcribe],
        [TOKENS.previous, 7, 8, TOKENS.start, TOKENS.languages["fr"], TOKENS.translate],
    ]


ANNOUNCEMENT = b" Please stand clear of the closing doors, this train is leaving."


@pytest.mark.parametrize(
    "loop",
    [chain([at(0)], cycle(b"and so ")), said(b"no, " * 40), said(ANNOUNCEMENT * 3 + ANNOUNCEMENT[:25])],
    ids=["endless", "ended", "too fast"],
)
def test_a_loop_is_tried_again_warmer_without_encoding_again(loop):
    programs = ScriptedPrograms(loop, said(b"And so on."))
    reading = read(programs)
    assert (TOKENS.text(reading.tokens), reading.temperature, programs.windows) == ("And so on.", 0.2, 1)


def test_a_sentence_that_is_really_said_three_times_is_no_loop():
    reading = read(ScriptedPrograms(said(ANNOUNCEMENT * 3)))
    assert reading.temperature == 0
    assert reading.compression_ratio > 2.4


def test_an_unsure_window_is_tried_at_every_temperature_unless_it_is_not_speech():
    for no_speech, tries in ((0, 6), (20, 1)):
        programs = ScriptedPrograms(*islice(cycle([said(b"Thank you.")]), 6), no_speech=no_speech, margin=3)
        assert read(programs).is_speech != bool(no_speech)
        assert len(programs.prefixes) == tries


@pytest.mark.parametrize(
    ("doubt", "text", "kept"),
    [(Doubt.VOICE, b"You", False), (Doubt.WORD, b"You", True), (Doubt.VOICE, b"You may go now.", True)],
)
def test_an_unsure_word_amid_what_may_be_music_is_dropped(doubt, text, kept):
    programs = ScriptedPrograms(*[said(text)] * 6, no_speech=10, margin=3)
    assert bool(read(programs, doubt=doubt).tokens) == kept


@pytest.mark.parametrize(("no_speech", "kept"), [(0, True), (20, False)])
def test_a_whole_sentence_for_a_brief_sound_must_seem_to_be_speech(no_speech, kept):
    programs = ScriptedPrograms(said(b"Subtitles by the community"), no_speech=no_speech)
    assert bool(read(programs, doubt=Doubt.WORD).tokens) == kept


def test_a_warm_try_of_one_word_does_not_drop_the_sentence_before_it():
    programs = ScriptedPrograms(said(b"You may go now."), *[said(b"You")] * 5, no_speech=10, margin=3)
    assert read(programs, doubt=Doubt.VOICE).tokens


@given(st.integers(0, 1 << 30))
def test_any_logits_give_phrases_in_order(seed):
    random, chosen = np.random.default_rng(seed), []
    while len(chosen) < 40 and TOKENS.end not in chosen:
        logits = 9 * random.standard_normal(VOCABULARY, np.float32)
        logits[TOKENS.suppressed] = -np.inf
        keep_timestamp_grammar(logits, chosen, TOKENS)
        chosen.append(int(logits.argmax()))
    assert at(0) <= chosen[0] <= at(1)
    phrases = split_phrases(chosen, TOKENS, 30 * SECOND)
    times = [time for phrase in phrases for time in phrase[:2]]
    assert times == sorted(times)
    assert all(phrase.start < phrase.end for phrase in phrases)


def test_phrases_without_words_or_after_the_sound_has_ended_are_dropped():
    chosen = [at(0), *b"One", at(1), at(1), *b" ...", at(2), at(2), *b"Two", at(8), at(8), *b"Thanks", at(9)]
    phrases = split_phrases(chosen, TOKENS, 5 * SECOND)
    assert [(TOKENS.text(p.tokens), p.start / SECOND, p.end / SECOND) for p in phrases] == [
        ("One", 0, 1),
        ("Two", 2, 5),
    ]


@pytest.mark.parametrize(
    ("ends", "closed", "interrupted", "kept", "done"),
    [
        ((10, 25), True, True, 2, 25),
        ((10, 30), True, True, 1, 10),
        ((10, 30), False, False, 1, 10),
        ((10, 29), True, False, 2, 30),
        ((10, 20), True, False, 2, 20),
        ((30,), False, True, 1, 30),
        ((), True, True, 0, 28),
    ],
)
def test_where_the_next_window_starts(ends, closed, interrupted, kept, done):
    phrases = [Phrase(0, end * SECOND, [], closed) for end in ends]
    assert settle(phrases, 30 * SECOND, interrupted=interrupted) == (phrases[:kept], done * SECOND)


@pytest.mark.parametrize(("seconds", "logprob", "kept"), [(20, -0.9, False), (20, -0.3, True), (35, -0.9, True)])
def test_sound_that_the_model_passed_over_needs_sure_words_but_new_sound_does_not(seconds, logprob, kept):
    time = np.arange(seconds * SECOND) / SECOND
    bursts = np.resize(np.pad(syllable(), (0, 3200)), len(time)) * ((time < 20) | (time > 21))
    scripts = [([at(0), *b"One", at(10)], -0.3), ([at(0), *b"Two", at(seconds - 10)], logprob)]
    readings = (Reading(tokens, True, "en", 0.0, average, 1.0, 0.1) for tokens, average in scripts)

    def read(samples, doubt):
        reading = next(readings)
        return reading, split_phrases(reading.tokens, TOKENS, len(samples))

    transcription = SimpleNamespace(recogniser=SimpleNamespace(window=30 * SECOND, has_timestamps=True), read=read)
    with open_recording(bursts) as recording:
        texts = [phrase.text for window in windows(recording, transcription) for phrase in window.phrases]
    assert texts == ["One", "Two"][: 1 + kept]
