"""What only a real process shows: exit codes, imports, pipes and encodings."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import fields

import pytest

import ovenbird
from ovenbird.base.options import Options
from ovenbird.cli.flags import ENGINE, SETTINGS
from ovenbird.settings import Settings
from tests.support import fixture_path

MODEL = fixture_path("models/llama/model.gguf")
SAY = ("run", MODEL, "hi", "--raw", "--device", "reference", "--regex")


def command(*arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, **variables):
    line = [sys.executable, "-m", "ovenbird", *arguments]
    environment = os.environ | variables
    return subprocess.run(line, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True)


def test_every_option_and_setting_is_a_flag():
    assert set(ENGINE) == {field.name for field in fields(Options)} | {"chat_template", "draft"}
    assert set(SETTINGS) == {field.name for field in fields(Settings)}


def test_help_imports_nothing_heavy():
    result = command("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "perplexity" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "rich", "pydantic", "prompt_toolkit", "jinja2", "asyncio"}


def test_version():
    assert command("--version").stdout == f"ovenbird {ovenbird.__version__}\n"


def test_an_expected_failure_is_one_line_and_wrong_usage_exits_2():
    failed = command("inspect", "absent.gguf")
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
    assert failed.stderr.startswith("error: absent.gguf")
    assert command("run", MODEL, "hi", "--max-tokens", "many").returncode == 2


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = command("run", MODEL, "hi", "--raw", "--device", "reference", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_pipe_beside_a_prompt_comes_before_it():
    def reply(prompt, stdin):
        arguments = ("--raw", "--json", "--device", "reference", "--max-tokens", "4", "--seed", "1")
        found = json.loads(command("run", MODEL, prompt, *arguments, stdin=stdin).stdout)
        return found["tokens"], found["usage"]

    reader, writer = os.pipe()
    os.write(writer, b"Some notes.\n")
    os.close(writer)
    assert reply("Sum up", reader) == reply("Some notes.\n\nSum up", subprocess.DEVNULL)
    assert reply("Sum up", reader) == reply("Sum up", subprocess.DEVNULL)  # now the pipe is empty
    os.close(reader)


def test_a_file_gets_utf_8_in_any_locale(tmp_path):
    with (tmp_path / "reply").open("w") as file:
        command(*SAY, "北京", stdout=file, PYTHONIOENCODING="cp1252")
    assert (tmp_path / "reply").read_text("utf-8") == "北京\n"


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_that_is_not_utf_8():
    screen, terminal = os.openpty()
    result = command(*SAY, "a€b", stdout=terminal, PYTHONIOENCODING="ascii")
    assert (result.returncode, os.read(screen, 100)) == (0, b"a?b\r\n")
    os.close(screen)
    os.close(terminal)


def test_without_openvino_its_device_names_the_extra_and_the_others_are_listed():
    script = "import sys; sys.modules['openvino'] = None; from ovenbird.cli import main; main()"
    model = fixture_path("models/llama/model.gguf")
    listed, refused = (
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        for arguments in (["devices"], ["run", model, "Hi", "--raw", "--device", "openvino"])
    )
    assert (listed.returncode, "reference" in listed.stdout, "openvino" in listed.stdout) == (0, True, False)
    assert (refused.returncode, "[openvino]" in refused.stderr, "[openvino]" in listed.stderr) == (1, True, True)


@pytest.mark.skipif(os.name != "posix", reason="a socket as standard input")
def test_a_socket_is_read_as_a_pipe_is():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"Some notes.")
        ours.shutdown(socket.SHUT_WR)
        result = command(
            "run", MODEL, "Sum up", "--raw", "--json", "--device=reference", "--max-tokens=0", stdin=theirs
        )
    expected = ovenbird.Tokenizer.load(MODEL).encode("Some notes.\n\nSum up", add_bos=True)
    assert json.loads(result.stdout)["usage"]["prompt_tokens"] == len(expected)
