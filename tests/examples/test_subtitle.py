import shutil
import subprocess
import sys

from tests.speech.sounds import TINY
from tests.support import ROOT, fixture_path


def test_subtitles_are_written_beside_the_recording_and_never_replaced(tmp_path):
    recording = shutil.copy(fixture_path("audio/german.ogg"), tmp_path)
    command = [sys.executable, ROOT / "examples/subtitle.py", "--model", TINY, recording, recording]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    number, times, text, *_ = (tmp_path / "german.de.srt").read_text("utf-8").splitlines()
    assert (number, times[:17]) == ("1", "00:00:00,000 --> ")
    assert text.startswith("Guten Morgen")
    assert (result.returncode, result.stderr.startswith("error:"), "german.de.srt" in result.stderr) == (1, True, True)
