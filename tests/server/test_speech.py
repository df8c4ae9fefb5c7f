"""Recordings take turns, and end with their requests."""

import threading

import numpy as np
import pytest

from ovenbird.speech import runner
from tests.server.serving import PATIENCE, serving, wait_until
from tests.speech.sounds import encoded, syllable
from tests.speech.toy import write_toy

PATH = "/v1/audio/transcriptions"
SYLLABLE = np.pad(syllable(), (4000, 0))


@pytest.mark.parametrize("windows", [2, 8])
def test_a_clip_does_not_wait_for_long_recordings_which_end_when_their_clients_leave(windows, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_WINDOWS", windows)
    clip = {"file": encoded(SYLLABLE, "wav")}
    long = {"file": encoded(np.tile(SYLLABLE, 2000)[::4].copy(), "wav", rate=4000)}
    with serving(write_toy(tmp_path / "toy"), options={"threads": 1}) as server:
        served = server.catalog.served["toy"]
        alone = server.http.post(PATH, files=clip).json()
        heard = []
        hear = served.runner._recogniser.runner.hear
        monkeypatch.setattr(served.runner._recogniser.runner, "hear", lambda mel: heard.append(1) or hear(mel))
        connections = [server.send(PATH, {}, files=long) for _ in range(5)]
        wait_until(lambda: served.slot.users == 10 and len(heard) >= 5)  # each request has a call on a thread
        assert server.http.post(PATH, files=clip).json() == alone
        for connection in connections:
            connection.close()
        wait_until(lambda: not served.slot.users)
    assert len(heard) < 200  # One recording has over 500 windows.


def test_an_upload_stays_open_for_as_long_as_its_call_reads_it(tmp_path, monkeypatch):
    upload = encoded(SYLLABLE, "wav")
    has_left = threading.Event()
    read = []
    with serving(write_toy(tmp_path / "toy"), options={"device": "reference"}) as server:
        served = server.catalog.served["toy"]

        def transcribe(file, **settings):
            read.append(file.read(4))
            assert has_left.wait(PATIENCE)
            read.append(file.read())

        monkeypatch.setattr(served.runner, "transcribe", transcribe)
        with server.send(PATH, {}, files={"file": upload}):
            wait_until(lambda: read)
        wait_until(lambda: server.metric("ovenbird_requests_total", status="499"))
        has_left.set()
        wait_until(lambda: not served.slot.users)
    assert b"".join(read) == upload
