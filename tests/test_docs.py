"""The examples in the README and the manual run as they are written."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx
import pytest

from tests import manual
from tests.support import ROOT, SMOLLM, fixture_path

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These install, race, wait for a person or never end. The server's own tests start it in each of these ways.
NOT_RUN = re.compile(r"\b(pip|make|pytest|benchmarks|litert-torch|mv models|ovenbird (serve|chat))\b")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_tables_of_options_and_settings_follow_the_declarations():
    text = manual.PAGE.read_text("utf-8")
    assert text == manual.up_to_date(text), "run `python -m tests.manual`"


def test_the_types_of_options_and_settings_follow_the_declarations():
    assert manual.KEYWORDS.read_text("utf-8") == manual.keywords(), "run `python -m tests.manual`"


@contextmanager
def default_server():
    with subprocess.Popen([sys.executable, "-m", "ovenbird", "serve", SMOLLM]) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=10)) as client:
                while client.get("http://127.0.0.1:8080/health").status_code != 200:
                    time.sleep(0.5)
            yield
        finally:
            server.terminate()


@pytest.mark.peers
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    own_files = {
        "tests": ROOT / "tests",
        "model.gguf": fixture_path("models/llama/model.gguf"),
        "model.task": fixture_path("litert/llama-f32.task"),
        "model.litertlm": fixture_path("litert/llama-int8-embedder.litertlm"),
    }
    for name, source in own_files.items():
        (tmp_path / name).symlink_to(source)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    shell = "\n".join(line for line in lines if not NOT_RUN.search(line))
    subprocess.run(["bash", "-e", "-c", shell], cwd=tmp_path, env=environment, check=True)
    with default_server() if page.name in ("server.md", "clients.md") else nullcontext():
        subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], cwd=tmp_path, check=True)
