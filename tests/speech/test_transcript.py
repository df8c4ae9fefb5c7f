import io
import json

import av
import pytest

from ovenbird import OptionError
from ovenbird.speech.transcript import Segment, Transcript

PHRASES = [(0.0, 1.5, " Grüß Gott."), (3599.9996, 3725.02, " a < b\n\n--> c")]
TRANSCRIPT = Transcript(
    "", "de", 3726.0, [Segment(index, 0, *phrase, [1], 0.0, -0.1, 1.0, 0.0) for index, phrase in enumerate(PHRASES)]
)


def test_the_text_of_each_format():
    assert TRANSCRIPT.format("txt") == "Grüß Gott.\na < b --> c\n"
    assert TRANSCRIPT.format("srt").endswith("Gott.\n\n2\n01:00:00,000 --> 01:02:05,020\na < b -> c\n\n")
    assert TRANSCRIPT.format("vtt").endswith("Gott.\n\n01:00:00.000 --> 01:02:05.020\na &lt; b --&gt; c\n\n")
    assert json.loads(TRANSCRIPT.format("json"))["segments"][0]["text"] == " Grüß Gott."


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles(kind):
    with av.open(io.BytesIO(TRANSCRIPT.format(kind).encode())) as container:
        cues = [(packet.pts, packet.duration) for packet in container.demux() if packet.size]
    assert cues == [(0, 1500), (3_600_000, 125_020)]


def test_an_unknown_format():
    with pytest.raises(OptionError, match="txt, srt, vtt, json"):
        TRANSCRIPT.format("doc")
