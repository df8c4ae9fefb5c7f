import os
import signal
import subprocess
import sys

import pytest

from tests.engines import DEVICE, TEMPLATE, tiny_engine
from tests.support import fixture_path

CHAT = [sys.executable, "-m", "ovenbird", "chat", fixture_path("models/llama/model.gguf"), "--device", DEVICE]
CHAT += ["--threads", "1", "--chat-template", TEMPLATE]


def chat(typed, *flags, status=0):
    result = subprocess.run([*CHAT, *flags], input=typed, capture_output=True)
    assert result.returncode == status, result.stderr
    return result.stdout.decode(), result.stderr.decode()


def contents(file):
    with tiny_engine() as engine:
        return [message["content"] for message in engine.load_session(file).messages]


def test_a_session_file_resumes_and_undo_reaches_into_it(tmp_path):
    flags = ["--session", file := tmp_path / "talk", "--regex", "Yes"]
    typed = "One\r\n\r\n/wrong\r\nTwo\r\n/exit\r\nNever\r\n".encode("utf-8-sig")
    out, err = chat(typed, *flags, "--system", "Agree")
    assert out.split() == ["Yes", "Yes"] and "no command /wrong" in err
    assert contents(file) == ["Agree", "One", "Yes", "Two", "Yes"]
    _, err = chat(b"/undo\nThree\n", *flags, "--regex", "No")
    assert "Resuming" in err and contents(file) == ["Agree", "One", "Yes", "Three", "No"]
    assert "another system message" in chat(b"", *flags, "--system", "Object", status=1)[1]


def test_a_full_context_drops_the_oldest_turns_with_a_notice():
    out, err = chat(b"Question\n" * 8 + b"/clear\nAgain\n/history\n", "--context-length", "96", "--regex", "Yes")
    assert out.split() == ["Yes"] * 9 and "messages were dropped" in err
    assert err.endswith("user: Again\nassistant: Yes\n")


def test_a_damaged_session_file_is_not_overwritten(tmp_path):
    (file := tmp_path / "notes.txt").write_text("Mine")
    assert "not a saved session" in chat(b"Hello\n", "--session", file, status=1)[1]
    assert file.read_text() == "Mine"


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_stops_only_the_reply():
    command = [*CHAT, "--regex", "a*", "--logit-bias", "2=-inf", "--context-length", "300000"]  # it never ends
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"Speak\n")
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(b"/history\n")
    assert process.returncode == 0 and b"[stopped]" in err and b"assistant: a" in err
