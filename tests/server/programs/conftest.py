"""Other people's programs, each in an empty home, with its telemetry and its update checks off.

A program is looked for on the PATH, and its test skips without it. Whatever it might still ask of another host goes to
a proxy on loopback, which refuses it.
"""

import os
import re
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler

import pytest

from ovenbird.generation import sampler
from tests.loading.stand_ins import machine, registry, running  # noqa: F401 (fixtures)
from tests.server.serving import PATIENCE, TEMPLATE, serving
from tests.support import fixture_path

QUIET = {
    "DO_NOT_TRACK": "1",
    "NO_COLOR": "1",
    "OLLAMA_NO_CLOUD": "1",
    "OLLAMA_NOHISTORY": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "AIDER_SHOW_RELEASE_NOTES": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENCODE_PURE": "1",
    **{f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")},
    "npm_config_offline": "true",
    "NODE_USE_ENV_PROXY": "1",
}
END_TOKEN = 2


class Refuser(BaseHTTPRequestHandler):
    def refuse(self):
        self.server.requests.append(self.path)
        self.send_error(403)

    do_CONNECT = do_GET = do_HEAD = do_POST = refuse

    def log_message(self, *_):
        pass


class Programs:
    """`variables` are all the environment that a program gets."""

    def __init__(self, home, proxy):
        self.home = home
        self.work = home / "work"
        self.work.mkdir(parents=True)
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "all_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        upper = {name.upper(): value for name, value in proxies.items()}
        self.variables = {"PATH": os.environ["PATH"], "HOME": str(home), **QUIET, **proxies, **upper}

    def find(self, name):
        return shutil.which(name) or pytest.skip(f"{name} is not on the PATH; see tests/fixtures/README.md")

    def write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def run(self, name, *arguments, status=0):
        """What it prints, on both streams, less what steers a terminal."""
        result = subprocess.run(
            [self.find(name), *map(str, arguments)],
            cwd=self.work,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == status, result.stdout
        return re.sub(r"\x1b\[[?\d;]*\w", "", result.stdout)


@pytest.fixture
def programs(tmp_path):
    with running(Refuser) as proxy:
        yield Programs(tmp_path / "home", proxy.url)
    assert not proxy.requests, "a program tried to reach another host"


@pytest.fixture
def scripted(monkeypatch):
    """A server whose model says `answer(prompt)`, and keeps its `prompts`. Being recurrent, it reads them fast."""
    options = {"chat_template": TEMPLATE, "threads": 1, "context_length": 1 << 17, "draft": "off"}
    with serving(fixture_path("models/mamba2/model.gguf"), options=options) as server:
        engine = server.catalog.served["model"].runner
        new_job = engine._generator.job
        scripts = {}

        def job(sequence, conversation, settings, **others):
            server.prompts.append(engine.tokenizer.decode(conversation.tokens))
            scripts[settings.seed] = iter(engine.tokenizer.encode(server.answer(server.prompts[-1])))
            return new_job(sequence, conversation, settings, **others)

        server.prompts = []
        monkeypatch.setattr(engine._generator, "job", job)
        monkeypatch.setattr(sampler, "draw", lambda logits, settings, position: next(scripts[settings.seed], END_TOKEN))
        yield server
