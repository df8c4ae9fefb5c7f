"""A recording of any length as windows, each of which starts at a passage or where the last whole phrase ended."""

from collections.abc import Iterator

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import Recording
from ovenbird.models.mel import HOP
from ovenbird.speech.activity import SECOND, Activity, Detector
from ovenbird.speech.passages import first_passage, pauses
from ovenbird.speech.phrases import Stretch, settle
from ovenbird.speech.transcription import Transcription


def windows(recording: Recording, transcription: Transcription) -> Iterator[Stretch]:
    recogniser = transcription.recogniser
    size = recogniser.window
    detector = Detector()
    finished_at = 0  # the model has heard the sound up to this sample, and said that it had no more words for it
    while len(ahead := recording.peek(size + 1)):
        samples = ahead[:size]
        goes_on = len(ahead) > size
        position = recording.position
        activity = detector.scan(samples, position)
        passage = first_passage(activity)
        if passage is None:
            stretch = Stretch(position, size - min(SAMPLE_RATE, size // 2) if goes_on else len(samples))
        elif passage.start > (0 if position else SECOND):  # Whisper starts within a second, wherever the speech is
            stretch = Stretch(position, passage.start * HOP)
        else:
            interrupted = goes_on and passage.open
            heard = passage.stop * HOP
            if interrupted and not recogniser.has_timestamps:
                heard = best_cut(activity) * HOP
                interrupted = False
            elif interrupted or (passage.open and len(samples) - heard < SAMPLE_RATE):
                heard = len(samples)
            reading, phrases = transcription.read(samples[:heard], passage.doubt)
            if position + heard <= finished_at and reading and not reading.is_clearly_speech:
                phrases = []
            phrases, done = settle(phrases, heard, interrupted=interrupted)
            if not interrupted and reading and reading.is_complete:
                finished_at = position + heard + SAMPLE_RATE // 2
            stretch = Stretch(position, done, reading, tuple(phrases), activity.speech)
        recording.advance(stretch.length)
        yield stretch


def best_cut(activity: Activity) -> int:
    """The frame at which to cut sound that must be cut: in its later half, amid the longest pause."""
    half = len(activity.level) // 2
    if later := [pause for pause in pauses(activity) if pause.start > half]:
        longest = max(later, key=len)
        return longest[len(longest) // 2]
    return half + int(activity.level[half:].argmin())
