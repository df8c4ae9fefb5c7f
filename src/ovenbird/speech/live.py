"""Live transcription: sound as it arrives, to segments that are final soon after they were spoken.

Whisper's encoder costs as much for a second as for thirty, so it is not run as pieces arrive. The voice activity
detector, which is cheap, waits for a pause. The model then hears the new phrase together with those before it, and is
made to begin its answer with what it has already said of them. So it has a file's context, and final words stay.
"""

import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.samples import Resampler
from ovenbird.models.mel import HOP
from ovenbird.speech.activity import SECOND, Activity, Detector
from ovenbird.speech.decoding import Reading
from ovenbird.speech.passages import LONG_PAUSE, MARGIN, Doubt, Passage, first_passage, pauses
from ovenbird.speech.phrases import FADING, Phrase, Stretch, settle
from ovenbird.speech.seeking import best_cut
from ovenbird.speech.transcript import Segment
from ovenbird.speech.transcription import Transcription

# In frames
_PAUSE = 3 * SECOND // 10  # that ends a phrase
_PAUSE_AFTER_LITTLE = 8 * SECOND // 10
_LITTLE = 2 * SECOND  # of speech
_LITTLE_FOR_LANGUAGE = 5 * SECOND  # while that is still to be detected
_PATIENCE = 9 * SECOND // 2  # for a pause, after which the model is asked where its phrases end
_LONG_PATIENCE = 15 * SECOND  # with sound that is probably no speech, or a model that cannot say
_RETRY = 3 * SECOND // 2
_LATE_RETRY = 3 * SECOND  # past the long patience, when each try has much to write
_CONTEXT = 15 * SECOND  # of earlier phrases
_GLANCE_EVERY = SECOND // 2


class Listener:
    """The transcription of one stream. It keeps no more than one window of sound, and is for one thread at a time."""

    def __init__(self, transcription: Transcription, sample_rate: int) -> None:
        self._transcription = transcription
        self._recogniser = transcription.recogniser
        self._resampler = Resampler(sample_rate)
        self._detector = Detector()
        self._samples = np.empty(0, np.float32)
        self._origin = 0  # the place of the first of those in the stream; all places here are the stream's, in samples
        self._done = 0  # all before this is final
        self._said: list[Phrase] = []  # the latest final phrases, whose sound is still kept
        self._tried = 0  # the end of the sound when the model last found no phrase that had ended
        self._glanced = 0
        self._guess = ""
        self._speech = range(0)

    @property
    def seconds(self) -> float:
        """Of sound so far."""
        return self._end / SAMPLE_RATE

    @property
    def pending_speech(self) -> tuple[float, float] | None:
        """The start and end in seconds of the speech that has been noticed and is not yet final, if there is any."""
        return (self._speech.start / SAMPLE_RATE, self._speech.stop / SAMPLE_RATE) if self._speech else None

    def feed(self, piece: np.ndarray) -> list[Segment]:
        """The segments that these samples make final. To catch up, give all that has arrived as one piece."""
        self._samples = np.concatenate([self._samples, self._resampler.convert(piece)])
        return self._advance(is_last=False)

    def flush(self) -> list[Segment]:
        """Make all the sound so far final. More may follow."""
        return self._advance(is_last=True)

    def finish(self) -> list[Segment]:
        self._samples = np.concatenate([self._samples, self._resampler.flush()])
        return self.flush()

    def discard(self) -> None:
        """Forget the sound that is not final."""
        self._speech = range(0)
        self._skip_to(self._end // HOP * HOP)

    def provisional(self) -> str:
        """A guess at the words that are not yet final. It is made anew for each half second of speech."""
        if not self._speech:
            return ""
        if self._speech.stop - max(self._glanced, self._speech.start) >= _GLANCE_EVERY * HOP:
            self._glanced = self._speech.stop
            self._guess = self._recogniser.glance(self._between(self._done, self._end), self._transcription.task)
        return self._guess

    @property
    def _end(self) -> int:
        return self._origin + len(self._samples)

    def _between(self, start: int, stop: int) -> np.ndarray:
        return self._samples[start - self._origin : stop - self._origin]

    def _advance(self, is_last: bool) -> list[Segment]:
        segments: list[Segment] = []
        while True:
            before = self._done
            ahead = self._between(before, before + self._recogniser.window)
            activity = self._detector.scan(ahead, before)
            spoken = before + np.flatnonzero(activity.speech) * HOP
            self._speech = range(int(spoken[0]), int(spoken[-1]) + HOP) if len(spoken) else range(0)
            is_full = self._end - before > len(ahead)
            segments += self._step(activity, is_full=is_full, is_last=is_last and not is_full)
            if self._done == before:
                return segments

    def _step(self, activity: Activity, *, is_full: bool, is_last: bool) -> list[Segment]:
        """Deal with the first passage of what is not final, as far as that can be done yet."""
        length = len(activity.sound)
        passage = first_passage(activity)
        if passage is None:
            self._skip_to(self._done + max(0, length - (0 if is_last else MARGIN)) * HOP)
        elif passage.start > MARGIN:
            self._skip_to(self._done + passage.start * HOP)
        elif is_last or not passage.open:
            return self._read(activity, passage, passage.stop)
        elif passage.doubt != Doubt.SOUND and (stop := self._end_of_phrase(activity)):
            return self._read(activity, passage, stop)
        elif is_full or self._has_waited(passage, length):
            if not self._recogniser.has_timestamps:
                return self._read(activity, passage, best_cut(activity))
            return self._read(activity, passage, length, interrupted=True, may_wait=not is_full)
        return []

    def _end_of_phrase(self, activity: Activity) -> int | None:
        """A frame in the last pause that is long enough. A few words on their own are often misheard, so they wait."""
        # Words in a wrong language would mislead a model that goes on from them.
        sets_language = self._recogniser.has_timestamps and not self._transcription.task.language
        little = _LITTLE_FOR_LANGUAGE if sets_language else _LITTLE
        began = int(activity.speech.argmax())
        for pause in reversed(pauses(activity)):
            if len(pause) >= (_PAUSE if pause.start - began > little else _PAUSE_AFTER_LITTLE):
                return pause.start + min(len(pause) * 2 // 3, MARGIN)
        return None

    def _has_waited(self, passage: Passage, frames: int) -> bool:
        is_timed_speech = passage.doubt != Doubt.SOUND and self._recogniser.has_timestamps
        retry = _RETRY if frames < _LONG_PATIENCE else _LATE_RETRY
        return frames > (_PATIENCE if is_timed_speech else _LONG_PATIENCE) and self._end - self._tried > retry * HOP

    def _read(
        self, activity: Activity, passage: Passage, frames: int, *, interrupted: bool = False, may_wait: bool = False
    ) -> list[Segment]:
        """Hear so many frames past what is final. With `may_wait`, a phrase that has not ended stays provisional."""
        stop = self._done + frames * HOP
        if passage.doubt == Doubt.SOUND:
            self._said = []  # which would vouch for it
        earliest = max(stop - self._recogniser.window, self._done - _CONTEXT * HOP)
        said = [phrase for phrase in self._said if phrase.start >= earliest]
        start = said[0].start if said else self._done
        moved = [phrase.later_by(-start) for phrase in said]
        reading, phrases = self._transcription.read(self._between(start, stop), passage.doubt, moved)
        if said and not phrases:  # the model may take its earlier words for the end
            start = self._done
            reading, phrases = self._read_alone(stop, passage.doubt)

        heard = stop - self._done
        phrases = [phrase.later_by(start - self._done) for phrase in phrases]
        kept, done = settle(phrases, heard, interrupted=interrupted)
        may_go_on = kept and done > heard - SAMPLE_RATE
        # The model may doubt the first half of a sentence, and then accept the whole.
        may_be_speech = not kept and passage.doubt != Doubt.SOUND and frames < _LONG_PATIENCE
        if may_wait and (may_go_on or may_be_speech):
            self._tried = self._end
            return []
        stretch = Stretch(self._done, done, reading, tuple(kept), activity.speech)
        if self._recogniser.has_timestamps:
            self._said = said + [phrase.later_by(self._done) for phrase in kept]
        self._skip_to(self._done + -(-done // HOP) * HOP)
        return self._transcription.segments(stretch._replace(heard_with=stretch.start - start))

    def _read_alone(self, stop: int, doubt: Doubt) -> tuple[Reading | None, list[Phrase]]:
        """A second opinion on sound that seemed to add no words. It may be the tail of the last one, or a mere note."""
        samples = self._between(self._done, stop)
        reading, phrases = self._transcription.read(samples, Doubt.VOICE if doubt == Doubt.WORD else doubt)
        faded = self._said[-1].spoken_until + FADING - self._done
        return reading, [phrase for phrase in phrases if phrase.spoken_until > faded]

    def _skip_to(self, place: int) -> None:
        """Take all before this place as final, and drop the sound that is no longer of use."""
        if place > self._done:
            self._guess = ""
        self._done = place
        if self._said and place - self._said[-1].end > LONG_PAUSE * HOP:
            self._said = []
        origin = self._said[0].start if self._said else place
        self._samples = self._between(origin, self._end)
        self._origin = origin
