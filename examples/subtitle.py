"""Write subtitles beside each recording or video: python examples/subtitle.py talk.mp4 interview.m4a"""

import argparse
import sys
from pathlib import Path

from ovenbird import OvenbirdError, Transcriber


def subtitle(transcriber: Transcriber, recording: Path, english: bool) -> None:
    transcript = transcriber.transcribe(
        recording, translate=english, on_segment=lambda segment: print(f"{segment.start:7.1f} s {segment.text}")
    )
    # Players take the language from the name, as in talk.de.srt.
    target = recording.with_suffix(f".{'en' if english else transcript.language}.srt")
    with target.open("x", encoding="utf-8") as file:  # never over subtitles that someone may have corrected
        file.write(transcript.format("srt"))
    print(f"wrote {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--english", action="store_true", help="translate into English")
    arguments = parser.parse_args()
    try:
        with Transcriber(arguments.model, quantize="q8_0") as transcriber:
            for recording in arguments.recordings:
                subtitle(transcriber, recording, arguments.english)
    except (OvenbirdError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
