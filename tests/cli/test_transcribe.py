import json
import os

import pytest
from typer.testing import CliRunner

from ovenbird.cli.app import build_app
from tests.speech.sounds import TINY, encoded, noise, words
from tests.speech.toy import write_toy
from tests.support import fixture_path

GERMAN = fixture_path("audio/german.ogg")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), input=stdin, catch_exceptions=False)


def test_json_from_standard_input():
    flags = ("--quantize", "q8_0", "--format", "json", "--language", "German")
    result = invoke("transcribe", TINY, "-", *flags, stdin=GERMAN.read_bytes())
    transcript = json.loads(result.stdout)
    assert (result.exit_code, transcript["language"]) == (0, "de")
    assert "guten morgen" in words(transcript["segments"][0]["text"])


def test_the_suffix_chooses_the_format_and_progress_stays_out_of_it(toy, tmp_path):
    recording, target = tmp_path / "room.wav", tmp_path / "room.vtt"
    recording.touch(0o600)
    recording.write_bytes(encoded(noise(40, 0.001), "wav"))
    result = invoke("transcribe", toy, recording, "-o", target, "--device", "reference")
    assert (result.exit_code, result.stdout, target.read_text("utf-8")) == (0, "", "WEBVTT\n\n")
    assert all(part in result.stderr for part in ("20 of 40 s", "40 of 40 s", "no speech"))
    assert os.name != "posix" or target.stat().st_mode == recording.stat().st_mode


def test_failures_are_one_message(toy, tmp_path):
    empty, language_model = tmp_path / "empty.wav", fixture_path("models/llama/model.gguf")
    empty.touch()
    for arguments, message in [
        (("transcribe", toy, empty), "empty.wav is empty"),
        (("transcribe", toy, tmp_path / "typo.wav"), "typo.wav: no such file"),
        (("transcribe", toy, empty, "-o", empty), "would replace the recording"),
        (("transcribe", toy, GERMAN, "-o", tmp_path / "absent/a.srt"), "cannot write"),
        (("transcribe", language_model, GERMAN), "not a Whisper or Qwen3-ASR speech model"),
        (("run", toy, "Hello"), "use `ovenbird transcribe`"),
    ]:
        result = invoke(*arguments, "--device", "reference")
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert message in result.stderr


def test_several_files_go_to_a_folder_and_a_bad_one_stops_no_other(tmp_path):
    (tmp_path / "notes.wav").write_text("Minutes of the meeting")
    flags = ("--quantize", "q8_0", "--format", "srt", "--word-timestamps", "--width", 20, "-o", tmp_path)
    result = invoke("transcribe", TINY, tmp_path / "notes.wav", GERMAN, *flags)
    assert (result.exit_code, "notes.wav is not audio" in result.stderr) == (1, True)
    cues = [cue.splitlines()[2:] for cue in (tmp_path / "german.srt").read_text("utf-8").strip().split("\n\n")]
    assert all(len(lines) <= 2 and all(len(line) <= 20 or " " not in line for line in lines) for lines in cues)
    assert words(cues[0][0]).startswith("guten morgen")
