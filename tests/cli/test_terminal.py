"""A terminal shows control characters, and a pipe gets them as they are."""

import os
import subprocess
import sys
import unicodedata
from contextlib import suppress

import pytest

from ovenbird.cli.terminal import visible
from tests.engines import TEMPLATE
from tests.server.serving import TINY, variant

CLIPBOARD = "\x1b]52;c;cm0gLXJm\x07"
SHOWN = r"\x1b]52;c;cm0gLXJm\x07"
SAY = ("-m", "ovenbird", "run", TINY, "hi", "--device=reference", f"--chat-template={TEMPLATE}", "--regex")

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


def on_a_terminal(*arguments):
    """All that Python, run with these arguments, sends to the screen."""
    screen, terminal = os.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    received = b""
    with subprocess.Popen([sys.executable, *arguments], **streams, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        with suppress(OSError):  # Linux ends a terminal's output with an error
            while piece := os.read(screen, 1 << 16):
                received += piece
    os.close(screen)
    return received.decode()


def test_every_control_but_tabs_and_line_ends_is_spelled_out():
    controls = [chr(code) for code in range(0x100) if unicodedata.category(chr(code)) == "Cc"]
    assert [control for control in controls if not visible(control).isprintable()] == ["\t", "\n"]
    assert visible("safe\rrm\r\n\x9b2J\u202etxt.exe") == "safe\\rrm\r\n\\x9b2J\\u202etxt.exe"
    assert visible("שלום, 北京, 👩\u200d🔬, C:\\x1b") == "שלום, 北京, 👩\u200d🔬, C:\\x1b"


@on_posix
def test_a_reply_cannot_set_the_clipboard_and_a_pipe_gets_it_exactly():
    screen = on_a_terminal(*SAY, SHOWN)
    assert screen.startswith(SHOWN)
    assert "\x1b" not in screen
    piped = subprocess.run([sys.executable, *SAY, SHOWN], stdin=subprocess.DEVNULL, capture_output=True)
    assert piped.stdout == f"{CLIPBOARD}\n".encode()


@on_posix
def test_names_in_errors_and_metadata_are_shown(tmp_path):
    model = variant(tmp_path / f"{CLIPBOARD}.gguf", {"general.architecture": CLIPBOARD})
    for arguments in (["inspect", model], ["run", model, "hi"], ["devices", CLIPBOARD]):
        screen = on_a_terminal("-m", "ovenbird", *arguments)
        assert SHOWN in screen
        assert "\x1b" not in screen


@on_posix
def test_no_way_of_printing_gets_past_even_under_a_progress_bar():
    script = f"""
import logging, sys, warnings
from ovenbird.base.progress import reporter
from ovenbird.cli.terminal import note, prepare_streams, progress_bars, show

prepare_streams()
text = {CLIPBOARD!r}
with progress_bars():
    reporter(text)(1, 2)
    for write in (show, note, print, warnings.warn, logging.getLogger("other").error):
        write("<" + text)
    sys.stdout.writelines(["<", text])
raise ValueError("<" + text)
"""
    screen = on_a_terminal("-c", script)
    assert screen.count(f"<{SHOWN}") == 7
    assert "\x1b]" not in screen
    assert "\x1b[?25l" in screen  # the bar itself still hides the cursor
