import os
import signal
import subprocess
import sys

import pytest

from ovenbird.cli import chat as chat_command
from tests.cli.invoking import invoke
from tests.engines import DEVICE, TEMPLATE, tiny_engine
from tests.support import fixture_path

CHAT = [sys.executable, "-m", "ovenbird", "chat", fixture_path("models/llama/model.gguf"), "--device", DEVICE]
CHAT += ["--threads", "1", "--chat-template", TEMPLATE]


def chat(typed, *flags, status=0):
    result = subprocess.run([*CHAT, *flags], input=typed, capture_output=True)
    assert result.returncode == status, result.stderr
    return result.stdout.decode(), result.stderr.decode()


@pytest.fixture
def converse(monkeypatch):
    """The same command in this process, which is quicker."""

    def converse(*lines, flags=("--regex", "Yes"), status=0):
        monkeypatch.setattr(chat_command, "_read_lines", lambda history: lines)
        return invoke(*CHAT[3:], *flags, status=status)

    return converse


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


def test_set_system_and_save(converse, tmp_path):
    file = tmp_path / "my talk"
    result = converse(
        *("One", "/set regex No", "/set parameter top-k 3", "/set temperature 1", "/set ignore_eos off"),
        *("/system Object", '/set system "Agree"', "/system", "/tmp is full", "/set", f"/save '{file}'"),
    )
    assert result.stdout.split() == ["Yes", "No"]
    assert "system: Agree\n" in result.stderr
    assert "temperature 1.0\ntop_k 3\n" in result.stderr
    assert contents(file) == ["Agree", "One", "Yes", "/tmp is full", "No"]
    resumed = converse("Three", "/set top_k", "/save", flags=["--session", file])
    assert resumed.stdout == "No\n"
    assert "[top_k is 0]" in resumed.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/set temprature 1", "did you mean 'temperature'"),
        ("/set top_k many", "top_k must be a whole number"),
        ("/save", "name a file"),
        ("/image absent.png", "cannot read absent.png"),
    ],
)
def test_a_wrong_command_is_explained_and_never_sent(converse, line, message):
    result = converse(line, status=1)
    assert message in result.stderr
    assert result.stdout == ""


def test_save_replaces_no_other_kind_of_file(converse, tmp_path):
    (file := tmp_path / "notes.txt").write_text("Mine")
    assert "not a saved session" in converse(f"/save {file}", status=1).stderr
    assert file.read_text("utf-8") == "Mine"


def test_pictures_go_with_the_next_message_only(converse, tmp_path, messages_with_images):
    (file := tmp_path / "a bird.png").write_bytes(b"pixels")
    converse(f"/image {file}", "/image " + str(file).replace(" ", "\\ "), "What is it?", "Sure?")
    part = {"type": "image", "image": str(file)}
    assert messages_with_images == [[part, part, {"type": "text", "text": "What is it?"}]]


def test_a_damaged_session_file_is_not_overwritten(tmp_path):
    (file := tmp_path / "notes.txt").write_text("Mine")
    assert "not a saved session" in chat(b"Hello\n", "--session", file, status=1)[1]
    assert file.read_text("utf-8") == "Mine"


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_stops_only_the_reply():
    command = [*CHAT, "--regex", "a*", "--logit-bias", "2=-inf", "--context-length", "300000"]  # it never ends
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"Speak\n")
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(b"/history\n")
    assert process.returncode == 0 and b"[stopped]" in err and b"assistant: a" in err


@pytest.mark.parametrize("flag", ["--cache-salt=other", "--overflow=error", "--lora-scale=2"])
def test_a_setting_that_lasts_for_a_session_cannot_change_on_resuming(converse, tmp_path, flag):
    resuming = ["--session", tmp_path / "talk", "--regex=Yes", "--cache-salt=mine"]
    converse("One", flags=resuming)
    assert converse("Two", flags=resuming).stdout == "Yes\n"
    assert "lasts for a whole session" in converse("Three", flags=[*resuming, flag], status=1).stderr
